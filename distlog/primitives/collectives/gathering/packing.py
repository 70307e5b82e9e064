"""Where each leaf of a gather lies in the bytes that cross the process group."""

import functools
import json
import math
from typing import Any, NamedTuple

import torch

from distlog.primitives.collectives.gathering.plan import Joint


class _View(NamedTuple):
    """Arguments for `as_strided`, except that `offset` counts from the start of `rank`'s bytes."""

    rank: int
    shape: list[int]
    strides: list[int]
    offset: int


class Packing:
    """Each rank sends its leaves back to back, widest dtype first, so that all are aligned."""

    def __init__(self, joints: list[Joint]) -> None:
        self.joints = sorted(joints, key=lambda joint: place_of(joint.path, _dtype(joint)))
        self._is_even = all(len(set(joint.extents)) == 1 for joint in self.joints)
        self._leaves: list[tuple[Joint, torch.dtype, list[int], list[_View]]] = []
        sizes = [0] * len(self.joints[0].extents)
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
        widest = _dtype(self.joints[0]).itemsize
        self.sizes = [-(-size // widest) * widest for size in sizes]

    def unpack(self, buffer: torch.Tensor, starts: list[int]) -> dict[str, Any]:
        """Each leaf's rows in rank order, by path. For a list, its ranks' bytes back to back."""
        typed: dict[torch.dtype, torch.Tensor] = {}
        joined: dict[str, Any] = {}
        for joint, dtype, whole, views in self._leaves:
            if not views:
                joined[joint.path] = buffer.new_empty(whole, dtype=dtype)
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
                joined[joint.path] = stacked.view(whole)
                continue
            pieces = [
                source.as_strided(shape, strides, starts[rank] // itemsize + offset)
                for rank, shape, strides, offset in views
            ]
            joined[joint.path] = torch.cat(pieces, axis)
        return joined


class Layout(NamedTuple):
    """Host and accelerator leaves cross apart, so that neither has to visit the other's memory."""

    joints: dict[str, Joint]
    packings: dict[bool, Packing]  # by whether the leaves are on an accelerator
    takes_host_bytes: bool  # just as each rank had them before it knew the plan


@functools.lru_cache(maxsize=8)  # a loop gathers the same shapes again and again
def layout_for(plan: str) -> Layout:
    joints = [Joint(*fields) for fields in json.loads(plan)]
    packings = {
        side: Packing([joint for joint in joints if joint.on_accelerator == side])
        for side in sorted({joint.on_accelerator for joint in joints})
    }
    alters = any(j.is_mixed or (j.is_padded and not j.on_accelerator) for j in joints)
    return Layout({joint.path: joint for joint in joints}, packings, not alters)


def place_of(path: str, dtype: torch.dtype) -> tuple[int, str]:
    """The order of the leaves, which a rank can tell before it has heard from the others."""
    return -dtype.itemsize, path


def _dtype(joint: Joint) -> torch.dtype:
    dtype = getattr(torch, joint.dtype)
    assert isinstance(dtype, torch.dtype)
    return dtype


def _shape(joint: Joint, extent: int) -> list[int]:
    return [*joint.shape[: joint.axis], extent, *joint.shape[joint.axis + 1 :]]
