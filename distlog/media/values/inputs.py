"""The caller's data as tensors, with nothing copied or converted on a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.job.device import streams
from distlog.job.device.tensors import from_array, plain, real_tensor


def view_of(value: object, what: str) -> torch.Tensor:
    """Like `real_tensor`, but a rare dtype is left for `chunks` to widen a piece at a time."""
    if isinstance(value, np.ndarray):
        value = from_array(value, what)
    if not isinstance(value, torch.Tensor) or value.is_complex():
        return real_tensor(value, what)  # raises, and says what to pass
    if value.is_meta:
        raise ValueError(f"{what} is a meta tensor, which has no values; pass a real one")
    return plain(value, what)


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
