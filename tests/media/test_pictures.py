import einops
import numpy as np
import pytest
import torch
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
    ],
)
def test_mistakes_raise_on_every_rank(tmp_path, monkeypatch, batches, options, says):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises((TypeError, ValueError), match=says):
        distlog.save_images(tmp_path / "a.png", *batches, **options)


def test_saving_by_suffix_and_only_on_rank_zero(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="far outside"):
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
