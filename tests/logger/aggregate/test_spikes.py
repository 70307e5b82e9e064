"""Seeded series of losses. Each array has a row for each window, and a value for each sample."""

import math
import pickle

import numpy as np
import pytest

from distlog.logger.health.spikes import SpikeDetector


def alarms(windows, detector=None):
    """The usual level, by the index of each window that began an episode."""
    see = (detector or SpikeDetector()).see
    levels = (see(sum(window) / len(window), max(window), len(window)) for window in windows)
    return {index: level for index, level in enumerate(levels) if level is not None}


def split(values, length):
    return np.reshape(values, (-1, length)).tolist()


def noise(count, level=2.0, spread=0.1, seed=0):
    return np.random.default_rng(seed).normal(level, spread, count)


@pytest.mark.parametrize("spread", [0, 0.05, 0.25])
@pytest.mark.parametrize("decay", [0, 9])
@pytest.mark.parametrize(("length", "before"), [(10, 3), (10, 5), (1, 36), (4096, 5), (20, 300)])
def test_one_twenty_among_twos_is_caught(spread, decay, length, before):
    for seed in range(5):
        count = length * (before + 1)
        values = noise(count, 2, spread, seed) + decay * np.exp(-np.arange(count) / 5)
        values[-1] = 20
        assert alarms(split(values, length)) == {before: pytest.approx(2, abs=0.9)}


@pytest.mark.parametrize("shape", [[3], [1.4, 2, 3, 2, 1.5], np.linspace(1.2, 3, 8)])
@pytest.mark.parametrize(("ranks", "every"), [(1, 1), (8, 1), (8, 10), (64, 100)])
def test_a_threefold_spike_in_a_language_models_loss_is_caught(shape, ranks, every):
    curve = 2.5 + 8.5 / (1 + np.arange(2000) / 20) ** 0.7
    curve[1500 : 1500 + len(shape)] *= shape
    values = curve[:, None] * noise((2000, ranks), 1, 0.03)
    [(window, level)] = alarms(split(values, ranks * every)).items()
    assert 1500 <= window * every < 1510 and level == pytest.approx(2.9, abs=0.2)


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
}


@pytest.mark.parametrize("kind", QUIET)
def test_ordinary_noise_gives_no_alarm(kind):
    rng = np.random.default_rng(0)
    uneven = [2**power for power in range(9)] + [1, 500, 3, 500, 500] * 10
    for lengths in ([1] * 10_000, [10] * 3_000, uneven):
        values = QUIET[kind](rng, np.linspace(0, 1, sum(lengths)))
        assert alarms(part.tolist() for part in np.split(values, np.cumsum(lengths)[:-1])) == {}


@pytest.mark.parametrize("level", [2, -2, 0, 1e-6])
def test_each_episode_gives_one_alarm(level):
    size = abs(level) or 1
    values = noise(1400, level, size / 20)
    values[1100:1106] += size * np.array([9, 7, 0, 9, 3, 1])
    values[[1115, 1300]] += size * 9
    assert list(alarms(split(values, 1))) == [1100, 1115, 1300]


def test_a_bump_too_small_for_an_alarm_does_not_hide_a_spike():
    values = noise(400, 3)
    values[[300, 350]] = 4.8, 12
    assert list(alarms(split(values, 1))) == [350]


def test_a_lasting_change_is_learnt():
    values = np.concatenate([noise(1000), noise(2000, 20)])
    values[2000] = 200
    assert alarms(split(values, 10)) == pytest.approx({100: 2, 200: 20}, rel=0.05)


def test_a_rank_that_stays_high_gives_one_alarm():
    values = noise((500, 64))
    values[100:, 5] += 18
    assert list(alarms(values.tolist())) == [100]


def test_non_finite_windows_are_ignored():
    twos = [[2.0] * 10] * 3
    assert alarms([[math.nan], *twos, [math.inf], [-math.inf, 2], [20.0]]) == {6: 2}


def test_a_loss_that_has_only_been_zero_has_no_scale_to_judge_by():
    assert alarms([[0.0]] * 100 + [[1e-9]]) == {}


def test_extreme_values_do_not_raise():
    values = np.random.default_rng(0).choice([0, 5e-324, 1, 1.7e308, -1.7e308], 2000)
    assert all(map(math.isfinite, alarms(split(values, 1)).values()))


def test_memory_is_bounded():
    detector = SpikeDetector()
    alarms(split(noise(20_000), 1), detector)
    assert len(pickle.dumps(detector)) < 3000
