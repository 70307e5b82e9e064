"""Recording values by key without waiting for their device.

The arithmetic happens later, on the host, where float64 and unbounded integers always exist.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from distlog.job.checks import MAX_KEYS, check_key
from distlog.job.device import streams
from distlog.job.device.readback import wait_for
from distlog.primitives.stats import samples
from distlog.primitives.stats.batch import Batch, Form, Lane, LaneName, fold
from distlog.primitives.stats.peaks import Peaks
from distlog.primitives.stats.samples import LARGEST_INT, MAX_NAMES
from distlog.primitives.stats.snapshots import Call, Snapshot, as_tensor, lined_up, take, take_again
from distlog.primitives.stats.tables import OPS, Table, merge

# Calls that may wait before they are folded; 64 numbers count as one more call.
CAPACITY = 4096
_LIMITS = {"keys": MAX_KEYS, "names": MAX_NAMES, "distributions": 1_000}

_Tensor = torch.Tensor
_NUMBERS = {int, float, bool}
_PLAIN = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool}
_PLAIN |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}


class Tally(NamedTuple):
    """Everything that an accumulator held at one moment. Any thread may use it."""

    tables: list[Table]
    peaks: Peaks
    batches: tuple[Batch, ...]

    def has_arrived(self) -> bool:
        return all(batch.has_arrived() for batch in self.batches)

    def folded(self, count: int) -> "Tally":
        """With the first `count` batches folded, less what the device has not delivered."""
        peaks, entries = Peaks(self.peaks), []
        for batch in self.batches[:count]:
            for step, calls in batch.steps():
                entries += calls
                peaks.add(calls, step)
        return Tally(merge([*self.tables, *fold(entries)]), peaks, self.batches[count:])


class Accumulator:
    """Takes values by key. A call that raises leaves it as it was."""

    def __init__(
        self,
        tables: Sequence[Table] = (),
        *,
        prefix: str = "",
        is_watched: Callable[[str], object] | None = None,
        takes_meta: bool = False,
    ) -> None:
        """With `takes_meta`, tensors that have no data raise only when results are read."""
        self.ops = {key: table.op for table in tables for key in table.keys} if tables else {}
        self._prefix, self._is_watched, self._takes_meta = prefix, is_watched, takes_meta
        self._lanes: dict[Any, Lane] = {}
        self._used: dict[str, int] = {}
        self._has_meta = False
        # Replaced whole, so that an interrupt loses nothing. The last batch is the open one.
        self._tally = Tally(list(tables), Peaks(), (Batch(),))
        self._room = CAPACITY

    def add(
        self, key: str, value: Any, weight: Any, op: str, by: Any = None, names: Any = None
    ) -> None:
        """One number is written out here, because that runs for every key at every step."""
        if by is not None or names is not None:
            if weight is None and type(value) is type(by) is _Tensor:
                return self._add_pair(key, value, None, op, by, names)
            return self._add_each({key: value}, weight, op, by, names)
        if weight is None or (type(weight) in _NUMBERS and 0 <= weight < LARGEST_INT):
            number = value
            if type(value) is _Tensor and not value.ndim:
                if (stream := streams.of(value)) is None:
                    number = value.item()
                elif value.dtype in _PLAIN and not value.is_meta:
                    return self._add_row((key,), value, weight, op, stream)
            if type(number) is float or (number is not value and type(number) in _NUMBERS):
                lane = self._lanes.get((key, op)) or self._single_lane(key, op)
                self._tally.batches[-1].entries.append((lane, (number,), weight))
                self._room -= 1
                return None if self._room > 0 else self._use_room(0)
        elif type(value) is type(weight) is _Tensor and weight.dtype == torch.bool:
            return self._add_pair(key, value, weight, op)
        return self._add_each({key: value}, weight, op, None, None)

    def add_many(
        self, values: Mapping[str, Any], weight: Any, op: str, by: Any = None, names: Any = None
    ) -> None:
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(f"values is a {type(values).__name__}; pass a dict from key to value")
        if len(values) == 1:
            [(key, value)] = values.items()
            return self.add(key, value, weight, op, by, names)
        is_plain = weight is None or (type(weight) in _NUMBERS and 0 <= weight < LARGEST_INT)
        if is_plain and by is None and names is None and values:
            keys, items = tuple(values), [*values.values()]
            if type(items[0]) is _Tensor and (stream := streams.of(items[0])):
                if (row := _stacked(items, stream)) is not None:
                    return self._add_row(keys, row, weight, op, stream)
            elif numbers := _read_on_host(items):
                lane = self._lanes.get((keys, op)) or self._quick_lane((keys, op), Form.NUMBERS)
                self._tally.batches[-1].entries.append((lane, numbers, weight))
                self._room -= 1 + len(keys) // 16
                return None if self._room > 0 else self._use_room(0)
        return self._add_each(values, weight, op, by, names)

    def add_distribution(
        self, key: str, values: Any, mask: Any, quantiles: tuple[float, ...]
    ) -> None:
        keys = (self._prefix + check_key(key),)
        values = as_tensor(samples.checked(values, f"the value of {key!r}"))
        if mask is not None:
            mask = as_tensor(samples.checked(mask, f"the mask of {key!r}"))
            mask = samples.fitted(mask, tuple(values.shape), key, "mask")
        self._commit([Call(keys, "distribution", values, mask, None, quantiles)], [])

    def add_amount(self, reserved_key: str, amount: torch.Tensor) -> None:
        """Add to a sum of distlog's own, which arrives along with the caller's values."""
        self._commit([Call((reserved_key,), "sum", amount)], [])

    def end_step(self, step: int) -> None:
        self._tally.batches[-1].mark(step)
        self._room -= 1
        if self._room <= 0:
            self._use_room(0)

    def tally(self, *, fence: bool = True) -> Tally:
        """Everything so far. Never waits, and forgets nothing. Only the `fence` calls a device."""
        tables, peaks, batches = tally = self._tally
        if not (batches[-1].entries or batches[-1].marks):
            return Tally(tables, peaks, batches[:-1])
        if fence and batches[-1].needs_fence:
            batches[-1].mark(None)
        self._tally, self._room = Tally(tables, peaks, (*batches, Batch())), CAPACITY
        return tally

    def tables(self) -> list[Table]:
        """Waits for the device."""
        if self._has_meta:
            raise RuntimeError("a value was on the meta device, so it has no data to compute with")
        batches = self.tally().batches
        for batch in batches:
            for _, _, fence in reversed(batch.marks):
                wait_for(fence)
        self._tally = self._tally.folded(len(batches))
        return self._tally.tables

    def _use_room(self, cost: int) -> None:
        self._room -= cost
        if self._room <= 0:
            arrived = [batch.has_arrived() for batch in self.tally().batches]
            if count := [*arrived, False].index(False):
                self._tally = self._tally.folded(count)

    def _add_row(
        self, keys: tuple[str, ...], row: torch.Tensor, weight: Any, op: str, stream: streams.Stream
    ) -> None:
        """One number for each key, on a device."""
        if stream.is_capturing():
            streams.refuse_capture(stream, repr(keys[0]))
        batch, name = self._tally.batches[-1], (keys, op, row.dtype, weight is None)
        copy = batch.readback.copy(row.detach() if row.requires_grad else row, stream)
        batch.entries.append(
            (self._lanes.get(name) or self._quick_lane(name, Form.ROW), copy, weight)
        )
        self._use_room(1 + len(keys) // 64)

    def _add_pair(
        self, key: str, value: torch.Tensor, mask: Any, op: str, by: Any = None, names: Any = None
    ) -> None:
        """Samples with a mask or with positions. Once such a call has passed, few checks remain."""
        other, name = mask if by is None else by, None
        if type(names) is list:
            names = tuple(names)
        if value.shape == other.shape and other.is_cpu and streams.of(value) is None:
            name = key, op, names, value.dtype, other.dtype, value.shape
            try:
                lane = self._lanes.get(name)
                entry = lane and take_again(lane, value, other)
            except (TypeError, RuntimeError):  # the full checks say what is wrong
                name = entry = None
            if entry:
                self._tally.batches[-1].entries.append(entry)
                self._room -= 1 if by is None else 1 + entry[1][1].size // 32
                return None if self._room > 0 else self._use_room(0)
        entries = self._tally.batches[-1].entries
        before = len(entries)
        self._add_each({key: value}, mask, op, by, names)
        if name and len(entries) == before + 1 and {value.dtype, other.dtype} <= _PLAIN:
            self._lanes[name] = entries[-1][0]
        return None

    def _single_lane(self, key: str, op: str) -> Lane:
        name = (key,), op
        lane = self._lanes[key, op] = self._lanes.get(name) or self._quick_lane(name, Form.NUMBERS)
        return lane

    def _quick_lane(self, name: tuple[Any, ...], form: Form) -> Lane:
        lane = _checked_lane(name, form, self._prefix, self._is_watched)
        self._claim([lane.keys], lane.op, "keys")
        self._lanes[name] = lane
        return lane

    def _add_each(
        self, values: Mapping[str, Any], weight: Any, op: str, by: Any, names: Any
    ) -> None:
        if not values:
            return
        what = repr(next(iter(values)))
        _check_op(op, what)
        weight = samples.checked_weight(weight, f"the weight of {what}")
        if names is not None:
            names = samples.checked_names(names, what)
            by = None if by is None else samples.checked_by(by, what)
        elif by is not None:
            raise ValueError(f"{what}: by= gives positions in names=; pass those too")
        calls, numbers = [], []
        for key, given in values.items():
            keys: tuple[str, ...] = (self._prefix + check_key(key),)
            value = samples.checked(given, f"the value of {key!r}")
            if not (names or isinstance(value, _Tensor) or isinstance(weight, _Tensor)):
                numbers.append(Snapshot(LaneName(keys, op, Form.NUMBERS), [value], weight))
                continue
            tensor, keys = as_tensor(value), samples.named_keys(keys[0], names) if names else keys
            calls.append(Call(keys, op, tensor, *lined_up(key, tensor, weight, by, len(keys) - 1)))
        self._commit(calls, numbers)

    def _commit(self, calls: list[Call], snapshots: list[Snapshot]) -> None:
        batch = self._tally.batches[-1]
        has_meta = [c.keys[-1] for c in calls if any(getattr(t, "is_meta", 0) for t in c[2:5])]
        if has_meta and not self._takes_meta:
            key = samples.key_as_given(has_meta[0])
            raise ValueError(f"{key!r} is on the meta device, so it has no values")
        for call in calls:
            snapshots += take(call, batch.readback)
        new = {s.lane for s in snapshots if s.lane not in self._lanes}
        if new or not snapshots:
            op = calls[0].op if calls else snapshots[0].lane.op
            limit = "keys" if op in OPS else "distributions"
            limit = "names" if calls and calls[0].by is not None else limit
            self._claim([name.keys for name in new or calls], op, limit)
            self._lanes.update({name: Lane(name, self._is_watched) for name in new})
        if has_meta:
            self._has_meta = True
            return
        batch.entries += [(self._lanes[s.lane], s.values, s.weights) for s in snapshots]
        self._use_room(sum(1 + snapshot.size // 64 for snapshot in snapshots))

    def _claim(self, keys: Sequence[tuple[str, ...]], op: str, limit: str) -> None:
        """Give keys their op for as long as this accumulator lives, or raise and give none."""
        ops = self.ops
        new = {key: op for some in keys for key in some if key not in ops or ops[key] != op}
        for key in new.keys() & self.ops.keys():
            raise ValueError(
                f"key {key!r} already has op={self.ops[key]!r} and cannot take op={op!r} too; "
                "use one key for each op"
            )
        used = self._used.get(limit, 0) + len(new) - (len(keys) if limit == "names" and new else 0)
        if used > _LIMITS[limit]:
            raise ValueError(
                f"key {samples.key_as_given([*new][-1])!r} is past the limit of "
                f"{_LIMITS[limit]:,} {limit} at once; keep steps and sample ids out of keys"
            )
        self._used[limit] = used
        self.ops.update(new)


@functools.lru_cache(maxsize=1024)  # window after window has the same calls
def _checked_lane(
    name: tuple[Any, ...], form: Form, prefix: str, is_watched: Callable[[str], object] | None
) -> Lane:
    given, op = name[:2]
    _check_op(op, repr(given[0]))
    keys = tuple([prefix + check_key(key) for key in given])
    return Lane(LaneName(keys, op, form, form is Form.ROW), is_watched)


def _check_op(op: str, what: str) -> None:
    if op not in OPS:
        raise ValueError(f"{what} has the unknown op {op!r}; use one of {', '.join(OPS)}")


def _read_on_host(items: list[Any]) -> list[Any] | None:
    """Floats and one-element host tensors as numbers. Reading at once is cheaper than any copy."""
    numbers = []
    for item in items:
        if type(item) is _Tensor and item.is_cpu:
            try:
                item = item.item()
            except RuntimeError:  # it has several elements
                return None
            if type(item) is complex:
                return None
        elif type(item) is not float:
            return None
        numbers.append(item)
    return numbers


def _stacked(items: list[Any], stream: streams.Stream) -> torch.Tensor | None:
    """Many 0-d tensors as one, or None when stacking could change or reject them."""
    first = items[0]
    dtype = first.dtype
    if dtype not in _PLAIN or first.ndim or first.is_meta or stream.is_capturing():
        return None
    for item in items:
        if type(item) is not _Tensor or item.dtype is not dtype:
            return None
    try:
        return torch.stack(items)
    except RuntimeError:  # shapes or devices differ
        return None
