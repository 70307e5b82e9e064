"""Deciding when a row is ready. Plain data and a clock; no threads and no store."""

import dataclasses
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distlog.logger.merge import Windows
from distlog.logger.recorder import Position
from distlog.logger.window import Name
from distlog.logger.wire import PackedWindow

# Incomplete rows are kept, so that late windows can correct them, up to this many bytes.
MOST_KEPT = 16 * 2**20
# With this many rows waiting, even a rank that is on its way is waited for no longer.
MOST_OPEN = 2_000


@dataclasses.dataclass
class _Row:
    first_seen: float
    start_step: int
    windows: Windows = dataclasses.field(default_factory=Windows)
    excused: set[int] = dataclasses.field(default_factory=set)


class Ready(NamedTuple):
    name: Name
    start_step: int
    windows: Windows
    complete: bool
    correction: bool
    newly_late: list[int]


class Collator:
    def __init__(self, ranks: Sequence[int], timeout: float, silence: float) -> None:
        """A rank not heard from for `silence` seconds counts as not alive."""
        self._timeout, self._silence = timeout, silence
        self.heard = dict.fromkeys(ranks, -math.inf)
        self.present = set(ranks)
        self.late: set[int] = set()
        self._floor = dict.fromkeys(ranks, 0)
        self._phase = dict.fromkeys(ranks, "")
        self._held = dict.fromkeys(ranks, -1)
        self._open: dict[Name, _Row] = {}
        self._queues: dict[str, list[Name]] = {}
        self._kept: dict[Name, _Row] = {}
        self._kept_bytes = 0
        self._corrected: set[Name] = set()
        self._forgotten: dict[str, Name] = {}
        self._newest_step = 0

    def add(self, rank: int, window: PackedWindow, now: float) -> bool:
        """False when the window's row was written so long ago that it cannot be corrected."""
        name = window.name
        self._floor[rank] = max(self._floor[rank], name.step)
        row = self._open.get(name)
        if row is None and (row := self._kept.get(name)) is not None:
            self._corrected.add(name)
            self._kept_bytes -= row.windows.size
            row.windows.add(rank, window)
            self._kept_bytes += row.windows.size
        else:
            if row is None:
                if name.phase in self._forgotten and name <= self._forgotten[name.phase]:
                    return False
                row = self._open[name] = _Row(now, window.start.step)
                heapq.heappush(self._queues.setdefault(name.phase, []), name)
            row.windows.add(rank, window)
        # A late rank has caught up once waiting for it would have paid off with time to spare.
        if self.late and now - row.first_seen < self._timeout / 2:
            if len(row.windows.senders) > 1 or name.step >= self._newest_step:
                self.late.discard(rank)
        return True

    def report(self, rank: int, position: Position, now: float) -> None:
        self._floor[rank], self._phase[rank], self._held[rank], _ = position
        self.heard[rank] = now
        if position.floor > self._newest_step:
            self.late.discard(rank)

    def leave(self, rank: int) -> None:
        self.present.discard(rank)

    def give_up_on(self, ranks: Iterable[int]) -> None:
        self.late.update(ranks)

    def has_stepped(self, rank: int) -> bool:
        return self._floor[rank] > 0

    def is_alive(self, rank: int, now: float) -> bool:
        return now - self.heard[rank] < self._silence

    def ready(self, now: float, *, final: bool = False) -> list[Ready]:
        """The rows to write now, in step order within each phase. `final` waits for no one."""
        found = []
        for name in sorted(self._corrected):
            row = self._kept[name]
            complete = not self._awaited(name, row)
            came_after_all = sorted(row.excused & row.windows.senders)
            row.excused -= row.windows.senders
            found.append(Ready(name, row.start_step, row.windows, complete, True, came_after_all))
            if complete:
                self._kept_bytes -= self._kept.pop(name).windows.size
        self._corrected.clear()
        for phase, queue in list(self._queues.items()):
            while queue and (ready := self._try(queue[0], now, final)):
                heapq.heappop(queue)
                found.append(ready)
            if not queue:
                del self._queues[phase]
        while self._kept_bytes > MOST_KEPT:
            name = next(iter(self._kept))
            self._kept_bytes -= self._kept.pop(name).windows.size
            self._forgotten[name.phase] = max(name, self._forgotten.get(name.phase, name))
        return sorted(found, key=lambda ready: ready.name)

    def _awaited(self, name: Name, row: _Row) -> list[int]:
        """The ranks that have neither sent this window, nor passed it, nor closed."""
        return [r for r in self.present - row.windows.senders if self._floor[r] <= name.step]

    def _try(self, name: Name, now: float, final: bool) -> Ready | None:
        row = self._open[name]
        awaited = self._awaited(name, row)
        newly_late = [rank for rank in awaited if rank not in self.late]
        if not final:
            if newly_late and now - row.first_seen < self._timeout:
                return None
            if len(self._open) < MOST_OPEN and any(self._is_coming(r, name, now) for r in awaited):
                return None
        if name.phase:
            # Any subset may enter a phase, so a rank that waits outside it is not late.
            row.excused = {
                r for r in newly_late if self._floor[r] == name.step and self.is_alive(r, now)
            }
            newly_late = [rank for rank in newly_late if rank not in row.excused]
        self.late.update(newly_late)
        del self._open[name]
        if awaited:
            self._kept[name] = row
            self._kept_bytes += row.windows.size
        self._newest_step = max(self._newest_step, name.step)
        return Ready(name, row.start_step, row.windows, not awaited, False, sorted(newly_late))

    def _is_coming(self, rank: int, name: Name, now: float) -> bool:
        """Whether the rank is inside this phase, or has the window and is yet to collect it."""
        in_phase = name.phase and (self._floor[rank], self._phase[rank]) == name[:2]
        return bool(in_phase or self._held[rank] >= name.step) and self.is_alive(rank, now)
