"""One leaf of a gather, as a batch of rows that can cross the process group."""

import functools
import json
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.collectives.tree import ITEM_TYPES, name_leaf
from distlog.device.tensors import from_array, plain


class Form(NamedTuple):
    """What the other ranks must know of a leaf. A list's `shape` is that of its JSON bytes."""

    kind: str  # "tensor", "array", "list" or "None"
    dtype: str
    shape: tuple[int, ...]
    axis: int
    rows: int


class Leaf(NamedTuple):
    original: Any
    form: Form
    payload: torch.Tensor | None


def read_leaf(path: str, value: Any, dim: int) -> Leaf:
    if type(value) is torch.Tensor and dim == 0 and value.layout is torch.strided:
        # The usual leaf, without the cost of preparing its error messages.
        if not (value.requires_grad or value.is_nested or value.is_meta or value.is_quantized):
            shape = value.shape or (1,)
            return Leaf(value, Form("tensor", _dtype_name(value.dtype), shape, 0, shape[0]), value)
    if value is None:
        return Leaf(None, Form("None", "uint8", (0,), 0, 0), None)
    what = f"gather: {name_leaf(path)}"
    if isinstance(value, torch.Tensor):
        return _numeric(value, "tensor", plain(value, what), dim, what)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            return _numeric(value, "array", from_array(value, what), dim, what)
        if value.ndim <= 1 and all(isinstance(item, ITEM_TYPES) for item in value.flat):
            return _listed(value, list(value.flat))
    elif isinstance(value, list | tuple):
        return _listed(value, value)
    elif isinstance(value, ITEM_TYPES):
        return _listed(value, [value])
    raise TypeError(
        f"{what} is a {type(value).__name__}; pass tensors, arrays, strings and numbers, "
        "in dicts, lists, tuples and dataclasses"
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
    return Leaf(original, Form(kind, _dtype_name(tensor.dtype), shape, axis, shape[axis]), tensor)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _listed(original: Any, items: Any) -> Leaf:
    text = json.dumps(items, default=_plain_number).encode()
    payload = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return Leaf(original, Form("list", "uint8", (len(text),), 0, len(items)), payload)


def _plain_number(number: Any) -> Any:
    if isinstance(number, np.bool_):
        return bool(number)
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def parse_items(payload: torch.Tensor) -> list[Any]:
    return list(json.loads(payload.cpu().numpy().tobytes()))


def like_original(leaf: Leaf, kind: str, joined: Any) -> Any:
    """The joined rows, in the container or on the device that the caller used."""
    original = leaf.original
    if kind == "list":
        if isinstance(original, np.ndarray):
            return np.array(joined, dtype=object if original.dtype == object else None)
        return tuple(joined) if isinstance(original, tuple) else joined
    if kind == "array":
        return joined.cpu().numpy()
    if isinstance(original, torch.Tensor):
        return joined if joined.device == original.device else joined.to(original.device)
    return joined.cpu()
