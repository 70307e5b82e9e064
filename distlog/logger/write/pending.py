"""A row from its first partial result until it is too old to correct."""

import dataclasses
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from distlog.logger.send.partial import Heading, Partial, merge

Name = TypeVar("Name")
RowKind = TypeVar("RowKind", bound="PendingRow")

_MOST_PARTS = 256


@dataclasses.dataclass(slots=True)
class PendingRow:
    heading: Heading
    first_seen: float
    last_seen: float
    count: int  # a rank that is beyond this has nothing more for the row
    parts: list[Partial] = dataclasses.field(default_factory=list)  # not written yet
    senders: set[int] = dataclasses.field(default_factory=set)
    written: Partial | None = None
    missing: frozenset[int] = frozenset()  # when it was last written
    shown: dict[str, float] = dataclasses.field(default_factory=dict)  # what sinks have had
    shown_missing: frozenset[int] = frozenset()

    def add(self, partial: Partial, now: float) -> None:
        self.parts.append(partial)
        self.senders |= partial.senders
        self.last_seen = now
        if len(self.parts) > _MOST_PARTS:
            self.parts = [merge(self.parts)]

    def keys(self) -> set[str]:
        held = [self.written, *self.parts]
        return {key for part in held if part for key in part.keys()}  # noqa: SIM118

    def write(self, missing: frozenset[int]) -> "Ready":
        """Take in the new parts."""
        parts, self.parts = self.parts, []  # first, so that a bug in the merge costs only these
        is_first, is_changed = self.written is None, bool(parts) or missing != self.missing
        self.missing = missing
        if self.written:
            parts.insert(0, self.written)
        self.written = Partial(frozenset(), [])
        self.written = merge(parts)
        return Ready(self, is_first, is_changed)


class Ready(NamedTuple):
    row: PendingRow
    is_first: bool
    for_disk: bool = True
    for_sinks: bool = True


class Kept(Generic[Name, RowKind]):
    """Written rows, oldest first. Those that lack ranks have more room, and so stay longer."""

    def __init__(self, most_whole: int, most_lacking: int) -> None:
        """The limits are in bytes."""
        self.rows: dict[Name, RowKind] = {}
        self.lacking: dict[Name, int] = {}  # with each row's size
        self._whole: dict[Name, int] = {}
        self._limits = most_whole, most_lacking
        self._bytes = [0, 0]

    def keep(self, name: Name, row: RowKind) -> None:
        assert row.written is not None
        self._bytes[False] -= self._whole.pop(name, 0)
        self._bytes[True] -= self.lacking.pop(name, 0)
        size = row.written.size + 100 * len(row.shown) + 50 * len(row.missing)
        (self.lacking if row.missing else self._whole)[name] = size
        self._bytes[bool(row.missing)] += size
        self.rows[name] = row

    def forget_oldest(self, fewest: int) -> Iterator[tuple[Name, RowKind]]:
        for place, sizes in enumerate((self._whole, self.lacking)):
            if self._bytes[place] > self._limits[place]:
                for name in list(sizes)[:-fewest]:
                    self._bytes[place] -= sizes.pop(name)
                    yield name, self.rows.pop(name)
                    if self._bytes[place] < 0.8 * self._limits[place]:
                        break
