"""The caller's data as tensors, and working through them in a bounded amount of memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from distlog.job.device import streams
from distlog.job.device.tensors import real_view
from distlog.media.formats import Array

# A conversion holds about four chunks at once, and may take 64 MiB of the device's memory.
_DEVICE_BYTES = 12 * 2**20
_HOST_BYTES = 2**20  # stays in the cache


def view_of(value: object, what: str) -> torch.Tensor:
    """A rare dtype is left for `chunks` to widen a piece at a time."""
    if (tensor := real_view(value, what)).is_meta:
        raise ValueError(f"{what} is a meta tensor, which has no values; pass a real one")
    return tensor


def shape_of(value: object, what: str) -> tuple[int, ...]:
    """Checks that `view_of` will accept the value, without copying an array."""
    if isinstance(value, np.ndarray):
        view_of(value.flat[:0] if value.ndim else value, what)
        return tuple(value.shape)
    return tuple(view_of(value, what).shape)


def rows_of(values: Any, what: str) -> tuple[Sequence[Any], tuple[int, ...]]:
    """An array, or a list that stands for one, as rows yet to be stacked, and its whole shape."""
    if not isinstance(values, list | tuple):
        return [values], shape_of(values, what)
    irregular = TypeError(f"{what}: the list is not a regular array of numbers")
    rows = [row for value in values for row in _leaves(value)]
    if not any(isinstance(row, torch.Tensor) for row in rows):
        try:
            array = np.array(values, dtype=float)
        except (TypeError, ValueError):
            raise irregular from None
        return [array], array.shape
    nested = [value for value in values if isinstance(value, list | tuple)]
    if nested and (len(nested) < len(values) or len(set(map(len, nested))) > 1):
        raise irregular
    rows = [row if isinstance(row, torch.Tensor) else np.asarray(row) for row in rows]
    if len(shapes := {shape_of(row, what) for row in rows}) > 1:
        raise irregular
    return rows, (len(values), *([len(nested[0])] if nested else []), *shapes.pop())


def _leaves(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and streams.of(value) is not None


def check_one_device(values: Sequence[Any], what: str) -> None:
    places = {str(value.device) if is_on_device(value) else "cpu" for value in values}
    if len(places) > 1:
        raise ValueError(f"{what} on {sorted(places)}; use one device")


def rearranged(tensor: torch.Tensor, axes: Sequence[str], wanted: Sequence[str]) -> torch.Tensor:
    """A view with the `wanted` axes, of which those that it lacks have size 1."""
    import einops

    result = " ".join(axis if axis in axes else "1" for axis in wanted)
    return einops.rearrange(tensor, f"{' '.join(axes)} -> {result}")


def widest_float(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if streams.has_float64(tensor) else torch.float32


def chunks(
    tensors: Sequence[torch.Tensor], work: torch.dtype
) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
    """The tensors as if stacked, in row-major pieces that stay small when converted to `work`.

    Each piece keeps every axis, and comes with its place in the stack. It may be a view.
    """
    budget = _DEVICE_BYTES if is_on_device(tensors[0]) else _HOST_BYTES
    row = 0
    for (dtype, _), run in itertools.groupby(tensors, lambda tensor: (tensor.dtype, tensor.shape)):
        alike = list(run)
        most = budget // max(work.itemsize, dtype.itemsize)
        count = max(most // max(alike[0].numel(), 1), 1)
        for start in range(0, len(alike), count):
            group = alike[start : start + count]
            stack = torch.stack(group) if len(group) > 1 else group[0][None]
            for place in _places(tuple(stack.shape), most):
                yield (slice(row, row + len(group)), *place[1:]), stack[place]
            row += len(group)


def _places(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    if math.prod(shape) <= most:
        yield (slice(None),) * len(shape)
        return
    step = max(most // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        for inner in _places(shape[1:], most):
            yield (slice(start, start + step), *inner)


def converted(chunk: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy in row-major order."""
    return chunk.to(dtype, copy=True, memory_format=torch.contiguous_format)


def storable(dtype: torch.dtype) -> torch.dtype:
    """The dtype, unless NumPy may lack it."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def copied(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """A `Portion.shrink` that keeps every value."""
    for _, chunk in chunks(tensors, storable(tensors[0].dtype)):
        yield converted(chunk, storable(chunk.dtype))


def finite_extremes(
    chunk: torch.Tensor, work: torch.dtype, axes: tuple[int, ...] = ()
) -> tuple[torch.Tensor, torch.Tensor]:
    """Over `axes`, or over all. With no finite value, the lowest is inf and the highest -inf."""
    values = converted(chunk, work)
    low = values.nan_to_num_(math.inf, math.inf, math.inf).amin(axes)
    return low, values.nan_to_num_(-math.inf, -math.inf, -math.inf).amax(axes)


def joined(pieces: list[Array], shape: Sequence[int]) -> Array:
    """The array that was cut into `pieces`. Empties the list, so that they can be freed."""
    flat = [piece.reshape(-1) for piece in pieces]
    pieces.clear()
    return (flat[0] if len(flat) == 1 else np.concatenate(flat)).reshape(shape)
