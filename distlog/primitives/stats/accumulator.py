"""Recording values by key without waiting for their device.

The arithmetic happens later, on the host, where float64 and unbounded integers always exist.

A KeyboardInterrupt can land anywhere in here. So each change that matters is one assignment or
append, and what comes before it can be done again.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from distlog.job.checks import MAX_KEYS, check_key, plain_text
from distlog.job.device import streams
from distlog.job.device.readback import Channel, Readback, wait_for
from distlog.job.device.tensors import COMMON_DTYPES, copies_of
from distlog.job.internals import backward_pass_id
from distlog.job.recompute import is_recomputing
from distlog.primitives.stats import samples
from distlog.primitives.stats.batch import Batch, Entry, Form, Lane, fold
from distlog.primitives.stats.kinds import KINDS
from distlog.primitives.stats.samples import LARGEST_INT, MAX_NAMES, Samples, Snapshot
from distlog.primitives.stats.tables import (
    DISTRIBUTION,
    PAST_LIMIT,
    StateTable,
    merge,
    select,
)

CAPACITY = 4096  # the size by which a batch may grow before it is folded
LIMITS = {"keys": MAX_KEYS, "names": MAX_NAMES, "distributions": 1_000}

_COST_OF_A_DISTRIBUTION = 40
_Tensor = torch.Tensor
_NUMBERS = {int, float, bool}
_HOST_ROW = Form("row")
_DEVICE_ROW = Form("row", is_on_device=True)
_NO_CHANNELS: frozenset[Channel] = frozenset()

# The keys as the caller gave them, the op and the form. These decide a call's lane.
_Signature: TypeAlias = tuple[tuple[str, ...], str, Form]


class Accumulator:
    """Takes values by key. A call that raises leaves it as it was."""

    def __init__(
        self,
        tables: Sequence[StateTable] = (),
        *,
        prefix: str = "",
        takes_meta: bool = False,
        has_limits: bool = True,
    ) -> None:
        """With `takes_meta`, tensors that have no data raise only when results are read."""
        self.ops = {key: table.op for table in tables for key in table.keys}
        self._prefix = prefix
        self._takes_meta = takes_meta
        self._has_limits = has_limits
        self._has_meta = False
        self._lanes: dict[_Signature, Lane] = {}  # those whose keys are in `ops`
        self._used: dict[str, int] = {}  # of each limit
        self._first_past: dict[str, str] = {}  # for each limit, the first key that it left out
        self._readback = Readback()
        self.batch = Batch([_folded(table, is_named=False) for table in tables])
        self._fold_at = CAPACITY  # the batch's size

    @property
    def is_empty(self) -> bool:
        return not self.batch.entries

    @property
    def needs_fence(self) -> bool:
        """Whether `take` would call the device."""
        return bool(self.batch.unfenced)

    def add(
        self, key: str, value: Any, weight: Any, op: str, by: Any = None, names: Any = None
    ) -> None:
        if by is None and names is None and self._add_row((key,), (value,), weight, op):
            return
        # A lane proves that a call with this key, op, names and dtypes has passed the checks.
        snapshot = samples.unchecked_snapshot(key, op, value, weight, by, names)
        try:
            lane = snapshot and self._lanes.get(((key,), op, snapshot.form))
        except TypeError:  # a name cannot be hashed
            lane = None
        if not (snapshot and lane):
            self._add_each({key: value}, weight, op, by, names)
        elif not is_recomputing():
            self._append([(lane, snapshot.values, None)], 1 + snapshot.size // 64)

    def add_many(
        self, values: Mapping[str, Any], weight: Any, op: str, by: Any = None, names: Any = None
    ) -> None:
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(f"values is a {type(values).__name__}; pass a dict from key to value")
        is_plain = by is None and names is None
        if len(values) == 1:
            [(key, value)] = values.items()
            self.add(key, value, weight, op, by, names)
        elif values and not (
            is_plain and self._add_row((*values,), [*values.values()], weight, op)
        ):
            self._add_each(values, weight, op, by, names)

    def add_distribution(
        self, key: str, values: Any, mask: Any, quantiles: tuple[float, ...]
    ) -> None:
        if is_recomputing():
            return
        tensor = samples.as_tensor(samples.checked(values, f"the value of {key!r}"))
        if mask is not None:
            mask = samples.as_tensor(samples.checked(mask, f"the mask of {key!r}"))
            mask = samples.fitted(mask, tensor.shape, key, "mask")
        own = Samples(key, DISTRIBUTION, tensor, mask, None, None, quantiles, copies_of(values))
        self._commit(DISTRIBUTION, samples.snapshots(own, self._readback))

    def add_amount(self, reserved_key: str, amount: torch.Tensor) -> None:
        """Add to a sum of distlog's own, which arrives along with the caller's values."""
        [snapshot] = samples.snapshots(Samples(reserved_key, "sum", amount), self._readback)
        self.ops[reserved_key] = "sum"
        lane = _reserved_lane(reserved_key, snapshot.form)
        self._append([(lane, snapshot.values, None)], 1)

    def take(self) -> Batch:
        """All that was recorded since the last take. Never waits. Only the fence calls a device."""
        batch = self.batch
        if batch.unfenced:
            batch.put_fence()
        self._fold_at = CAPACITY
        self.batch = Batch()
        self._readback.channels = _NO_CHANNELS
        return batch

    def forget_keys(self) -> None:
        """Let keys take other ops, and begin the limits afresh."""
        self._lanes = {}
        self._used = {}
        self._first_past = {}
        self.ops = {}

    def absorb(self, batch: Batch) -> None:
        """Also count what another accumulator's `take` gave."""
        own = self.batch
        own.put_fence()
        entries = batch.delivered() if batch.unfenced else batch.entries
        fences = () if batch.unfenced else batch.fences
        self.batch = Batch(
            own.entries + entries,
            own.size + batch.size,
            own.extra_cost + batch.extra_cost,
            own.fences + tuple((len(own.entries) + end, fence) for end, fence in fences),
        )
        if self.batch.size >= self._fold_at:
            self._fold()

    def tables(self) -> list[StateTable]:
        """All since the last take, merged. Waits for the device, and forgets nothing."""
        if self._has_meta:
            raise RuntimeError("a value was on the meta device, so it has no data to compute with")
        self.batch.put_fence()
        for _, fence in reversed(self.batch.fences):
            wait_for(fence)
        return self._fold()

    def _add_row(self, keys: tuple[str, ...], items: Sequence[Any], weight: Any, op: str) -> bool:
        """Record one plain number for each key, or else give False. Most calls are such."""
        if weight is not None and not (type(weight) in _NUMBERS and 0 <= weight < LARGEST_INT):
            return False
        row: Any = []
        if stream := type(items[0]) is _Tensor and streams.of(items[0]):
            if (row := _stack_on_device(items, stream)) is None:
                return False
        else:
            for item in items:  # on the host, reading at once is cheaper than any copy
                if type(item) is _Tensor and item.is_cpu:
                    try:
                        item = item.item()
                    except RuntimeError:  # it has several elements
                        return False
                if type(item) is not float and not _is_plain_integer(item):
                    return False
                row.append(item)
        if backward_pass_id() != -1 and is_recomputing():  # which saves most calls a call
            return True
        signature = keys, op, _DEVICE_ROW if stream else _HOST_ROW
        if not (lane := self._lanes.get(signature)):
            _check_op(op, keys[0])
            if self._claim([signature]):  # past a limit, some of its keys may still fit
                return False
            lane = self._lanes[signature]
        batch = self.batch
        if stream:
            row = self._readback.copy(row, stream)
            batch.unfenced |= self._readback.channels
        batch.entries.append((lane, row if stream else tuple(row), weight))
        batch.size += 1 + len(keys) // 16
        if batch.size >= self._fold_at:
            self._fold()
        return True

    def _add_each(
        self, values: Mapping[str, Any], weight: Any, op: str, by: Any, names: Any
    ) -> None:
        """Record values of any kind, with all checks."""
        if is_recomputing():
            return
        first = next(iter(values))
        _check_op(op, first)
        if weight is not None:
            weight = samples.checked_weight(weight, f"the weight of {first!r}")
        if names is not None:
            names = samples.checked_names(names, first)
            by = None if by is None else samples.checked_by(by, first)
        elif by is not None:
            raise ValueError(f"{first!r}: by= gives positions in names=; pass those too")
        snapshots = []
        for key, given in values.items():
            value = samples.checked(given, f"the value of {key!r}")
            if names is None and not (isinstance(value, _Tensor) or isinstance(weight, _Tensor)):
                snapshots.append(Snapshot(key, _HOST_ROW, [value], weight))
                continue
            own = samples.lined_up(key, op, value, weight, by, names)
            own.copies = copies_of(given) if op == "sum" else 0
            snapshots += samples.snapshots(own, self._readback)
        self._commit(op, snapshots)

    def _commit(self, op: str, snapshots: list[Snapshot]) -> None:
        entries: list[Entry] = []
        size = 0
        for snapshot in snapshots:
            lane = self._lanes.get(((snapshot.key,), op, snapshot.form))
            if lane is None:
                return self._commit_new(op, snapshots)
            entries.append((lane, snapshot.values, snapshot.weights))
            size += 1 + snapshot.size // 64
        self.batch.extra_cost += _COST_OF_A_DISTRIBUTION * (op == DISTRIBUTION)
        return self._append(entries, size)

    def _commit_new(self, op: str, snapshots: list[Snapshot]) -> None:
        """Find lanes, and commit the snapshots that get one."""
        on_meta = [snapshot.key for snapshot in snapshots if snapshot.form.holds == "nothing"]
        if on_meta and not self._takes_meta:
            raise ValueError(f"{on_meta[0]!r} is on the meta device, so it has no values")
        if on_meta:
            self._has_meta = True
            return
        signatures = [((snapshot.key,), op, snapshot.form) for snapshot in snapshots]
        for limit, signature in self._claim(signatures).items():
            first = self._first_past.setdefault(limit, self._prefix + plain_text(signature[0][0]))
            lane = _reserved_lane(f"{PAST_LIMIT}{LIMITS[limit]:,} {limit}/{first}", _HOST_ROW)
            self._append([(lane, [1], None)], 1)
        lines = zip(snapshots, signatures, strict=True)
        if kept := [snapshot for snapshot, signature in lines if signature in self._lanes]:
            self._commit(op, kept)

    def _append(self, entries: list[Entry], size: int) -> None:
        batch = self.batch
        if self._readback.channels:
            batch.unfenced |= self._readback.channels
        batch.entries += entries
        batch.size += size
        if batch.size >= self._fold_at:
            self._fold()

    def _claim(self, signatures: Sequence[_Signature]) -> dict[str, _Signature]:
        """Give keys their op, or raise and give none. Returns what each limit first left out."""
        lanes = {signature: _lane(signature, self._prefix) for signature in signatures}
        ops = self.ops
        for lane in lanes.values():
            for key in () if ops.keys().isdisjoint(lane.keys) else lane.keys:
                if ops.get(key, lane.op) != lane.op:
                    raise ValueError(
                        f"key {key!r} already has op={ops[key]!r} and cannot take op={lane.op!r} "
                        "too; use one key for each op"
                    )
        if len(self._lanes) > 2 * MAX_KEYS:  # the same keys can come in ever new combinations
            self._lanes = {s: self._lanes[s] for s in signatures if s in self._lanes}
        left_out: dict[str, _Signature] = {}
        for signature, lane in lanes.items():
            limit = "distributions" if lane.op == DISTRIBUTION else "keys"
            limit = "names" if lane.is_named else limit
            own = lane.keys[:-1] if lane.is_named else lane.keys
            used = self._used.get(limit, 0) + len(own) - sum(map(ops.__contains__, own))
            if used > LIMITS[limit] and self._has_limits:
                left_out.setdefault(limit, signature)
                continue
            self._used[limit] = used
            ops.update(dict.fromkeys(lane.keys, lane.op))
            self._lanes[signature] = lane
        return left_out

    def _fold(self) -> list[StateTable]:
        """Replace the entries that have arrived by tables, which keeps memory bounded."""
        batch = self.batch
        self._fold_at = batch.size + CAPACITY  # a signal handler may record meanwhile
        batch.put_fence()
        count = batch.arrived()
        arrived = batch.entries[:count]
        tables = merge(fold(arrived))
        lanes = {entry[0] for entry in arrived}
        named = {key for lane in lanes if lane.is_named for key in lane.keys}
        others = select(tables, lambda key: key not in named) if named else tables
        entries = [_folded(table, is_named=False) for table in others]
        if named:
            entries += [
                _folded(table, is_named=True) for table in select(tables, named.__contains__)
            ]
        size = len(batch.entries) - count + sum(1 + len(table.keys) // 16 for table in tables)
        fences = [(end - count + len(entries), fence) for end, fence in batch.fences if end > count]
        distributions = {key for lane in lanes if lane.op == DISTRIBUTION for key in lane.keys}
        extra_cost = _COST_OF_A_DISTRIBUTION * len(distributions)
        if self.batch is batch:
            # In place, to keep what such a handler added, and in one statement, for interrupts.
            batch.entries[:count], batch.fences = entries, tuple(fences)
            batch.size, batch.extra_cost, self._fold_at = size, extra_cost, size + CAPACITY
            self._readback.channels = _NO_CHANNELS
        return tables


@functools.lru_cache(maxsize=1024)  # window after window has the same calls
def _lane(signature: _Signature, prefix: str) -> Lane:
    given, op, form = signature
    keys = tuple([prefix + check_key(key) for key in given])
    if form.names is not None:
        keys = samples.named_keys(keys[0], form.names)
    return Lane(keys, plain_text(op), form, form.names is not None)


@functools.lru_cache(maxsize=64)
def _reserved_lane(key: str, form: Form) -> Lane:
    return Lane((key,), "sum", form, is_named=False)


def _folded(table: StateTable, *, is_named: bool) -> Entry:
    return Lane(table.keys, table.op, Form("table", copies=table.copies), is_named), table, None


def _check_op(op: str, key: str) -> None:
    if op not in KINDS:
        raise ValueError(f"{key!r} has the unknown op {op!r}; use one of {', '.join(KINDS)}")


def _is_plain_integer(item: Any) -> bool:
    return type(item) in _NUMBERS and abs(item) < LARGEST_INT


def _stack_on_device(items: Sequence[Any], stream: streams.Stream) -> torch.Tensor | None:
    """0-d tensors as one, or None when stacking could change or reject them."""
    first = items[0]
    dtype = first.dtype
    if dtype not in COMMON_DTYPES or first.ndim or first.is_meta or stream.is_capturing():
        return None
    for item in items:
        if type(item) is not _Tensor or item.dtype is not dtype:
            return None
    try:
        row = torch.stack([*items]) if len(items) > 1 else first
    except RuntimeError:  # shapes or devices differ
        return None
    return row.detach() if row.requires_grad else row
