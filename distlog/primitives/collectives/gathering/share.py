"""One rank's share of a gather: its checked options, and its data taken apart into leaves."""

import numbers
from typing import Any

import msgspec
import numpy as np
import torch

from distlog.job.checks import MAX_KEYS, whole_number
from distlog.primitives.collectives.gathering.items import ItemCodec
from distlog.primitives.collectives.gathering.leaves import Leaf, read_leaf
from distlog.primitives.collectives.gathering.plan import INDEX_PATH, ITEM_TENSORS_PATH, Description
from distlog.primitives.collectives.gathering.tree import (
    describe_node,
    is_batch,
    looks_like_samples,
    map_leaves,
    name_leaf,
)


class Share:
    def __init__(self, dim: int, lists: str | None) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.codec = ItemCodec(takes_any_item=lists == "batch")
        self._dim, self._lists = dim, lists
        self._containers: dict[str, str] = {}
        self._undeclared: dict[str, list[Any]] = {}

    def read(self, data: Any, index: Any, options: dict[str, Any]) -> str:
        """Take the data apart, and return its `Description` as JSON."""
        map_leaves(data, self._add, self._is_leaf)
        if index is not None:
            self.leaves[INDEX_PATH] = read_leaf(INDEX_PATH, self._ids(index), 0, self.codec)
        if self.codec.takes_any_item:
            parts = self.codec.on_device or [torch.empty(0, dtype=torch.uint8, device="cpu")]
            joined = torch.cat([part.to(parts[0].device) for part in parts])
            self.leaves[ITEM_TENSORS_PATH] = read_leaf(ITEM_TENSORS_PATH, joined, 0, self.codec)
        forms = {path: leaf.form for path, leaf in self.leaves.items()}
        return msgspec.json.encode(Description(options, forms, self._containers)).decode()

    def accelerators(self) -> list[torch.device]:
        payloads = (leaf.payload for leaf in self.leaves.values())
        return [tensor.device for tensor in payloads if tensor is not None and not tensor.is_cpu]

    def doubtful_list(self) -> str | None:
        """The path of a list that was taken as structure by default, but looks like samples."""
        for path, items in self._undeclared.items():
            if looks_like_samples(items, self._dim):
                return path
        return None

    def _is_leaf(self, path: str, node: Any) -> bool:
        if is_batch(node, self._lists):
            return True
        self._containers[path] = describe_node(node)
        if self._lists is None and isinstance(node, list):
            self._undeclared[path] = node
        return False

    def _add(self, path: str, value: Any) -> None:
        if len(self.leaves) >= MAX_KEYS:
            raise ValueError(
                f"gather: the data has over {MAX_KEYS:,} leaves; stack them first, or pass "
                "lists='batch' if a list holds one sample in each item"
            )
        self.leaves[path] = read_leaf(path, value, self._dim, self.codec)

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


def checked_options(
    ranks: list[int],
    *,
    dim: Any,
    order: Any,
    length: Any,
    index: Any,
    dst: Any,
    lists: Any,
    pad: Any,
) -> dict[str, Any]:
    """The options as plain data, which all ranks must share."""
    if type(dim) is not int and not isinstance(dim, numbers.Integral):
        raise TypeError(f"gather: dim must be an integer, not {type(dim).__name__}")
    if order not in ("rank", "interleave"):
        raise ValueError(f"gather: unknown order {order!r}; use 'rank' or 'interleave'")
    if lists not in (None, "batch", "structure"):
        raise ValueError(f"gather: unknown lists={lists!r}; use 'batch' or 'structure'")
    if index is not None and (order != "rank" or length is not None):
        raise ValueError("gather: index= already orders and trims rows; drop order= and length=")
    if length is not None and order != "interleave":
        raise ValueError("gather: length= drops padding only with order='interleave'; add that")
    if dst is not None and dst not in ranks:
        raise ValueError(f"gather: dst={dst!r} is not a global rank of this group")
    return {
        "dim": int(dim),
        "order": "'rank'" if order == "rank" else "'interleave'",
        "length": None if length is None else whole_number("gather: length", length),
        "index": None if index is None else "'given'",
        "dst": None if dst is None else int(dst),
        "lists": "'batch'" if lists == "batch" else "'structure'",
        "pad": None if pad is None else repr(fill_value(pad)),  # as text, since NaN != NaN
    }


def fill_value(pad: Any) -> float:
    if not isinstance(pad, numbers.Real | np.bool_):
        raise TypeError(f"gather: pad must be the number to fill with, not a {type(pad).__name__}")
    number: Any = pad
    is_whole = isinstance(pad, numbers.Integral) or (
        abs(float(pad)) < 2**63 and float(pad) % 1 == 0
    )
    return int(number) if is_whole else float(number)
