import hashlib

import einops
import numpy as np
import pytest
import torch
from matplotlib import colormaps
from PIL import Image
from sklearn.datasets import load_sample_image

import distlog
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
        (torch.tensor(True), {}, 255),
        (torch.tensor(200), {}, 200),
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
    "grid": ([NOISE[:, :, 0].astype(np.half)], {}),
    "range": ([NOISE[:, :, 0], NOISE[:, :1, 1].astype(np.float32)], {"value_range": (-1, 1)}),
    "normalised": ([torch.tensor(NOISE[:, :, 0]).float()], {"mean": [0.1, 0.2, 0.3], "std": 0.7}),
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
