"""Recording values without reading them.

A call costs one copy on the value's own device. The arithmetic happens later, on the host, where
float64 and unbounded integers exist whatever the device.
"""

import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from distlog.device import streams
from distlog.job.checks import MAX_KEYS, check_key
from distlog.stats.parcel import Column, Lane, Parcel
from distlog.stats.samples import Samples, Snapshot, checked_weight, refuse_capture, take
from distlog.stats.stat import OPS, Stat, check_same_op

# Snapshots that may wait on the device before they leave early; 16 elements count as one more.
CAPACITY = 4096

_Tensor = torch.Tensor
_dtype_of = attrgetter("dtype")
_NUMBERS = (int, float)


class Tally(NamedTuple):
    """Everything that an accumulator held at one moment."""

    folded: dict[str, Stat]
    parcels: list[Parcel]

    def collect(self, *, wait: bool = False) -> bool:
        return all(parcel.collect(wait=wait) for parcel in self.parcels)

    def stats(self) -> dict[str, Stat]:
        """Call after `collect`. Makes no device call."""
        stats = dict(self.folded)
        for parcel in self.parcels:
            parcel.fold_into(stats)
        return stats


class Accumulator:
    """Takes values by key. A call that raises leaves it as it was."""

    def __init__(self, stats: Mapping[str, Stat] | None = None, *, prefix: str = "") -> None:
        self._folded = dict(stats or {})
        self.ops = {key: stat.op for key, stat in self._folded.items()}
        self._prefix = prefix
        self._parcels: list[Parcel] = []
        self._empty_lanes()

    def _empty_lanes(self) -> None:
        self._lanes: list[Lane] = []
        self._open_lanes: dict[tuple[Any, ...], Lane] = {}
        self._room = CAPACITY
        self._on_device = False

    def add(self, key: str, value: Any, weight: Any, op: str) -> None:
        """The usual case is written out here, because it runs for every key at every step."""
        kind = type(value)
        weighs = weight is not None
        if not weighs or (type(weight) in _NUMBERS and 0 <= weight < math.inf):
            lane = None
            if kind is _Tensor and not value.ndim:
                stream = streams.of(value)
                lane = self._open_lanes.get(((key,), op, (value.dtype, 0, stream), weighs, None))
                if lane is not None:
                    if stream is not None:
                        refuse_capture(stream, repr(key))
                    value = value.detach().clone() if value.requires_grad else value.clone()
            elif kind is float:
                lane = self._open_lanes.get(((key,), op, True, weighs, None))
            if lane is not None:
                lane.values.items.append(value)
                if lane.weights is not None:
                    lane.weights.items.append(weight)
                self._room -= 1
                if self._room <= 0:
                    self._send_early()
                return
        self._add_each({key: value}, weight, op)

    def add_many(self, values: Mapping[str, Any], weight: Any, op: str) -> None:
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(f"values is a {type(values).__name__}; pass a dict from key to value")
        if weight is None or (type(weight) in _NUMBERS and 0 <= weight < math.inf):
            row = _stacked(list(values.values()))
            if row is not None:
                keys, stream = tuple(values), streams.of(row)
                form = (keys, op, (row.dtype, 1, stream), weight is not None, None)
                if (lane := self._open_lanes.get(form)) is not None:
                    refuse_capture(stream, "a value")
                    lane.values.items.append(row)
                    if lane.weights is not None:
                        lane.weights.items.append(weight)
                    self._room -= 1 + len(keys) // 16
                    if self._room <= 0:
                        self._send_early()
                    return
        self._add_each(values, weight, op)

    def _add_each(self, values: Mapping[str, Any], weight: Any, op: str) -> None:
        if not values:
            return
        what = repr(next(iter(values)))
        new_keys = self._check_keys(values, op, what)
        weight = checked_weight(weight, f"the weight of {what}")
        taken: list[tuple[tuple[str, ...], Samples]] = []
        alike: dict[tuple[torch.dtype, torch.device], dict[str, torch.Tensor]] = {}
        may_stack = len(values) > 1 and getattr(weight, "ndim", 0) == 0
        for key, value in values.items():
            if may_stack and type(value) is _Tensor and not value.ndim:
                alike.setdefault((value.dtype, value.device), {})[key] = value
            else:
                taken += [((key,), samples) for samples in take(key, value, weight, op)]
        for group in alike.values():
            row = _stacked(list(group.values()))
            if row is None:
                taken += [((k,), s) for k, v in group.items() for s in take(k, v, weight, op)]
            else:
                refuse_capture(streams.of(row), what)
                row_weight = weight.clone() if isinstance(weight, _Tensor) else weight
                taken.append((tuple(group), Samples(row, row_weight)))
        self.ops.update(dict.fromkeys(new_keys, op))
        for keys, samples in taken:
            self._append(keys, op, samples)
        if self._room <= 0:
            self._send_early()

    def add_count(self, reserved_key: str, count: Snapshot) -> None:
        """Add to a sum of distlog's own, which shares the copy that carries the caller's values."""
        count = count.reshape(()).clone() if isinstance(count, _Tensor) else count
        self._append((reserved_key,), "sum", Samples(count, None))
        if self._room <= 0:
            self._send_early()

    def _check_keys(self, values: Mapping[str, Any], op: str, what: str) -> list[str]:
        if op not in OPS:
            raise ValueError(f"{what} has the unknown op {op!r}; use one of {', '.join(OPS)}")
        new_keys = []
        for key in values:
            known = self.ops.get(self._prefix + key) if isinstance(key, str) else None
            if known is not None:
                check_same_op(key, known, op)
                continue
            new_keys.append(self._prefix + check_key(key))
            if len(self.ops) + len(new_keys) > MAX_KEYS:
                raise ValueError(
                    f"key {key!r} is past the limit of {MAX_KEYS:,} keys at once; keep steps and "
                    "sample ids out of keys, or log a histogram"
                )
        return new_keys

    def _append(self, keys: tuple[str, ...], op: str, samples: Samples) -> None:
        values, weights, scale = samples
        form = (keys, op, _form_of(values), _form_of(weights), scale)
        lane = self._open_lanes.get(form)
        if lane is None:
            if op == "last":
                # Lanes are folded in the order they were made, so the latest sample of a key
                # must be in the key's newest lane.
                self._open_lanes = {
                    other: kept
                    for other, kept in self._open_lanes.items()
                    if kept.op != "last" or set(keys).isdisjoint(other[0])
                }
            named = tuple(self._prefix + key for key in keys) if self._prefix else keys
            weight_column = None if weights is None else self._column(weights)
            lane = Lane(named, op, scale, self._column(values), weight_column)
            self._lanes.append(lane)
            self._open_lanes[form] = lane
        lane.values.items.append(values)
        if lane.weights is not None:
            lane.weights.items.append(weights)
        self._room -= 1 + (values.numel() // 16 if isinstance(values, _Tensor) else 0)

    def _column(self, first: Snapshot) -> Column:
        stream = streams.of(first) if isinstance(first, _Tensor) else None
        self._on_device |= stream is not None
        return Column(stream)

    def _send(self) -> None:
        if self._lanes:
            self._parcels.append(Parcel(self._lanes, on_device=self._on_device))
            self._empty_lanes()

    def _send_early(self) -> None:
        self._send()
        self._fold(wait=False)

    def _fold(self, *, wait: bool) -> None:
        while self._parcels and self._parcels[0].collect(wait=wait):
            self._parcels.pop(0).fold_into(self._folded)

    def tally(self) -> Tally:
        """Start copying everything so far to the host. Never waits, and forgets nothing."""
        self._send()
        return Tally(dict(self._folded), list(self._parcels))

    def stats(self) -> dict[str, Stat]:
        """Waits for the device."""
        self._send()
        self._fold(wait=True)
        return dict(self._folded)


def _form_of(item: Snapshot | None) -> object:
    if isinstance(item, _Tensor):
        return item.dtype, item.ndim, streams.of(item)
    return item is not None


def _stacked(items: list[Any]) -> torch.Tensor | None:
    """One snapshot of many 0-d tensors, or None when stacking could change or reject them."""
    if len(items) < 2 or set(map(type, items)) != {_Tensor} or items[0].ndim:
        return None
    dtypes = set(map(_dtype_of, items))
    if len(dtypes) > 1 or dtypes.isdisjoint(_STACKABLE):
        return None
    try:
        row = torch.stack(items)
    except RuntimeError:  # shapes or devices differ
        return None
    return row.detach() if row.requires_grad else row


_STACKABLE = {torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.bool} | {
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
}
