import math
import sys

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import distlog
from tests.support.logs import alerts, quiet
from tests.support.pictures import pixels, sound

PCM = np.random.default_rng(0).integers(-(2**15), 2**15, size=(2, 16000), dtype=np.int16)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
@pytest.mark.parametrize(
    "waveform", [PCM, PCM.T, torch.tensor(PCM / 2**15), PCM.astype(np.int32) << 16]
)
def test_audio_round_trips(tmp_path, waveform, suffix):
    samples, rate = sound(distlog.save_audio(tmp_path / f"a.{suffix}", waveform, sample_rate=16000))
    assert rate == 16000
    np.testing.assert_array_equal(samples, PCM)


def test_audio_clips_and_refuses_batches(tmp_path):
    loud = torch.tensor([1.5, -1.5, math.nan, 0.5], dtype=torch.half)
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
            ("matplotlib", lambda: log.heatmap("x", torch.ones(2, 2))),
            ("wandb", lambda: distlog.Logger(tmp_path, sinks=["wandb"])),
            ("apprise", lambda: distlog.sinks.Notify("mailto://example.com")),
        ]:
            with pytest.raises(ImportError, match=f"pip install {package}$"):
                call()
        log.video("clip", torch.ones(2, 3, 8, 8))
    assert distlog.read(tmp_path).media("clip")[0][0].suffix == ".gif"
