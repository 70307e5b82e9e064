"""Seeded series of losses, with a value for each step, or for each step and rank."""

import math
import pickle

import numpy as np
import pytest

import distlog
from distlog.logger.health.spikes import SpikeDetector, Window
from distlog.view.findings import Findings


def alarms(values, every, detector=None):
    """Each spike, by its window's last step. `every` is one length, or each window's."""
    values = np.reshape(values, (len(values), -1))
    ends = np.arange(every, len(values) + 1, every) if np.isscalar(every) else np.cumsum(every)
    starts = np.append(0, ends[:-1])
    with np.errstate(all="ignore"):
        moves = abs(np.diff(values, axis=0, prepend=0)).mean(1)
        moves[starts] = 0
        means = np.add.reduceat(values.mean(1), starts) / (ends - starts)
        jitters = np.add.reduceat(moves, starts) / np.maximum(ends - starts - 1, 1)
    tops = values.max(1)
    top_steps = starts + [part.argmax() + 1 for part in np.split(tops, starts[1:])]
    columns = ends, ends - starts, means, tops[top_steps - 1], top_steps, jitters
    windows = map(Window, *(column.tolist() for column in columns))
    see = (detector or SpikeDetector()).see
    return {window.step: spike for window in windows if (spike := see(window))}


def noise(count, level=2.0, spread=0.1, seed=0):
    return np.random.default_rng(seed).normal(level, spread, count)


def language_model(steps):
    return 2.5 + 8.5 / (1 + np.arange(steps) / 20) ** 0.7


@pytest.mark.parametrize("spread", [0, 0.05, 0.25])
@pytest.mark.parametrize("decay", [0, 9])
@pytest.mark.parametrize(("length", "before"), [(10, 3), (10, 5), (1, 36), (4096, 5), (20, 300)])
def test_one_twenty_among_twos_is_caught(spread, decay, length, before):
    for seed in range(5):
        count = length * (before + 1)
        values = noise(count, 2, spread, seed) + decay * np.exp(-np.arange(count) / 5)
        values[-1] = 20
        assert alarms(values, length) == {count: (20, pytest.approx(2, abs=0.9), None)}


@pytest.mark.parametrize("shape", [[3], [1.4, 2, 3, 2, 1.5], np.linspace(1.2, 3, 8)])
@pytest.mark.parametrize(("ranks", "every"), [(1, 1), (8, 1), (8, 10), (64, 100)])
def test_a_threefold_spike_in_a_language_models_loss_is_caught(shape, ranks, every):
    curve = language_model(2000)
    curve[1500 : 1500 + len(shape)] *= shape
    [(step, spike)] = alarms(curve[:, None] * noise((2000, ranks), 1, 0.03), every).items()
    assert 1500 < step < 1510 + every and spike.usual == pytest.approx(2.9, abs=0.2)


CLIMB = np.linspace(2.5, 10, 1500)
LASTING = {  # the curve, its noise, and the step after which it rises
    "for 100 steps": (np.repeat([2, 3.3, 2], [520, 100, 380]), 0.01, 520),
    "in a young run": (np.repeat([2, 3.3, 2], [100, 100, 300]), 0.01, 100),
    "while it falls": (
        language_model(2500) * np.repeat([1, 1.65, 1], [1510, 100, 890]),
        0.01,
        1510,
    ),
    "below zero": (np.repeat([-3, -1.5], [500, 500]), 0.01, 500),
    "a climb": (np.append([2.5] * 200, CLIMB), 0.01, 200),
    "a noisy climb": (np.append([2.5] * 500, CLIMB), 0.1, 500),
    "a climb after a fall": (np.append(language_model(1000), CLIMB + 0.5), 0.02, 1000),
    "without end": (np.append([2] * 300, np.geomspace(2, 1e12, 3000)), 0.05, 300),
}


@pytest.mark.parametrize("every", [1, 10, 50])
@pytest.mark.parametrize("kind", LASTING)
def test_a_lasting_rise_gives_one_alarm_that_says_when_it_began(kind, every):
    curve, spread, began = LASTING[kind]
    [(step, spike)] = alarms(curve * noise(len(curve), 1, spread), every).items()
    assert began - 20 < spike.since <= min(step, began + 120)
    assert spike.usual == pytest.approx(curve[began - 1], rel=0.15)


@pytest.mark.parametrize("every", [1, 10, 50])
@pytest.mark.parametrize(("spread", "decay"), [(0.02, 0), (0.1, 0), (0.05, 1)])
def test_in_a_young_run_a_bump_gives_no_alarm_and_hides_no_spike(spread, decay, every):
    values = noise(300, 2, spread) + decay * np.exp(-np.arange(300) / 30)
    values[[66, 86]] = 3.2, 11.5
    assert [spike.value for spike in alarms(values, every).values()] == [11.5]


@pytest.mark.parametrize(
    ("key", "curve", "step", "since", "diverges"),
    [
        ("loss", LASTING["for 100 steps"][0], 550, 501, False),
        ("train_loss", LASTING["a climb"][0], 400, 201, True),
        ("train/loss", np.repeat([2, 20, 2], [311, 1, 88]), 312, None, False),
        ("loss", np.repeat([2, 3.2, 2, 11.5, 2], [66, 1, 19, 1, 113]), 87, None, False),
    ],
)
def test_a_logger_with_its_defaults_gives_one_alert(tmp_path, key, curve, step, since, diverges):
    with distlog.Logger(tmp_path, sinks=()) as log:
        for value in curve * noise(len(curve), 1, 0.01):
            log.scalar(key, value)
            log.step()
    found = Findings(distlog.read(tmp_path))
    [alert] = found.run.alerts
    assert (alert.kind, alert.key, alert.step, alert.since) == ("spike", key, step, since)
    assert (found.divergence and found.divergence.step) == (since if diverges else None)


def wander(rng, t, memory):
    """Noise of unit size that forgets a share of 1 - `memory` at each step."""
    kernel = memory ** np.arange(600) * math.sqrt(1 - memory**2)
    return np.convolve(rng.normal(0, 1, len(t) + 599), kernel, "valid")


QUIET = {
    "gaussian": lambda rng, t: rng.normal(2, 0.3, t.shape),
    "around zero": lambda rng, t: rng.normal(0, 1, t.shape),
    "through zero": lambda rng, t: rng.normal(3 - 6 * t, 0.05),
    "log-normal": lambda rng, t: rng.lognormal(0, 1, t.shape),
    "student": lambda rng, t: 2 + 0.2 * rng.standard_t(3, t.shape),
    "pareto": lambda rng, t: 1 + rng.pareto(2, t.shape),
    "decaying to zero": lambda rng, t: np.exp(-800 * t) * rng.lognormal(0, 0.5, t.shape),
    "rising": lambda rng, t: (1 + 9 * t) * rng.normal(1, 0.05, t.shape),
    "sawtooth": lambda rng, t: rng.normal(3 - 2 * (10 * t % 1), 0.05),
    "diffusion": lambda rng, t: np.exp(-8 * rng.random(t.shape)) * rng.lognormal(0, 0.2, t.shape),
    "a GAN that swings": lambda rng, t: rng.normal(1.2 + 0.4 * np.sin(t * len(t) / 300), 0.1),
    "a GAN that wanders": lambda rng, t: rng.normal(1.4 + 0.2 * wander(rng, t, 0.99), 0.05),
    "a generator that falls behind": lambda rng, t: (
        (0.7 + 2 * t) * rng.lognormal(0.25 * wander(rng, t, 0.98), 0.2)
    ),
    "a policy": lambda rng, t: (
        0.02 * wander(rng, t, 0.95) + 0.01 * (1 + 3 * t) * rng.standard_t(4, t.shape)
    ),
    "a critic": lambda rng, t: (
        (1 + 30 * np.sin(3 * t)) * rng.lognormal(0.3 * wander(rng, t, 0.97), 0.4)
    ),
    "a warm-up": lambda rng, t: (
        np.interp(t, [0, 0.03, 0.1, 1], [10.8, 11.8, 4, 2.5]) * rng.normal(1, 0.01, t.shape)
    ),
    "a weight's warm-up": lambda rng, t: (
        np.interp(t, [0, 0.1, 1], [1, 3, 2]) * rng.normal(1, 0.01, t.shape)
    ),
}


@pytest.mark.parametrize("kind", QUIET)
def test_a_healthy_loss_gives_no_alarm(kind):
    rng = np.random.default_rng(0)
    uneven = [2**power for power in range(9)] + [1, 500, 3, 500, 500] * 10
    for lengths in ([1] * 10_000, [10] * 3_000, uneven, [50] * 100):
        assert alarms(QUIET[kind](rng, np.linspace(0, 1, sum(lengths))), lengths) == {}


@pytest.mark.parametrize("first", [0, 1, 100])
def test_a_loss_that_climbs_steadily_from_the_start_gives_no_alarm(first):
    for every in (1, 2, 3, 5, 7, 10, 20, 50, 100, 500):
        assert alarms(first + np.arange(2000.0), every) == {}
    assert alarms(first + np.arange(1000.0), [50, 13, 37, 50, 1, 49, 800]) == {}


@pytest.mark.parametrize("level", [2, -2, 0, 1e-6])
def test_each_episode_gives_one_alarm(level):
    size = abs(level) or 1
    values = noise(1400, level, size / 20)
    values[1100:1106] += size * np.array([9, 7, 0, 9, 3, 1])
    values[[1115, 1300]] += size * 9
    assert list(alarms(values, 1)) == [1101, 1116, 1301]


def test_a_small_spike_does_not_hide_a_large_one():
    values = noise(400, 1, 0.02)
    values[[305, 325]] = 3.2, 11.5
    assert list(alarms(values, 10)) == [310, 330]


def test_a_lasting_change_is_learnt():
    values = np.concatenate([noise(1000), noise(2000, 20)])
    values[2000] = 200
    usual = {step: spike.usual for step, spike in alarms(values, 10).items()}
    assert usual == pytest.approx({1010: 2, 2010: 20}, rel=0.05)


def test_a_rank_that_stays_high_gives_one_alarm():
    values = noise((500, 64))
    values[100:, 5] += 18
    assert list(alarms(values, 1)) == [101]


def test_non_finite_windows_are_ignored():
    values = [math.nan, *[2.0] * 30, math.inf, -math.inf, 2, 20]
    assert alarms(values, [1, 10, 10, 10, 1, 2, 1]) == {35: (20, 2, None)}


def test_a_loss_that_has_only_been_zero_has_no_scale_to_judge_by():
    assert alarms([0.0] * 200 + [1e-9] * 20, 1) == {}


def test_extreme_values_do_not_raise():
    values = np.random.default_rng(0).choice([0, 5e-324, 1, 1.7e308, -1.7e308], 2000)
    assert all(math.isfinite(spike.usual) for spike in alarms(values, 1).values())


def test_memory_is_bounded():
    detector = SpikeDetector()
    alarms(noise(20_000), 1, detector)
    assert len(pickle.dumps(detector)) < 3000
