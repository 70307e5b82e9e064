"""The lines of metrics.jsonl, held as one array for each key."""

import functools
import itertools
import struct
import sys
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable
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


class PackedRow(NamedTuple):
    """Eight bytes for each key. `kinds` has "d" for a float and "q" for an integer."""

    head: codec.RowHead
    logged_at: int
    missing: tuple[int, ...]
    keys: tuple[str, ...]
    kinds: str
    packed: bytes
    huge: dict[str, int]  # integers that eight bytes cannot hold


def parse_row(fields: dict[str, Any]) -> PackedRow:
    """Like `codec.parse_row`, but with no Python loop over a row of ordinary numbers."""
    head = codec.row_head(fields)
    logged_at = head.step
    missing: tuple[int, ...] = ()
    if "_missing" in fields or "_logged_at" in fields:
        missing = msgspec.convert(fields.pop("_missing", ()), tuple[codec.Int64, ...])
        logged_at = msgspec.convert(fields.pop("_logged_at", head.step), codec.Int64)
    del fields["_phase"]
    huge = {}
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
    return PackedRow(head, logged_at, missing, tuple(fields), kinds, packed, huge)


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

    def extend(self, rows: Iterable[PackedRow], source: str | None = None) -> None:
        """`source` is the name of the attached process that wrote the rows."""
        heads: list[array[Any]] = [array(kind) for kind in _HEAD_KINDS]
        steps, counts, times, attempts, ranks, phases, missing, sources = heads
        batch: list[PackedRow] = []
        first_line = len(self.heads.steps)
        held = 0
        for row in rows:
            head = row.head
            steps.append(head.step)
            counts.append(min(head.step, row.logged_at))
            times.append(head.time)
            attempts.append(head.attempt if source is None else ATTACHED)
            ranks.append(head.ranks)
            phases.append(self.phases.setdefault(head.phase, len(self.phases)))
            missing.append(self.missing.setdefault(row.missing, len(self.missing)))
            sources.append(self.sources.setdefault(source, len(self.sources)))
            if batch and row.keys == batch[-1].keys:
                row = row._replace(keys=batch[-1].keys)  # frees this row's copy of them
            batch.append(row)
            held += len(row.keys)
            if held > _BATCH_VALUES:
                self._store(batch, first_line)
                first_line += len(batch)
                batch = []
                held = 0
        if steps:
            self._store(batch, first_line)
            self.heads = Heads._make(map(np.concatenate, zip(self.heads, heads, strict=True)))

    def mark(self, lines: Mask, missing: tuple[int, ...]) -> None:
        """Note that these lines lack the ranks in `missing`."""
        self.heads.missing[lines] = self.missing.setdefault(missing, len(self.missing))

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
