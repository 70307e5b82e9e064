"""What each attempt wrote, and which of it a later attempt hides.

An attempt that has trained hides what earlier ones logged after the count that it started from. One
whose start is only inferred hides less: key by key, the values from its own first step on.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from distlog.run.keys import is_automatic, leader, natural_key
from distlog.run.manifest import Attempt
from distlog.run.reading.alerts import standing_alerts
from distlog.run.reading.columns import ATTACHED, Columns, Ints, Mask, Series
from distlog.run.reading.files import Logged
from distlog.run.reading.ranks import RankFile, RankRow
from distlog.run.records import Alert, Histogram, Media, Row, Table, Text

Item = Media | Text | Table | Histogram


class History:
    """All that was read, as distlog's own commands use it.

    Attributes:
        heads: The step, time, attempt and so on of each line.
        own: For each line, whether the training job wrote it, and no attached process.
        visible: For each line, whether any of its values still counts.
        trained: The attempts that got beyond their start.
        keys: The keys of visible rows, as an ordered set.
        alerts: Those that have not been withdrawn, in the order they were raised.
    """

    def __init__(
        self,
        columns: Columns,
        attempts: Sequence[Attempt],
        events: Sequence[Logged],
        rank_file: RankFile,
    ) -> None:
        self.columns = columns
        self.attempts = attempts
        self.events = events
        self.rank_file = rank_file
        self.heads = columns.heads
        self.own: Mask = self.heads.sources == 0
        self.alerts = standing_alerts(events, attempts, columns)
        # For each attempt whose start is inferred, the first and last step of each of its keys.
        inferred = (attempt for attempt in attempts if attempt.start_is_inferred)
        self._spans = {attempt.attempt: self._spans_of(attempt) for attempt in inferred}
        self.trained = [attempt for attempt in attempts if len(self.trained_steps(attempt))]
        self._before_restarts: Mask = np.ones(len(self.own), bool)
        for attempt in self.trained:
            if not attempt.start_is_inferred:
                is_earlier = self.own & (self.heads.attempts < attempt.attempt)
                is_before = self.heads.counts <= (attempt.start_step or -1)
                self._before_restarts &= ~is_earlier | is_before
        self.visible: Mask = np.zeros(len(self.own), bool)
        keys = []
        for key in columns.names():
            lines = columns.lines_with(key)
            lines = lines[self._counting(key, lines)]
            self.visible[lines] = True
            if len(lines):
                keys.append(key)
        self.keys = dict.fromkeys(sorted(keys, key=natural_key))

    def _spans_of(self, attempt: Attempt) -> dict[str, tuple[int, int]]:
        steps: dict[str, list[int]] = {}
        for logged in self.events:
            if logged.attempt == attempt.attempt and isinstance(logged.event, Item):
                steps.setdefault(logged.event.key, []).append(logged.event.step)
        for key in self.columns.names():
            lines = self.columns.lines_with(key)
            own = self.heads.steps[lines[self.heads.attempts[lines] == attempt.attempt]]
            if len(own):
                steps.setdefault(key, []).extend([own.min().item(), own.max().item()])
        return {key: (min(some), max(some)) for key, some in steps.items()}

    def _counting(self, key: str, lines: Ints) -> Mask:
        """Which of the key's lines no other line hides, leaving aside those at the same step."""
        kept = self._before_restarts[lines]
        is_own = self.own[lines]
        if self._spans:
            attempts = self.heads.attempts[lines]
            for attempt in np.unique(attempts).tolist():
                is_before = self.heads.steps[lines] <= self._last_step(attempt, key)
                kept &= (attempts != attempt) | is_before
        if not is_own.all() and is_own.any() and is_automatic(key, self.columns.names()):
            kept &= is_own  # an attached process's times and memory are not the job's
        return kept

    def start(self, attempt: Attempt) -> int:
        """The count that it began at. An inferred one is judged by the key that got furthest."""
        if spans := self._spans.get(attempt.attempt):
            first, _ = min(spans.values(), key=lambda span: (-span[1], span[0]))
            return max(attempt.start_step, first - 1)
        return attempt.start_step

    def limit(self, attempt: int, key: str | None = None) -> float:
        """The last of an attempt's steps that no later attempt has trained, or logged, again."""
        if key is not None:
            return min(self._last_count(attempt), self._last_step(attempt, key))
        later = (one for one in self.trained if one.attempt > attempt > ATTACHED)
        return min((self.start(one) or -1 for one in later), default=math.inf)

    def _last_count(self, attempt: int) -> float:
        """What an attempt logged after this count is hidden by one whose start is known."""
        later = (one for one in self.trained if one.attempt > attempt > ATTACHED)
        starts = (one.start_step or -1 for one in later if not one.start_is_inferred)
        return min(starts, default=math.inf)

    def _last_step(self, attempt: int, key: str) -> float:
        """Its values of a key after this step are hidden by one whose start is inferred."""
        names = {key, leader(key, self.columns.names())}  # a key's worst values go with it
        later = (spans for other, spans in self._spans.items() if other > attempt > ATTACHED)
        firsts = (spans[name][0] for spans in later for name in names if name in spans)
        return min(firsts, default=math.inf) - 1

    def hides(self, alert: Alert) -> bool:
        """Whether the alert is about a step that a later attempt has done again."""
        return alert.kind != "attached" and alert.step > self.limit(alert.attempt, alert.key)

    def lines_of(self, attempt: Attempt) -> Mask:
        lines: Mask = self.heads.attempts == attempt.attempt
        return lines

    def missing(self, line: int) -> tuple[int, ...]:
        """The ranks that a line lacks."""
        return list(self.columns.missing)[int(self.heads.missing[line])]

    def sources(self, key: str) -> list[str]:
        """The names of the attached processes that gave the key's visible values."""
        places = self.heads.sources[self.series(key).lines]
        return [name for name, place in self.columns.sources.items() if name and place in places]

    def trained_steps(self, attempt: Attempt) -> Ints:
        """The counts beyond its start at which it logged, in order, hidden ones too."""
        counts = self.heads.counts[self.lines_of(attempt) & (self.heads.phases == 0)]
        counts = np.sort(counts[counts > attempt.start_step])
        return np.compress(np.diff(counts, prepend=attempt.start_step) != 0, counts)

    def reached(self, attempt: Attempt) -> int:
        return int(self.trained_steps(attempt).max(initial=attempt.start_step))

    def steps_text(self, attempt: Attempt) -> str:
        if attempt not in self.trained:
            return f"no training rows after step {attempt.start_step:,}"
        return f"steps {self.start(attempt):,} to {self.reached(attempt):,}"

    def end(self, attempt: Attempt) -> float:
        """When the attempt ended. A killed or live one ends at its last line."""
        if attempt.ended is not None:
            return max(attempt.ended, attempt.started)
        last_row = float(self.heads.times[self.lines_of(attempt)].max(initial=attempt.started))
        events = (one.event for one in self.events if one.attempt == attempt.attempt)
        return max([last_row, *(event.time for event in events)])

    def alerts_of(self, attempt: Attempt) -> list[Alert]:
        return [alert for alert in self.alerts if alert.attempt == attempt.attempt]

    def series(self, key: str) -> Series:
        return self.columns.series(key, self._counting(key, self.columns.lines_with(key)))

    def series_in(self, key: str, lines: Mask) -> Series:
        """The key's values in these lines, hidden or not."""
        return self.columns.series(key, lines[self.columns.lines_with(key)])

    def rank_rows(self, key: str) -> list[RankRow]:
        """The visible lines of ranks.jsonl that have the key, in step order."""
        limit = functools.cache(self.limit)
        having = (row for row in self.rank_file.rows() if key in row.keys)
        by_step = {row.step: row for row in having if row.step <= limit(row.attempt, key)}
        return [by_step[step] for step in sorted(by_step)]

    def rows(self) -> list[Row]:
        """One for each step and phase, and another for the values there that lack ranks."""
        by_line: dict[int, dict[str, float]] = {}
        for key in self.columns.names():
            series = self.series(key)
            for line, value in zip(series.lines.tolist(), series.values.tolist(), strict=True):
                by_line.setdefault(line, {})[key] = value
        phases = list(self.columns.phases)
        missing = list(self.columns.missing)
        lines = sorted(by_line)
        heads = zip(*(field[lines].tolist() for field in self.heads[:-1]), strict=True)
        rows: dict[tuple[int, int, int], Row] = {}
        for line, head in zip(lines, heads, strict=True):
            step, count, time, attempt, ranks, phase, lacks = head
            values = by_line.pop(line)
            if other := rows.get((step, phase, lacks)):
                values = {**other.values, **values}
                count = step if other.logged_at is None else max(count, other.logged_at)
                attempt = max(attempt, other.attempt)
                ranks = max(ranks, other.ranks)
            ahead = count if count < step else None
            rows[step, phase, lacks] = Row(
                step, values, phases[phase], time, max(attempt, 0), ranks, missing[lacks], ahead
            )
        return sorted(rows.values(), key=lambda row: (row.step, row.phase is not None))

    def visible_events(self) -> list[Logged]:
        """All but alerts, in step order. A later attempt's replace those at their key and step."""
        last_count = functools.cache(self._last_count)
        last_step = functools.cache(self._last_step)
        counted = functools.cache(lambda key: set(self.series(f"{key}/count").steps.tolist()))
        by_place: dict[tuple[str, int], list[int]] = {}
        for number, (attempt, logged_at, event) in enumerate(self.events):
            if not isinstance(event, Item):
                continue
            if logged_at <= last_count(attempt) and event.step <= last_step(attempt, event.key):
                # A distribution's histogram is written again whenever its row is.
                is_rewritten = isinstance(event, Histogram) and event.step in counted(event.key)
                others = by_place.setdefault((event.key, event.step), [])
                if others and is_rewritten:
                    others.clear()
                elif others and attempt not in (ATTACHED, self.events[others[-1]].attempt):
                    others[:] = [n for n in others if self.events[n].attempt in (ATTACHED, attempt)]
                others.append(number)
        numbers = sorted(number for some in by_place.values() for number in some)
        return sorted((self.events[n] for n in numbers), key=lambda logged: logged.event.step)
