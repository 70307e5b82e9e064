"""Turning what callers pass into plain, detached tensors."""

import functools
import sys
import zlib
from typing import Any

import numpy as np
import torch

# torch can store these, but has few kernels for them.
_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64}


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def holders(value: Any) -> tuple[int, ...]:
    """The global ranks that hold a replicated DTensor, in order. Empty for any other value."""
    if type(value) is torch.Tensor or not is_dtensor(value):
        return ()
    return _ranks_of(value.device_mesh)[0]


def copies_of(value: Any) -> int:
    """A number for `holders` that is the same on each of them, and 0 if there are none."""
    if type(value) is torch.Tensor or not is_dtensor(value):
        return 0
    return _ranks_of(value.device_mesh)[1]


@functools.lru_cache(maxsize=16)
def _ranks_of(mesh: Any) -> tuple[tuple[int, ...], int]:
    ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
    return ranks, 1 + zlib.crc32(repr(ranks).encode())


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
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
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


def real_tensor(value: object, what: str) -> torch.Tensor:
    """A tensor or array of real numbers, in a dtype that torch can compute with."""
    return widened(real_view(value, what))


def real_view(value: object, what: str) -> torch.Tensor:
    """Like `real_tensor`, but a tensor keeps its dtype, and so is never copied."""
    if isinstance(value, np.ndarray):
        tensor = from_array(value, what)
    elif isinstance(value, torch.Tensor):
        tensor = plain(value, what)
    else:
        raise TypeError(f"{what} is a {type(value).__name__}; pass a tensor or an array")
    if tensor.is_complex():
        raise TypeError(f"{what} is complex; pass its abs(), or its real part")
    return tensor


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.itemsize == 1 and tensor.is_floating_point():
        return tensor.float()
    return tensor.to(_WIDENED[tensor.dtype]) if tensor.dtype in _WIDENED else tensor
