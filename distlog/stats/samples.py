"""Checking and snapshotting what a caller records. Nothing here reads a device's memory."""

import math
import numbers
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch

from distlog.device import streams
from distlog.device.streams import refuse_capture as refuse_capture
from distlog.device.tensors import real_tensor

Value: TypeAlias = float | np.number[Any] | np.bool_ | torch.Tensor | np.ndarray[Any, Any]
Snapshot: TypeAlias = float | torch.Tensor

# Up to here one copy is cheaper than the several kernels of a reduction.
MOST_RAW_SAMPLES = 256
LARGEST_INT = 2**960


class Samples(NamedTuple):
    """Snapshots: numbers, or 0-d or flat tensors. No `weights` means that each sample counts once.

    With a `scale`, `values` is already a weighted total, in units of `scale`.
    """

    values: Snapshot
    weights: Snapshot | None
    scale: int | None = None


def checked_weight(weight: object, what: str) -> Snapshot | None:
    """The weight as a number, or as a tensor that may still share the caller's memory."""
    if weight is None:
        return None
    checked = _checked(weight, what)
    if isinstance(checked, torch.Tensor):
        if streams.of(checked) is not None:
            return checked
        # Host memory can be checked at the call for free.
        if checked.dim() > 0:
            entries = (checked.float() if checked.dtype == torch.bfloat16 else checked).numpy()
            if entries.size and not (entries.min() >= 0 and entries.max() < math.inf):
                raise ValueError(
                    f"{what} has a negative or non-finite entry; use 0 to leave a sample out"
                )
            return checked
        checked = cast(float, checked.tolist())
    if not 0 <= checked < math.inf:
        raise ValueError(
            f"{what} is {checked}; it must be finite and not negative (use 0 to leave a sample out)"
        )
    return checked


def take(key: str, value: object, weight: Snapshot | None, op: str) -> list[Samples]:
    """Snapshot one value, given a weight from `checked_weight`."""
    values = _checked(value, f"the value of {key!r}")
    shape = tuple(values.shape) if isinstance(values, torch.Tensor) else ()
    weight_shape = tuple(weight.shape) if isinstance(weight, torch.Tensor) else ()
    count = math.prod(shape)
    if weight is not None and weight_shape != shape and (weight_shape or count != 1):
        raise ValueError(
            f"{key!r} has shape {shape} but its weight has shape {weight_shape}; give a mask of "
            "the value's shape, or a number with a one-element value such as its mean"
        )
    if count == 0:
        return []
    if count > MOST_RAW_SAMPLES:
        assert isinstance(values, torch.Tensor)
        mask = weight if isinstance(weight, torch.Tensor) else None
        if _can_reduce(values, mask):
            return _reduced(values.reshape(-1), None if mask is None else mask.reshape(-1), op)
    return [Samples(_copy(values, count), None if weight is None else _copy(weight, count))]


def _checked(value: object, what: str) -> Snapshot:
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = real_tensor(value, what)
        refuse_capture(streams.of(tensor), what)
        return tensor
    if isinstance(value, numbers.Integral | np.bool_):
        if abs(int(value)) > LARGEST_INT:
            raise ValueError(f"{what} is too large for a float64; scale it down")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    fix = "log.text() takes strings" if isinstance(value, str) else "give each number its own key"
    raise TypeError(
        f"{what} is a {type(value).__name__}; pass a real number, a tensor or an array ({fix})"
    )


def _copy(item: Snapshot, count: int) -> Snapshot:
    if not isinstance(item, torch.Tensor):
        return item
    return item.reshape(() if count == 1 else -1).clone()


def _can_reduce(values: torch.Tensor, mask: torch.Tensor | None) -> bool:
    if not streams.has_float64(values) or values.dtype == torch.uint64:
        return False
    return mask is None or (mask.device == values.device and mask.dtype != torch.uint64)


def _reduced(values: torch.Tensor, mask: torch.Tensor | None, op: str) -> list[Samples]:
    weight: Snapshot = len(values)
    if mask is not None:
        weight = mask.sum(dtype=torch.float64)
        if mask.dtype != torch.bool:
            weight = weight.masked_fill((mask < 0).any(), math.nan)
    if op not in ("mean", "sum"):
        return [Samples(_chosen(values, mask, op), weight)]

    def weighted_total(terms: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if mask is not None:
            if mask.dtype != torch.bool:
                terms = terms.to(dtype) * mask.to(dtype)
            terms = terms.masked_fill(mask == 0, 0)  # a NaN times 0 is still NaN
        return terms.sum(dtype=dtype)

    if values.is_floating_point() or (mask is not None and mask.is_floating_point()):
        return [Samples(weighted_total(values, torch.float64), weight, 1)]
    # Summed in halves, so that int64 cannot overflow. Each half carries half of the weight.
    whole = values.long()
    return [
        Samples(weighted_total(whole >> 32, torch.int64), weight / 2, 2**32),
        Samples(weighted_total(whole & 0xFFFFFFFF, torch.int64), weight / 2, 1),
    ]


def _chosen(values: torch.Tensor, mask: torch.Tensor | None, op: str) -> torch.Tensor:
    if mask is not None:
        counted = mask != 0
        positions = torch.arange(len(values), device=values.device)
        latest = values.gather(0, (positions * counted).amax(0, keepdim=True))
        values = torch.where(counted, values, latest)  # any counted sample is a neutral filler
    if op == "last":
        return values[-1].clone()
    return values.amin() if op == "min" else values.amax()
