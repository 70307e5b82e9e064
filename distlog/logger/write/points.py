"""Collating points: values at a step of their own, merged over ranks and calls, never over steps.

Any ranks may give a point, at any time. So a point is written once no rank is still at the count
at which it was logged, and again if more comes. Plain data and a clock; no threads and no store.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Set
from typing import TypeAlias

from msgspec.structs import replace

from distlog.logger.send.partial import Heading, Partial
from distlog.logger.write.pending import Kept, PendingRow, Ready
from distlog.logger.write.roster import Roster

MOST_WHOLE, MOST_LACKING = 16 * 2**20, 64 * 2**20  # bytes of written points that can be added to
MOST_WAITING = 20_000
# A phase may be entered again, so sinks get its row once it has been left alone for this long.
QUIET = 2.0
_MOST_FORGOTTEN = 100_000

PointName: TypeAlias = tuple[int, str]  # a step and a phase


@dataclasses.dataclass(slots=True)
class PointRow(PendingRow):
    laps: dict[str, int] = dataclasses.field(default_factory=dict)  # of keys that have gone back


class Points:
    def __init__(self, roster: Roster, timeout: float) -> None:
        self.timeout = timeout
        self.newly_late: list[tuple[int, list[int]]] = []  # steps and ranks, for the writer
        self.replaced: list[tuple[int, str]] = []  # steps and keys, for the writer
        self._roster = roster
        self._waiting: dict[PointName, PointRow] = {}  # for ranks, or to be shown to sinks
        self._kept: Kept[PointName, PointRow] = Kept(MOST_WHOLE, MOST_LACKING)
        self._forgotten: dict[PointName, frozenset[str]] = {}
        self._last_keys: frozenset[str] = frozenset()  # shared, since most points have the same

    def keys_at(self, step: int) -> Collection[str]:
        row = self._find((step, ""))
        return row.keys() if row else self._forgotten.get((step, ""), ())

    def add(self, heading: Heading, partial: Partial, now: float) -> bool:
        """False when these keys' point was written so long ago that it cannot be added to."""
        name = heading.step, heading.phase
        if (earlier := self._forgotten.get(name)) and (again := earlier & partial.keys()):
            if not heading.lap:
                return False
            self.replaced.append((heading.step, min(again)))
        row = self._find(name) or PointRow(heading, now, now, heading.count)
        is_new_lap = False
        if heading.lap or row.laps:
            partial, is_new_lap = self._keep_latest_lap(row, heading, partial)
        is_over = row.written is not None and not row.missing and name not in self._waiting
        if is_new_lap or (is_over and heading.count != row.count):
            # The ranks are logging it anew, so they are all waited for again.
            row.first_seen, row.count, row.senders = now, heading.count, set()
        row.count = max(row.count, heading.count)
        row.add(partial, now)
        self._waiting[name] = row
        return True

    def is_underway(self, through: int, besides: Collection[int], now: float) -> bool:
        """Whether some ranks have left a phase of that count, and others are still inside."""
        rows = (name for name, row in self._waiting.items() if row.count <= through)
        return any(self._roster.inside(*name, now).difference(besides) for name in rows)

    def ready(self, now: float, through: float = -1) -> Iterator[Ready]:
        """The rows to write now, in order. Those logged up to the count `through` do not wait."""
        roster = self._roster
        if not self._waiting:
            return
        all_passed = min((roster.positions[rank].passed for rank in roster.active), default=None)
        is_crowded = len(self._waiting) > MOST_WAITING
        for name in sorted(self._waiting):
            row = self._waiting[name]
            inside = roster.inside(*name, now)
            is_passed = all_passed is None or all_passed > row.count
            awaited = [] if is_passed else self._owing(row, roster.active)
            is_forced = is_crowded or row.count <= through
            if not is_forced and (inside or self._must_wait(row, awaited, now)):
                continue
            dead = [rank for rank in awaited if not roster.is_alive(rank, now)]
            if late := roster.give_up_on(dead if now - row.first_seen >= self.timeout else ()):
                self.newly_late.append((name[0], late))
            roster.newest_count = max(roster.newest_count, row.count)
            # A checkpoint needs it on disk alone, so sinks are spared a share that may yet grow.
            is_whole = is_passed or (is_forced and not (awaited or inside))
            is_last_chance = is_crowded or through == math.inf
            is_settled = is_whole or is_last_chance or now - row.last_seen >= QUIET
            if is_settled:
                del self._waiting[name]
            if row.parts or is_settled:
                missing = self._missing(row, awaited) | (inside - row.senders)
                yield self._keep(name, row, missing)._replace(for_sinks=is_settled)
        self._forget_oldest()

    def corrections(self) -> Iterator[Ready]:
        """The rows that lack fewer ranks than they did, though nothing was added to them."""
        unfinished = self._roster.active | self._roster.cut_short
        for name in sorted(self._kept.lacking.keys() - self._waiting.keys()):
            row = self._kept.rows[name]
            if len(owing := self._owing(row, row.missing & unfinished)) < len(row.missing):
                yield self._keep(name, row, frozenset(owing))

    def _owing(self, row: PointRow, ranks: Set[int]) -> list[int]:
        """Those that have given it nothing, and have not gone past its count."""
        positions = self._roster.positions
        return [rank for rank in ranks - row.senders if positions[rank].passed <= row.count]

    def _must_wait(self, row: PointRow, awaited: list[int], now: float) -> bool:
        return now - row.first_seen < self.timeout and not self._roster.late.issuperset(awaited)

    def _missing(self, row: PointRow, awaited: list[int]) -> frozenset[int]:
        """A rank that stands at that count, or has never recorded, need have nothing to give."""
        roster, count = self._roster, row.count
        gone = self._owing(row, roster.cut_short - roster.active)
        logging = (rank for rank in awaited + gone if roster.positions[rank].calls)
        return frozenset(r for r in logging if r in roster.late or roster.counts[r] < count)

    def _keep_latest_lap(
        self, row: PointRow, heading: Heading, partial: Partial
    ) -> tuple[Partial, bool]:
        """A key that has gone back over its own steps replaces what it had there."""
        keys = partial.keys()
        older = {key for key in keys if row.laps.get(key, 0) > heading.lap}
        newer = {key for key in keys if row.laps.get(key, 0) < heading.lap}
        if replaced := newer & row.keys():
            self.replaced.append((heading.step, min(replaced)))
            row.parts = [part.split(replaced)[1] for part in row.parts]
            row.written = row.written and row.written.split(replaced)[1]
        row.laps.update(dict.fromkeys(newer, heading.lap))
        return partial.split(older)[1] if older else partial, bool(newer)

    def _find(self, name: PointName) -> PointRow | None:
        return self._waiting.get(name) or self._kept.rows.get(name)

    def _keep(self, name: PointName, row: PointRow, missing: frozenset[int]) -> Ready:
        if row.count > row.heading.count:  # a resume from between the two must hide this line
            row.heading = replace(row.heading, count=row.count)
        ready = row.write(missing)
        self._kept.keep(name, row)
        return ready

    def _forget_oldest(self) -> None:
        forgotten = self._forgotten
        for name, row in self._kept.forget_oldest(fewest=8):
            if name not in self._waiting:
                keys = frozenset(row.keys()).union(forgotten.get(name, ()))
                self._last_keys = self._last_keys if keys == self._last_keys else keys
                forgotten[name] = self._last_keys
        if len(forgotten) > 2 * _MOST_FORGOTTEN:
            self._forgotten = dict(list(forgotten.items())[-_MOST_FORGOTTEN:])
