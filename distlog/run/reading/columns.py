"""The lines of metrics.jsonl, held as one array for each key."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from distlog.run import codec

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

ATTACHED = -1  # in place of an attempt's number
_BATCH_VALUES = 2**16
_HEAD_KINDS = "qqdqqqqq"
_KINDS = {float: "d", int: "q"}
_Shape = tuple[tuple[str, ...], tuple[type, ...]]  # a row's keys, and the types of their values


class Series(NamedTuple):
    """One key in step order. `values` are float64, int64, or objects where neither is exact."""

    steps: Ints
    values: NDArray[Any]
    lines: Ints  # where in `Heads` each value's row is
    lacking: Mask  # whether that row lacks ranks

    def where(self, kept: Mask | Ints) -> "Series":
        return Series._make(field[kept] for field in self)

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


class Heads(NamedTuple):
    """One entry for each line."""

    steps: Ints
    counts: Ints  # how far training had got: the step, unless it was logged ahead
    times: Floats
    attempts: Ints  # ATTACHED for an attached process's line
    ranks: Ints
    phases: Ints  # places in `Columns.phases`; 0 is training
    missing: Ints  # places in `Columns.missing`; 0 is a whole row
    sources: Ints  # places in `Columns.sources`; 0 is the training job


class ParsedRow(NamedTuple):
    head: codec.RowHead
    logged_at: int
    missing: tuple[int, ...]
    shape: _Shape
    values: Collection[float]


def parse_row(fields: dict[str, Any]) -> ParsedRow:
    """Like `codec.parse_row`, but with no Python loop over a row of ordinary numbers."""
    head = codec.row_head(fields)
    logged_at = head.step
    missing: tuple[int, ...] = ()
    if "_missing" in fields or "_logged_at" in fields:
        missing = msgspec.convert(fields.pop("_missing", ()), tuple[codec.Int64, ...])
        logged_at = msgspec.convert(fields.pop("_logged_at", head.step), codec.Int64)
    del fields["_phase"]
    types = tuple(map(type, fields.values()))
    if not set(types) <= _KINDS.keys():
        fields = {key: codec.parse_number(value) for key, value in fields.items() if key[:1] != "_"}
        types = tuple(map(type, fields.values()))
    return ParsedRow(head, logged_at, missing, (tuple(fields), types), fields.values())


class _Part(NamedTuple):
    """The values of one key that are of one kind."""

    lines: "array[int]"
    values: Any  # an array, or a list of integers of which some are huge


class Columns:
    """Every line that was read, hidden ones too."""

    def __init__(self) -> None:
        self.heads = Heads._make(np.empty(0, kind) for kind in _HEAD_KINDS)
        # Each of these numbers the distinct values of one field of the heads.
        self.phases: dict[str | None, int] = {None: 0}
        self.missing: dict[tuple[int, ...], int] = {(): 0}
        self.sources: dict[str | None, int] = {None: 0}
        self._parts: dict[str, dict[str, _Part]] = {}  # by key and kind

    def to_plain(self) -> dict[str, Any]:
        """For a pickle, which must name no private class."""
        parts = {
            key: {kind: tuple(part) for kind, part in kinds.items()}
            for key, kinds in self._parts.items()
        }
        tables = {"phases": self.phases, "missing": self.missing, "sources": self.sources}
        return {"heads": self.heads._asdict(), "parts": parts, **tables}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Columns":
        """What `plain` lacks is taken to be as in 0.2.0: whole rows, each at its own count."""
        columns = cls()
        steps = plain["heads"]["steps"]
        heads = {"counts": steps, "missing": np.zeros_like(steps), "sources": np.zeros_like(steps)}
        columns.heads = Heads(**heads | plain["heads"])
        columns.phases = plain["phases"]
        columns.missing = plain.get("missing", columns.missing)
        columns.sources = plain.get("sources", columns.sources)
        for key, kinds in plain["parts"].items():
            columns._parts[key] = {kind: _Part(*part) for kind, part in kinds.items()}
        return columns

    def names(self) -> Collection[str]:
        return self._parts.keys()

    def extend(self, rows: Iterable[ParsedRow], source: str | None = None) -> None:
        """`source` is the name of the attached process that wrote the rows."""
        heads: list[array[Any]] = [array(kind) for kind in _HEAD_KINDS]
        steps, counts, times, attempts, ranks, phases, missing, sources = heads
        batch: defaultdict[_Shape, list[tuple[Any, ...]]] = defaultdict(list)
        held = 0
        for line, row in enumerate(rows, len(self.heads.steps)):
            head = row.head
            steps.append(head.step)
            counts.append(min(head.step, row.logged_at))
            times.append(head.time)
            attempts.append(head.attempt if source is None else ATTACHED)
            ranks.append(head.ranks)
            phases.append(self.phases.setdefault(head.phase, len(self.phases)))
            missing.append(self.missing.setdefault(row.missing, len(self.missing)))
            sources.append(self.sources.setdefault(source, len(self.sources)))
            batch[row.shape].append((line, *row.values))
            held += len(row.values)
            if held > _BATCH_VALUES:
                self._store(batch)
                batch.clear()
                held = 0
        if steps:
            self._store(batch)
            self.heads = Heads._make(map(np.concatenate, zip(self.heads, heads, strict=True)))

    def mark(self, lines: Mask, missing: tuple[int, ...]) -> None:
        """Note that these lines lack the ranks in `missing`."""
        self.heads.missing[lines] = self.missing.setdefault(missing, len(self.missing))

    def _store(self, batch: dict[_Shape, list[tuple[Any, ...]]]) -> None:
        """Each row is its line and then its values. Those of one shape are stored key by key."""
        for (keys, types), rows in batch.items():
            numbers, *columns = zip(*rows, strict=True)
            lines = array("I", numbers)
            for key, value_type, values in zip(keys, types, columns, strict=True):
                if key[:1] != "_":
                    self._add(key, _KINDS[value_type], lines, values)

    def _add(self, key: str, kind: str, lines: "array[int]", values: Sequence[float]) -> None:
        try:
            values = array(kind, values)
        except OverflowError:  # integers that eight bytes cannot hold
            kind = "O"
        parts = self._parts.setdefault(key, {})
        if kind not in parts:
            parts[kind] = _Part(array("I"), [] if kind == "O" else array(kind))
        parts[kind].lines.extend(lines)
        parts[kind].values.extend(values)

    def lines_with(self, key: str) -> Ints:
        """In no particular order."""
        parts = self._parts.get(key, {}).values()
        return np.concatenate([np.empty(0, np.int64), *(np.array(part.lines) for part in parts)])

    def series(self, key: str, kept: Mask) -> Series:
        """The values of `lines_with(key)[kept]`. Of two at one step, the later counts."""
        parts = self._parts.get(key) or {"d": _Part(array("I"), [])}
        kind = next(iter(parts)) if len(parts) == 1 else "O"
        values = np.concatenate([np.array(part.values, kind) for part in parts.values()])
        lines = self.lines_with(key)
        found = Series(self.heads.steps[lines], values, lines, self.heads.missing[lines] > 0)
        if not kept.all():
            found = found.where(kept)
        if (found.steps[1:] > found.steps[:-1]).all():
            return found
        found = found.where(np.argsort(found.lines))
        found = found.where(np.lexsort((self._when_written(found.lines), found.steps)))
        return found.where(np.append(found.steps[1:] != found.steps[:-1], True))

    def _when_written(self, lines: Ints) -> Floats:
        """Only clocks can order different processes' lines, but the job's own keep their order."""
        times = self.heads.times[lines]
        is_own = self.heads.sources[lines] == 0
        return np.where(is_own, np.maximum.accumulate(times * is_own), times)
