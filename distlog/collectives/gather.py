"""Gathering batches along any axis."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distlog.collectives.exchange import exchange, wire_device
from distlog.collectives.leaves import Leaf, like_original, parse_items, read_leaf
from distlog.collectives.packing import packing_for
from distlog.collectives.plan import INDEX_PATH, Joint, make_plan
from distlog.collectives.rollcall import Group, agree, members
from distlog.collectives.tree import map_leaves, name_leaf
from distlog.device.transfer import as_bytes
from distlog.job.checks import MAX_KEYS, whole_number
from distlog.job.eager import eager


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
) -> Any:
    """Join every rank's batch along `dim`, for each leaf of `data`.

    Collective. Tensors on NCCL's device cross without waiting for it; others wait for their copy.

    `data` is a tensor, an array, or nested dicts, tuples, lists and dataclasses of them. A list
    of strings or numbers is a batch, and a lone 0-d tensor, number or string is a batch of one.
    Batches may differ in size or be empty. The result has the same form, is detached, and lies
    on the caller's devices.

    `order="rank"` puts rank 0's rows first. `order="interleave"` undoes `DistributedSampler`'s
    striding, and `length` then drops its padding. Instead of those, `index` (one dataset index per
    row) sorts the rows and drops repeats. With `dst`, other ranks than that one get None.

    >>> gather({"y": torch.tensor([20, 10, 20]), "name": ["b", "a", "b"]}, index=[2, 1, 2])
    {'y': tensor([10, 20]), 'name': ['a', 'b']}
    """
    ranks = members(group, "gather")
    leaves: dict[str, Leaf] = {}

    def visit(path: str, value: Any) -> None:
        if len(leaves) >= MAX_KEYS:
            raise ValueError(f"gather: the data has over {MAX_KEYS:,} leaves; stack them first")
        leaves[path] = read_leaf(path, value, dim)

    def describe_own() -> list[Any]:
        options = _checked_options(dim, order, length, index is not None, dst, ranks)
        map_leaves(data, visit)
        if index is not None:
            leaves[INDEX_PATH] = _read_index(index, leaves)
        forms = {path: leaf.form for path, leaf in leaves.items()}
        return [options, bool(_accelerators(leaves)), forms]

    packing = packing_for(agree("gather", describe_own, make_plan, group, timeout))
    joints = packing.joints
    if len(ranks) == 1:
        joined = {joint.path: _alone(joint, leaves[joint.path]) for joint in joints}
    else:
        own = ranks.index(dist.get_rank())
        payloads = (leaves[joint.path].payload for joint in joints if joint.extents[own])
        received = exchange(
            [as_bytes(payload) for payload in payloads if payload is not None],
            packing.sizes or [0] * len(ranks),
            wire_device(group, _accelerators(leaves), packing.on_accelerator),
            group,
            None if dst is None else ranks.index(dst),
        )
        if dst is not None and dst != ranks[own]:
            return None
        joined = packing.unpack(*received)
        del received
    if index is not None or order == "interleave":
        _reorder(joined, joints, length)

    def restore(path: str, _: Any) -> Any:
        kind = packing.kinds[path]
        return None if kind == "None" else like_original(leaves[path], kind, joined[path])

    return map_leaves(data, restore)


def _checked_options(
    dim: Any, order: Any, length: Any, indexed: bool, dst: Any, ranks: list[int]
) -> dict[str, Any]:
    if not isinstance(dim, numbers.Integral):
        raise TypeError(f"gather: dim must be an integer, not {type(dim).__name__}")
    if order not in ("rank", "interleave"):
        raise ValueError(f"gather: unknown order {order!r}; use 'rank' or 'interleave'")
    if indexed and (order != "rank" or length is not None):
        raise ValueError("gather: index= already orders and trims rows; drop order= and length=")
    if length is not None and order != "interleave":
        raise ValueError("gather: length= drops padding only with order='interleave'; add that")
    if dst is not None and dst not in ranks:
        raise ValueError(f"gather: dst={dst!r} is not a global rank of this group")
    return {
        "dim": int(dim),
        "order": order,
        "length": None if length is None else whole_number("gather: length", length),
        "index": "given" if indexed else None,
        "dst": None if dst is None else int(dst),
    }


def _read_index(index: Any, leaves: dict[str, Leaf]) -> Leaf:
    ids = torch.as_tensor(index if isinstance(index, torch.Tensor) else np.array(index))
    if ids.dim() > 1 or (ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool)):
        raise ValueError(
            f"gather: index is {ids.dtype} of shape {tuple(ids.shape)}; give one integer per row"
        )
    for path, leaf in leaves.items():
        if leaf.form.kind != "None" and leaf.form.rows != ids.numel():
            raise ValueError(
                f"gather: {name_leaf(path)} has {leaf.form.rows} rows but index has "
                f"{ids.numel()}; give one dataset index per row"
            )
    return read_leaf(INDEX_PATH, ids.long(), 0)


def _accelerators(leaves: dict[str, Leaf]) -> list[torch.device]:
    payloads = (leaf.payload for leaf in leaves.values())
    return [tensor.device for tensor in payloads if tensor is not None and not tensor.is_cpu]


def _alone(joint: Joint, leaf: Leaf) -> Any:
    if leaf.payload is None:
        return None
    if joint.kind == "list":
        return parse_items(leaf.payload)
    return leaf.payload.reshape(joint.shape).clone(memory_format=torch.contiguous_format)


def _reorder(joined: dict[str, Any], joints: list[Joint], length: int | None) -> None:
    by_index = None
    if INDEX_PATH in joined:
        by_index = np.unique(joined[INDEX_PATH].cpu().numpy(), return_index=True)[1]
    for joint in joints:
        if joint.kind == "None" or joint.path == INDEX_PATH:
            continue
        rows = by_index
        if rows is None:
            place_in_rank = np.concatenate([np.arange(count) for count in joint.rows])
            rows = np.argsort(place_in_rank, kind="stable")[:length]
        batch = joined[joint.path]
        if joint.kind == "list":
            joined[joint.path] = [batch[row] for row in rows]
        else:
            chosen = torch.from_numpy(rows).to(batch.device, non_blocking=True)
            # Selected as bytes, because index_select lacks kernels for some dtypes.
            raw = as_bytes(batch).view(*batch.shape, batch.itemsize)
            picked = raw.index_select(joint.axis, chosen)
            joined[joint.path] = picked.view(batch.dtype).squeeze(-1)
