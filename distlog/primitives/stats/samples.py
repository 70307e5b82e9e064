"""Checking what a caller records, and copying it. Nothing here waits for a device.

A few samples are copied to the host as they are, and many are first made small where they are.
"""

import collections
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence, Set, Sized
from typing import Any, TypeAlias

import msgspec
import numpy as np
import torch

from distlog.job.checks import check_key, plain_text
from distlog.job.device import streams
from distlog.job.device.readback import Array, Readback, host_array, readable
from distlog.job.device.tensors import holders, real_view, widened
from distlog.job.ranks import rank
from distlog.primitives.stats import sketch
from distlog.primitives.stats.batch import MOST_RAW, Form
from distlog.primitives.stats.kinds import KINDS, Groups, Shrunk
from distlog.primitives.stats.tables import DISTRIBUTION, OUTSIDE

_Single: TypeAlias = float | np.number[Any] | np.bool_ | torch.Tensor
Value: TypeAlias = _Single | Array | Sequence[_Single]
By: TypeAlias = int | Sequence[int] | torch.Tensor | Array
Names: TypeAlias = Iterable[str | int]
Checked: TypeAlias = float | torch.Tensor

LARGEST_INT = 2**960
MAX_NAMES = 100_000
CHUNK = 2**20  # samples that are made small at once, which keeps temporaries under 64 MiB
_ARRAYS = torch.Tensor, np.ndarray


class Samples(msgspec.Struct):
    """One key's share of a call. The tensors have one shape, and `by` points into `names`."""

    key: str
    op: str
    values: torch.Tensor
    weights: torch.Tensor | None = None
    by: torch.Tensor | None = None
    names: Sequence[Any] | None = None
    quantiles: tuple[float, ...] = ()
    copies: int = 0  # as in `StateTable`


class Snapshot(msgspec.Struct):
    """What becomes an entry. It no longer depends on the caller's tensors."""

    key: str
    form: Form
    values: Any
    weights: Any
    size: int = 0  # in numbers


def checked(value: object, what: str) -> Checked:
    """A number, or a tensor that may still share the caller's memory."""
    if isinstance(value, _ARRAYS):
        tensor = real_view(value, what)
        streams.refuse_capture(streams.of(tensor), what)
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
    copies = holders(given)
    return 0 if copies and copies.first != rank() else amount


def checked_by(given: object, key: str) -> torch.Tensor:
    by = as_tensor(checked(given, f"{key!r}: by"))
    if by.is_floating_point() and by.numel():
        raise TypeError(f"{key!r}: by must hold each sample's position in names, as integers")
    if by.is_floating_point():  # as an empty list is
        return by.long()
    return by.view(torch.int64) if by.dtype == torch.uint64 else by


def checked_names(given: Any, key: str) -> Sequence[Any]:
    """A range, or a tuple of strings. Unlike 1, 1.0 and True, those are equal only if they are."""
    is_refused = isinstance(given, str | bytes | torch.Tensor | set | frozenset)
    if is_refused or not isinstance(given, Sized):
        order = ", in an order that all ranks share" if isinstance(given, Set) else ""
        raise TypeError(
            f"{key!r}: names is a {type(given).__name__}; pass a list or a range{order}"
        )
    if len(given) > MAX_NAMES:
        raise ValueError(f"{key!r} has {len(given):,} names; the limit is {MAX_NAMES:,}")
    if isinstance(given, range):
        return given
    names: tuple[Any, ...] = tuple(given)  # type: ignore[arg-type]
    if set(map(type, names)) <= {str}:
        return names
    for name in names:
        if not isinstance(name, str | int | np.integer):
            raise TypeError(f"{key!r}: the name {name!r} is neither a word nor an integer")
    return tuple(name if isinstance(name, str) else f"{name}" for name in names)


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
    key: str, op: str, value: Checked, weight: Checked | None, by: torch.Tensor | None, names: Any
) -> Samples:
    """With the weight and the positions checked against the values, and given their shape."""
    values = as_tensor(value)
    shape = values.shape
    if names is not None and by is None:
        if shape[-1:] != (len(names),):
            raise ValueError(
                f"{key!r} has shape {tuple(shape)}, but with no by= its last axis needs one entry "
                f"for each of the {len(names):,} names"
            )
        by = torch.arange(len(names), device=_place_of_work(values)).expand(shape)
    elif by is not None:
        by = fitted(by, shape, key, "by")
    if weight is not None and not isinstance(weight, torch.Tensor):
        is_whole = isinstance(weight, int) and weight < 2**63
        number, dtype = (weight, torch.int64) if is_whole else (float(weight), torch.float64)
        weight = torch.full((), number, dtype=dtype, device=_place_of_work(values))
    weights = None if weight is None else fitted(weight, shape, key, "weight")
    return Samples(key, op, values, weights, by, names)


def _place_of_work(values: torch.Tensor) -> torch.device | str:
    """The host, unless the values will be shrunk."""
    return values.device if values.numel() > MOST_RAW and streams.has_float64(values) else "cpu"


def snapshots(samples: Samples, readback: Readback) -> list[Snapshot]:
    """One for each chunk of the samples."""
    count = samples.values.numel()
    if count > CHUNK:
        return [one for chunk in _chunks(samples) for one in snapshots(chunk, readback)]
    tensors = samples.values, samples.weights, samples.by
    given = [tensor for tensor in tensors if tensor is not None]
    is_on_device = any(map(streams.of, given))
    if samples.by is not None and streams.of(samples.by) is None:
        _check_positions(samples, samples.by.numpy())
    is_many = count > (sketch.MOST_RAW if samples.op == DISTRIBUTION else MOST_RAW)
    holds: Any
    if is_many and _can_shrink(given):
        holds, weights = "shrunk", None
        values, size = _shrunk(samples, is_on_device, readback)
    else:
        holds, weights = "samples", _copy(samples.weights, readback)
        values = _copy(samples.values, readback), _copy(samples.by, readback)
        size = count * len(given)
    if any(tensor.is_meta for tensor in given):
        holds = "nothing"
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in tensors)
    form = Form(holds, is_on_device, samples.names, dtypes, samples.quantiles, samples.copies)
    return [Snapshot(samples.key, form, values, weights, size)]


def unchecked_snapshot(
    key: str, op: str, values: Any, mask: Any, by: Any, names: Any
) -> Snapshot | None:
    """`snapshots` at half the cost, for a host tensor with a few positions or with a large mask.

    None for any other call. Only the shapes and the positions are checked.
    """
    other = mask if by is None else by
    if not (type(values) is type(other) is torch.Tensor and other.is_cpu) or streams.of(values):
        return None
    try:
        array = host_array(values.detach() if values.requires_grad else values)
        second = other.numpy()
    except (TypeError, RuntimeError):  # NumPy has nothing like them
        return None
    if array.shape != second.shape or not 0 < array.size <= CHUNK or values.dtype is torch.uint16:
        return None
    if mask is None and array.size <= MOST_RAW and type(names) in (list, tuple, range):
        names = tuple(names) if type(names) is list else names
        form = Form("samples", False, names, (values.dtype, None, other.dtype))
        if second.dtype.kind == "i" and second.item(second.argmax()) < len(names):
            return Snapshot(key, form, (array.flatten(), second.flatten()), None, 2 * array.size)
    elif by is None and names is None and op in ("mean", "sum") and other.dtype is torch.bool:
        form = Form("shrunk", False, None, (values.dtype, torch.bool, None))
        if array.size > MOST_RAW and values.is_floating_point():
            # Multiplying is much quicker than masking, but keeps a NaN that the mask leaves out.
            with np.errstate(all="ignore"):
                total = float((readable(array) * second).sum(dtype=float))
            if math.isfinite(total):
                return Snapshot(key, form, Shrunk(total, np.count_nonzero(second)), None)
    return None


def _chunks(samples: Samples) -> Iterator[Samples]:
    """Views along the first axis, in order, so that no more than a chunk is ever copied."""
    size = len(samples.values)
    rows = CHUNK // (samples.values.numel() // size)
    for start in range(0, size, rows or 1):
        index = slice(start, start + rows) if rows else start
        yield msgspec.structs.replace(
            samples,
            values=samples.values[index],
            weights=None if samples.weights is None else samples.weights[index],
            by=None if samples.by is None else samples.by[index],
        )


def _check_positions(samples: Samples, positions: Array) -> None:
    """A sample of weight 0 has no effect, so its position is free."""
    count = len(samples.names or ())
    if not positions.size or positions.item(positions.argmax()) < count:
        return
    outside = positions.ravel()
    if samples.weights is not None:
        if streams.of(samples.weights) is not None:
            return
        outside = outside[(widened(samples.weights) != 0).numpy().ravel()]
    if (outside >= count).any():
        raise ValueError(
            f"{samples.key!r}: by holds {outside.max()}, but names has only {count} entries; name "
            "every position, or use a negative one to leave a sample out"
        )


def _can_shrink(tensors: list[torch.Tensor]) -> bool:
    first = tensors[0]
    are_usable = all(t.device == first.device and t.dtype is not torch.uint64 for t in tensors)
    return are_usable and streams.has_float64(first)


def _shrunk(samples: Samples, is_on_device: bool, readback: Readback) -> tuple[Any, int]:
    """An entry's values, and how many numbers they are."""
    values = _flat(samples.values)
    weights = None if samples.weights is None else _flat(samples.weights)
    shrunk: Sequence[Any]
    if samples.op != DISTRIBUTION:
        positions = None if samples.by is None else _flat(samples.by)
        groups = Groups(positions, len(samples.names or ()))
        shrunk = KINDS[samples.op].shrink(values, weights, groups)
    elif is_on_device:
        shrunk = sketch.shrink(values, weights)
    else:
        array = readable(host_array(values))
        array = array if weights is None else array[(weights != 0).numpy()]
        summary = sketch.of_samples(array, samples.quantiles)
        return (summary, len(array)), sum([2 * len(level.values) for level in summary.levels])
    parts = [_copy(part, readback) if isinstance(part, torch.Tensor) else part for part in shrunk]
    if not is_on_device and samples.by is None:  # numbers, as a kind may give them itself
        parts = [readable(np.asarray(part)).item() for part in parts]
    return parts, sum([getattr(part, "size", 1) for part in parts])


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor.flatten())


def _copy(tensor: torch.Tensor | None, readback: Readback) -> Any:
    """Its elements, flat and on the host."""
    if tensor is None:
        return None
    tensor = widened(tensor)
    if (stream := streams.of(tensor)) is None:
        return host_array(tensor).flatten()
    return None if tensor.is_meta else readback.copy(tensor, stream)
