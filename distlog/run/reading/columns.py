"""The lines of metrics.jsonl, held as one array for each key."""

import functools
import itertools
import struct
import sys
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distlog.run import codec
from distlog.run.records import Row

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_BATCH_VALUES = 2**16
_KINDS = {float: "d", int: "q"}


class Extremes(NamedTuple):
    last: float
    lowest: float
    highest: float
    lowest_step: int
    highest_step: int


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

    def at(self, steps: Ints) -> Floats:
        """The values at these steps, with NaN where there is none."""
        places = np.searchsorted(self.steps, steps)
        is_there = np.append(self.steps, 0)[places] == steps
        return np.where(is_there, np.append(self.floats(), np.nan)[places], np.nan)

    def extremes(self) -> Extremes:
        """NaN is the lowest or highest only where there is nothing else."""
        floats = self.floats()
        values = floats if self.values.dtype == object else self.values
        real = np.flatnonzero(~np.isnan(floats))
        low, high = real[[values[real].argmin(), values[real].argmax()]] if len(real) else (0, 0)
        last, lowest, highest = values[[-1, low, high]].tolist()
        return Extremes(last, lowest, highest, self.steps.item(low), self.steps.item(high))


class Heads(NamedTuple):
    """One entry for each line. `phases` are positions in `Columns.phases`, and 0 is training."""

    steps: Ints
    phases: Ints
    times: Floats
    attempts: Ints
    ranks: Ints


class PackedRow(NamedTuple):
    """Eight bytes for each key. `kinds` has "d" for a float and "q" for an integer."""

    head: codec.RowHead
    keys: tuple[str, ...]
    kinds: str
    packed: bytes
    huge: dict[str, int]  # integers that eight bytes cannot hold


def parse_row(fields: dict[str, Any]) -> PackedRow:
    """Like `codec.parse_row`, but with no Python loop over a row of ordinary numbers."""
    head, huge = codec.row_head(fields), {}
    del fields["_phase"]
    try:
        kinds, packed = _pack(fields)
    except (KeyError, struct.error):
        given = {k: codec.parse_number(value) for k, value in fields.items() if k[:1] != "_"}
        huge = {
            k: value
            for k, value in given.items()
            if type(value) is int and value >> 63 not in (0, -1)
        }
        fields = {key: value for key, value in given.items() if key not in huge}
        kinds, packed = _pack(fields)
    return PackedRow(head, tuple(fields), kinds, packed, huge)


def _pack(fields: dict[str, Any]) -> tuple[str, bytes]:
    values = tuple(fields.values())
    kinds = _kinds(tuple(map(type, values)))
    return kinds, struct.pack(kinds, *values)


@functools.lru_cache(64)
def _kinds(types: tuple[type, ...]) -> str:
    return "".join(map(_KINDS.__getitem__, types))


class _Part(NamedTuple):
    """The values of one key that are of one kind."""

    lines: "array[int]"
    values: Any  # an array, or a list of huge integers


class Columns:
    """Every line that was read, hidden ones too."""

    def __init__(self) -> None:
        self.phases: dict[str | None, int] = {None: 0}
        self.heads = Heads(*(np.empty(0, kind) for kind in "qqdqq"))
        self._parts: dict[str, dict[str, _Part]] = {}  # by key and kind

    def names(self) -> Collection[str]:
        return self._parts.keys()

    def extend(self, rows: Iterable[PackedRow]) -> None:
        heads: list[array[Any]] = [array(kind) for kind in "qqdqq"]
        steps, phases, times, attempts, ranks = heads
        batch: list[PackedRow] = []
        first_line, held = len(self.heads.steps), 0
        for row in rows:
            steps.append(row.head.step)
            phases.append(self.phases.setdefault(row.head.phase, len(self.phases)))
            times.append(row.head.time)
            attempts.append(row.head.attempt)
            ranks.append(row.head.ranks)
            if batch and row.keys == batch[-1].keys:
                row = row._replace(keys=batch[-1].keys)  # frees this row's copy of them
            batch.append(row)
            held += len(row.keys)
            if held > _BATCH_VALUES:
                self._store(batch, first_line)
                first_line, batch, held = first_line + len(batch), [], 0
        self._store(batch, first_line)
        self.heads = Heads._make(map(np.concatenate, zip(self.heads, heads, strict=True)))

    def _part(self, key: str, kind: str) -> _Part:
        parts = self._parts.setdefault(key, {})
        if kind not in parts:
            parts[kind] = _Part(array("I"), [] if kind == "O" else array(kind))
        return parts[kind]

    def _store(self, batch: list[PackedRow], first_line: int) -> None:
        """Number each value by its part and sort by that, which is fast whatever keys rows have."""
        numbers: defaultdict[tuple[str, str], int] = defaultdict(itertools.count().__next__)

        @functools.cache
        def numbered(keys: tuple[str, ...], kinds: str) -> bytes:
            return array("I", map(numbers.__getitem__, zip(keys, kinds, strict=True))).tobytes()

        parts = np.frombuffer(b"".join(numbered(row.keys, row.kinds) for row in batch), "I")
        order = np.argsort(parts.astype(np.min_scalar_type(len(numbers))), kind="stable")
        lines = np.arange(first_line, first_line + len(batch), dtype="I")
        lines = lines.repeat([len(row.keys) for row in batch])[order]
        values = np.frombuffer(b"".join(row.packed for row in batch), np.int64)[order]
        spans = itertools.pairwise([0, *np.bincount(parts).cumsum().tolist()])
        for (key, kind), (start, end) in zip(numbers, spans, strict=True):
            if key[:1] != "_":
                part = self._part(key, kind)
                part.lines.frombytes(lines[start:end].tobytes())
                part.values.frombytes(values[start:end].tobytes())
        for line, row in enumerate(batch, first_line):
            for key, value in row.huge.items():
                self._part(key, "O").lines.append(line)
                self._part(key, "O").values.append(value)

    def is_in(self, key: str, chosen: Mask) -> bool:
        return any(chosen[np.array(part.lines)].any() for part in self._parts[key].values())

    def series(self, key: str, chosen: Mask) -> Series:
        """The key's values in the `chosen` lines. Of two at one step, the later line counts."""
        parts = self._parts.get(key) or {"d": _Part(array("I"), [])}
        kind = next(iter(parts)) if len(parts) == 1 else "O"
        lines = np.concatenate([np.array(part.lines, np.int64) for part in parts.values()])
        values = np.concatenate([np.array(part.values, kind) for part in parts.values()])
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
        for key, parts in self._parts.items():
            for line, value in (
                pair for part in parts.values() for pair in zip(*part, strict=True)
            ):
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
