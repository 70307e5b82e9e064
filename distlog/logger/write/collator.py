"""Deciding when a row is ready. Plain data and a clock; no threads and no store."""

import bisect
import dataclasses
import itertools
import math
from typing import NamedTuple

from distlog.logger.send.partial import Heading, Partial, WindowId, merge
from distlog.logger.write.roster import Roster

# Written rows are kept, so that more windows can join them, up to this many bytes.
MOST_KEPT = 16 * 2**20
# With this many rows waiting, even a rank that is on its way is waited for no longer.
MOST_OPEN = 2_000
# A phase may be entered again, so sinks get its row once it has been left alone for this long.
QUIET = 2.0
_LATEST_KEPT, _MOST_FORGOTTEN = 8, 100_000


@dataclasses.dataclass
class _Open:
    heading: Heading
    first_seen: float
    last_seen: float
    parts: list[Partial] = dataclasses.field(default_factory=list)  # not written yet
    senders: set[int] = dataclasses.field(default_factory=set)
    # Earlier, short windows that have joined this row, in order, and their ranks.
    earlier: list[Partial] = dataclasses.field(default_factory=list)
    joined: set[int] = dataclasses.field(default_factory=set)
    is_short: bool = True


@dataclasses.dataclass
class _Written:
    heading: Heading
    partial: Partial
    first_seen: float
    senders: set[int] = dataclasses.field(default_factory=set)  # not those that only joined
    is_complete: bool = False
    sent: dict[str, float] = dataclasses.field(default_factory=dict)


class Ready(NamedTuple):
    heading: Heading
    partial: Partial
    is_complete: bool
    is_first: bool
    for_disk: bool
    for_sinks: bool
    sent: dict[str, float]  # for the caller to note what sinks have had of this row
    newly_late: list[int]


class Collator:
    def __init__(self, roster: Roster, timeout: float) -> None:
        self._roster, self._timeout = roster, timeout
        # Values recorded after a step's window has closed wait in a row of their own, (step, True).
        self._open: dict[str, dict[tuple[int, bool], _Open]] = {"": {}}
        self._order: dict[str, list[tuple[int, bool]]] = {"": []}
        self._training: dict[int, _Written] = {}
        self._phases: dict[WindowId, _Written] = {}
        self._kept_bytes = 0
        self.errors: list[Exception] = []  # of distlog's own, for the writer to report
        self._forgotten_step = -1
        self._forgotten_phases: dict[WindowId, None] = {}

    def add(self, heading: Heading, partial: Partial, now: float) -> bool:
        """False when the window's row was written so long ago that it cannot be corrected."""
        (step, phase), written = heading.id, self._written(heading.id)
        is_old = not phase and heading.has_steps and step <= self._forgotten_step
        if written is None and (is_old or heading.id in self._forgotten_phases):
            return False
        row = self._row(heading, now)
        if partial.shared or partial.by_rank:  # otherwise it only says that its rank has flushed
            row.parts.append(partial)
        row.senders |= partial.senders
        row.is_short &= heading.is_short
        row.last_seen = now
        if len(row.parts) > 256:
            row.parts = [self._merge(row.parts)]
        # A late rank has caught up once waiting for it would have paid off with time to spare.
        if self._roster.late and now - (written or row).first_seen < self._timeout / 2:
            if written or len(row.senders) > 1 or step >= self._roster.newest_step:
                self._roster.late -= partial.senders
        return True

    def ready(self, now: float, *, final: bool = False) -> list[Ready]:
        """The rows to write now, in step order within each phase. `final` waits for no one."""
        found = self._ready_training(now, final)
        for phase in [phase for phase in self._order if phase]:
            found += self._ready_phase(phase, now, final)
        self._forget()
        return sorted(found, key=lambda ready: ready.heading.id)

    def _written(self, name: WindowId) -> _Written | None:
        return self._phases.get(name) if name.phase else self._training.get(name.step)

    def _row(self, heading: Heading, now: float) -> _Open:
        step, phase = heading.id
        place, rows = (step, not (heading.has_steps or phase)), self._open.setdefault(phase, {})
        if place not in rows:
            rows[place] = _Open(heading, now, now)
            bisect.insort(self._order.setdefault(phase, []), place)
        return rows[place]

    def _ready_training(self, now: float, final: bool) -> list[Ready]:
        rows, order, roster = self._open[""], self._order[""], self._roster
        found: dict[int, Ready] = {}
        changed_from = math.inf
        while order:
            (step, is_extra), row = order[0], rows[order[0]]
            written = self._training.get(step)
            is_correction = written is not None and not is_extra
            if row.is_short and not is_correction and roster.has_passed(step, row.senders):
                if self._join_next(row, step, now):
                    del rows[order.pop(0)]
                    continue
                if not final:
                    break
            if written and is_correction:
                row.senders |= written.senders
            awaited = self._awaited(row, is_extra, now)
            may_go_on = row.is_short and order[-1][0] == step  # a live rank may yet take a step
            if not (final or is_correction) and self._must_wait(row, awaited, now, may_go_on):
                break
            del rows[order.pop(0)]
            if not (parts := row.earlier + row.parts):
                continue
            if step < roster.newest_step and any(part.has_amounts() for part in parts):
                changed_from = min(changed_from, step)
            late = [] if is_correction else roster.give_up_on(awaited)
            # A `late` alert has said that sinks keep an incomplete row. Others they get again.
            for_sinks = written is None or is_extra or written.is_complete
            ready = self._write(row, not (awaited or (written and is_extra)), for_sinks, late)
            if before := found.get(step):  # one row for both, so that sinks get no half of it
                late += before.newly_late
                ready = ready._replace(is_first=before.is_first, newly_late=late)
            found[step] = ready
        for step, written in self._training.items() if changed_from < math.inf else ():
            if step > changed_from:  # their totals have changed too
                found.setdefault(step, _ready(written, False, True, written.is_complete, []))
        return list(found.values())

    def _awaited(self, row: _Open, is_extra: bool, now: float) -> list[int]:
        roster, step = self._roster, row.heading.id.step
        awaited = roster.awaited(step, row.senders)
        if is_extra:  # a rank that has flushed may still record more at this count
            awaited = list({*awaited, *roster.not_past(step)} - row.senders)
        if row.is_short and now - row.last_seen > QUIET / 4:
            # With uneven counts, each rank flushes where it is, and then stands still.
            awaited = [r for r in awaited if not (r in row.joined and roster.is_resting(r))]
        return awaited

    def _join_next(self, row: _Open, step: int, now: float) -> bool:
        """Give a window that only some ranks cut short to the row that the others complete."""
        later = {s: w.heading for s, w in self._training.items() if s > step}
        for place in self._order[""]:
            if place[0] > step and not place[1]:
                later[place[0]] = self._open[""][place].heading
                break
        if later:
            target = self._row(later[min(later)], now)
            target.earlier += row.earlier + row.parts
            target.joined |= row.senders | row.joined
        return bool(later)

    def _ready_phase(self, phase: str, now: float, final: bool) -> list[Ready]:
        rows, order, roster = self._open[phase], self._order[phase], self._roster
        found, sinks_wait = [], False
        for place in list(order):
            row, written = rows[place], self._phases.get(rows[place].heading.id)
            name, pinned_at = row.heading.id, row.heading.entered_at
            count = name.step if pinned_at is None else pinned_at
            if written is not None:
                row.first_seen = written.first_seen
                row.senders |= written.partial.senders
            awaited = roster.awaited(count, row.senders)
            if not final and (
                (roster.is_coming(name, now) and len(rows) < MOST_OPEN)
                or self._must_wait(row, awaited, now, False)
            ):
                break
            # Any subset of ranks may enter a phase, so one that is alive is never late for it.
            late = roster.give_up_on([r for r in awaited if not roster.is_alive(r, now)])
            behind = roster.not_past(count)
            is_settled = not roster.present or (not behind and pinned_at is None)
            if not is_settled and now - row.last_seen >= QUIET:
                absent = [rank for rank in behind if rank not in row.senders]
                is_settled = not self._must_wait(row, absent, now, False)
            for_sinks = final or (is_settled and not sinks_wait)
            sinks_wait = not for_sinks
            if row.parts or for_sinks:
                found.append(self._write(row, True, for_sinks, late))
            if for_sinks:
                del rows[order.pop(0)]
        if not order:
            del self._open[phase], self._order[phase]
        return found

    def _must_wait(self, row: _Open, awaited: list[int], now: float, may_go_on: bool) -> bool:
        roster = self._roster
        if now - row.first_seen < self._timeout and not roster.late.issuperset(awaited):
            return True
        if may_go_on and any(roster.is_alive(r, now) and r not in roster.late for r in awaited):
            return True
        is_crowded = len(self._order[row.heading.id.phase]) >= MOST_OPEN
        return bool(awaited) and not is_crowded and roster.is_coming(row.heading.id, now)

    def _write(self, row: _Open, is_complete: bool, for_sinks: bool, late: list[int]) -> Ready:
        name, written = row.heading.id, self._written(row.heading.id)
        parts, is_first = row.earlier + row.parts, written is None
        if written is None:
            written = _Written(row.heading, self._merge(parts), row.first_seen)
            if name.phase:
                self._phases[name] = written
            else:
                self._training[name.step] = written
                self._roster.newest_step = max(self._roster.newest_step, name.step)
        else:
            self._kept_bytes -= written.partial.size
            written.partial = self._merge([written.partial, *parts])
        self._kept_bytes += written.partial.size
        written.senders |= row.senders
        written.is_complete |= is_complete
        row.parts = []
        return _ready(written, is_first, bool(parts), for_sinks, late)

    def _merge(self, parts: list[Partial]) -> Partial:
        try:
            return merge(parts)
        except Exception as error:  # it must cost only this row
            self.errors.append(error)
            return Partial(frozenset(), [], {})

    def _forget(self) -> None:
        training, phases = self._training, self._phases
        while len(training) > _LATEST_KEPT and next(iter(training.values())).is_complete:
            self._forgotten_step = max(self._forgotten_step, step := next(iter(training)))
            self._kept_bytes -= training.pop(step).partial.size
        while self._kept_bytes > MOST_KEPT:
            waiting = self._open
            idle = (w for n, w in phases.items() if (n.step, False) not in waiting.get(n.phase, ()))
            oldest = [*itertools.islice(training.values(), 1), *itertools.islice(idle, 1)]
            if not oldest or len(training) + len(phases) == 1:
                return
            written = min(oldest, key=lambda written: written.first_seen)
            name = written.heading.id
            self._kept_bytes -= written.partial.size
            if name.phase:
                del phases[name]
                self._forgotten_phases[name] = None
                if len(self._forgotten_phases) > _MOST_FORGOTTEN:
                    del self._forgotten_phases[next(iter(self._forgotten_phases))]
            else:
                del training[name.step]
                self._forgotten_step = max(self._forgotten_step, name.step)


def _ready(
    row: _Written, is_first: bool, for_disk: bool, for_sinks: bool, late: list[int]
) -> Ready:
    return Ready(
        row.heading, row.partial, row.is_complete, is_first, for_disk, for_sinks, row.sent, late
    )
