"""What the writer knows of each rank."""

import math
from collections.abc import Collection, Iterable, Sequence

from distlog.job.ranks import name_ranks
from distlog.logger.send.partial import Position, WindowId


class Roster:
    def __init__(self, ranks: Sequence[int], silence: float) -> None:
        """A rank not heard from for `silence` seconds counts as not alive."""
        self.silence = silence
        self.present = set(ranks)  # have not closed
        self.late: set[int] = set()  # are not waited for until they catch up
        self.heard = dict.fromkeys(ranks, -math.inf)
        self.counts = dict.fromkeys(ranks, 0)
        self.hosts: dict[int, str] = {}
        self.newest_step = 0  # of the training rows that have been written
        self.calls = 0  # by all ranks
        self._floors = dict.fromkeys(ranks, 0)
        self._calls = dict.fromkeys(ranks, 0)
        self._coming: dict[int, tuple[WindowId, ...]] = {}

    def report(self, rank: int, position: Position, now: float) -> None:
        self.counts[rank], self._floors[rank] = position.step, position.floor
        coming, calls = position.coming, position.calls
        self.heard[rank] = now
        self.calls += abs(calls - self._calls[rank])
        self._calls[rank] = calls
        if coming:
            self._coming[rank] = coming
        elif self._coming:
            self._coming.pop(rank, None)
        if self.late and position.floor > self.newest_step:
            self.late.discard(rank)

    def leave(self, rank: int) -> None:
        self.present.discard(rank)
        self._coming.pop(rank, None)

    def give_up_on(self, ranks: Iterable[int]) -> list[int]:
        """Returns those that were not late already."""
        newly_late = sorted(set(ranks) - self.late)
        self.late.update(newly_late)
        return newly_late

    def is_alive(self, rank: int, now: float) -> bool:
        return now - self.heard[rank] < self.silence

    def is_resting(self, rank: int) -> bool:
        """Whether it has flushed, and not stepped since."""
        return self._floors[rank] > self.counts[rank]

    def is_coming(self, name: WindowId, now: float) -> bool:
        """Whether a live rank is inside this phase, or has this window on its device."""
        return any(name in coming and self.is_alive(r, now) for r, coming in self._coming.items())

    def awaited(self, step: int, senders: Collection[int]) -> list[int]:
        """The ranks that have neither sent a window for this step, nor passed it, nor closed."""
        return [rank for rank in self.present.difference(senders) if self._floors[rank] <= step]

    def not_past(self, step: int) -> list[int]:
        return [rank for rank in self.present if self.counts[rank] <= step]

    def has_passed(self, step: int, senders: Collection[int]) -> bool:
        """Whether another rank went on past this step without closing a window at it."""
        others = self.counts.keys() - senders
        return any(min(self.counts[rank], self._floors[rank]) > step for rank in others)

    def where(self, ranks: Collection[int]) -> str:
        """Such as "ranks 0-1, 3 on node1, node2"."""
        names = list(dict.fromkeys(self.hosts.get(rank, "an unknown host") for rank in ranks))
        more = f" and {len(names) - 4} more hosts" if len(names) > 4 else ""
        return f"{name_ranks(ranks)} on {', '.join(names[:4])}{more}"
