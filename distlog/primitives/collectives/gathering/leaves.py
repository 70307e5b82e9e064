"""One leaf of a gather, as a batch of rows that can cross the process group."""

from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.device.tensors import from_array, plain
from distlog.primitives.collectives.gathering.items import ItemCodec, dtype_name
from distlog.primitives.collectives.gathering.tree import SCALAR_TYPES, are_scalars, name_leaf


class Form(NamedTuple):
    """What the other ranks must know of a leaf. A list's `shape` is that of its encoded bytes."""

    kind: str  # "tensor", "array", "list" or "None"
    dtype: str
    shape: tuple[int, ...]
    axis: int
    rows: int
    on_accelerator: bool = False


class Leaf(NamedTuple):
    original: Any
    form: Form
    payload: torch.Tensor | None


def read_leaf(path: str, value: Any, dim: int, codec: ItemCodec) -> Leaf:
    if type(value) is torch.Tensor and dim == 0 and value.layout is torch.strided:
        # The usual leaf, without the cost of preparing its error messages.
        if not (value.requires_grad or value.is_nested or value.is_meta or value.is_quantized):
            shape = tuple(value.shape) or (1,)
            form = Form("tensor", dtype_name(value.dtype), shape, 0, shape[0], not value.is_cpu)
            return Leaf(value, form, value)
    if value is None:
        return Leaf(None, Form("None", "uint8", (0,), 0, 0), None)
    what = f"gather: {name_leaf(path)}"
    if isinstance(value, torch.Tensor):
        return _numeric(value, "tensor", plain(value, what), dim, what)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            return _numeric(value, "array", from_array(value, what), dim, what)
        if value.ndim <= 1 and value.dtype.kind in "OSUT":
            items = value.reshape(-1).tolist()
            if codec.takes_any_item or are_scalars(items):
                return _listed(value, items, codec, what)
    elif isinstance(value, list | tuple):
        return _listed(value, value if isinstance(value, list) else list(value), codec, what)
    elif isinstance(value, SCALAR_TYPES):
        return _listed(value, [value], codec, what)
    raise TypeError(
        f"{what} is a {type(value).__name__}; pass tensors, arrays, strings, bytes, paths and "
        "numbers, in dicts, lists, tuples and dataclasses"
    )


def _numeric(original: Any, kind: str, tensor: torch.Tensor, dim: int, what: str) -> Leaf:
    shape = tuple(tensor.shape)
    if not shape:
        shape, axis = (1,), 0
    elif -len(shape) <= dim < len(shape):
        axis = dim % len(shape)
    elif tensor.numel() == 0:
        shape, axis = (0,), 0
    else:
        raise ValueError(f"{what} has shape {shape}, which has no dim {dim}; gather it separately")
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no values")
    form = Form(kind, dtype_name(tensor.dtype), shape, axis, shape[axis], not tensor.is_cpu)
    return Leaf(original, form, tensor)


def _listed(original: Any, items: list[Any], codec: ItemCodec, what: str) -> Leaf:
    payload = torch.frombuffer(codec.encode(items, what), dtype=torch.uint8)
    return Leaf(original, Form("list", "uint8", (len(payload),), 0, len(items)), payload)


def padded(tensor: torch.Tensor, shape: list[int], axis: int, fill: float) -> torch.Tensor:
    """The tensor, filled up at the end of each other axis to that axis's size in `shape`."""
    tensor = torch.atleast_1d(tensor)
    shape = [*shape[:axis], tensor.shape[axis], *shape[axis + 1 :]]
    if list(tensor.shape) == shape:
        return tensor
    whole = tensor.new_full(shape, fill)
    whole[tuple(map(slice, tensor.shape))] = tensor
    return whole


def like_original(leaf: Leaf, kind: str, joined: Any) -> Any:
    """The joined rows, in the container or on the device that the caller used."""
    original = leaf.original
    if kind == "list":
        if isinstance(original, np.ndarray):
            return np.fromiter(joined, object) if original.dtype == object else np.array(joined)
        return tuple(joined) if isinstance(original, tuple) else joined
    if kind == "array":
        return joined.cpu().numpy()
    if isinstance(original, torch.Tensor):
        return joined if joined.device == original.device else joined.to(original.device)
    return joined.cpu()
