"""Where each leaf of a gather lies in the bytes that cross the process group."""

import functools
import itertools
import json
import math
from typing import Any, NamedTuple

import torch

from distlog.collectives.leaves import parse_items
from distlog.collectives.plan import Joint


class _View(NamedTuple):
    """Arguments for `as_strided`, except that `offset` counts from the start of `rank`'s bytes."""

    rank: int
    shape: list[int]
    strides: list[int]
    offset: int


class Packing:
    """Each rank sends its leaves back to back, widest dtype first, so that all are aligned."""

    def __init__(self, plan: str) -> None:
        self.on_accelerator, fields = json.loads(plan)
        joints = (Joint(*one) for one in fields)
        self.joints = sorted(joints, key=lambda joint: -_dtype(joint).itemsize)
        self.kinds = {joint.path: joint.kind for joint in self.joints}
        self._is_even = all(len(set(joint.extents)) == 1 for joint in self.joints)
        self._leaves: list[tuple[Joint, torch.dtype, list[int], list[_View]]] = []
        sizes = [0] * len(self.joints[0].extents) if self.joints else []
        for joint in self.joints:
            dtype, views = _dtype(joint), []
            row = math.prod(_shape(joint, 1)) * dtype.itemsize
            for rank, extent in enumerate(joint.extents[:1] if self._is_even else joint.extents):
                if extent * row:
                    shape = _shape(joint, extent)
                    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
                    views.append(_View(rank, shape, strides, sizes[rank] // dtype.itemsize))
            sizes = [size + row * extent for size, extent in zip(sizes, joint.extents, strict=True)]
            self._leaves.append((joint, dtype, _shape(joint, sum(joint.extents)), views))
        widest = _dtype(self.joints[0]).itemsize if self.joints else 1
        self.sizes = [-(-size // widest) * widest for size in sizes]

    def unpack(self, buffer: torch.Tensor, starts: list[int]) -> dict[str, Any]:
        """Each leaf's rows in rank order, by path. Rank r's bytes begin at `starts[r]`."""
        typed: dict[torch.dtype, torch.Tensor] = {}
        joined: dict[str, Any] = {}
        for joint, dtype, whole, views in self._leaves:
            if not views:
                joined[joint.path] = (
                    [] if joint.kind == "list" else buffer.new_empty(whole, dtype=dtype)
                )
                continue
            if dtype not in typed:
                typed[dtype] = buffer.view(dtype)
            source, axis, itemsize = typed[dtype], joint.axis, dtype.itemsize
            if self._is_even:
                # One view takes in every rank. A lone leaf along dim 0 then needs no copy at all.
                _, shape, strides, offset = views[0]
                shape = [*shape[:axis], len(starts), *shape[axis:]]
                strides = [*strides[:axis], starts[1] // itemsize, *strides[axis:]]
                stacked = source.as_strided(shape, strides, offset).contiguous()
                joined[joint.path] = (
                    _items(stacked) if joint.kind == "list" else stacked.view(whole)
                )
                continue
            pieces = [
                source.as_strided(shape, strides, starts[rank] // itemsize + offset)
                for rank, shape, strides, offset in views
            ]
            joined[joint.path] = _items(pieces) if joint.kind == "list" else torch.cat(pieces, axis)
        return joined


# A loop gathers the same shapes again and again.
packing_for = functools.lru_cache(maxsize=8)(Packing)


def _items(payloads: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(map(parse_items, payloads)))


def _dtype(joint: Joint) -> torch.dtype:
    dtype = getattr(torch, joint.dtype)
    assert isinstance(dtype, torch.dtype)
    return dtype


def _shape(joint: Joint, extent: int) -> list[int]:
    return [*joint.shape[: joint.axis], extent, *joint.shape[joint.axis + 1 :]]
