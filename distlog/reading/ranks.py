"""The lines of ranks.jsonl."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from distlog.run import codec

_NUMBERS = {float, int, type(None)}


class RankRow(NamedTuple):
    """Each list of `values` follows `ranks`, with None where a rank has no value."""

    step: int
    attempt: int
    ranks: list[int]
    values: dict[str, list[float | None]]


def parse_rank_row(fields: dict[str, Any], wanted: Callable[[str], bool]) -> RankRow:
    head = fields["_step"], fields["_attempt"], fields["_ranks"]
    step, attempt, ranks = msgspec.convert(head, tuple[codec.Int64, int, list[codec.Int64]])
    values = {key: listed for key, listed in fields.items() if key[:1] != "_" and wanted(key)}
    for key, listed in values.items():
        if len(codec.typed(listed, list)) != len(ranks):
            raise ValueError(f"{key!r} does not have one value for each rank")
        if not _NUMBERS.issuperset(map(type, listed)):
            values[key] = [None if value is None else codec.parse_number(value) for value in listed]
    return RankRow(step, attempt, ranks, values)
