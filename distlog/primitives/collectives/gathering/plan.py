"""Deciding, from every rank's leaves, what a gather will send and where each leaf lies in it."""

import functools
import math
from typing import Any

import msgspec
import torch

from distlog.job.errors import RankMismatchError
from distlog.primitives.collectives.gathering.leaves import (
    INDEX_PATH,
    ITEM_TENSORS_PATH,
    Description,
    LeafForm,
    name_leaf,
)
from distlog.primitives.collectives.rollcall import contrast, require_same


class Joint(msgspec.Struct, array_like=True, dict=True):
    """One leaf over all ranks. The lists `extents` and `rows` go by rank."""

    path: str
    kind: str
    dtype: str
    shape: list[int]  # of any rank's share once it is padded, except along `axis`
    axis: int
    extents: list[int]  # sizes along `axis`
    rows: list[int]  # the same, except that a list has items for rows and bytes for extents
    on_accelerator: bool  # on any rank
    is_padded: bool

    @property
    def has_samples(self) -> bool:
        return self.kind != "None" and self.path not in (INDEX_PATH, ITEM_TENSORS_PATH)

    @functools.cached_property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    def shape_with(self, extent: int) -> list[int]:
        return [*self.shape[: self.axis], extent, *self.shape[self.axis + 1 :]]

    @functools.cached_property
    def sizes(self) -> list[int]:
        """Each rank's bytes."""
        row = math.prod(self.shape_with(1)) * self.itemsize
        return [row * extent for extent in self.extents]


@functools.lru_cache(maxsize=2)  # a loop gathers the same shapes again and again
def make_plan(posted: tuple[tuple[int, str], ...]) -> str:
    """From each rank and its `Description`, to a `Joint` for each leaf. Both are JSON.

    A rank sends its leaves back to back in this order: widest dtype first, so that all are aligned.
    """
    cards = {rank: msgspec.json.decode(text, type=Description) for rank, text in posted}
    first, *others = cards.values()
    for name in first.options:
        values = ((rank, card.options[name]) for rank, card in cards.items())
        require_same(values, f"gather: {name} is")
    if unclear := [path for card in cards.values() for path in card.unclear_lists]:
        raise ValueError(
            f"gather: {name_leaf(min(unclear))} is a list whose items could be samples or "
            "structure. Pass lists='batch' to keep each item whole, or lists='structure' to join "
            "it with the item at that position on the other ranks"
        )
    for card in others:
        if unshared := card.forms.keys() ^ first.forms.keys():
            raise RankMismatchError(_explain_structure(min(unshared), cards))
    joints = [
        _join(path, {rank: card.forms[path] for rank, card in cards.items()}, first.options["pad"])
        for path in first.forms
    ]
    if (length := first.options["length"]) is not None:
        for joint in joints:
            if joint.has_samples and sum(joint.rows) < length:
                raise ValueError(
                    f"gather: length={length}, but {name_leaf(joint.path)} has only "
                    f"{sum(joint.rows)} rows over all ranks; gather every batch of the dataset"
                )
    joints.sort(key=lambda joint: -joint.itemsize)
    return msgspec.json.encode(joints).decode()


@functools.lru_cache(maxsize=8)
def read_plan(text: str) -> dict[str, Joint]:
    """From what `make_plan` returned, to the leaves by path."""
    return {joint.path: joint for joint in msgspec.json.decode(text, type=list[Joint])}


def _explain_structure(unshared: str, cards: dict[int, Description]) -> str:
    """Name the outermost place, on the way to a leaf that some ranks lack, where they differ."""

    def node(card: Description, path: str) -> str:
        if path not in card.forms:
            return card.containers.get(path, "absent")
        kind, rows = card.forms[path].kind, card.forms[path].rows
        batch = f"a batch of {rows} item{'s' * (rows != 1)}" if rows else "an empty list"
        return {"list": batch, "None": "None", "array": "an array", "tensor": "a tensor"}[kind]

    steps = [unshared[:end] for end, character in enumerate(unshared) if character in ".["]
    for path in (*steps, unshared):
        nodes = {rank: node(card, path) for rank, card in cards.items()}
        if "absent" in nodes.values():
            nodes = {rank: n if n == "absent" else "present" for rank, n in nodes.items()}
        if differing := contrast(nodes.items()):
            break
    fix = "pass the same structure on all ranks, with an empty batch where a rank has nothing"
    if any(found.startswith("a list of") for found in nodes.values()):
        fix = f"if each item is a sample, pass lists='batch'; otherwise {fix}"
    return f"gather: {name_leaf(path)} is {differing}; {fix}"


def _join(path: str, forms: dict[int, LeafForm], pad: str | None) -> Joint:
    # An empty batch says nothing of shape or dtype, so it takes those of the other ranks.
    telling = {rank: form for rank, form in forms.items() if form.rows or form.kind == "None"}
    model = next(iter(telling.values()), None) or max(forms.values(), key=_detail)
    leaf = f"gather: {name_leaf(path)}"
    shape = list(model.shape)
    kinds = ((rank, form.kind) for rank, form in telling.items())
    require_same(kinds, f"{leaf} has type", "pass the same type on all ranks")
    dtypes = ((rank, form.dtype) for rank, form in telling.items())
    require_same(dtypes, f"{leaf} has dtype", "cast it to one dtype")
    if shapes := contrast((rank, _starred(form)) for rank, form in telling.items()):
        if any(len(form.shape) != len(shape) for form in telling.values()):
            raise RankMismatchError(f"{leaf} has shape {shapes}; give it the same number of axes")
        if pad is None:
            raise RankMismatchError(
                f"{leaf} has shape {shapes}; only dim {model.axis} may differ, unless you pass pad="
            )
        if not _holds(getattr(torch, model.dtype), pad):
            raise ValueError(
                f"{leaf} has shape {shapes}, but {model.dtype} cannot hold pad={pad}; gather it "
                "separately, with a pad of its own"
            )
        shape = list(map(max, *(form.shape for form in telling.values())))
    extents = [form.shape[form.axis] if form.rows else 0 for form in forms.values()]
    rows = [form.rows for form in forms.values()]
    on_accelerator = model.kind != "list" and any(form.on_accelerator for form in forms.values())
    return Joint(
        path,
        model.kind,
        model.dtype,
        shape,
        model.axis,
        extents,
        rows,
        on_accelerator,
        bool(shapes),
    )


def _holds(dtype: torch.dtype, pad: str) -> bool:
    number = int(pad) if pad.lstrip("-").isdecimal() else float(pad)
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    if dtype == torch.bool:
        return number in (0, 1)
    return isinstance(number, int) and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _detail(form: LeafForm) -> tuple[bool, int]:
    return form.kind != "list", len(form.shape)


def _starred(form: LeafForm) -> str:
    sizes = ("*" if axis == form.axis else str(size) for axis, size in enumerate(form.shape))
    return f"({', '.join(sizes)})"


def packed_sizes(joints: list[Joint]) -> list[int]:
    """Each rank's bytes for these leaves, rounded up so that the next rank's are aligned too."""
    widest = joints[0].itemsize
    by_rank = zip(*[joint.sizes for joint in joints], strict=True)
    return [-(-sum(sizes) // widest) * widest for sizes in by_rank]


def unpack(joints: list[Joint], buffer: torch.Tensor, starts: list[int]) -> dict[str, Any]:
    """Each leaf's rows in rank order, by path. For a list, its ranks' bytes back to back."""
    is_even = all(len(set(joint.extents)) == 1 for joint in joints)
    joined = {}
    for joint in joints:
        dtype = getattr(torch, joint.dtype)
        sizes = joint.sizes
        whole = joint.shape_with(sum(joint.extents))
        if not any(sizes):
            joined[joint.path] = buffer.new_empty(whole, dtype=dtype)
        elif is_even:
            # One view takes in every rank. A lone leaf along dim 0 then needs no copy at all.
            runs = math.prod(whole[: joint.axis])  # stretches of bytes in which ranks take turns
            run = sizes[0] // runs
            strides = run, starts[1] - starts[0], 1
            raw = buffer.as_strided((runs, len(starts), run), strides, starts[0])
            joined[joint.path] = raw.contiguous().view(dtype).view(whole)
        else:
            pieces = [
                buffer[start : start + size].view(dtype).view(joint.shape_with(extent))
                for start, size, extent in zip(starts, sizes, joint.extents, strict=True)
                if size
            ]
            joined[joint.path] = torch.cat(pieces, joint.axis)
        starts = [start + size for start, size in zip(starts, sizes, strict=True)]
    return joined
