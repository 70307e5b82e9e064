"""One rank's share of a gather: its data taken apart into named leaves, and put back together."""

import copy
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from types import NoneType
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from distlog.job.checks import MAX_KEYS, check_nesting
from distlog.job.device.tensors import from_array, plain
from distlog.primitives.collectives.gathering.items import (
    ItemCodec,
    dtype_name,
    field_names,
    joined_strings,
)

# Leaves of gather's own: the dataset indices, and the bytes of lists' tensors on an accelerator.
INDEX_PATH = "index="
ITEM_TENSORS_PATH = "lists="

_SCALARS = (str, bytes, numbers.Real, np.bool_, PurePath)
_ARRAYS = (torch.Tensor, np.ndarray)
_PASSED_THROUGH = (NoneType, torch.dtype, torch.device, np.dtype)  # these hold no rows


class LeafForm(msgspec.Struct, array_like=True):
    """What the other ranks must know of a leaf. A list's `shape` is that of its encoded bytes."""

    kind: str  # "tensor", "array", "list" or "None"
    dtype: str
    shape: tuple[int, ...]
    axis: int
    rows: int
    on_accelerator: bool = False


class Leaf(NamedTuple):
    original: Any
    form: LeafForm
    payload: torch.Tensor | None


class Description(msgspec.Struct, array_like=True):
    """What one rank tells the others. All but `options` go by path."""

    options: dict[str, Any]
    forms: dict[str, LeafForm]
    containers: dict[str, str]  # only to explain a mismatch
    unclear_lists: list[str]  # could be samples or structure, and `lists=` does not say


class Share:
    """The leaves of one rank's data."""

    def __init__(self, dim: int, lists: str | None) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.codec = ItemCodec(takes_any_item=lists == "batch")
        self._dim = dim
        self._lists = lists
        self._containers: dict[str, str] = {}
        self._unclear_lists: list[str] = []

    def read(self, data: Any, index: Any, options: dict[str, Any]) -> str:
        """Take the data apart, and return its `Description` as JSON."""
        self._add(data, "", 0)
        if index is not None:
            self.leaves[INDEX_PATH] = _read_leaf(INDEX_PATH, self._ids(index), 0, self.codec)
        if self.codec.takes_any_item:
            parts = self.codec.on_device or [torch.empty(0, dtype=torch.uint8, device="cpu")]
            joined = torch.cat([part.to(parts[0].device) for part in parts])
            self.leaves[ITEM_TENSORS_PATH] = _read_leaf(ITEM_TENSORS_PATH, joined, 0, self.codec)
        forms = {path: leaf.form for path, leaf in self.leaves.items()}
        description = Description(options, forms, self._containers, self._unclear_lists)
        return msgspec.json.encode(description).decode()

    def rebuilt(self, node: Any, new_leaf: Callable[[str], Any], path: str = "") -> Any:
        """The data that was read, with `new_leaf(path)` in place of each leaf."""
        if path in self.leaves:
            return new_leaf(path)
        children = _children(node) or []
        return _refilled(node, [self.rebuilt(old, new_leaf, path + step) for step, old in children])

    def accelerators(self) -> list[torch.device]:
        payloads = (leaf.payload for leaf in self.leaves.values())
        return [tensor.device for tensor in payloads if tensor is not None and not tensor.is_cpu]

    def _add(self, node: Any, path: str, depth: int) -> None:
        check_nesting(depth, "gather: the data")
        if isinstance(node, _ARRAYS) or self._is_batch(node):
            self._add_leaf(node, path)
        elif self._lists is None and isinstance(node, list) and _could_be_samples(node):
            self._unclear_lists.append(path)
        elif (children := _children(node)) is None:
            self._add_leaf(node, path)
        else:
            self._containers[path] = _describe_container(node)
            for step, child in children:
                self._add(child, path + step, depth + 1)

    def _is_batch(self, node: Any) -> bool:
        if not isinstance(node, list):
            return isinstance(node, tuple) and not _is_named(node) and _are_all(node, _SCALARS)
        if self._lists == "structure":
            return _are_all(node, _SCALARS)
        return self._lists == "batch" or _are_all(node, (*_SCALARS, NoneType))

    def _add_leaf(self, value: Any, path: str) -> None:
        if len(self.leaves) >= MAX_KEYS:
            raise ValueError(
                f"gather: the data has over {MAX_KEYS:,} leaves; stack them first, or pass "
                "lists='batch' if a list holds one sample in each item"
            )
        self.leaves[path] = _read_leaf(path, value, self._dim, self.codec)

    def _ids(self, index: Any) -> torch.Tensor:
        ids = index
        if not isinstance(ids, torch.Tensor):
            ids = torch.as_tensor(np.array(index), device="cpu")
        if ids.dim() > 1 or (ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool)):
            raise ValueError(
                f"gather: index is {ids.dtype} of shape {tuple(ids.shape)}; "
                "give one integer per row"
            )
        for path, leaf in self.leaves.items():
            if leaf.form.kind != "None" and leaf.form.rows != ids.numel():
                raise ValueError(
                    f"gather: {name_leaf(path)} has {leaf.form.rows} rows but index has "
                    f"{ids.numel()}; give one dataset index per row"
                )
        return ids.long()


def name_leaf(path: str) -> str:
    if not path:
        return "the data"
    return f"leaf {path[1:-1] if path.count('[') == 1 and path[0] + path[-1] == '[]' else path}"


def _could_be_samples(items: list[Any]) -> bool:
    """Samples are of one kind. Sizes play no part, so every batch of a job gets the same answer.

    >>> _could_be_samples([np.ones(2), np.ones(3)]), _could_be_samples([np.ones(2), np.eye(2)])
    (True, False)
    """
    kinds: set[object] = set()
    for item in items:
        if isinstance(item, torch.Tensor):
            kinds.add((dtype_name(item.dtype), item.ndim))
        elif isinstance(item, np.ndarray) and item.dtype.kind in "biufc":
            kinds.add((item.dtype.name, item.ndim))
        elif not isinstance(item, (*_SCALARS, NoneType)):  # which may stand in for any sample
            kinds.add("container")
    return len(kinds) == 1


def _are_all(items: Sequence[Any], kinds: tuple[type, ...]) -> bool:
    return joined_strings(items) is not None or all(
        issubclass(kind, kinds) for kind in set(map(type, items))
    )


def _is_named(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _children(node: Any) -> list[tuple[str, Any]] | None:
    """Each child of a container, after its step in a path. None for anything else."""
    if isinstance(node, Mapping):
        keys = (key.item() if isinstance(key, np.generic) else key for key in node)
        return [(f"[{key!r}]", child) for key, child in zip(keys, node.values(), strict=True)]
    if (names := field_names(type(node))) is not None:
        return [(f".{name}", getattr(node, name)) for name in names]
    if isinstance(node, list | tuple):
        return [(f"[{place}]", child) for place, child in enumerate(node)]
    return None


def _refilled(node: Any, children: list[Any]) -> Any:
    """A container like `node`. A class's `__init__` may have other parameters, or side effects."""
    if _is_named(node):
        return tuple.__new__(type(node), children)
    if isinstance(node, list | tuple):
        return type(node)(children)
    if isinstance(node, Mapping):
        # A copy keeps the type, and a defaultdict's factory.
        mapping: Any = copy.copy(node) if hasattr(node, "__setitem__") else {}
        for key, child in zip(node, children, strict=True):
            mapping[key] = child
        return mapping
    record = copy.copy(node)
    for name, child in zip(field_names(type(node)) or (), children, strict=True):
        object.__setattr__(record, name, child)
    return record


def _describe_container(node: Any) -> str:
    if isinstance(node, list | tuple) and not _is_named(node):
        kind = "list" if isinstance(node, list) else "tuple"
        return f"a {kind} of {len(node)} item{'s' * (len(node) != 1)}"
    return "a dict" if isinstance(node, Mapping) else f"a {type(node).__name__}"


def _read_leaf(path: str, value: Any, dim: int, codec: ItemCodec) -> Leaf:
    if isinstance(value, _PASSED_THROUGH):
        return Leaf(value, LeafForm("None", "uint8", (0,), 0, 0), None)
    what = f"gather: {name_leaf(path)}"
    if isinstance(value, torch.Tensor):
        return _numeric(value, "tensor", plain(value, what), dim, what)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            return _numeric(value, "array", from_array(value, what), dim, what)
        if value.ndim <= 1 and value.dtype.kind in "OSUT":
            items = value.reshape(-1).tolist()
            if codec.takes_any_item or _are_all(items, _SCALARS):
                return _listed(value, items, codec, what)
    elif isinstance(value, list | tuple):
        return _listed(value, list(value), codec, what)
    elif isinstance(value, _SCALARS):
        return _listed(value, [value], codec, what)
    raise TypeError(
        f"{what} is a {type(value).__name__}; pass tensors, arrays, strings, bytes, paths and "
        "numbers, in dicts, lists, tuples and dataclasses"
    )


def _numeric(original: Any, kind: str, tensor: torch.Tensor, dim: int, what: str) -> Leaf:
    shape = tuple(tensor.shape)
    if not shape:
        shape = (1,)
        axis = 0
    elif -len(shape) <= dim < len(shape):
        axis = dim % len(shape)
    elif tensor.numel() == 0:
        shape = (0,)
        axis = 0
    else:
        raise ValueError(f"{what} has shape {shape}, which has no dim {dim}; gather it separately")
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no values")
    form = LeafForm(kind, dtype_name(tensor.dtype), shape, axis, shape[axis], not tensor.is_cpu)
    return Leaf(original, form, tensor)


def _listed(original: Any, items: list[Any], codec: ItemCodec, what: str) -> Leaf:
    payload = torch.frombuffer(codec.encode(items, what), dtype=torch.uint8)
    return Leaf(original, LeafForm("list", "uint8", (len(payload),), 0, len(items)), payload)


def like_original(leaf: Leaf, kind: str, joined: Any) -> Any:
    """The joined rows, in the container or on the device that the caller used."""
    original = leaf.original
    if kind == "None":
        return original
    if kind == "list":
        if isinstance(original, np.ndarray):
            return np.fromiter(joined, object) if original.dtype == object else np.array(joined)
        return tuple(joined) if isinstance(original, tuple) else joined
    if kind == "array":
        return joined.cpu().numpy()
    if isinstance(original, torch.Tensor):
        return joined.to(original.device)
    return joined.cpu()
