"""Turning what callers pass into plain, detached tensors."""

import sys
import weakref
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.mesh import ranks_of

COMMON_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool}
COMMON_DTYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
# torch can store these, but has few kernels for them.
_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64}


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


class Holders(NamedTuple):
    """The ranks that hold copies of a replicated DTensor."""

    first: int  # the lowest global rank
    name: int  # for the whole set: the same on each of them, and never 0


_holders: weakref.WeakKeyDictionary[Any, Holders] = weakref.WeakKeyDictionary()  # by mesh


def holders(value: Any) -> Holders | None:
    """Of a DTensor, or of a list of them on one mesh. None for any other value."""
    if type(value) is torch.Tensor:
        return None
    if isinstance(value, list | tuple) and value and is_dtensor(value[0]):
        found = set(map(holders, value))
        return found.pop() if len(found) == 1 else None
    if not is_dtensor(value):
        return None
    if (mesh := value.device_mesh) not in _holders:
        ranks = sorted(ranks_of(mesh))
        _holders[mesh] = Holders(ranks[0], 1 + zlib.crc32(repr(ranks).encode()))
    return _holders[mesh]


def copies_of(value: Any) -> int:
    """The name of its `holders`, or 0 if it has none."""
    found = holders(value)
    return found.name if found else 0


def plain(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """A dense, detached tensor with the same values. It may share memory with `tensor`."""
    if type(tensor) is not torch.Tensor:
        wrapper: Any = tensor
        if is_dtensor(tensor):
            if not all(placement.is_replicate() for placement in wrapper.placements):
                raise ValueError(
                    f"{what} is a DTensor with placements {wrapper.placements}, so this rank holds "
                    "only part of it; pass its full_tensor(), called on every rank"
                )
            return plain(wrapper.to_local(), what)
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = wrapper.wait()
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{what} is a sparse, nested or quantized tensor; pass a dense one")
    return tensor.detach() if tensor.requires_grad else tensor


def from_array(array: np.ndarray[Any, Any], what: str) -> torch.Tensor:
    """The array as a tensor, sharing its memory where torch can."""
    if array.dtype.kind not in "biufc" or isinstance(array, np.ma.MaskedArray):
        kind = "a masked array" if array.dtype.kind in "biufc" else f"an array of {array.dtype}"
        raise TypeError(f"{what} is {kind}; pass a plain array of numbers")
    if array.dtype.kind == "f" and array.itemsize > 8:
        array = array.astype(np.float64)
    steps_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (array.flags.writeable and array.dtype.isnative and steps_fit):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def real_view(value: object, what: str) -> torch.Tensor:
    """A tensor or array of real numbers. A tensor keeps its dtype, and so is never copied."""
    if isinstance(value, torch.Tensor):
        tensor = plain(value, what)
    elif isinstance(value, np.ndarray):
        tensor = from_array(value, what)
    else:
        raise TypeError(f"{what} is a {type(value).__name__}; pass a tensor or an array")
    if tensor.dtype.is_complex:
        raise TypeError(f"{what} is complex; pass its abs(), or its real part")
    return tensor


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that torch can compute with."""
    dtype = tensor.dtype
    if dtype in COMMON_DTYPES:
        return tensor
    if dtype.is_floating_point:  # of eight bits
        return tensor.float()
    return tensor.to(_WIDENED[dtype]) if dtype in _WIDENED else tensor
