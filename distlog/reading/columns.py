"""The lines of metrics.jsonl, held as one array for each key."""

import contextlib
import sys
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, MutableSequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distlog.run import codec
from distlog.run.records import Row

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
ParsedRow = tuple[codec.RowHead, Mapping[str, float]]

_BATCH_VALUES = 2**17  # how many values are Python objects at one time
_NUMBERS = {float, int}


class Series(NamedTuple):
    """One key in step order. `values` are float64, int64, or objects where neither is exact."""

    steps: Ints
    values: NDArray[Any]
    lines: Ints  # where in `Heads` each value's row is

    def floats(self) -> Floats:
        if self.values.dtype == object:  # float() would raise for an integer past its range
            top = sys.float_info.max
            return np.array(
                [min(max(v, -top), top) if type(v) is int else v for v in self.values], float
            )
        return self.values.astype(float, copy=False)


class Heads(NamedTuple):
    """One entry for each line. `phases` are positions in `Columns.phases`, and 0 is training."""

    steps: Ints
    phases: Ints
    times: Floats
    attempts: Ints
    ranks: Ints


def parse_row(fields: dict[str, Any]) -> ParsedRow:
    """Like `codec.parse_row`, but with no Python loop over a row of finite numbers."""
    head = codec.row_head(fields)
    del fields["_phase"]
    if not _NUMBERS.issuperset(map(type, fields.values())):
        fields = {k: codec.parse_number(value) for k, value in fields.items() if k[:1] != "_"}
    return head, fields


class _Column:
    def __init__(self) -> None:
        self.lines = array("I")
        self.values: MutableSequence[float] = []

    def extend(self, lines: list[int], values: list[float]) -> None:
        new: MutableSequence[float] = values
        if len(kinds := set(map(type, values))) == 1:
            with contextlib.suppress(OverflowError):
                new = array("q" if int in kinds else "d", values)
        if not self.lines:
            self.values = new
        else:
            if getattr(self.values, "typecode", None) not in (None, getattr(new, "typecode", None)):
                self.values = list(self.values)
            self.values.extend(new)
        self.lines.fromlist(lines)


class Columns:
    """Every line that was read, hidden ones too."""

    def __init__(self) -> None:
        self.phases: dict[str | None, int] = {None: 0}
        self.heads = Heads(*(np.empty(0, kind) for kind in "qqdqq"))
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)

    def names(self) -> Collection[str]:
        return self._columns.keys()

    def extend(self, rows: Iterable[ParsedRow]) -> None:
        heads: list[array[Any]] = [array(kind) for kind in "qqdqq"]
        steps, phases, times, attempts, ranks = heads
        # Rows with the same keys are turned into columns together, which zip() does quickly.
        batch: defaultdict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
        held = 0
        for line, (head, values) in enumerate(rows, len(self.heads.steps)):
            steps.append(head.step)
            phases.append(self.phases.setdefault(head.phase, len(self.phases)))
            times.append(head.time)
            attempts.append(head.attempt)
            ranks.append(head.ranks)
            batch[tuple(values)].append((line, *values.values()))
            held += len(values)
            if held > _BATCH_VALUES:
                self._store(batch)
                held = 0
        self._store(batch)
        self.heads = Heads(*map(np.concatenate, zip(self.heads, heads, strict=True)))

    def _store(self, batch: dict[tuple[str, ...], list[tuple[Any, ...]]]) -> None:
        by_key: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        for keys, rows in batch.items():
            lines, *columns = zip(*rows, strict=True)
            for key, column in zip(keys, columns, strict=True):
                known_lines, known_values = by_key[key]
                known_lines += lines
                known_values += column
        batch.clear()
        for key, known in by_key.items():
            if key[:1] != "_":
                self._columns[key].extend(*known)

    def is_in(self, key: str, chosen: Mask) -> bool:
        return bool(chosen[np.array(self._columns[key].lines)].any())

    def series(self, key: str, chosen: Mask) -> Series:
        """The key's values in the `chosen` lines. Of two at one step, the later line counts."""
        column = self._columns.get(key) or _Column()
        lines = np.array(column.lines, np.int64)
        values = np.array(column.values, getattr(column.values, "typecode", object))
        steps, kept = self.heads.steps[lines], chosen[lines]
        if kept.all() and (steps[1:] > steps[:-1]).all():
            return Series(steps, values, lines)
        order = np.lexsort((lines, steps))
        order = order[kept[order]]
        is_last = np.append(steps[order[1:]] != steps[order[:-1]], True)
        order = order[is_last[: len(order)]]
        return Series(steps[order], values[order], lines[order])

    def rows(self, chosen: Mask) -> list[Row]:
        """The `chosen` lines as one row for each step and phase, in step order."""
        by_line: list[dict[str, float]] = [{} for _ in chosen]
        for key, column in self._columns.items():
            for line, value in zip(column.lines, column.values, strict=True):
                by_line[line][key] = value
        names = list(self.phases)
        merged: dict[tuple[int, int], Row] = {}
        heads: list[list[Any]] = [field[chosen].tolist() for field in self.heads]
        for line, step, phase, time, attempt, ranks in zip(
            np.flatnonzero(chosen), *heads, strict=True
        ):
            earlier = merged.get((step, phase))
            values = {**earlier.values, **by_line[line]} if earlier else by_line[line]
            merged[step, phase] = Row(step, values, names[phase], time, attempt, ranks)
        return sorted(merged.values(), key=lambda row: (row.step, row.phase is not None))
