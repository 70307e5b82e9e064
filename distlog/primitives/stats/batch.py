"""Recorded calls, and folding them into tables. Folding makes no device call."""

import enum
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from distlog.job.checks import plain_text
from distlog.job.device.readback import Array, Fence, Readback, has_passed, readable
from distlog.primitives.stats.kinds.groups import Groups
from distlog.primitives.stats.kinds.scalars import Sum
from distlog.primitives.stats.tables import KINDS, Table


class Form(enum.IntEnum):
    """What the values of a lane's entries are."""

    NUMBERS = enum.auto()  # a list, with one for each key
    ROW = enum.auto()  # an array, with one for each key
    SAMPLES = enum.auto()  # an array, for its one key
    GROUPED = enum.auto()  # an array of samples, and one of their positions among the keys
    SHRUNK = enum.auto()  # what the kind's `shrink` gave


class LaneName(NamedTuple):
    """What calls must have in common to be folded together."""

    keys: tuple[str, ...]
    op: str
    form: Form
    is_on_device: bool = False
    options: Any = None
    dtypes: Any = None


class Lane:
    """A `LaneName` that is hashed by identity, which costs the same for any number of keys."""

    __slots__ = ("form", "is_on_device", "keys", "op", "options", "watched")

    def __init__(self, name: LaneName, is_watched: Callable[[str], object] | None) -> None:
        self.keys, op, self.form, self.is_on_device, self.options, _ = name
        self.op = plain_text(op)
        # The places of the keys that are followed step by step.
        self.watched = _watched(self.keys, is_watched) if is_watched and self.op == "mean" else []


@functools.lru_cache(maxsize=1024)
def _watched(keys: tuple[str, ...], is_watched: Callable[[str], object]) -> list[int]:
    return [place for place, key in enumerate(keys) if key[0] != "_" and is_watched(key)]


# A call is one entry, (lane, values, weights), so an interrupt cannot leave half of it.
Entry: TypeAlias = tuple[Lane, Any, Any]


class Batch:
    """Calls in order, with the host memory that their device values arrive in."""

    __slots__ = ("_readback", "entries", "marks")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._readback: Readback | None = None
        # How many entries there were when a step ended, that step, and a fence behind them.
        self.marks: list[tuple[int, int | None, Fence]] = []

    @property
    def readback(self) -> Readback:
        """Made on first use, since host values never need it."""
        self._readback = self._readback or Readback()
        return self._readback

    @property
    def needs_fence(self) -> bool:
        return bool(self._readback and self._readback.unfenced)

    def mark(self, step: int | None) -> None:
        """With no step, it only puts a fence behind the entries."""
        if (readback := self._readback) and readback.unfenced:
            self.marks.append((len(self.entries), step, readback.fence()))
            readback.unfenced.clear()
        else:
            self.marks.append((len(self.entries), step, ()))

    def has_arrived(self) -> bool:
        if self._readback is None:
            return True
        fences = (fence for _, _, fence in reversed(self.marks) if fence)
        return not self._readback.unfenced and all(map(has_passed, fences))

    def steps(self) -> Iterator[tuple[int | None, list[Entry]]]:
        """The entries up to each mark, less those that the device has not delivered."""
        start = 0
        for end, step, fence in [*self.marks, (len(self.entries), None, None)]:
            entries, start = self.entries[start:end], end
            if fence is None or (fence and not has_passed(fence)):
                entries = [entry for entry in entries if not entry[0].is_on_device]
            yield step, entries


def fold(entries: Sequence[Entry]) -> list[Table]:
    """Tables that are yet to be merged."""
    lanes: dict[Lane, list[Entry]] = defaultdict(list)
    for entry in entries:
        lanes[entry[0]].append(entry)
    runs = list(lanes.items())
    ordered = [key for lane in lanes if KINDS[lane.op].is_ordered for key in lane.keys]
    is_mixed = len(set(ordered)) < len(ordered)
    if is_mixed:  # a key whose order matters was recorded in several ways
        runs = [(lane, list(run)) for lane, run in itertools.groupby(entries, lambda e: e[0])]
    tables = []
    # Keys that were recorded one by one with the same weights are folded as one matrix.
    matrices: dict[Any, tuple[list[str], list[Sequence[float]]]] = {}
    for lane, run in runs:
        _, values, weights = zip(*run, strict=True)
        if lane.form is not Form.NUMBERS:
            with np.errstate(all="ignore"):
                tables.append(Table(lane.op, lane.keys, _fold(lane, values, weights)))
            continue
        keys, columns = matrices.setdefault((lane.op, weights), ([], []))
        keys += lane.keys
        columns += zip(*values, strict=True)
        if is_mixed:
            tables += _fold_numbers(matrices)
    return tables + _fold_numbers(matrices)


def _fold_numbers(matrices: dict[Any, tuple[list[str], list[Sequence[float]]]]) -> list[Table]:
    tables = []
    for (op, weights), (keys, columns) in matrices.items():
        kind, listed = KINDS[op], None
        if weights.count(None) < len(weights):
            listed = [1 if weight is None else weight for weight in weights]
        if isinstance(kind, Sum) and all(listed or ()):
            states = kind.fold_columns(columns, listed)[None]
        else:
            are_floats = set(map(type, itertools.chain.from_iterable(columns))) == {float}
            dtype = float if are_floats else object
            given = None if listed is None else np.array(listed, dtype)
            with np.errstate(all="ignore"):
                states = kind.fold(np.array(columns, dtype).T, given, None)[None]
        if len(set(keys)) == len(keys):
            tables.append(Table(op, tuple(keys), states))
        else:
            tables += [Table(op, (key,), states[:, [place]]) for place, key in enumerate(keys)]
    matrices.clear()
    return tables


def _fold(lane: Lane, values: Sequence[Any], weights: Sequence[Any]) -> Array:
    kind = KINDS[lane.op]
    if lane.form is Form.SHRUNK:
        parts = (readable(np.array(part)) for part in zip(*values, strict=True))
        return kind.restore([part.reshape(len(values), -1) for part in parts], lane.options)
    positions = None
    if lane.form is Form.GROUPED:
        values, by = zip(*values, strict=True)
        positions = np.concatenate(by)
    samples = readable(np.concatenate(values))
    each = None
    if weights[0] is not None:
        are_arrays = type(weights[0]) is np.ndarray
        each = readable(np.concatenate(weights)) if are_arrays else np.array(weights)
    if positions is None:
        return kind.fold(samples.reshape(-1, len(lane.keys)), each, lane.options)[None]
    groups = Groups(_tensor(positions), len(lane.keys) - 1)
    shrunk = kind.shrink(_tensor(samples), None if each is None else _tensor(each), groups)
    return kind.restore([np.asarray(part)[None] for part in shrunk], lane.options)


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype in (np.uint64, object):  # which torch cannot compute with
        array = array.astype(np.int64 if array.dtype != object and array.max() < 2**63 else float)
    return torch.from_numpy(array)
