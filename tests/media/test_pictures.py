import hashlib
import io

import einops
import numpy as np
import pytest
import torch
from matplotlib import colormaps
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import distlog
from distlog.media import pictures
from tests.support.pictures import gif, mp4, pixels

RNG = np.random.default_rng(0)


@pytest.fixture
def shown(tmp_path):
    return lambda *batches, **options: pixels(
        distlog.save_images(tmp_path / "a.png", *batches, **options)
    )


@pytest.mark.filterwarnings("ignore:.*are NaN")
@pytest.mark.parametrize(
    ("value", "options", "level"),
    [
        (torch.tensor(0.5, dtype=torch.half), {}, 128),
        (torch.tensor(True), {"layout": "c h w"}, 255),
        (torch.tensor(200), {"layout": "c h w"}, 200),
        (torch.tensor(-0.2), {}, 0),
        (torch.tensor(float("nan")), {}, 0),
        (torch.tensor(0.0), {"value_range": (-1, 1)}, 128),
        (torch.tensor(4, dtype=torch.uint8), {"value_range": (0, 4)}, 255),
        (np.uint16(32768), {"value_range": (0, 65535)}, 128),
        (np.float64(1e9 + 0.2), {"value_range": (1e9, 1e9 + 1)}, 51),
        (torch.tensor(1.0), {"mean": 0.2, "std": 0.4}, 153),
        (
            torch.tensor(1.0),
            {"mean": torch.tensor([0, 0.2, 0.4]), "std": [0.2] * 3},
            [51, 102, 153],
        ),
    ],
)
def test_levels(shown, value, options, level):
    image = value.expand(3, 5, 6) if torch.is_tensor(value) else np.broadcast_to(value, (3, 5, 6))
    np.testing.assert_array_equal(shown(image, **options), np.broadcast_to(level, (5, 6, 3)))


def test_every_level_survives_a_trip_through_floats(shown):
    levels = np.arange(256).reshape(16, 16)
    assert (shown(levels / 255) == levels).all()
    assert (shown(torch.tensor(levels / 127.5 - 1).float(), value_range=(-1, 1)) == levels).all()


@pytest.mark.parametrize(
    ("layout", "given"), [("b c h w", False), ("b h w c", False), ("c w b h", True)]
)
def test_layouts_give_the_same_grid(shown, layout, given):
    batch = RNG.integers(256, size=(5, 3, 6, 7), dtype=np.uint8)
    grid = shown(
        einops.rearrange(batch, f"b c h w -> {layout}"), layout=layout if given else None, limit=4
    )
    assert grid.shape == (14, 16, 3)
    assert (grid[8:, :7] == batch[2].transpose(1, 2, 0)).all()


def test_side_by_side_lists_strips_and_captions(shown):
    grey, colour = torch.full((2, 1, 6, 7), 0.2), torch.ones(2, 3, 6, 7)
    assert shown(grey, colour, columns=2)[0, ::9, 2].tolist() == [51, 255, 51, 255]
    mixed = shown([Image.new("RGB", (5, 9), "red"), np.ones((6, 7))], value_range=(-1, 1))
    assert (mixed.shape, mixed[0, 0].tolist(), mixed[0, 7].tolist()) == (
        (9, 14, 3),
        [255, 0, 0],
        [255] * 3,
    )
    frames = torch.linspace(0, 1, 6).view(2, 1, 3, 1, 1).expand(2, 1, 3, 6, 7)
    assert shown(frames, layout="b c t h w")[::8, ::9].tolist() == [[0, 51, 102], [153, 204, 255]]
    captioned = shown(torch.zeros(1, 1, 40, 40), captions=["cat"])
    assert captioned[:40].max() == 0 < captioned[40:].max()


def test_alpha_is_kept(shown):
    image = np.full((5, 6, 4), [255, 0, 0, 128], np.uint8)
    assert (shown(image) == image).all()


@pytest.mark.parametrize(
    ("batches", "options", "says"),
    [
        ([torch.ones(2, 5, 8, 8)], {}, r"shape \(2, 5, 8, 8\) fits no layout.*'b c h w'"),
        ([torch.ones(2, 8, 8, 3)], {"layout": "b c h w"}, "it fits 'b h w c'"),
        ([torch.ones(8, 8)], {"layout": "x y"}, "must name each axis"),
        ([torch.ones(3, 0, 8)], {}, "no pixels"),
        ([torch.ones(2, 3, 8, 8), torch.ones(5, 3, 8, 8)], {}, r"hold \[2, 5\] samples"),
        ([torch.ones(2, 3, 8, 8)], {"captions": ["one"]}, "each of 2 samples"),
        ([torch.ones(8, 8)], {"value_range": (1, 0)}, "low first"),
        ([torch.ones(8, 8)], {"mean": 0}, "both mean and std"),
        ([torch.ones(8, 8)], {"mean": [0] * 3, "std": 1}, "1 channel"),
        ([torch.ones(8, 8)], {"limit": 0}, "at least 1"),
        (["cat.png"], {}, "is a str"),
        ([torch.ones(2, 16, 8, 8)], {}, "with cmap="),
        ([torch.ones(8, 8)], {"value_range": "auto"}, "pass 'each' or"),
        ([torch.ones(8, 8)], {"value_range": [(0, 1), "each"]}, "2 range.* for 1 batch"),
        ([torch.ones(8, 8)], {"value_range": (0, float("inf"))}, "finite"),
        ([torch.ones(8, 8)], {"value_range": "each", "mean": 0, "std": 1}, "not both"),
        ([torch.ones(8, 8)], {"cmap": "viridas"}, "such as 'viridis'"),
        ([torch.ones(8, 8)], {"scale": 1.5}, "must be an integer"),
        ([torch.ones(8, 8)], {"scale": 10_000}, "lower scale"),
        ([torch.ones(8, 8)], {"titles": ["a", "b"]}, "each of 1 batches"),
        ([torch.ones(8, 8)], {"from_ranks": "every"}, "pass 'all' or a list"),
        ([torch.ones(8, 8)], {"from_ranks": [2]}, "names rank 2"),
    ],
)
def test_mistakes_raise_on_every_rank(tmp_path, monkeypatch, batches, options, says):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises((TypeError, ValueError), match=says):
        distlog.save_images(tmp_path / "a.png", *batches, **options)


def test_saving_by_suffix_and_only_on_rank_zero(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="far outside|as RGBA"):
        path = distlog.save_images(tmp_path / "new/a.JPG", torch.full((4, 8, 8), 200.0))
    assert Image.open(path).format == "JPEG"
    assert pixels(distlog.save_spectrogram(tmp_path / "s.png", torch.rand(9, 20))).std() > 0
    with pytest.raises(ValueError, match=r"end it in \.mp4, \.gif"):
        distlog.save_video(tmp_path / "a.avi", torch.ones(2, 3, 8, 8))
    monkeypatch.setenv("RANK", "1")
    assert distlog.save_images(tmp_path / "other.png", torch.ones(8, 8)) is None
    assert not (tmp_path / "other.png").exists()


@pytest.mark.parametrize(
    ("count", "fps"), [(30, 30), (60, 60), (30, 60), (7, 0.5), (1, 8), (48, 47.9)]
)
def test_a_gif_lasts_as_long_as_its_clip(tmp_path, count, fps):
    clip = torch.linspace(0, 1, count).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    _, delays, loop = gif(distlog.save_video(tmp_path / "a.gif", clip, fps=fps, layout="t c h w"))
    assert abs(sum(delays) - 1000 * count / fps) <= 10
    assert (min(delays) >= 20, loop) == (True, 0)


def test_a_gif_is_exact_with_few_colours_and_close_for_photographs(tmp_path):
    few = RNG.integers(125, 131, size=(5, 16, 16, 3), dtype=np.uint8)
    assert (gif(distlog.save_video(tmp_path / "a.gif", few))[0] == few).all()
    photo = load_sample_image("china.jpg")
    clip = np.stack([photo[100:228, 20 * i : 20 * i + 128] for i in range(8)])
    error = gif(distlog.save_video(tmp_path / "b.gif", list(clip)))[0] - clip.astype(float)
    assert 10 * np.log10(255**2 / np.mean(error**2)) > 33


def test_an_odd_sized_mp4_is_padded_and_not_stretched(tmp_path):
    clip = torch.zeros(8, 3, 33, 47)
    clip[:, 0, :, 40:] = 1
    path = distlog.save_video(tmp_path / "a.mp4", clip, fps=12.5)
    frames, stream = mp4(path)
    assert (frames.shape, stream) == ((8, 34, 48, 3), ("h264", "yuv420p", 12.5))
    assert frames[:, :, :39].max() < 30 and np.abs(frames[:, :, 41:] - [255, 0, 0]).max() < 30
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_one_channel_video_is_grey(tmp_path):
    clip = torch.linspace(0.2, 0.8, 5).view(5, 1, 1, 1).expand(5, 1, 16, 16)
    for suffix, decode, tolerance in (("gif", gif, 0.51), ("mp4", mp4, 3)):
        frames = decode(distlog.save_video(tmp_path / f"a.{suffix}", clip))[0]
        assert np.abs(frames - 255 * clip.permute(0, 2, 3, 1).numpy()).max() < tolerance


def test_each_sample_and_each_batch_can_have_its_own_range(shown):
    ramp = torch.linspace(0, 1, 6).expand(5, 6)
    broken = ramp.clone()
    broken[1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    batch = torch.stack([1000 * ramp - 7, ramp / 1000, broken, ramp * 0 + 3, ramp])[:, None]
    with pytest.warns(UserWarning, match="NaN|far outside"):
        row = shown(batch, value_range="each", columns=5)[0].tolist()
    levels = [0, 51, 102, 153, 204, 255]
    assert [row[8 * i : 8 * i + 6] for i in range(5)] == [levels] * 3 + [[0] * 6, levels]
    row = shown(ramp, 2 * ramp - 1, 9 * ramp, value_range=[None, (-1, 1), "each"])[0].tolist()
    assert [row[8 * i : 8 * i + 6] for i in range(3)] == [levels] * 3


def test_a_clip_has_one_range_for_all_its_frames(tmp_path):
    clip = torch.arange(6.0).view(6, 1, 1, 1).expand(6, 1, 8, 8)
    for given in (clip, list(clip)):
        frames = gif(distlog.save_video(tmp_path / "a.gif", given, value_range="each", scale=2))[0]
        assert (frames.shape, frames[:, 0, 0, 0].tolist()) == ((6, 16, 16, 3), [*range(0, 256, 51)])


def test_a_colour_map_colours_one_channel_and_tiles_more(shown):
    magma, levels = colormaps["magma"], np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert (shown(levels, cmap="magma") == magma(levels, bytes=True)[..., :3]).all()
    for channels, across in ((2, 2), (3, 3), (4, 2), (16, 4)):
        latents = np.arange(channels, dtype=np.uint8)[None, :, None, None] * np.ones((8, 8), "u1")
        tiles = shown(15 * latents, cmap=magma)[::10, ::10]
        expected = magma(15 * np.arange(channels), bytes=True)[:, :3]
        np.testing.assert_array_equal(tiles, expected.reshape(-1, across, 3))
    photo = RNG.integers(256, size=(16, 16, 3), dtype=np.uint8)
    assert (shown(photo, levels, cmap="magma")[:, :16] == photo).all()


def tiles(picture, count, side=8):
    """Each tile of a picture that is one row."""
    assert picture.shape[:2] == (side, count * (side + 2) - 2)
    return [picture[:, (side + 2) * i :][:, :side] for i in range(count)]


@pytest.mark.parametrize(
    ("count", "dtype"), [(1, torch.int8), (3, torch.int64), (4, torch.int64), (5, torch.uint16)]
)
def test_label_maps_have_a_fixed_colour_for_each_class(shown, count, dtype):
    classes = torch.tensor([*range(150), 255, 256, 1000, 2000, -1, -100])
    colours = shown(classes.view(1, 1, -1))[0]
    assert len(np.unique(colours, axis=0)) == len(classes)
    gaps = np.abs(colours[:21, None].astype(int) - colours[:21]).max(2)
    assert np.sort(gaps)[:, 1].min() >= 64
    labels = RNG.integers(21, size=(count, 8, 8))
    batch = torch.from_numpy(labels).to(dtype)
    for given in (batch, batch.numpy(), list(batch)):
        np.testing.assert_array_equal(tiles(shown(given, columns=9), count), colours[labels])
    masks = tiles(shown(labels > 9, columns=9), count)
    np.testing.assert_array_equal(masks, colours[(labels > 9).astype(int)])


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"mean": [0, 0, 0], "std": 1}, {"value_range": (0, 1)}, {"layout": "b c h w"}],
    ids=str,
)
def test_three_axes_beside_a_batch_take_its_size_but_labels_not_its_range(shown, count, options):
    photos, labels = torch.full((count, 3, 8, 8), 0.2), torch.full((count, 8, 8), 7)
    soft = torch.arange(1, count + 1).view(-1, 1, 1).expand(-1, 8, 8) / 5
    others = [labels] if "mean" in options else [labels, soft]
    picture = shown(*others, photos, columns=9, **options)
    seen = [tile[0, 0].tolist() for tile in tiles(picture, count * (len(others) + 1))]
    colour = shown(labels[:1])[0, 0].tolist()
    cells = ([*[colour, [51 * (i + 1)] * 3][: len(others)], [51] * 3] for i in range(count))
    assert seen == [panel for cell in cells for panel in cell]


def test_integers_are_levels_where_they_cannot_be_labels_or_have_a_range(shown):
    photo = RNG.integers(256, size=(8, 8, 3))
    assert (shown(photo) == photo).all()
    assert (tiles(shown(photo.transpose(2, 0, 1), photo.astype(np.uint8)[None]), 2) == photo).all()
    depth = np.full((4, 8, 8), 1000, np.uint16)
    assert (np.array(tiles(shown(depth, value_range=(0, 5000), columns=4), 4)) == 51).all()
    both = shown(depth[:1], depth[:1] / 1, value_range=[(0, 5000), (0, 1000)])
    assert [tile.max() for tile in tiles(both, 2)] == [51, 255]
    beside = tiles(shown(depth[:1], np.ones((1, 8, 8)), cmap="Greys"), 2)
    assert (beside[0] == shown(depth[:1])).all() and beside[1].max() == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_a_photograph_is_turned_as_its_exif_data_says(shown, format, orientation):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RNG.integers(256, size=(20, 40, 3), dtype=np.uint8)).save(
        file, format, exif=exif
    )
    expected = np.array(ImageOps.exif_transpose(Image.open(file)))
    assert expected.shape[:2] == ((40, 20) if 5 <= orientation <= 8 else (20, 40))
    np.testing.assert_array_equal(shown(Image.open(file)), expected)


@pytest.mark.parametrize("count", [*range(1, 17), 24, 64])
def test_every_sample_is_saved_in_a_grid_with_no_hole(shown, tmp_path, count):
    levels = np.arange(100, 100 + count, dtype=np.uint8)
    batch = np.broadcast_to(levels[:, None, None, None], (count, 1, 8, 8))
    grid = shown(batch)[::10, ::10]
    assert grid.ravel().tolist() == levels.tolist()
    assert grid.shape == {8: (2, 4), 12: (3, 4), 64: (8, 8)}.get(count, grid.shape)
    assert shown(batch, batch)[::10, ::10].ravel().tolist() == levels.repeat(2).tolist()
    frames = gif(distlog.save_video(tmp_path / "a.gif", batch[:, None]))[0]
    assert (frames[0, ::10, ::10, 0] == grid).all()


@pytest.mark.parametrize("shape", [(2, 3, 3, 8, 8), (2, 1, 3, 8, 8), (3, 3, 8, 8), (3, 8, 8, 3)])
def test_a_video_that_fits_several_layouts_needs_one(tmp_path, shape):
    with pytest.raises(ValueError, match=r"fits '.*' or '.*'; pass layout="):
        distlog.save_video(tmp_path / "a.gif", torch.ones(shape))


@pytest.mark.filterwarnings("ignore:.*are NaN", "ignore:.*far outside")
@pytest.mark.parametrize("odd", [0.5, torch.nan, torch.inf])
def test_a_measured_range_with_no_width_does_not_raise(shown, odd):
    image = torch.full((8, 8), 0.5)
    image[0, 0] = odd
    for bounds in ((image.min(), image.max()), (image.min().item(), image.max().item())):
        assert shown(image, value_range=bounds)[1:].max() == 0


def test_an_empty_crop_keeps_its_place(shown):
    image = torch.ones(3, 8, 8)
    row = shown([image, image[:, :0], image / 5], mean=[0, 0, 0], std=1)[0, :, 0]
    assert row[[0, 10, 13]].tolist() == [255, 0, 51]


def test_an_enlargement_that_grows_too_large_is_lowered(shown, monkeypatch):
    monkeypatch.setattr(pictures, "_MOST_ENLARGED", 1000)
    with pytest.warns(UserWarning, match="was enlarged 3 times"):
        assert shown(torch.ones(10, 10), scale=4).shape == (30, 30)


def test_scale_repeats_pixels(shown):
    image = RNG.integers(256, size=(5, 6, 3), dtype=np.uint8)
    assert (shown(image, scale=3) == np.kron(image, np.ones((3, 3, 1)))).all()


@pytest.mark.parametrize(
    "levels", [(0, 0), (255, 255), (0, 255), (128, 128), (0, 128, 255), (20, 9)]
)
@pytest.mark.parametrize("alpha", [False, True])
def test_borders_show_beside_any_sample(shown, levels, alpha):
    batch = np.array([[level] * 3 + [255] * alpha for level in levels], np.uint8)
    gap = shown(np.tile(batch[:, None, None], (1, 8, 8, 1)), columns=3)[4, 8].astype(int)
    behind = [0, 255] if alpha and gap[3] == 0 else [gap[0]]  # a dark page, or a light one
    assert min(abs(seen - level) for seen in behind for level in levels) >= 32


DEEP = np.array([[0, 16384, 32768, 65535]], np.uint16)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (Image.fromarray(DEEP), {"value_range": (0, 65535)}),
        (Image.fromarray(DEEP), {}),
        (Image.fromarray(DEEP // 16), {"value_range": (0, 4095)}),
        (Image.frombytes("I;16B", (4, 1), DEEP.astype(">u2").tobytes()), {}),
        (Image.fromarray(DEEP.astype(np.int32)), {}),
        (Image.fromarray((DEEP >> 8).astype(np.int32)), {}),
        (Image.fromarray((DEEP / 65535).astype(np.float32)), {}),
        (Image.fromarray((DEEP / 257).astype(np.float32)), {}),
        (Image.fromarray(DEEP.astype(np.float32) - 9), {"value_range": "each"}),
    ],
)
def test_deep_pil_images(shown, image, options):
    assert shown(image, **options).tolist() == [[0, 64, 128, 255]]


@pytest.mark.parametrize("mode", Image.MODES)
def test_a_white_pil_image_of_any_mode_is_white(shown, mode):
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (2, 2), b"\xff" * 8)
    else:
        image = Image.new(
            "LA" if mode == "La" else "RGBA" if mode[-1] in "aA" else "RGB", (2, 2), "white"
        )
        image = image.convert(mode)
    assert shown(image).min() >= 254


def test_from_ranks_each_write_their_own_path(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        distlog.save_images(tmp_path / f"{rank}.png", torch.ones(8, 8), from_ranks="all")
        distlog.save_video(tmp_path / f"{rank}.gif", torch.ones(2, 8, 8), from_ranks=[1])
        distlog.save_audio(
            tmp_path / f"{rank}.wav", torch.ones(8), sample_rate=8, from_ranks=(0, 2)
        )
        distlog.save_spectrogram(tmp_path / f"{rank}.bmp", torch.ones(8, 8), from_ranks=[2])
    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == "0.png 0.wav 1.gif 1.png 2.bmp 2.png 2.wav".split()


NOISE = np.random.RandomState(0).rand(5, 3, 4, 20, 24)
RELEASED = {
    "grid": ([NOISE[:, :, 0].astype(np.half)], {"columns": 3}),
    "range": (
        [NOISE[:, :, 0], NOISE[:, :1, 1].astype(np.float32)],
        {"value_range": (-1, 1), "columns": 2},
    ),
    "normalised": (
        [torch.tensor(NOISE[:, :, 0]).float()],
        {"mean": [0.1, 0.2, 0.3], "std": 0.7, "columns": 3},
    ),
    "strips": ([NOISE], {"layout": "b c t h w", "limit": 2}),
    "alpha": ([(255 * NOISE[:, 0]).astype(np.uint8)], {"columns": 2}),
}


@pytest.mark.parametrize(
    ("name", "digest"),
    list(
        zip(
            RELEASED,
            "350b8056d5c3 0c6badbdabd1 a1b3a913f378 823b2752334b ed8579fd4442".split(),
            strict=True,
        )
    ),
)
def test_the_pixels_are_those_of_version_0_1_0(shown, name, digest):
    batches, options = RELEASED[name]
    assert hashlib.sha256(shown(*batches, **options).tobytes()).hexdigest()[:12] == digest
