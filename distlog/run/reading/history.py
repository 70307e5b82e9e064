"""What each attempt wrote, and which of it a later attempt hides."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from distlog.run.codec import Event
from distlog.run.keys import natural_key
from distlog.run.manifest import Attempt
from distlog.run.reading.columns import Columns, Ints, Mask, Series
from distlog.run.reading.ranks import RankFile, RankRow
from distlog.run.records import Alert, Histogram, Media, Table, Text


class History:
    """All that was read, as distlog's own commands use it. Each event comes with its attempt."""

    def __init__(
        self,
        columns: Columns,
        attempts: Sequence[Attempt],
        events: Sequence[tuple[int, Event]] = (),
        rank_file: RankFile | None = None,
    ) -> None:
        self.columns, self.attempts, self._events = columns, attempts, events
        self._rank_file = rank_file
        self.heads = columns.heads
        self.trained = [attempt for attempt in attempts if len(self.trained_steps(attempt))]
        self.visible: Mask = np.ones(len(self.heads.steps), bool)
        for attempt in self.trained:
            earlier = self.heads.attempts < attempt.attempt
            self.visible &= ~earlier | (self.heads.steps <= (attempt.start_step or -1))
        keys = (key for key in columns.names() if columns.is_in(key, self.visible))
        self.keys = dict.fromkeys(sorted(keys, key=natural_key))  # of rows only; an ordered set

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

    def steps_text(self, attempt: Attempt) -> str:
        if attempt not in self.trained:
            return f"no training rows after step {attempt.start_step:,}"
        return f"steps {attempt.start_step:,} to {self.reached(attempt):,}"

    def end(self, attempt: Attempt) -> float:
        """When the attempt ended. A killed or live one ends at its last line."""
        if attempt.ended is not None:
            return max(attempt.ended, attempt.started)
        last_row = float(self.heads.times[self.lines_of(attempt)].max(initial=attempt.started))
        return max([last_row, *(event.time for event in self._events_of(attempt))])

    def alerts_of(self, attempt: Attempt) -> list[Alert]:
        return [event for event in self._events_of(attempt) if isinstance(event, Alert)]

    def _events_of(self, attempt: Attempt) -> Iterator[Event]:
        return (event for number, event in self._events if number == attempt.attempt)

    def series(self, key: str) -> Series:
        return self.columns.series(key, self.visible)

    def rank_rows(self, wanted: Callable[[str], bool]) -> Iterator[RankRow]:
        """The visible lines of ranks.jsonl, with only the `wanted` keys."""
        rows = self._rank_file.rows(wanted) if self._rank_file else ()
        return (row for row in rows if row.step <= self.limit(row.attempt))

    def visible_events(self) -> list[Media | Text | Table | Histogram]:
        limit = functools.cache(self.limit)
        counted = functools.cache(lambda key: set(self.series(f"{key}/count").steps.tolist()))
        events: dict[object, Media | Text | Table | Histogram] = {}
        for place, (attempt, event) in enumerate(self._events):
            if isinstance(event, Media | Text | Table | Histogram) and event.step <= limit(attempt):
                # A distribution's histogram is written again whenever its row is.
                replaces = isinstance(event, Histogram) and event.step in counted(event.key)
                events[(event.key, event.step) if replaces else place] = event
        return sorted(events.values(), key=lambda event: event.step)
