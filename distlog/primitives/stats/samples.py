"""Checking what a caller records, and copying it. Nothing here waits for a device.

A few samples are copied to the host as they are, and many are first made small where they are.
"""

import collections
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence, Set, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from distlog.job.checks import check_key, plain_text
from distlog.job.device import streams
from distlog.job.device.readback import Readback, host_array, readable
from distlog.job.device.tensors import holders, real_view, widened
from distlog.job.ranks import rank
from distlog.primitives.stats import sketch
from distlog.primitives.stats.batch import MOST_RAW, Form
from distlog.primitives.stats.kinds import KINDS, Groups
from distlog.primitives.stats.tables import DISTRIBUTION, OUTSIDE

_Array: TypeAlias = np.ndarray[Any, Any]
_Single: TypeAlias = float | np.number[Any] | np.bool_ | torch.Tensor
Value: TypeAlias = _Single | _Array | Sequence[_Single]
By: TypeAlias = int | Sequence[int] | torch.Tensor | _Array
Names: TypeAlias = Iterable[str | int]
Checked: TypeAlias = float | torch.Tensor

LARGEST_INT = 2**960
MAX_NAMES = 100_000
CHUNK = 2**20  # samples that are made small at once, which keeps temporaries under 64 MiB
_WHOLE = Groups()


class Samples(NamedTuple):
    """One key's share of a call. The tensors have one shape, and `by` points into `names`."""

    key: str
    op: str
    values: torch.Tensor
    weights: torch.Tensor | None = None
    by: torch.Tensor | None = None
    names: Sequence[Any] | None = None
    quantiles: tuple[float, ...] = ()
    copies: int = 0  # as in `Table`


class Snapshot(NamedTuple):
    """What becomes an entry. It no longer depends on the caller's tensors."""

    key: str
    form: Form
    values: Any
    weights: Any
    size: int = 0  # in numbers


def checked(value: object, what: str) -> Checked:
    """A number, or a tensor that may still share the caller's memory."""
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = real_view(value, what)
        if stream := streams.of(tensor):
            streams.refuse_capture(stream, what)
        return tensor
    if isinstance(value, numbers.Integral | np.bool_):
        if abs(int(value)) > LARGEST_INT:
            raise ValueError(f"{what} is too large for a float64; scale it down")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple | range | collections.deque):
        return _stacked(value, what)
    fix = "log.text() takes strings" if isinstance(value, str) else "give each number its own key"
    raise TypeError(
        f"{what} is a {type(value).__name__}; pass a real number, a list of them, a tensor or an "
        f"array ({fix})"
    )


def _stacked(items: Sequence[Any], what: str) -> torch.Tensor:
    """A list as one tensor, on the device of those items that have one."""
    if not set(map(type, items)) <= {float, bool}:
        items = [checked(item, f"an item of {what}") for item in items]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    if not tensors:
        return as_tensor(items)
    shapes = {tuple(getattr(item, "shape", ())) for item in items}
    if len(shapes) > 1:
        raise ValueError(
            f"{what} is a list of items with the shapes {sorted(shapes)[:4]}; join them into one "
            "flat tensor, or pass one number for each"
        )
    like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    if len(tensors) == len(items) and len({(t.dtype, t.device) for t in tensors}) == 1:
        return torch.stack(tensors)
    # torch would promote an integer beside a bfloat16 to a bfloat16.
    parts = [as_tensor(item) for item in items]
    dtype = torch.float64 if streams.has_float64(like) else torch.float32
    dtype = dtype if any(part.is_floating_point() for part in parts) else torch.int64
    return torch.stack([_moved(part, like, dtype) for part in parts])


def _moved(tensor: torch.Tensor, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_cpu and not tensor.ndim:  # filling, unlike a copy from the host, never waits
        return like.new_full((), tensor.item(), dtype=dtype)
    return tensor.to(like.device, dtype, non_blocking=True)


def as_tensor(value: Checked | Sequence[float]) -> torch.Tensor:
    """Numbers become a tensor on the host, of integers if they all are and int64 can hold them."""
    if isinstance(value, torch.Tensor):
        return value
    array = np.array(value)
    return torch.from_numpy(array if array.dtype.kind in "bif" else array.astype(float))


def checked_weight(given: object, what: str) -> Checked | None:
    if given is None:
        return None
    weight = checked(given, what)
    if isinstance(weight, torch.Tensor):
        if (weight.dtype == torch.bool and weight.ndim) or streams.of(weight) is not None:
            return weight
        if weight.ndim:  # host memory can be checked at the call
            entries = readable(host_array(widened(weight)))
            if entries.size and not (entries.min() >= 0 and entries.max() < math.inf):
                raise ValueError(
                    f"{what} has a negative or non-finite entry; use 0 to leave a sample out"
                )
            return weight
        weight = +weight.item()
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"{what} is {weight}; it must be finite and not negative (use 0 to leave a sample out)"
        )
    return weight


def checked_amount(given: object, what: str) -> Checked:
    """One of `step()`'s amounts. Of the ranks that hold a DTensor, the first counts it."""
    amount = checked_weight(given, what)
    assert amount is not None
    if isinstance(amount, torch.Tensor):
        if amount.numel() != 1:
            raise ValueError(f"{what} has shape {tuple(amount.shape)}; pass its sum()")
        if amount.is_meta:
            raise ValueError(f"{what} is on the meta device, so it has no value")
    ranks = holders(given)
    return 0 if ranks and ranks[0] != rank() else amount


def checked_by(given: object, what: str) -> torch.Tensor:
    if isinstance(given, Sized) and not isinstance(given, torch.Tensor) and not len(given):
        given = np.zeros(0, int)
    by = as_tensor(checked(given, f"{what}: by"))
    if by.is_floating_point():
        raise TypeError(f"{what}: by must hold each sample's position in names, as integers")
    return by.view(torch.int64) if by.dtype == torch.uint64 else by


def checked_names(given: Any, what: str) -> Sequence[Any]:
    """A range, or a tuple of strings. Unlike 1, 1.0 and True, those are equal only if they are."""
    if type(given) is not list and (
        isinstance(given, str | bytes | torch.Tensor | set | frozenset)
        or not isinstance(given, Sized)
    ):
        order = ", in an order that all ranks share" if isinstance(given, Set) else ""
        raise TypeError(f"{what}: names is a {type(given).__name__}; pass a list or a range{order}")
    if len(given) > MAX_NAMES:
        raise ValueError(f"{what} has {len(given):,} names; the limit is {MAX_NAMES:,}")
    if isinstance(given, range):
        return given
    names = tuple(given)
    try:
        "".join(names)  # the quickest way to see that all are strings
    except TypeError:
        for name in names:
            if not isinstance(name, str | int | np.integer):
                message = f"{what}: the name {name!r} is neither a word nor an integer"
                raise TypeError(message) from None
        return tuple([name if isinstance(name, str) else f"{name}" for name in names])
    return names


def named_keys(key: str, names: Sequence[Any]) -> tuple[str, ...]:
    """A key for each name, and a reserved one for positions past the end."""
    words = [plain_text(name) if isinstance(name, str) else str(name) for name in names]
    if "" in words:
        raise ValueError(f"{key!r}: the name at position {words.index('')} is empty")
    while len(counts := collections.Counter(words)) < len(words):
        words = [f"{w}_{place}" if counts[w] > 1 else w for place, w in enumerate(words)]
    return (*[check_key(f"{key}/{word}") for word in words], OUTSIDE + key)


def fitted(tensor: torch.Tensor, shape: torch.Size, key: str, role: str) -> torch.Tensor:
    """A weight, mask or `by` with the value's shape. Only an axis of size 1 is stretched."""
    own = tensor.shape
    if own == shape:
        return tensor
    if own and (len(own) != len(shape) or any(a not in (1, b) for a, b in zip(own, shape))):  # noqa: B905
        raise ValueError(
            f"{key!r} has shape {tuple(shape)} but its {role} has shape {tuple(own)}; give a "
            f"number, or a {'tensor' if role == 'by' else 'mask'} with the value's axes, any of "
            "which may have size 1"
        )
    return tensor.expand(shape)


def lined_up(
    key: str, values: torch.Tensor, weight: Checked | None, by: torch.Tensor | None, names: Any
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The weights and the positions, checked against the values and given their shape."""
    shape = values.shape
    if names is not None and by is None:
        if shape[-1:] != (len(names),):
            raise ValueError(
                f"{key!r} has shape {tuple(shape)}, but with no by= its last axis needs one entry "
                f"for each of the {len(names):,} names"
            )
        by = _beside(values, torch.arange, len(names)).expand(shape)
    elif by is not None:
        by = fitted(by, shape, key, "by")
    if weight is not None and not isinstance(weight, torch.Tensor):
        dtype = torch.int64 if isinstance(weight, int) and weight < 2**63 else torch.float64
        number = weight if dtype == torch.int64 else float(weight)
        weight = _beside(values, torch.full, (), number, dtype=dtype)
    weights = None if weight is None else fitted(weight, shape, key, "weight")
    if by is not None and streams.of(by) is None:
        _check_positions(key, by, weights, len(names))
    return weights, by


def _beside(values: torch.Tensor, make: Any, *args: Any, **options: Any) -> torch.Tensor:
    """A new tensor where it will be used: on the host, unless the values are shrunk."""
    is_shrunk = values.numel() > MOST_RAW and streams.has_float64(values)
    made: torch.Tensor = make(*args, device=values.device if is_shrunk else "cpu", **options)
    return made


def _check_positions(key: str, by: torch.Tensor, weights: torch.Tensor | None, count: int) -> None:
    """A sample of weight 0 has no effect, so its position is free."""
    positions = by.numpy()
    if not positions.size or (highest := positions.item(positions.argmax())) < count:
        return
    if weights is not None and streams.of(weights) is not None:
        return
    if weights is None or ((widened(by) >= count) & (widened(weights) != 0)).any():
        raise ValueError(
            f"{key!r}: by holds {highest}, but names has only {count} entries; name every "
            "position, or use a negative one to leave a sample out"
        )


def snapshots(samples: Samples, readback: Readback) -> list[Snapshot]:
    """One for each chunk of the samples."""
    key, op, values, weights, by, names, quantiles, copies = samples
    if values.numel() > CHUNK:
        return [one for chunk in _chunks(samples) for one in snapshots(chunk, readback)]
    values = _flat(values)
    weights = None if weights is None else _flat(weights)
    by = None if by is None else _flat(by)
    tensors = [tensor for tensor in (values, weights, by) if tensor is not None]
    is_on_device = any(map(streams.of, tensors))
    dtypes = values.dtype, getattr(weights, "dtype", None), getattr(by, "dtype", None)
    most_raw = sketch.MOST_RAW if op == DISTRIBUTION else MOST_RAW
    if (count := values.numel()) <= most_raw or not _can_shrink(tensors):
        form = Form("samples", is_on_device, names, dtypes, quantiles, copies)
        copied = _copy(values, readback), _copy(by, readback)
        return [Snapshot(key, form, copied, _copy(weights, readback), count * len(tensors))]
    form = Form("shrunk", is_on_device, names, dtypes, quantiles, copies)
    if op == DISTRIBUTION and not is_on_device:
        array = readable(host_array(values))
        array = array if weights is None else array[(weights != 0).numpy()]
        summary = sketch.of_samples(array, quantiles)
        size = sum(2 * len(level.values) for level in summary.levels)
        return [Snapshot(key, form, (summary, len(array)), None, size)]
    groups = _WHOLE if names is None else Groups(by, len(names))
    is_sketch = op == DISTRIBUTION
    shrunk = (
        sketch.shrink(values, weights) if is_sketch else KINDS[op].shrink(values, weights, groups)
    )
    parts = [_copy(part, readback) for part in shrunk]
    return [Snapshot(key, form, parts, None, sum([getattr(part, "size", 1) for part in parts]))]


def _chunks(samples: Samples) -> Iterator[Samples]:
    """Views along the first axis, in order, so that no more than a chunk is ever copied."""
    size = len(samples.values)
    rows = CHUNK // (samples.values.numel() // size)
    for start in range(0, size, rows or 1):
        index = slice(start, start + rows) if rows else start
        yield samples._replace(
            values=samples.values[index],
            weights=None if samples.weights is None else samples.weights[index],
            by=None if samples.by is None else samples.by[index],
        )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor if tensor.ndim == 1 else tensor.reshape(-1))


def _can_shrink(tensors: Sequence[torch.Tensor]) -> bool:
    device = tensors[0].device
    fit = [tensor.device == device and tensor.dtype != torch.uint64 for tensor in tensors]
    return streams.has_float64(tensors[0]) and all(fit)


def _copy(part: Any, readback: Readback) -> Any:
    if not isinstance(part, torch.Tensor):
        return part
    if (stream := streams.of(part)) is None:
        return host_array(part).copy()
    return math.nan if part.is_meta else readback.copy(part, stream)
