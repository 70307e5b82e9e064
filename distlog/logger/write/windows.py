"""Collating windows: deciding for each whether to wait, to join a later row, or to be written.

Plain data and a clock; no threads and no store.
"""

import bisect
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

from distlog.logger.send.partial import Heading, Kind, Partial, merge
from distlog.logger.write.pending import Kept, PendingRow, Ready
from distlog.logger.write.roster import Roster

MOST_WHOLE, MOST_LACKING = 2**20, 64 * 2**20  # bytes of written rows that can be corrected
MOST_WAITING = 2_000  # rows; past that, even a rank that is on its way is waited for no longer
RESTING = 0.5  # seconds that a rank with fewer batches must stand still

Slot: TypeAlias = tuple[int, Kind]


class Decision(enum.Enum):
    WAIT = enum.auto()
    JOIN = enum.auto()  # another rank closed no window here, so these steps go to the next row
    WRITE = enum.auto()


@dataclasses.dataclass(slots=True)
class WindowRow(PendingRow):
    is_short: bool = True  # on every rank that sent it
    # Earlier windows, unwritten. They may join in any order, but must merge in their own.
    joined: list[tuple[Slot, Partial]] = dataclasses.field(default_factory=list)
    sharers: set[int] = dataclasses.field(default_factory=set)  # the ranks of such windows
    moved: dict[str, Slot] = dataclasses.field(default_factory=dict)  # keys that stand elsewhere
    last_keys: frozenset[str] = frozenset()  # that stayed because they came in its last step


class Windows:
    def __init__(
        self, roster: Roster, timeout: float, point_keys: Callable[[int], Collection[str]]
    ) -> None:
        """`point_keys` gives the keys that have a point at a step."""
        self.timeout = timeout
        self.newly_late: list[tuple[int, list[int]]] = []  # steps and ranks, for the writer
        self._roster = roster
        self._point_keys = point_keys
        self._waiting: dict[Slot, WindowRow] = {}
        self._kept: Kept[Slot, WindowRow] = Kept(MOST_WHOLE, MOST_LACKING)
        self._steps: list[int] = []  # of all windows' rows here, in order
        self._forgotten_step = -1

    def add(self, heading: Heading, partial: Partial, now: float) -> bool:
        """False when the window's row was written so long ago that it cannot be corrected."""
        slot, roster = (heading.step, heading.kind), self._roster
        if heading.kind is Kind.WINDOW:
            roster.note_windows(heading, partial.senders)
        if heading.step <= self._forgotten_step and not self._find(slot):
            return False
        row = self._open(heading, now)
        row.add(partial, now)
        row.is_short &= heading.is_short
        # A late rank has caught up once waiting for it would have paid off with time to spare.
        if roster.late and now - row.first_seen < self.timeout / 2:
            if len(row.senders) > 1 or heading.step >= roster.newest_count:
                roster.late -= partial.senders
        return True

    def ready(
        self, now: float, through: float = -1, unsure: Collection[int] = ()
    ) -> Iterator[Ready]:
        """The rows to write now, in order.

        Those up to the step `through` wait for no one. Of the values recorded after that step,
        the ranks in `unsure` may have more.
        """
        passed_over: list[Slot] = []
        for slot in sorted(self._waiting):
            if (row := self._waiting.get(slot)) is None:
                continue
            decision = self.decide(row, now)
            if decision is Decision.JOIN and self._join(slot):
                continue
            if decision is Decision.WAIT and slot[0] > through:
                if row.is_short or slot[1] is Kind.AFTER:
                    passed_over.append(slot)
                    continue
                break
            while passed_over and slot[1] is Kind.WINDOW:
                self._join(passed_over.pop(0), row)
            yield from self._write(slot, now, unsure if slot[0] <= through else None)
        for slot, _ in self._kept.forget_oldest(fewest=8):
            if slot[1] is Kind.WINDOW and slot not in self._waiting:
                self._forgotten_step = max(self._forgotten_step, slot[0])
                del self._steps[bisect.bisect_left(self._steps, slot[0])]

    def corrections(self) -> Iterator[Ready]:
        """The rows that lack fewer ranks than they did, though nothing was added to them."""
        for slot in sorted(self._kept.lacking):
            row = self._kept.rows[slot]
            if slot not in self._waiting and (missing := self._still_missing(row)) != row.missing:
                yield self._keep(slot, row, missing)

    def decide(self, row: WindowRow, now: float) -> Decision:
        if row.written is not None:
            return Decision.WRITE
        roster, step = self._roster, row.heading.step
        others = roster.last_window.keys() - row.senders - row.sharers - self._gone_without(row)
        if any(roster.last_window[rank] > step for rank in others):
            return Decision.JOIN
        awaited = self._awaited(row, now)
        if len(self._waiting) > MOST_WAITING:
            return Decision.WRITE
        is_in_time = now - row.first_seen < self.timeout
        is_open_ended = row.is_short and row.heading.kind is Kind.WINDOW
        for rank in awaited:
            if roster.will_send(rank, step + (row.heading.kind is Kind.AFTER), now):
                return Decision.WAIT
            may_go_on = is_open_ended and roster.is_alive(rank, now)  # from a flush
            if rank not in roster.late and (is_in_time or may_go_on):
                return Decision.WAIT
        return Decision.WRITE

    def _awaited(self, row: WindowRow, now: float) -> list[int]:
        roster, step = self._roster, row.heading.step
        awaited = [rank for rank in roster.active - row.senders if roster.last_window[rank] <= step]
        if not awaited:
            return awaited
        if row.heading.kind is Kind.AFTER:
            return [
                r for r in awaited if not (row.is_short and step in roster.positions[r].flushes)
            ]
        may_rest = row.is_short and now - row.last_seen > RESTING
        return [
            rank
            for rank in awaited
            if not (rank in row.sharers and roster.positions[rank].passed > step)
            and not (may_rest and roster.rests_apart(rank, row.senders))
        ]

    def _still_missing(self, row: WindowRow) -> frozenset[int]:
        """Of the ranks that it lacked, those that still owe it values, or never gave them."""
        roster = self._roster
        owing = (row.missing & roster.active) - row.senders
        owing = frozenset(rank for rank in owing if roster.last_window[rank] <= row.count)
        return owing | self._gone_without(row)

    def _gone_without(self, row: WindowRow) -> set[int]:
        roster, step = self._roster, row.heading.step
        if row.heading.kind is Kind.AFTER:
            return set()
        ended = (roster.cut_short - roster.active) - row.senders - row.sharers
        gaps = {rank for rank, own in roster.gaps.items() if any(step in gap for gap in own)}
        return {rank for rank in ended if roster.last_window[rank] < step} | gaps

    def _find(self, slot: Slot) -> WindowRow | None:
        return self._waiting.get(slot) or self._kept.rows.get(slot)

    def _open(self, heading: Heading, now: float) -> WindowRow:
        slot = heading.step, heading.kind
        if (row := self._find(slot)) is None:
            row = WindowRow(heading, now, now, heading.step)
            if heading.kind is Kind.WINDOW:
                bisect.insort(self._steps, heading.step)
        self._waiting[slot] = row
        return row

    def _join(self, slot: Slot, target: WindowRow | None = None) -> bool:
        """Give a row to `target`, by default the next window's. False if there is none."""
        if target is None:
            if (at := bisect.bisect_right(self._steps, slot[0])) == len(self._steps):
                return False
            target = self._find((self._steps[at], Kind.WINDOW))
            assert target is not None
            self._waiting[target.heading.step, Kind.WINDOW] = target
        row = self._waiting.pop(slot)
        if slot[1] is Kind.WINDOW:
            del self._steps[bisect.bisect_left(self._steps, slot[0])]
            target.sharers |= row.senders | row.sharers
        for part in row.parts:  # its last step is not the target's
            part.lone = {key: (count, False) for key, (count, _) in part.lone.items()}
        target.joined += row.joined + [(slot, part) for part in row.parts]
        return True

    def _write(self, slot: Slot, now: float, unsure: Collection[int] | None) -> Iterator[Ready]:
        """`unsure` is None unless the row may wait no longer."""
        row, roster = self._waiting.pop(slot), self._roster
        if row.written is None:
            awaited = self._awaited(row, now)
            if slot[1] is Kind.AFTER:  # a rank that has got there need have nothing to add
                awaited = [r for r in awaited if roster.counts[r] < slot[0] or r in roster.late]
                awaited += unsure or ()
            elif late := roster.give_up_on(awaited):
                self.newly_late.append((slot[0], late))
            missing = frozenset(awaited) | self._gone_without(row)
            roster.newest_count = max(roster.newest_count, slot[0])
        else:
            missing = self._still_missing(row)
        earlier = [part for _, part in sorted(row.joined, key=lambda pair: pair[0])]
        parts, row.joined, row.parts = earlier + row.parts, [], []
        new = merge(parts)
        if slot[1] is Kind.WINDOW:
            targets = self._moves(row, new)
        else:  # a key that the step's own row has must not hide it
            window = self._kept.rows.get((slot[0], Kind.WINDOW))
            shared = new.keys() & window.keys() if window else None
            targets = {(slot[0], Kind.WINDOW): shared} if shared else {}
        for target, keys in sorted(targets.items()):
            moved, new = new.split(keys)
            yield self._add_moved(target, moved, row, missing, now)
        row.last_keys |= {key for key, (_, is_last) in new.lone.items() if is_last}
        row.parts = [new]
        yield self._keep(slot, row, missing)

    def _moves(self, row: WindowRow, new: Partial) -> dict[Slot, set[str]]:
        """The keys that were recorded at one count only and leave the row, by where they go."""
        if new.lone:
            in_row = row.keys()
            taken: dict[int, tuple[set[str], set[str]]] = {}
            for key, (count, is_last) in new.lone.items():
                if count not in taken:
                    window, after = (
                        self._find((count, kind)) for kind in (Kind.WINDOW, Kind.AFTER)
                    )
                    others = (window.keys() if window else set()).union(self._point_keys(count))
                    taken[count] = others, after.keys() if after else set()
                others, alike = taken[count]
                stays = key in in_row or key in others or (is_last and key not in alike)
                if not stays and count < row.heading.step:
                    row.moved.setdefault(key, self._home(key, count))
        moves: dict[Slot, set[str]] = {}
        for key in new.keys() & row.moved.keys() if row.moved else ():
            moves.setdefault(row.moved[key], set()).add(key)
        return moves

    def _home(self, key: str, count: int) -> Slot:
        """That count, unless a row that could not wait has the key from there, as its last step."""
        following = self._kept.rows.get((count + 1, Kind.WINDOW))
        is_taken = following is not None and key in following.last_keys
        return (count + 1, Kind.WINDOW) if is_taken else (count, Kind.AFTER)

    def _add_moved(
        self, slot: Slot, moved: Partial, source: WindowRow, missing: frozenset[int], now: float
    ) -> Ready:
        row = self._open(Heading(slot[0], slot[1], slot[0]), now)
        del self._waiting[slot]
        row.parts.append(moved)
        if slot[1] is Kind.WINDOW:
            return self._keep(slot, row, self._still_missing(row))
        row.count = source.heading.step - 1  # the others' values come with the same window
        return self._keep(slot, row, missing)

    def _keep(self, slot: Slot, row: WindowRow, missing: frozenset[int]) -> Ready:
        ready = row.write(missing)
        self._kept.keep(slot, row)
        return ready
