"""Gathering batches along any axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distlog.job.device import streams
from distlog.job.device.transfer import as_bytes
from distlog.job.eager import eager
from distlog.job.notice import warn_caller
from distlog.primitives.collectives.exchange import exchange, wire_for
from distlog.primitives.collectives.gathering import posted
from distlog.primitives.collectives.gathering.leaves import like_original, padded
from distlog.primitives.collectives.gathering.order import reorder
from distlog.primitives.collectives.gathering.packing import Layout, layout_for
from distlog.primitives.collectives.gathering.plan import ITEM_TENSORS_PATH, Joint
from distlog.primitives.collectives.gathering.share import Share, checked_options, fill_value
from distlog.primitives.collectives.gathering.tree import map_leaves, name_leaf
from distlog.primitives.collectives.rollcall import Group, agree, members, process_group

_has_warned = False


@eager
def gather(
    data: Any,
    *,
    dim: int = 0,
    order: str = "rank",
    length: int | None = None,
    index: torch.Tensor | np.ndarray[Any, Any] | Sequence[int] | None = None,
    dst: int | None = None,
    group: Group = None,
    timeout: float | None = None,
    lists: str | None = None,
    pad: float | None = None,
) -> Any:
    """Join every rank's batch along `dim`, for each leaf of `data`.

    Collective. Tensors on NCCL's device cross without waiting for it; others wait for their copy.

    `data` is a tensor, an array, or nested dicts, tuples, lists and dataclasses of them. A list
    of strings, bytes, paths or numbers is a batch, and a lone one of those, or a 0-d tensor, is a
    batch of one. Batches may differ in size or be empty. The result has the same form, is
    detached, and lies on the caller's devices.

    With `lists="batch"` every list is a batch, and each item, such as a record or a tensor of any
    shape, stays whole. With `"structure"` other lists are joined position by position; `None`
    does that too, but warns once of a list that looks like samples. `pad` is a number with which
    to fill a leaf's other axes up to the largest rank's size.

    `order="rank"` puts rank 0's rows first. `order="interleave"` undoes `DistributedSampler`'s
    striding, and `length` then drops its padding. Instead of those, `index` (one dataset index per
    row) sorts the rows and drops repeats. With `dst`, other ranks than that one get None.

    >>> gather({"y": torch.tensor([20, 10, 20]), "name": ["b", "a", "b"]}, index=[2, 1, 2])
    {'y': tensor([10, 20]), 'name': ['a', 'b']}
    >>> gather([{"tokens": [7, 8]}, {"tokens": [9]}], lists="batch", index=[1, 0])
    [{'tokens': [9]}, {'tokens': [7, 8]}]
    """
    group = process_group(group, "gather")
    ranks, share = members(group, "gather"), Share(dim, lists)

    def describe_own() -> tuple[str, str | None]:
        options = checked_options(
            ranks, dim=dim, order=order, length=length, index=index, dst=dst, lists=lists, pad=pad
        )
        description = share.read(data, index, options)
        return description, posted.post(share.leaves, len(ranks)) if len(ranks) > 1 else None

    plan, texts = agree("gather", describe_own, posted.decide, group, timeout)
    layout = layout_for(plan)
    if len(ranks) == 1:
        joined = {path: _alone(joint, share) for path, joint in layout.joints.items()}
    else:
        joined = _cross(layout, share, texts, pad, group, None if dst is None else ranks.index(dst))
    # Only now, so that a filter which turns warnings into errors leaves no rank waiting.
    _warn_once(share)
    if dst is not None and len(ranks) > 1 and dst != dist.get_rank():
        return None
    _decode_lists(joined, layout, share)
    if index is not None or order == "interleave":
        reorder(joined, layout.joints.values(), length)

    def restore(path: str, _: Any) -> Any:
        kind = layout.joints[path].kind
        return None if kind == "None" else like_original(share.leaves[path], kind, joined[path])

    return map_leaves(data, restore, lambda path, _: path in share.leaves)


def _alone(joint: Joint, share: Share) -> Any:
    if (payload := share.leaves[joint.path].payload) is None:
        return None
    return payload.reshape(joint.shape).clone(memory_format=torch.contiguous_format)


def _cross(
    layout: Layout, share: Share, texts: list[str] | None, pad: Any, group: Any, dst: int | None
) -> dict[str, Any]:
    """Each leaf's rows in rank order, by path. `dst` goes by rank within the group."""
    own = dist.get_rank(group)
    joined: dict[str, Any] = {}
    for on_accelerator, packing in layout.packings.items():
        if not on_accelerator and layout.takes_host_bytes and texts and any(texts):
            received = posted.receive(texts, packing.sizes)
        else:
            parts = []
            for joint in packing.joints:
                if joint.extents[own] and (payload := share.leaves[joint.path].payload) is not None:
                    if joint.is_padded:
                        payload = padded(payload, joint.shape, joint.axis, fill_value(pad))
                    parts.append(as_bytes(payload))
            wire = wire_for(group, share.accelerators(), on_accelerator)
            received = exchange(parts, packing.sizes, wire, dst)
            del parts
        if dst in (None, own):
            joined |= packing.unpack(*received)
    return joined


def _decode_lists(joined: dict[str, Any], layout: Layout, share: Share) -> None:
    lists = [joint for joint in layout.joints.values() if joint.kind == "list"]
    if not lists:
        return
    on_device: Sequence[torch.Tensor | None] = [None] * len(lists[0].extents)
    if (joint := layout.joints.get(ITEM_TENSORS_PATH)) is not None:
        tensors = joined[ITEM_TENSORS_PATH]
        if joint.on_accelerator and tensors.is_cpu:  # as gloo delivers them
            tensors = tensors.to(next(iter(share.accelerators()), streams.active_device()))
        on_device = tensors.split(joint.extents)
    for joint in lists:
        encoded, items = joined[joint.path].numpy().data, []
        for size, own_tensors in zip(joint.extents, on_device, strict=True):
            if size:
                items += share.codec.decode(encoded[:size], own_tensors)
                encoded = encoded[size:]
        joined[joint.path] = items


def _warn_once(share: Share) -> None:
    global _has_warned
    if not _has_warned and (path := share.doubtful_list()) is not None:
        _has_warned = True
        warn_caller(
            f"gather: {name_leaf(path)} is a list that looks like samples, but it was taken as "
            "structure: each item is joined with the item at that position on the other ranks. "
            "Pass lists='batch' to keep the items whole, or lists='structure' if you mean this."
        )
