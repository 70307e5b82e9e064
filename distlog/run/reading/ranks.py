"""Each rank's own values, from ranks.jsonl."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from distlog.run import codec
from distlog.run.reading.columns import Floats, Ints, Mask
from distlog.run.reading.files import Lines

_NUMBERS = {float, int, type(None)}


@dataclass(frozen=True, eq=False)
class RankRow:
    """One line. `values` and `is_given` have a row for each key and a column for each rank."""

    step: int
    attempt: int
    keys: dict[str, int]  # each key's row
    ranks: Ints
    values: Floats
    is_given: Mask

    def of(self, key: str) -> tuple[Ints, Floats]:
        """The ranks that have a value for the key, and those values."""
        is_given = self.is_given[self.keys[key]]
        return self.ranks[is_given], self.values[self.keys[key]][is_given]

    def by_rank(self, key: str) -> dict[int, float]:
        ranks, values = self.of(key)
        return dict(zip(ranks.tolist(), values.tolist(), strict=True))


class RankFile:
    """Parses each line once, on request, and no further than the snapshot's `size` in bytes."""

    def __init__(self, directory: Path, size: int = 0) -> None:
        self.directory = directory
        self.size = size
        self.lines = Lines(directory, "ranks.jsonl")
        self._rows: list[RankRow] = []

    def rows(self) -> list[RankRow]:
        """Hidden ones too."""
        self._rows += self.lines.read(_parse_row, self.size)
        return self._rows


def _parse_row(fields: dict[str, Any]) -> RankRow:
    head = fields["_step"], fields["_attempt"], fields["_ranks"]
    step, attempt, ranks = msgspec.convert(head, tuple[codec.Int64, int, list[codec.Int64]])
    keys = [key for key in fields if key[:1] != "_"]
    # This raises unless each key has one cell for each rank.
    cells = np.array([_numbers(fields[key]) for key in keys], object).reshape(len(keys), len(ranks))
    places = {key: place for place, key in enumerate(keys)}
    is_given = cells != None  # noqa: E711, since it is asked of each cell
    return RankRow(step, attempt, places, np.array(ranks, np.int64), cells.astype(float), is_given)


def _numbers(cells: Any) -> list[float | None]:
    listed: list[Any] = codec.typed(cells, list)
    if _NUMBERS.issuperset(map(type, listed)):
        return listed
    return [None if cell is None else codec.parse_number(cell) for cell in listed]
