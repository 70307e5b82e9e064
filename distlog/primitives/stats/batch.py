"""Recorded calls, and folding them into tables. Folding makes no device call."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
import torch

from distlog.job.device.readback import Array, Channel, Fence, fence_behind, has_passed, readable
from distlog.primitives.stats import sketch
from distlog.primitives.stats.kinds import KINDS, Groups, Shrunk, add_up, restored
from distlog.primitives.stats.tables import (
    DISTRIBUTION,
    StateTable,
    merge,
    table_of,
    table_of_states,
)

MOST_RAW = 1024  # up to this many samples, copying them is cheaper than a kind's `shrink`


class Form(msgspec.Struct, frozen=True, cache_hash=True):
    """What calls must share, besides their keys and op, to be folded together.

    An entry's values and weights are, by `holds`:
    - "row": a list or an array with a number for each key, and a number or None
    - "samples": flat samples and their positions among the keys or None, and an array or None
    - "shrunk": what a kind or a sketch made of many samples, and None
    - "table": a merged table of earlier calls, and None
    - "nothing": it was on the meta device, and never becomes an entry
    """

    holds: Literal["row", "samples", "shrunk", "table", "nothing"]
    is_on_device: bool = False
    names: Sequence[Any] | None = None
    dtypes: tuple[torch.dtype | None, ...] = ()
    quantiles: tuple[float, ...] = ()
    copies: int = 0  # as in `StateTable`


class Lane:
    """Calls that are folded together. It is hashed by identity, however many keys it has."""

    __slots__ = ("form", "is_named", "keys", "op", "wanted")

    def __init__(self, keys: tuple[str, ...], op: str, form: Form, is_named: bool) -> None:
        self.keys = keys
        self.op = op
        self.form = form
        self.is_named = is_named  # its keys are from `names=`
        # The function that `means` was last given, and the places of the keys that it wants.
        self.wanted: tuple[object, list[int]] = None, []


# A call is one entry, (lane, values, weights), so an interrupt cannot leave half of it.
Entry: TypeAlias = tuple[Lane, Any, Any]


class Batch(msgspec.Struct, eq=False):
    """Calls in order. Once an accumulator has handed it over, any thread may read it."""

    entries: list[Entry] = []  # msgspec makes a new list for each batch
    size: int = 0  # one for each call, and one more for every 64 numbers
    extra_cost: int = 0  # of folding and writing its distributions, in the units of `size`
    # Fences, each with the number of entries that it is behind.
    fences: tuple[tuple[int, Fence], ...] = ()
    unfenced: frozenset[Channel] = frozenset()  # with copies that no fence is behind

    def put_fence(self) -> None:
        if self.unfenced:
            self.fences += ((len(self.entries), fence_behind(self.unfenced)),)
            self.unfenced = frozenset()

    def arrived(self) -> int:
        """How many of the first entries can be read."""
        count = 0
        for end, fence in self.fences:
            if not has_passed(fence):
                return count
            count = end
        return count if self.unfenced else len(self.entries)

    def has_arrived(self) -> bool:
        """Whether waiting would deliver nothing more."""
        return not self.fences or all(has_passed(fence) for _, fence in self.fences)

    def delivered(self) -> list[Entry]:
        """The entries, less those that the device has not delivered."""
        count = self.arrived()
        if count == len(self.entries):
            return self.entries
        on_host = [entry for entry in self.entries[count:] if not entry[0].form.is_on_device]
        return self.entries[:count] + on_host


def fold(entries: Sequence[Entry]) -> list[StateTable]:
    """Tables that are yet to be merged."""
    if len(entries) == 1:  # as is every point under Fabric, so it is worth its own way
        lane, row, weight = entries[0]
        if lane.form.holds == "row" and weight is None and not lane.form.is_on_device:
            if lane.op == "mean":
                return [table_of("mean", lane.keys, row, [1] * len(row))]
    tables: list[StateTable] = []
    # Lanes with one state for each key share a table, since each table costs microseconds.
    shared: dict[tuple[str, int], dict[str, tuple[Any, float]]] = {}
    for lane, run in _runs(entries):
        name = lane.op, lane.form.copies
        folded = _fold_lane(lane, run)
        is_table = isinstance(folded, StateTable)
        if name in shared and (is_table or not shared[name].keys().isdisjoint(lane.keys)):
            tables.append(table_of_states(*name, shared.pop(name)))
        if isinstance(folded, StateTable):
            tables.append(folded)
        else:
            shared.setdefault(name, {}).update(zip(lane.keys, folded, strict=True))
    return tables + [table_of_states(*name, states) for name, states in shared.items()]


def means(
    entries: Sequence[Entry], wanted: Callable[[str], object]
) -> list[tuple[str, float, float]]:
    """The total and weight of each wanted mean that has samples. A key may come several times."""
    found = []
    for entry in entries:
        lane, values, weight = entry
        asked, places = lane.wanted
        if asked != wanted:
            keys = lane.keys if lane.op == "mean" else ()
            places = [place for place, key in enumerate(keys) if key[0] != "_" and wanted(key)]
            lane.wanted = wanted, places
        if not places:
            continue
        if lane.form.holds != "row":
            [table] = merge(fold([entry]))
            totals, weights = table.values[0, places].tolist(), table.weights[0, places].tolist()
            lines = zip([lane.keys[place] for place in places], totals, weights, strict=True)
            found += [line for line in lines if line[2]]
        elif weight := 1 if weight is None else weight:
            numbers = readable(values).tolist() if lane.form.is_on_device else values
            for place in places:
                found.append((lane.keys[place], numbers[place] * weight, weight))
    return found


def _runs(entries: Sequence[Entry]) -> list[tuple[Lane, list[Entry]]]:
    lanes: dict[Lane, list[Entry]] = {}
    for entry in entries:
        if run := lanes.get(entry[0]):
            run.append(entry)
        else:
            lanes[entry[0]] = [entry]
    ordered = [key for lane in lanes if lane.op == "last" for key in lane.keys]
    if len(ordered) < 2 or len(set(ordered)) == len(ordered):
        return [*lanes.items()]
    # A key whose order matters was recorded in several ways, so those calls stay in order.
    in_order = itertools.groupby([e for e in entries if e[0].op == "last"], lambda e: e[0])
    others = [(lane, run) for lane, run in lanes.items() if lane.op != "last"]
    return others + [(lane, list(run)) for lane, run in in_order]


def _fold_lane(lane: Lane, run: list[Entry]) -> StateTable | list[tuple[Any, float]]:
    """A table, or a value and a weight for each key."""
    _, values, weights = zip(*run, strict=True)
    holds = lane.form.holds
    if holds == "row":
        rows = [readable(row).tolist() for row in values] if lane.form.is_on_device else values
        is_weighted = weights.count(None) < len(weights)
        listed = [1 if weight is None else weight for weight in weights] if is_weighted else None
        return _fold_numbers(lane.op, [*zip(*rows, strict=True)], listed)
    if holds == "table":
        return merge(values)[0]
    if holds == "shrunk" and lane.op == DISTRIBUTION:
        if lane.form.is_on_device:
            values = tuple(sketch.restored(parts, lane.form.quantiles) for parts in values)
        sketches, counts = zip(*values, strict=True)
        return [(sketch.merge(sketches), sum(counts))]
    if holds == "shrunk":
        return _restored(lane, values)
    samples = _joined([flat for flat, _ in values])
    each = None if weights[0] is None else _joined(weights)
    if lane.op == DISTRIBUTION:
        samples = samples if each is None else samples[each != 0]
        return [(sketch.of_samples(samples, lane.form.quantiles), len(samples))]
    if not lane.is_named and (len(samples) <= MOST_RAW or samples.dtype == np.uint64):
        return _fold_numbers(lane.op, [samples.tolist()], None if each is None else each.tolist())
    positions = _tensor(_joined([by for _, by in values])) if lane.is_named else None
    groups = Groups(positions, len(lane.keys) - 1)
    if not len(samples):
        return [(0, 0)] * len(lane.keys)
    shrunk = KINDS[lane.op].shrink(
        _tensor(samples), None if each is None else _tensor(each), groups
    )
    return _restored(lane, [[np.asarray(part) for part in shrunk]])


def _fold_numbers(
    op: str, columns: Sequence[Sequence[float]], weights: list[float] | None
) -> list[tuple[Any, float]]:
    """Each column has one key's samples."""
    weight = len(columns[0]) if weights is None else add_up(weights)
    if weights and not (math.isfinite(weight) and min(weights) >= 0):
        return [(math.nan, 1)] * len(columns)  # on a device, the call could not raise
    if not weight:
        return [(0, 0)] * len(columns)
    if weights and not all(weights):
        columns = [[*itertools.compress(column, weights)] for column in columns]
        weights = [*filter(None, weights)]
    of_numbers = KINDS[op].of_numbers
    return [(of_numbers(column, weights), weight) for column in columns]


def _restored(lane: Lane, calls: Sequence[Sequence[Any]]) -> StateTable:
    parts = [readable(np.array(part)).reshape(len(calls), -1) for part in zip(*calls, strict=True)]
    with np.errstate(all="ignore"):
        return StateTable(lane.op, lane.keys, *restored(Shrunk(*parts)), None, lane.form.copies)


def _joined(arrays: Sequence[Array]) -> Array:
    return readable(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype == np.uint64:  # which torch cannot compute with
        array = array.astype(np.int64 if array.max(initial=0) < 2**63 else float)
    return torch.from_numpy(array)
