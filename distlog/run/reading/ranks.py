"""The lines of ranks.jsonl."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from distlog.run import codec
from distlog.run.reading.lines import Lines

_NUMBERS = {float, int, type(None)}


class RankRow(NamedTuple):
    """Each list of `values` follows `ranks`, with None where a rank has no value."""

    step: int
    attempt: int
    ranks: list[int]
    values: dict[str, list[float | None]]


class RankFile:
    """Read only on request, and no further than it went when this was made."""

    def __init__(self, directory: Path) -> None:
        self._unread = Lines(directory, "ranks.jsonl")
        self._size = self._unread.size()

    def rows(self, wanted: Callable[[str], bool]) -> Iterator[RankRow]:
        return copy.copy(self._unread).read(lambda fields: _parse(fields, wanted), self._size)


def _parse(fields: dict[str, Any], wanted: Callable[[str], bool]) -> RankRow:
    head = fields["_step"], fields["_attempt"], fields["_ranks"]
    step, attempt, ranks = msgspec.convert(head, tuple[codec.Int64, int, list[codec.Int64]])
    values = {key: listed for key, listed in fields.items() if key[:1] != "_" and wanted(key)}
    for key, listed in values.items():
        if len(codec.typed(listed, list)) != len(ranks):
            raise ValueError(f"{key!r} does not have one value for each rank")
        if not _NUMBERS.issuperset(map(type, listed)):
            values[key] = [None if value is None else codec.parse_number(value) for value in listed]
    return RankRow(step, attempt, ranks, values)
