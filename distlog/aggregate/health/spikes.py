"""Telling a spike in a loss from its ordinary noise.

A window's rise is its highest value less the usual level, the median of the last five means. It is
a spike if it is far beyond the largest rise in the last three quarters of the run: the further
that rise stands from the next ones, as in a heavy tail, the further a spike has to be. It must also
clear the highest mean of that time, so that a loss which returns to where it just was is no spike.
"""

import bisect
import math
from collections import deque

_LEVEL_WINDOWS = 5
_FEWEST_WINDOWS, _FEWEST_SAMPLES = 3, 20  # before the first verdict
_RISES = 32  # how many of the largest describe the tail
_MARGIN, _TAIL_POWER, _PEAK_MARGIN = 1.8, 3.0, 1.5
_NEGLIGIBLE = 1e-3  # of the largest level so far
_CALM_WINDOWS = 3  # in a row, to end an episode
_LASTING_WINDOWS = 20  # an episode as long as this is the new normal


class _History:
    """The largest rises and the highest mean. Its memory grows with the run, and its size does not.

    A block ends whenever the count of samples has doubled, and the last three blocks count.
    """

    def __init__(self) -> None:
        self.windows = self.samples = self._block_end = 0
        self.rises: list[float] = []  # ascending
        self._block_rises: deque[list[float]] = deque(maxlen=3)
        self.peaks: deque[float] = deque(maxlen=3)

    def add(self, rise: float, mean: float, samples: int) -> None:
        if self.samples >= self._block_end:
            self._block_end = 2 * self.samples
            self._block_rises.append([])
            self.peaks.append(mean)
            self.rises = sorted(one for block in self._block_rises for one in block)[-_RISES:]
        self.windows += 1
        self.samples += samples
        self.peaks[-1] = max(self.peaks[-1], mean)
        for rises in (self.rises, self._block_rises[-1]):
            if len(rises) < _RISES or rise > rises[0]:
                bisect.insort(rises, rise)
                del rises[:-_RISES]


class SpikeDetector:
    """For one key. A call takes a few microseconds."""

    def __init__(self) -> None:
        self._means: deque[float] = deque(maxlen=_LEVEL_WINDOWS)
        self._history = _History()
        self._smallest_scale = 0.0
        self._calm_below: float | None = None  # None outside an episode
        self._episode_windows = self._calm_windows = 0

    def see(self, mean: float, highest: float, samples: int) -> float | None:
        """The usual level if this window begins an episode, else None.

        `highest` is the highest of the window's `samples` values, one for each rank and step.
        """
        if not (math.isfinite(mean) and math.isfinite(highest) and samples > 0):
            return None
        if self._calm_below is not None:
            self._follow_episode(highest <= self._calm_below)
            return None
        means = sorted(self._means)
        level = means[(len(means) - 1) // 2] if means else mean
        limit = self._largest_ordinary_rise(level)
        if highest - level > limit:
            self._calm_below = level + max(self._history.rises[-1], limit / 4)
            self._episode_windows = self._calm_windows = 0
            return level
        # The first window's spread is mostly the early decay, which says nothing about noise.
        self._history.add(max(highest - level, 0.0) if means else 0.0, mean, samples)
        self._means.append(mean)
        self._smallest_scale = max(self._smallest_scale, _NEGLIGIBLE * abs(level))
        return None

    def _largest_ordinary_rise(self, level: float) -> float:
        history = self._history
        if history.windows < _FEWEST_WINDOWS or history.samples < _FEWEST_SAMPLES:
            return math.inf
        common, largest = history.rises[0], history.rises[-1]
        # Rises are judged as ratios to the level, or to the noise where the level is near zero.
        scale = max(abs(level), 2 * common, self._smallest_scale)
        if not scale:
            return math.inf
        tail = math.pow(min((scale + largest) / (scale + common), 1e6), _TAIL_POWER)
        beyond_noise = _MARGIN * tail * (scale + largest) - scale
        return max(beyond_noise, _PEAK_MARGIN * (max(history.peaks) - level))

    def _follow_episode(self, is_calm: bool) -> None:
        """Nothing is learnt from an episode, so that it cannot hide the next one."""
        self._episode_windows += 1
        self._calm_windows = self._calm_windows + 1 if is_calm else 0
        if self._calm_windows >= _CALM_WINDOWS:
            self._calm_below = None
        elif self._episode_windows >= _LASTING_WINDOWS and not is_calm:
            self._calm_below, self._history = None, _History()
            self._means.clear()
