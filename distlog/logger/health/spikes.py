"""Telling a spike in a loss from its ordinary noise.

The usual level is the median of the last five windows' means. A window is a spike if its highest
value, as a ratio to that level, is 1.7 times the record of about the last three quarters of the
run, and more again the wider those top values are spread, as in a heavy tail or a young run. It
must also clear that time's highest mean, so a loss that returns to where it just was is no spike.
"""

import bisect
import math
from collections import deque
from typing import NamedTuple

_LEVEL_WINDOWS = 5
_LAG_WINDOWS = 8
_FEWEST_WINDOWS, _FEWEST_SAMPLES = 3, 20  # before the first verdict
_RISES = 32  # how many of the largest describe the tail
_MARGIN, _PEAK_MARGIN = 1.7, 1.5
_NEGLIGIBLE = 1e-3  # of the largest level so far
_CALM_WINDOWS = 3  # in a row, to end an episode
_LASTING_WINDOWS = 20  # an episode as long as this is the new normal


class _Window(NamedTuple):
    level: float
    rise: float  # of its highest value above the level
    mean: float
    samples: int


class _History:
    """The largest rises and the highest mean. Its memory grows with the run, and its size does not.

    A block ends when the counts of windows and samples have both doubled. The last three count.
    """

    def __init__(self) -> None:
        self.windows = self.samples = 0
        self._block_began = 0, 0
        self.rises: list[float] = []  # ascending
        self._block_rises: deque[list[float]] = deque(maxlen=3)
        self.peaks: deque[float] = deque(maxlen=3)

    def add(self, window: _Window) -> None:
        _, rise, mean, samples = window
        windows_then, samples_then = self._block_began
        if self.windows >= 2 * windows_then and self.samples >= 2 * samples_then:
            self._block_began = self.windows, self.samples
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
        # Learning lags, so that a spike which builds up over some windows does not hide itself.
        self._unlearnt: deque[_Window] = deque()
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
        usual = min(level, self._unlearnt[0].level) if self._unlearnt else level
        limit = self._largest_ordinary_rise(usual, samples)
        if highest - usual > limit:
            self._calm_below = usual + max(self._history.rises[-1], limit / 4)
            self._episode_windows = self._calm_windows = 0
            self._unlearnt.clear()
            self._means = deque([usual] * _LEVEL_WINDOWS, maxlen=_LEVEL_WINDOWS)
            return usual
        # The first window's spread is mostly the early decay, which says nothing about noise.
        rise = max(highest - level, 0.0) if means else 0.0
        self._unlearnt.append(_Window(level, rise, mean, samples))
        if len(self._unlearnt) > min(self._history.windows // 8, _LAG_WINDOWS):
            self._history.add(self._unlearnt.popleft())
        self._means.append(mean)
        self._smallest_scale = max(self._smallest_scale, _NEGLIGIBLE * abs(level))
        return None

    def _largest_ordinary_rise(self, level: float, samples: int) -> float:
        history = self._history
        if history.windows < _FEWEST_WINDOWS or history.samples < _FEWEST_SAMPLES:
            return math.inf
        common, largest = history.rises[0], history.rises[-1]
        # Rises are judged as ratios to the level, or to the noise where the level is near zero.
        scale = max(abs(level), 2 * common, self._smallest_scale)
        if not scale:
            return math.inf
        # Up to three rises are left out of the spread, so that one bump is not taken for a tail.
        # The powers come from simulating light and heavy tails.
        skipped = len(history.rises) // 10
        spread = (scale + history.rises[-1 - skipped]) / (scale + common)
        tail = math.pow(min(spread, 1e6), 3 + 0.7 * skipped)
        # A window that is longer than the run so far has more chances of a high value.
        largest *= math.sqrt(max(samples / history.samples, 1))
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
