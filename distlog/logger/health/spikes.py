"""Telling a spike or a divergence in a loss from its ordinary noise.

A loss has spiked if one step's value, or the mean of some twenty, rises far beyond the rises that
the run has shown before. It must also go well past where the loss has lately been.

>>> detector = SpikeDetector()
>>> for step, loss in enumerate([2.0, 2.1] * 50 + [20.0], 1):
...     found = detector.see(Window(step, steps=1, mean=loss, highest=loss, highest_step=step))
>>> found.is_lasting, found.value, round(found.usual)
(False, 20.0, 2)
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# The margins come from simulating light and heavy tails, GANs, RL and warm-ups.
_STEP_TIMES_LEVEL = 1.7  # in a run with no noise
_STEP_JITTERS = 2.5
_MEAN_SHARE_OF_LEVEL = 0.3
_MEAN_SWINGS = 5
_MEAN_JITTERS = 3
_MATURE_STEPS = 25_000  # a younger run needs more jitters, up to five times as many
_TIMES_FALL = 1.5  # so that a loss which goes back to where it lately was has not spiked
_NEGLIGIBLE = 1e-3  # of the largest level so far

_BLOCK_STEPS = 20  # in a mean, and before the first verdict on a step
_FEWEST_STEPS = 100  # before the first verdict on a mean
_GROWTH = 1.2  # of the run during one stretch
_CALM_WINDOWS = 3  # in a row, to end an episode
_LEVEL_WINDOWS = 10  # without a new high, before a higher level is the new normal


class Window(NamedTuple):
    """One key over `steps` steps up to `step`, on all ranks.

    `highest` is of one rank's mean over one step, and `jitter` the mean distance from one such
    mean to that rank's next. One step alone has none.
    """

    step: int
    steps: int
    mean: float
    highest: float
    highest_step: int
    jitter: float = 0.0


class Spike(NamedTuple):
    """`value` is one step's, or a mean that has been rising `since` that step."""

    value: float
    usual: float
    since: int | None = None

    @property
    def is_lasting(self) -> bool:
        return self.since is not None


@dataclass(slots=True)
class _Block:
    """Neighbouring windows, so that the rule does not depend on how long a window is."""

    steps: int = 0
    mean: float = 0.0
    jitter: float = 0.0
    rise: float = 0.0  # of its highest value above the usual level

    def add(self, steps: int, mean: float, jitter: float, rise: float) -> None:
        self.steps += steps
        share = steps / self.steps
        self.mean = self.mean * (1 - share) + mean * share
        self.jitter = self.jitter * (1 - share) + jitter * share
        self.rise = max(self.rise, rise)


@dataclass(slots=True)
class _Stretch:
    """Neighbouring blocks. Stretches grow with the run, so a dozen cover any length."""

    start: int  # the steps before it
    end: int = 0
    lowest: float = math.inf  # of its blocks' means
    highest: float = -math.inf
    jitter: float = 0.0  # summed over its steps
    rises: list[float] = field(default_factory=list)  # its blocks' two largest

    def add(self, block: _Block, end: int) -> None:
        self.end = end
        self.lowest = min(self.lowest, block.mean)
        self.highest = max(self.highest, block.mean)
        self.jitter += block.jitter * block.steps
        self.rises = sorted([*self.rises, block.rise])[-2:]


class _Past:
    """What is ordinary for one key, from the last seven eighths of its steps."""

    def __init__(self) -> None:
        self.steps = 0
        self.means: deque[float] = deque(maxlen=3)  # of the latest blocks
        self.lowest = math.inf  # of the blocks' means
        self._stretches: deque[_Stretch] = deque()
        self._peak = -math.inf  # the highest of the blocks' means lately
        self._jitter = 0.0
        self._step_rise = 0.0  # the furthest that a step rises by chance
        self._smallest_scale = 0.0

    def add(self, block: _Block) -> None:
        stretches = self._stretches
        if not stretches or self.steps >= _GROWTH * stretches[-1].start:
            stretches.append(_Stretch(self.steps))
        self.steps += block.steps
        stretches[-1].add(block, self.steps)
        while stretches[0].end <= self.steps / 8:
            stretches.popleft()
        self.means.append(block.mean)
        self.lowest = min(one.lowest for one in stretches)
        self._peak = max(one.highest for one in self._lately())
        # The first stretch's jitter is mostly the early decay.
        self._jitter = _jitter([one for one in stretches if one.start] or stretches)
        # The largest is left out, so that one bump does not hide the spike that follows it.
        rises = sorted([rise for one in stretches for rise in one.rises])[-2:]
        self._step_rise = max(rises[0], 0.0)
        self._smallest_scale = max(self._smallest_scale, _NEGLIGIBLE * abs(block.mean))

    def step_limit(self, level: float) -> float:
        """The furthest that one step may rise above `level`."""
        # Rises are ratios to the level, or to the noise where the level is near zero.
        scale = max(abs(level), 2 * self._jitter, self._smallest_scale)
        if self.steps < _BLOCK_STEPS or not 0 < scale < math.inf:
            return math.inf
        # A young run has few rises to go by, so its jitter stands in for them.
        by_chance = max(1 + self._step_rise / scale, math.exp(_STEP_JITTERS * self._jitter / scale))
        # The cube leaves a quiet loss a narrow margin, and a heavy tail a very wide one.
        ratio = min(by_chance, 1e6) ** 3
        return max(scale * (_STEP_TIMES_LEVEL * ratio - 1), _TIMES_FALL * (self._peak - level))

    def mean_limit(self, block: _Block) -> float:
        """The furthest that this block's mean may rise above the lowest.

        Only the first half of the run says which rises are ordinary, so a slow climb cannot hide
        itself. A loss that has climbed from the start, as in a warm-up, climbed in that half too.
        """
        steps = self.steps + block.steps
        earlier = [one for one in self._stretches if one.end <= steps / 2]
        scale = max(abs(self.lowest), self._smallest_scale)
        if steps < _FEWEST_STEPS or len(earlier) < 2 or not scale:
            return math.inf
        swing = _furthest_rise(earlier)
        if self.lowest < 0:  # as in RL, where a loss has no floor, and wanders down as well as up
            swing = 2 * max(swing, _furthest_fall(earlier))
        swing *= steps / 2 / earlier[-1].end  # long windows can leave less than a half
        # A young run has not yet shown how far it wanders.
        jitters = _MEAN_JITTERS * min(max(math.sqrt(_MATURE_STEPS / steps), 1), 5)
        return max(
            _MEAN_SHARE_OF_LEVEL * scale,
            _MEAN_SWINGS * swing,
            _MEAN_JITTERS * max(block.jitter, _jitter([self._stretches[-1]])),
            jitters * _jitter(earlier),
            _TIMES_FALL * _furthest_fall(self._lately()),
        )

    def _lately(self) -> list[_Stretch]:
        return [one for one in self._stretches if one.end > self.steps / 4]


def _jitter(stretches: Sequence[_Stretch]) -> float:
    return sum(one.jitter for one in stretches) / (stretches[-1].end - stretches[0].start)


def _furthest_rise(stretches: Sequence[_Stretch]) -> float:
    lowest = math.inf
    furthest = 0.0
    for one in stretches:
        furthest = max(furthest, one.highest - lowest)
        lowest = min(lowest, one.lowest)
    return furthest


def _furthest_fall(stretches: Sequence[_Stretch]) -> float:
    return _furthest_rise(stretches[::-1])


@dataclass(slots=True)
class _OpenSpike:
    spike: Spike
    limit: float  # the rise that began it
    top: float  # the furthest rise so far
    steps: int = 0
    top_steps: int = 0  # the steps that it took to reach the top
    level_windows: int = 0  # since then
    calm_windows: int = 0  # in a row

    def rise(self, window: Window) -> float:
        return (window.mean if self.spike.is_lasting else window.highest) - self.spike.usual


class SpikeDetector:
    """For one key. Its memory does not grow with the run."""

    def __init__(self) -> None:
        self._past = _Past()
        self._block = _Block()
        self._episode: _OpenSpike | None = None
        self._last_highest: float | None = None
        self._last_low_step = 0  # where the mean was last near its lowest

    def see(self, window: Window) -> Spike | None:
        """The spike, if this window begins an episode."""
        if not (math.isfinite(window.mean + window.highest + window.jitter) and window.steps > 0):
            return None
        if episode := self._episode:
            # After a calm window, a far larger spike is news.
            if not (episode.calm_windows and episode.rise(window) > 2 * episode.top):
                self._follow(episode, window)
                return None
            self._episode = None
        past = self._past
        level = statistics.median_low([*past.means, window.mean])
        rise = window.highest - level
        # A window that is longer than the run so far has more room to drift.
        limit = past.step_limit(level) * max(window.steps / (past.steps or 1), 1)
        if rise > limit:
            return self._begin(Spike(window.highest, level), limit)

        jitter = window.jitter
        if window.steps == 1 and self._last_highest is not None:
            jitter = abs(window.highest - self._last_highest)
        self._last_highest = window.highest
        # A first window that peaks early shows the decay, which says nothing about noise.
        is_decay = not past.steps and window.step - window.highest_step >= window.steps / 2
        self._block.add(window.steps, window.mean, jitter, 0.0 if is_decay else rise)
        if self._block.steps >= min(_BLOCK_STEPS, past.steps / 8):
            return self._close_block(window.step)
        return None

    def _close_block(self, step: int) -> Spike | None:
        past = self._past
        block = self._block
        limit = past.mean_limit(block)
        rise = block.mean - past.lowest
        if rise > limit:
            return self._begin(Spike(block.mean, past.lowest, self._last_low_step + 1), limit)
        if rise <= (limit if limit < math.inf else abs(past.lowest)) / 10:
            self._last_low_step = step
        past.add(block)
        self._block = _Block()
        return None

    def _begin(self, spike: Spike, limit: float) -> Spike:
        self._episode = _OpenSpike(spike, limit, top=spike.value - spike.usual)
        self._block = _Block()
        return spike

    def _follow(self, episode: _OpenSpike, window: Window) -> None:
        """Nothing is learnt from an episode, so that it cannot hide the next one."""
        rise = episode.rise(window)
        is_calm = rise <= episode.limit / 2
        episode.calm_windows = episode.calm_windows + 1 if is_calm else 0
        episode.steps += window.steps
        episode.level_windows += 1
        if rise > 1.1 * episode.top:
            episode.top = rise
            episode.top_steps = episode.steps
            episode.level_windows = 0
        self._last_low_step = window.step
        has_levelled = episode.steps >= 2 * episode.top_steps + _FEWEST_STEPS
        if episode.calm_windows >= _CALM_WINDOWS:
            self._episode = None
        elif has_levelled and episode.level_windows >= _LEVEL_WINDOWS and not is_calm:
            self._episode = None
            self._past = _Past()
