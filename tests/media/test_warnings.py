"""Broken samples say so, once for each key."""

import math

import pytest
import torch

import distlog
from distlog.logger.record import intake
from tests.support.logs import quiet
from tests.support.pictures import pixels, sound

SINE = torch.sin(torch.arange(16_000) / 7)
RAMP = torch.linspace(0, 1, 10_000).view(100, 100)
HALF_NAN = RAMP.masked_fill(RAMP > 0.5, math.nan)
RATE = {"sample_rate": 16_000}
CASES = {
    "loud": ("audio", 1.4 * SINE, RATE, "49% of the samples lie outside -1 to 1"),
    "mute": ("audio", SINE * math.nan, RATE, "100% of the samples are NaN"),
    "full scale": ("audio", SINE.sign(), RATE, None),
    "stereo": ("audio", SINE.expand(2, -1), RATE, None),
    "four": ("audio", SINE.expand(4, -1), RATE, "Pass layout='b t' if they are clips"),
    "quad": ("audio", SINE.expand(4, -1), RATE | {"layout": "c t"}, None),
    "track": ("video", RAMP[None], RATE | {"audio": 1.4 * SINE}, "49% of the samples lie"),
    "black": ("images", RAMP * math.nan, {}, "100% of the values are NaN"),
    "clip": ("video", HALF_NAN[None], {"format": "gif"}, "50% of the values are NaN"),
    "signed": ("images", 2 * RAMP - 1, {}, "50% were clamped"),
    "bright": ("images", 1.4 * RAMP, {}, "28% were clamped"),
    "narrow": ("images", 3 * RAMP, {"value_range": (-1, 1)}, "were clamped; widen value_range"),
    "overshoot": ("images", 1.2 * RAMP - 0.1, {}, None),
    "latents": ("images", torch.full((4, 4, 32, 32), 0.5), {}, "Pass cmap="),
    "tiles": ("images", torch.ones(4, 4, 32, 32), {"cmap": "gray"}, None),
    "rgba": ("images", torch.ones(4, 4, 32, 32).byte(), {}, None),
    "decibels": ("spectrogram", -80 * RAMP, {}, "scale='db'"),
    "holes": ("heatmap", HALF_NAN, {}, "50% of the values are NaN"),
}


def warnings_in(memory):
    return [r.text for r in memory.records if isinstance(r, distlog.sinks.Message)]


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    memory, directory = distlog.sinks.Memory(), tmp_path_factory.mktemp("run")
    with quiet(directory, sinks=memory, timeout=120) as log:
        for key, (call, data, options, _) in CASES.items():
            getattr(log, call)(key, data, **options)
    return warnings_in(memory), distlog.read(directory)


@pytest.mark.parametrize("key", CASES)
def test_warnings(logged, key):
    says, (warnings, run) = CASES[key][-1], logged
    assert [says in text for text in warnings if f" {key!r}:" in text] == [True] * bool(says)
    assert len(run.media(key)[0]) == 1


def test_a_warning_inside_a_phase_gives_the_full_key(tmp_path):
    memory = distlog.sinks.Memory()
    with quiet(tmp_path, sinks=memory, timeout=120) as log, log.phase("val"):
        log.images("x", HALF_NAN)
    [warning] = warnings_in(memory)
    assert "'val/x'" in warning


def test_a_doubtful_shape_is_stored_as_before(logged):
    _, run = logged
    assert sound(run.media("four")[0][0])[0].shape == (4, 16_000)
    assert pixels(run.media("latents")[0][0])[0, 0].tolist() == [128] * 4


def test_once_for_each_key_whatever_the_share_and_however_seldom(tmp_path, monkeypatch):
    monkeypatch.setattr(intake.Intake, "is_new", lambda *_: True)
    memory = distlog.sinks.Memory()
    with quiet(tmp_path, sinks=memory) as log:
        for gain in (2, 3, 4):
            for key in "ab":
                log.audio(key, gain * SINE, **RATE)
    assert [text[:14] for text in warnings_in(memory)] == ["audio 'a': 67%", "audio 'b': 67%"]
