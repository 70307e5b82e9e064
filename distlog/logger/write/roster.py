"""What the writer knows of each rank."""

import math
from collections.abc import Collection, Iterable, Sequence

from distlog.job.mesh import Place
from distlog.job.naming import name_coordinates, name_culprits
from distlog.logger.send.mailbox import Position
from distlog.logger.send.partial import Heading


class Roster:
    def __init__(self, ranks: Sequence[int], silence: float) -> None:
        """A rank not heard from for `silence` seconds counts as not alive."""
        self.silence = silence
        self.present = set(ranks)  # have not closed
        self.active = set(ranks)  # may still send values
        self.cut_short: set[int] = set()  # by an error, a signal or the writer's ending
        self.late: set[int] = set()  # are not waited for until they catch up
        self.heard = dict.fromkeys(ranks, -math.inf)
        self.positions = dict.fromkeys(ranks, Position())
        self.counts = dict.fromkeys(ranks, 0)
        self.last_window = dict.fromkeys(ranks, -1)  # the step of each rank's latest window
        self.gaps: dict[int, list[range]] = {}  # steps whose windows a rank could not send
        self.hosts: dict[int, str] = {}
        self.places: dict[int, Place] = {}
        self.stages: dict[int, tuple[int, ...]] = {}
        self.newest_count = 0  # of the rows that have been written
        self.calls = 0  # by all ranks
        self._coming: dict[int, tuple[tuple[int, str], ...]] = {}

    def report(self, rank: int, position: Position, now: float) -> None:
        self.calls += abs(position.calls - self.positions[rank].calls)
        self.positions[rank] = position
        self.counts[rank] = max(self.counts[rank], position.step)  # an answer may be newer
        self.heard[rank] = now
        if position.coming:
            self._coming[rank] = position.coming
        elif self._coming:
            self._coming.pop(rank, None)
        if self.late and position.passed > self.newest_count:
            self.late.discard(rank)

    def note_windows(self, heading: Heading, ranks: Iterable[int]) -> None:
        last_window, step, began = self.last_window, heading.step, heading.count
        for rank in ranks:
            last = last_window[rank]
            if began and last < began:
                self.gaps.setdefault(rank, []).append(range(last + 1, began + 1))
            if last < step:
                last_window[rank] = step

    def leave(self, rank: int) -> None:
        self.present.discard(rank)
        self.active.discard(rank)
        self._coming.pop(rank, None)

    def give_up_on(self, ranks: Iterable[int]) -> list[int]:
        """Returns those that were not late already."""
        newly_late = sorted(set(ranks) - self.late)
        self.late.update(newly_late)
        return newly_late

    def is_alive(self, rank: int, now: float) -> bool:
        return now - self.heard[rank] < self.silence

    def will_send(self, rank: int, count: int, now: float) -> bool:
        """Whether it is alive and has got to that count, so is worth waiting for even if late."""
        return self.is_alive(rank, now) and self.counts[rank] >= count

    def rests_apart(self, rank: int, others: Collection[int]) -> bool:
        """Whether it stands where it has flushed, and they did not: it has had fewer batches."""
        position = self.positions[rank]
        if position.flushes[-1:] != (position.step,):
            return False
        return not any(position.step in self.positions[other].flushes for other in others)

    def inside(self, step: int, phase: str, now: float) -> set[int]:
        """The live ranks that are in this phase, or have this point on their device."""
        coming = self._coming.items()
        return {rank for rank, own in coming if (step, phase) in own and self.is_alive(rank, now)}

    def coordinates(self, ranks: Iterable[int]) -> str:
        places = [self.places[rank] for rank in ranks if rank in self.places]
        return name_coordinates([dict(zip(p.dims, p.coordinates, strict=True)) for p in places])

    def where(self, ranks: Collection[int]) -> str:
        """Such as "ranks 0-1, 3 on node1, node2 (pp=0)"."""
        hosts = [self.hosts.get(rank, "an unknown host") for rank in ranks]
        return name_culprits(ranks, hosts, self.coordinates(ranks))
