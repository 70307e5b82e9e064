"""What each attempt wrote, and which of it a later attempt hides."""

import math
from collections.abc import Sequence

import numpy as np

from distlog.reading.columns import Columns, Ints, Mask, Series
from distlog.run.manifest import Attempt


class History:
    """`last_events` has the time of each attempt's last event."""

    def __init__(
        self, columns: Columns, attempts: Sequence[Attempt], last_events: dict[int, float]
    ) -> None:
        self.columns, self.attempts, self._last_events = columns, attempts, last_events
        self.heads = columns.heads
        self.trained = [attempt for attempt in attempts if len(self.trained_steps(attempt))]
        self.visible: Mask = np.ones(len(self.heads.steps), bool)
        for attempt in self.trained:
            earlier = self.heads.attempts < attempt.attempt
            self.visible &= ~earlier | (self.heads.steps <= (attempt.start_step or -1))

    def limit(self, attempt: int) -> float:
        """The last of an attempt's steps that no later attempt has trained again."""
        later = (other.start_step or -1 for other in self.trained if other.attempt > attempt)
        return min(later, default=math.inf)

    def lines_of(self, attempt: Attempt) -> Mask:
        lines: Mask = self.heads.attempts == attempt.attempt
        return lines

    def trained_steps(self, attempt: Attempt) -> Ints:
        """The steps of the attempt's training rows beyond its start, in order, hidden ones too."""
        steps = self.heads.steps[self.lines_of(attempt) & (self.heads.phases == 0)]
        steps = np.sort(steps[steps > attempt.start_step])
        return np.compress(np.diff(steps, prepend=attempt.start_step) != 0, steps)

    def reached(self, attempt: Attempt) -> int:
        return int(self.trained_steps(attempt).max(initial=attempt.start_step))

    def end(self, attempt: Attempt) -> float:
        """When the attempt ended. A killed or live one ends at its last line."""
        if attempt.ended is not None:
            return max(attempt.ended, attempt.started)
        last_row = float(self.heads.times[self.lines_of(attempt)].max(initial=attempt.started))
        return max(last_row, self._last_events.get(attempt.attempt, 0))

    def series(self, key: str) -> Series:
        return self.columns.series(key, self.visible)
