"""Recording values without reading them.

A call costs one copy on the value's own device. The arithmetic happens later, on the host, where
float64 and unbounded integers exist whatever the device.
"""

import math
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from distlog.device import streams
from distlog.job.checks import MAX_KEYS, check_key
from distlog.stats.parcel import Column, Lane, Parcel
from distlog.stats.samples import Samples, Snapshot, checked_weight, refuse_capture, take
from distlog.stats.stat import OPS, Stat, check_same_op
from distlog.stats.tray import Tray

# Snapshots that may wait on the device before they leave early; 16 elements count as one more.
CAPACITY = 4096

_Tensor = torch.Tensor
_dtype_of = attrgetter("dtype")
_NUMBERS = (int, float)
_INTEGERS = {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
_STACKABLE = {torch.float64, torch.float32, torch.bfloat16, torch.float16, *_INTEGERS}
_NO_LANE: tuple[Lane | None, Tray | None] = None, None


class Tally(NamedTuple):
    """Everything that an accumulator held at one moment."""

    folded: dict[str, Stat]
    parcels: list[Parcel]

    def collect(self) -> bool:
        return all(parcel.collect() for parcel in self.parcels)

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
        # Empty after `tally`, when they may pass to the accumulator that takes this one's place.
        self.trays: dict[tuple[torch.dtype, streams.Stream | None], Tray] = {}
        self._prefix = prefix
        self._parcels: list[Parcel] = []
        self._empty_lanes()

    def _empty_lanes(self) -> None:
        self._lanes: list[Lane] = []
        self._open_lanes: dict[tuple[Any, ...], Lane] = {}
        self._room = CAPACITY
        self._latest: dict[str, tuple[Lane, Tray]] = {}
        self._newest_form: dict[str, tuple[Any, ...]] = {}
        self._on_devices: list[Column] = []

    def add(self, key: str, value: Any, weight: Any, op: str) -> None:
        """The usual cases are written out here, because they run for every key at every step."""
        if weight is not None and not (type(weight) in _NUMBERS and 0 <= weight < math.inf):
            return self._add_each({key: value}, weight, op)
        if type(value) is _Tensor and not value.ndim:
            stream = streams.of(value)
            if stream is not None:
                refuse_capture(stream, repr(key))
            lane, tray = self._latest.get(key) or _NO_LANE
            if not (
                lane
                and tray
                and tray.dtype is value.dtype
                and tray.stream is stream
                and lane.op == op
                and (lane.weights is None) is (weight is None)
            ):
                if value.dtype not in _STACKABLE or value.layout != torch.strided:
                    return self._add_each({key: value}, weight, op)
                lane, tray = self._tray_lane(key, value, weight is not None, op)
            position = tray.used
            if position == len(tray.slots):
                tray.grow()
            tray.slots[position].copy_(value.detach() if value.requires_grad else value)
            tray.used, value = position + 1, position
        elif type(value) is not float or not (
            lane := self._open_lanes.get(((key,), op, True, weight is not None, None))
        ):
            return self._add_each({key: value}, weight, op)
        lane.values.items.append(value)
        if lane.weights is not None:
            lane.weights.items.append(weight)
        self._room -= 1
        return self._send_early() if self._room <= 0 else None

    def _tray_lane(self, key: str, like: torch.Tensor, weighs: bool, op: str) -> tuple[Lane, Tray]:
        self.ops.update(dict.fromkeys(self._check_keys((key,), op, repr(key)), op))
        place = (like.dtype, streams.of(like))
        tray = self.trays.get(place) or self.trays.setdefault(place, Tray(like, place[1]))
        form = ((key,), op, tray, weighs, None)
        lane = self._open_lanes.get(form) or self._new_lane(
            form, Column(None, tray.column), Column(None) if weighs else None
        )
        self._latest[key] = lane, tray
        return lane, tray

    def add_many(self, values: Mapping[str, Any], weight: Any, op: str) -> None:
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(f"values is a {type(values).__name__}; pass a dict from key to value")
        if weight is None or (type(weight) in _NUMBERS and 0 <= weight < math.inf):
            row = _stacked(list(values.values()))
            if row is not None:
                keys, stream = tuple(values), streams.of(row)
                form = (keys, op, (row.dtype, 1, stream), weight is not None, None)
                if stream is not None:
                    refuse_capture(stream, repr(keys[0]))
                if (lane := self._open_lanes.get(form)) is None:
                    self.ops.update(dict.fromkeys(self._check_keys(keys, op, repr(keys[0])), op))
                    weights = None if weight is None else Column(None)
                    lane = self._new_lane(form, self._column(row), weights)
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

    def add_count(self, reserved_key: str, count: torch.Tensor) -> None:
        """Add to a sum of distlog's own, which shares the copy that carries the caller's values."""
        self._append((reserved_key,), "sum", Samples(count.reshape(()).clone(), None))
        if self._room <= 0:
            self._send_early()

    def _check_keys(self, keys: Iterable[str], op: str, what: str) -> list[str]:
        if op not in OPS:
            raise ValueError(f"{what} has the unknown op {op!r}; use one of {', '.join(OPS)}")
        new_keys = []
        for key in keys:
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
        lane = self._open_lanes.get(form) or self._new_lane(
            form, self._column(values), None if weights is None else self._column(weights)
        )
        lane.values.items.append(values)
        if lane.weights is not None:
            lane.weights.items.append(weights)
        self._room -= 1 + (values.numel() // 16 if isinstance(values, _Tensor) else 0)

    def _new_lane(self, form: tuple[Any, ...], values: Column, weights: Column | None) -> Lane:
        keys, op, _, _, scale = form
        if op == "last":
            # Lanes are folded in the order they were made, so the latest sample of a key must be
            # in the key's newest lane.
            for key in keys:
                self._latest.pop(key, None)
                self._open_lanes.pop(self._newest_form.get(key, ()), None)
                self._newest_form[key] = form
        named = tuple(self._prefix + key for key in keys) if self._prefix else keys
        lane = self._open_lanes[form] = Lane(named, op, scale, values, weights)
        self._lanes.append(lane)
        return lane

    def _column(self, first: Snapshot) -> Column:
        column = Column(streams.of(first) if isinstance(first, _Tensor) else None)
        if column.stream is not None:
            self._on_devices.append(column)
        return column

    def _send(self) -> None:
        if self._lanes:
            taken = [tray.take() for tray in self.trays.values() if tray.used]
            self._parcels.append(Parcel(self._lanes, self._on_devices + taken))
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
