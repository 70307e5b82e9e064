import math
import sys

import numpy as np
import pytest
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

import distlog
from tests.support.logs import alerts, quiet
from tests.support.pictures import mp4, pixels, sound

PCM = np.random.default_rng(0).integers(-(2**15), 2**15, size=(2, 16000), dtype=np.int16)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
@pytest.mark.parametrize(
    "waveform",
    [
        PCM,
        PCM.T,
        PCM[None],
        torch.tensor(PCM / 2**15),
        PCM.astype(np.int32) << 16,
        (PCM.astype(int) + 2**15).astype(np.uint16),
    ],
)
def test_audio_round_trips(tmp_path, waveform, suffix):
    samples, rate = sound(distlog.save_audio(tmp_path / f"a.{suffix}", waveform, sample_rate=16000))
    assert rate == 16000
    np.testing.assert_array_equal(samples, PCM)


def test_audio_clips_and_refuses_batches(tmp_path):
    loud = torch.tensor([1.5, -1.5, math.nan, 0.5], dtype=torch.half)
    with pytest.warns(UserWarning, match="25% of the samples are NaN|50% of the samples lie out"):
        samples, _ = sound(distlog.save_audio(tmp_path / "a.wav", loud, sample_rate=8000))
    assert samples.tolist() == [[32767, -32768, 0, 16384]]
    with pytest.raises(ValueError, match=r"shape \(16, 500\) is not one waveform"):
        distlog.save_audio(tmp_path / "a.wav", torch.ones(16, 500), sample_rate=8000)


def test_histograms(tmp_path):
    values = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    with quiet(tmp_path) as log:
        log.histogram("normal", values, bins=20)
        log.histogram("whole", list(range(11)), bins=10)
        log.histogram("constant", np.full(5, 3))
        log.histogram("broken", torch.tensor([1, 2, math.nan, math.inf]), bins=1)
        log.histogram("nothing finite", torch.tensor([math.nan]))
    found = {event.key: event for event in distlog.read(tmp_path).events}
    counts, edges = np.histogram(values.double(), 20)
    assert found["normal"].counts == tuple(counts)
    assert found["normal"].edges == pytest.approx(edges)
    assert found["whole"].counts == (1,) * 9 + (2,)
    assert (found["constant"].counts, found["constant"].edges) == ((5,), (2.5, 3.5))
    assert (found["broken"].counts, found["broken"].non_finite) == ((2,), 2)
    assert found["nothing finite"].counts == (0,)


def test_plots_show_their_data_the_right_way_up(tmp_path):
    figure = Figure(figsize=(2, 1), facecolor="red")
    with quiet(tmp_path) as log:
        log.heatmap("heatmap", torch.tensor([[1.0], [0.0]]))
        log.spectrogram("spectrogram", torch.tensor([[1.0], [0.0]]))
        log.bars("bars", [0, 1], x_range=(-1, 1))
        log.figure("figure", figure)
        figure.set_facecolor("blue")
        log.heatmap("all nan", torch.full((2, 2), math.nan))
        log.spectrogram("silence", torch.zeros(1, 4, 4))
        for empty in (log.heatmap, log.bars, log.histogram):
            empty("empty", torch.ones(0))
        log.images("empty", torch.ones(0, 3, 8, 8))
        log.video("empty", [])
        with pytest.raises(ValueError, match=r"does not fit \(rows, columns\)"):
            log.heatmap("bad", torch.ones(2, 2, 2))
    run = distlog.read(tmp_path)
    shown = {key: pixels(run.media(key)[0][0]).astype(int) for key in run.keys}
    assert (len(shown), alerts(tmp_path)) == (6, [])
    assert shown["heatmap"][100, 200].sum() > shown["heatmap"][300, 200].sum()
    assert shown["spectrogram"][100, 200].sum() < shown["spectrogram"][300, 200].sum()
    assert shown["bars"][300, 200].sum() == 3 * 255 > shown["bars"][300, 500].sum()
    assert shown["figure"][0, 0, :3].tolist() == [255, 0, 0]


def test_missing_extras_are_named_by_their_own_package(tmp_path, monkeypatch):
    for package in ("av", "matplotlib", "wandb", "apprise"):
        monkeypatch.setitem(sys.modules, package, None)
    with quiet(tmp_path) as log:
        for package, call in [
            ("av", lambda: log.video("x", torch.ones(2, 3, 8, 8), format="mp4")),
            ("av", lambda: log.audio("x", torch.ones(9), sample_rate=8000, format="flac")),
            ("av", lambda: log.video("x", torch.ones(2, 3, 8, 8), audio=PCM, sample_rate=8000)),
            ("matplotlib", lambda: log.heatmap("x", torch.ones(2, 2))),
            ("matplotlib", lambda: log.images("x", torch.ones(2, 2), cmap="magma")),
            ("wandb", lambda: distlog.Logger(tmp_path, sinks=["wandb"])),
            ("apprise", lambda: distlog.sinks.Notify("mailto://example.com")),
        ]:
            with pytest.raises(ImportError, match=f"pip install {package}$"):
                call()
        log.video("clip", torch.ones(2, 3, 8, 8))
    assert distlog.read(tmp_path).media("clip")[0][0].suffix == ".gif"


CLIPS = PCM.reshape(4, 1, 8000)


@pytest.mark.parametrize(
    ("batch", "layout"),
    [
        (CLIPS, None),
        (CLIPS.transpose(0, 2, 1), None),
        (CLIPS[:, 0], "b t"),
        (CLIPS.T, "t c b"),
        (list(CLIPS[:, 0]), None),
        ([CLIPS[:2, 0], CLIPS[2, 0], CLIPS[3, 0]], "b t"),
    ],
)
def test_a_batch_gives_one_file_for_each_clip(tmp_path, batch, layout):
    with quiet(tmp_path) as log:
        log.audio("x", batch, sample_rate=8000, layout=layout, captions=list("abcd"), limit=3)
    events = distlog.read(tmp_path).events
    assert [(event.key, event.captions) for event in events] == [("x", (c,)) for c in "abc"]
    np.testing.assert_array_equal([sound(event.path)[0] for event in events], CLIPS[:3])


def test_clips_may_differ_in_length_and_an_empty_one_takes_its_caption_along(tmp_path):
    with quiet(tmp_path) as log:
        clips = [PCM[0, :10], PCM[0, :0], PCM[:, :30]]
        log.audio("x", clips, sample_rate=8000, captions=list("abc"), format="flac")
    found = [(sound(e.path)[0].shape, *e.captions) for e in distlog.read(tmp_path).events]
    assert found == [((1, 10), "a"), ((2, 30), "c")]


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (44_100, 2), (10_000, 1)])
def test_a_sound_track(tmp_path, rate, channels):
    import av

    time = torch.arange(2 * rate) / rate
    tone = (0.5 * torch.sin(2 * math.pi * 440 * time) * (time >= 1)).expand(channels, -1)
    clip = torch.linspace(0, 1, 16).view(16, 1, 1, 1).expand(16, 3, 16, 16)
    path = distlog.save_video(tmp_path / "a.mp4", clip, audio=tone, sample_rate=rate)
    with av.open(str(path)) as container:
        track = container.streams.audio[0]
        heard = np.concatenate([frame.to_ndarray() for frame in container.decode(track)], axis=1)
        second, codec = track.rate, track.codec_context.name
    assert (codec, len(heard), len(mp4(path)[0])) == ("aac", channels, 16)
    assert np.argmax(np.abs(heard[0]) > 0.2) / second == pytest.approx(1, abs=0.005)
    spectrum = np.abs(np.fft.rfft(heard[0, second : 2 * second])) * 2 / second
    assert (spectrum.argmax(), spectrum.max()) == (440, pytest.approx(0.5, abs=0.03))


def test_a_spectrogram_looks_the_same_in_every_scale(tmp_path):
    def drawn(values, **options):
        return pixels(distlog.save_spectrogram(tmp_path / "s.png", values, **options)).astype(int)

    power = torch.tensor([[100.0, 0.37], [0.013, 0.0]], dtype=torch.double)
    expected = drawn(power)
    assert expected[300, 150].sum() > expected[100, 150].sum() > expected[100, 400].sum()
    assert np.abs(drawn(10 * power.log10(), scale="db") - expected).max() <= 3
    assert np.abs(drawn(power.log(), scale="log") - expected).max() <= 3
    assert drawn(power * 0)[200, 300].max() < 10  # silence is dark


def test_a_heat_map_with_a_fixed_range_and_labels(tmp_path):
    quarter = torch.full((2, 3), 0.25)
    labels = {"x_labels": ["$\\oops{$", "\n", "x" * 1000], "y_labels": torch.arange(2)}
    with quiet(tmp_path, timeout=120) as log:
        log.heatmap("fixed", quarter, value_range=(0, 1), cmap="Blues")
        log.heatmap("labelled", quarter, value_range=(0, 1), **labels)
        log.heatmap("other", quarter, value_range=(0, 1), **labels | {"y_labels": [1, 0]})
    fixed, labelled, other = (pixels(event.path) for event in distlog.read(tmp_path).events)
    for picture, name in ((fixed, "Blues"), (labelled, "viridis")):
        assert tuple(picture[100, 250]) == colormaps[name](0.25, bytes=True)[:3]
    assert 0 < np.argwhere(labelled != other)[:, 1].max() < 60  # only left of the axis
    assert (labelled[[0, -1]] == 255).all() and (labelled[:, [0, -1]] == 255).all()  # none is cut


@pytest.mark.parametrize(
    ("call", "data", "options", "says"),
    [
        ("audio", PCM, {"sample_rate": 1, "layout": "b x"}, "must name each axis"),
        ("audio", PCM, {"sample_rate": 1, "layout": "b c t"}, "does not fit layout"),
        ("audio", PCM, {"sample_rate": 1, "layout": "t c"}, "16000 channels"),
        ("audio", CLIPS, {"sample_rate": 1, "captions": ["a"]}, "each of 4 clips"),
        ("audio", np.ones((16, 500)), {"sample_rate": 1}, "layout='b t'"),
        ("video", np.ones((2, 8, 8)), {"audio": PCM}, "both audio and sample_rate"),
        (
            "video",
            np.ones((2, 8, 8)),
            {"audio": PCM, "sample_rate": 1, "format": "gif"},
            "no sound",
        ),
        ("video", np.ones((2, 8, 8)), {"audio": CLIPS, "sample_rate": 1}, "one sound track"),
        ("spectrogram", PCM, {"scale": "mel"}, "'power', 'db' or 'log'"),
        ("heatmap", np.ones((2, 3)), {"x_labels": ["a", "b"]}, "each of 3 columns"),
        ("heatmap", np.ones((2, 3)), {"value_range": (1, 1)}, "low first"),
        ("heatmap", np.ones((2, 3)), {"cmap": "blues"}, "such as 'Blues'"),
        ("heatmap", [[torch.ones(())], [1, 2]], {}, "not a regular array"),
    ],
)
def test_a_wrong_option_raises_at_the_call(tmp_path, call, data, options, says):
    with quiet(tmp_path) as log, pytest.raises((TypeError, ValueError), match=says):
        getattr(log, call)("x", data, **options)
