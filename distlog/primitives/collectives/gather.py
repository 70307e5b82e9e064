"""Gathering batches along any axis.

Each rank takes its data apart into leaves, and describes them in the roll call. The verdict is a
plan, by which the leaves' bytes cross in one exchange. Then the rows are put in order.
"""

import base64
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distlog.job.checks import whole_number
from distlog.job.device import streams
from distlog.job.device.readback import Array
from distlog.job.device.transfer import as_bytes
from distlog.job.eager import eager
from distlog.primitives.collectives.exchange import Received, exchange, starts_of, upload, wire_for
from distlog.primitives.collectives.gathering.leaves import (
    INDEX_PATH,
    ITEM_TENSORS_PATH,
    Leaf,
    Share,
    like_original,
)
from distlog.primitives.collectives.gathering.plan import (
    Joint,
    make_plan,
    packed_sizes,
    read_plan,
    unpack,
)
from distlog.primitives.collectives.rollcall import Group, agree, members, process_group

# Small host leaves ride on the roll call, which saves crossing the process group after it. Every
# rank reads all of these bytes from the store, so they must stay few.
_MOST_POSTED_PER_RANK = 2**11
_MOST_POSTED = 2**14


@eager
def gather(
    data: Any,
    *,
    dim: int = 0,
    order: str = "rank",
    length: int | None = None,
    index: torch.Tensor | Array | Sequence[int] | None = None,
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
    shape, stays whole. With `"structure"` other lists are joined position by position. With
    neither, a list like `[x, y]`, whose tensors differ in dtype or number of axes, is structure,
    and one that could be samples raises. `pad` is a number with which to fill a leaf's other axes
    up to the largest rank's size.

    `order="rank"` puts rank 0's rows first. `order="interleave"` undoes `DistributedSampler`'s
    striding, and `length` then drops its padding. Instead of those, `index` (one dataset index per
    row) sorts the rows and drops the sampler's repeats; a sample may have several rows. With
    `dst`, other ranks than that one get None.

    >>> gather({"y": torch.tensor([20, 21, 10]), "name": ["b", "b", "a"]}, index=[2, 2, 1])
    {'y': tensor([10, 20, 21]), 'name': ['a', 'b', 'b']}
    >>> gather([{"tokens": [7, 8]}, {"tokens": [9]}], lists="batch", index=[1, 0])
    [{'tokens': [9]}, {'tokens': [7, 8]}]
    """
    group = process_group(group, "gather")
    ranks = members(group, "gather")
    share = Share(dim, lists)

    def describe_own() -> tuple[str, dict[str, str] | None]:
        options = checked_options(
            ranks, dim=dim, order=order, length=length, index=index, dst=dst, lists=lists, pad=pad
        )
        description = share.read(data, index, options)
        return description, _posted(share.leaves, len(ranks)) if len(ranks) > 1 else None

    plan, posted = agree("gather", describe_own, decide, group, timeout)
    joints = read_plan(plan)
    if len(ranks) == 1:
        joined = {path: _alone(joint, share) for path, joint in joints.items()}
    else:
        receiver = None if dst is None else ranks.index(dst)
        joined = _cross(joints, share, posted, pad, group, receiver)
        if dst not in (None, dist.get_rank()):
            return None
    _decode_lists(joined, joints, share)
    if index is not None or order == "interleave":
        _reorder(joined, joints, length)

    def new_leaf(path: str) -> Any:
        return like_original(share.leaves[path], joints[path].kind, joined[path])

    return share.rebuilt(data, new_leaf)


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
    if not isinstance(dim, numbers.Integral):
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
        "pad": None if pad is None else repr(_fill_value(pad)),  # as text, since NaN != NaN
    }


def _fill_value(pad: Any) -> float:
    if not isinstance(pad, numbers.Real | np.bool_):
        raise TypeError(f"gather: pad must be the number to fill with, not a {type(pad).__name__}")
    number: Any = pad
    is_whole = isinstance(pad, numbers.Integral) or (
        abs(float(pad)) < 2**63 and float(pad) % 1 == 0
    )
    return int(number) if is_whole else float(number)


def _posted(leaves: dict[str, Leaf], count: int) -> dict[str, str] | None:
    """The bytes of each of this rank's host leaves as text, or None if they are too many."""
    room = min(_MOST_POSTED_PER_RANK, _MOST_POSTED // count)
    texts = {}
    for path, (_, form, payload) in leaves.items():
        if payload is not None and form.rows and not form.on_accelerator:
            room -= payload.nbytes
            if type(payload) is not torch.Tensor or room < 0:
                return None
            texts[path] = base64.b64encode(as_bytes(payload).numpy().data).decode()
    return texts


def decide(cards: dict[int, Any]) -> tuple[str, list[dict[str, str]] | None]:
    """From each rank's description and posted bytes, to the plan, and those bytes if all posted."""
    plan = make_plan(tuple((rank, card[0]) for rank, card in cards.items()))
    posted = [card[1] for card in cards.values()]
    return plan, None if None in posted else posted


def _unposted(posted: list[dict[str, str]], joints: list[Joint], sizes: list[int]) -> Received:
    """What an exchange of these leaves would have brought."""
    data = bytearray()
    for texts, size in zip(posted, sizes, strict=True):
        parts = [base64.b64decode(texts.get(joint.path, "")) for joint in joints]
        data += b"".join(parts).ljust(size)
    # Cloned, because a tensor over a Python buffer is neither aligned nor resizable.
    buffer = torch.frombuffer(data, dtype=torch.uint8).clone()
    return Received(buffer, starts_of(sizes))


def _alone(joint: Joint, share: Share) -> Any:
    if (payload := share.leaves[joint.path].payload) is None:
        return None
    return payload.reshape(joint.shape).clone(memory_format=torch.contiguous_format)


def _cross(
    joints: dict[str, Joint], share: Share, posted: Any, pad: Any, group: Any, dst: int | None
) -> dict[str, Any]:
    """Each leaf's rows in rank order, by path. `dst` goes by rank within the group."""
    own = dist.get_rank(group)
    joined: dict[str, Any] = {}
    # Host and accelerator leaves cross apart, so that neither has to visit the other's memory.
    for on_accelerator in sorted({joint.on_accelerator for joint in joints.values()}):
        side = [joint for joint in joints.values() if joint.on_accelerator == on_accelerator]
        sizes = packed_sizes(side)
        is_padded = any(joint.is_padded for joint in side)
        if posted and any(sizes) and not on_accelerator and not is_padded:
            received = _unposted(posted, side, sizes)
        else:
            parts = [_bytes_to_send(joint, share, pad) for joint in side if joint.extents[own]]
            wire = wire_for(group, share.accelerators(), on_accelerator)
            received = exchange(parts, sizes, wire, dst)
            del parts
        if dst in (None, own):
            joined |= unpack(side, *received)
    return joined


def _bytes_to_send(joint: Joint, share: Share, pad: Any) -> torch.Tensor:
    """This rank's rows, filled up at the end of each other axis to the largest rank's size."""
    tensor = share.leaves[joint.path].payload
    assert tensor is not None
    if not joint.is_padded:
        return as_bytes(tensor)
    whole = tensor.new_full(joint.shape_with(tensor.shape[joint.axis]), _fill_value(pad))
    whole[tuple(map(slice, tensor.shape))] = tensor
    return as_bytes(whole)


def _decode_lists(joined: dict[str, Any], joints: dict[str, Joint], share: Share) -> None:
    lists = [joint for joint in joints.values() if joint.kind == "list"]
    if not lists:
        return
    on_device: Sequence[torch.Tensor | None] = [None] * len(lists[0].extents)
    if (joint := joints.get(ITEM_TENSORS_PATH)) is not None:
        tensors = joined[ITEM_TENSORS_PATH]
        if joint.on_accelerator and tensors.is_cpu:  # as gloo delivers them
            tensors = tensors.to(next(iter(share.accelerators()), streams.active_device()))
        on_device = tensors.split(joint.extents)
    for joint in lists:
        encoded = joined[joint.path].numpy().data
        items = []
        for size, own_tensors in zip(joint.extents, on_device, strict=True):
            if size:
                items += share.codec.decode(encoded[:size], own_tensors)
                encoded = encoded[size:]
        joined[joint.path] = items


def _reorder(joined: dict[str, Any], joints: dict[str, Joint], length: int | None) -> None:
    """Sort by the gathered index if there is one, and otherwise interleave the ranks."""
    by_index = None
    if INDEX_PATH in joined:
        by_index = _rows_by_index(joined[INDEX_PATH].cpu().numpy(), joints[INDEX_PATH].rows)
    for joint in joints.values():
        if not joint.has_samples:
            continue
        rows = by_index
        if rows is None:
            place_in_rank = np.concatenate([np.arange(count) for count in joint.rows])
            rows = np.argsort(place_in_rank, kind="stable")[:length]
        batch = joined[joint.path]
        if joint.kind == "list":
            joined[joint.path] = [batch[row] for row in rows.tolist()]
        else:
            chosen = upload(torch.from_numpy(rows), batch.device)
            # Selected as bytes, because index_select lacks kernels for some dtypes.
            raw = as_bytes(batch).view(*batch.shape, batch.itemsize)
            picked = raw.index_select(joint.axis, chosen)
            joined[joint.path] = picked.view(batch.dtype).squeeze(-1)


def _rows_by_index(ids: Array, counts: list[int]) -> Array:
    """The rows in the order of their `ids`, without a sampler's repeats. `counts` is by rank."""
    ranks = np.repeat(np.arange(len(counts)), counts)
    _, firsts, samples = np.unique(ids, return_index=True, return_inverse=True)
    # DistributedSampler never gives a rank one sample twice, so the lowest rank's rows are all.
    rows = np.flatnonzero(ranks == ranks[firsts][samples])
    if len(np.unique(np.bincount(samples[rows]))) > 1:  # some samples have more rows than others
        by_rank = np.split(rows, np.searchsorted(ranks[rows], range(1, len(counts))))
        rows = np.concatenate([own[: _rows_before_restart(ids[own])] for own in by_rank])
    return rows[np.argsort(ids[rows], kind="stable")]


def _rows_before_restart(ids: Array) -> int:
    """Accelerate fills a rank's last batch by starting over, and stops when the batch is full.

    Whole rounds are no such padding: they are several rows for every sample.

    >>> [_rows_before_restart(np.array(ids)) for ids in ([5, 5, 7, 7, 5, 5], [5, 7, 5, 7])]
    [4, 4]
    """
    starts = np.flatnonzero(np.diff(ids, prepend=ids[:1] - 1))
    order = ids[starts]
    count = len(np.unique(order))
    stops_short = count > 0 and len(order) % count > 0
    if stops_short and np.array_equal(order[count:], order[:-count]):
        return int(starts[count])
    return len(ids)
