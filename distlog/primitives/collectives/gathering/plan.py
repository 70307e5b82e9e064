"""Deciding, from every rank's leaves, what a gather will send and where each leaf lies in it."""

import functools
import json
import math
from typing import Any, NamedTuple

import torch

from distlog.job.errors import RankMismatchError
from distlog.primitives.collectives.gathering.leaves import (
    INDEX_PATH,
    ITEM_TENSORS_PATH,
    Description,
    LeafForm,
    name_leaf,
)
from distlog.primitives.collectives.rollcall import contrast


class Joint(NamedTuple):
    """One leaf over all ranks. `extents` is each rank's size along `axis`; `rows` its batch."""

    path: str
    kind: str
    dtype: str
    shape: list[int]
    axis: int
    extents: list[int]
    rows: list[int]
    on_accelerator: bool  # on any rank
    is_mixed: bool = False  # yet some rank's rows are on its host
    is_padded: bool = False


@functools.lru_cache(maxsize=2)  # a loop gathers the same shapes again and again
def make_plan(posted: tuple[tuple[int, str], ...]) -> str:
    """From each rank and its `Description`, to a `Joint` for each leaf. Both are JSON."""
    parsed = {text: Description(*json.loads(text)) for text in dict.fromkeys(t for _, t in posted)}
    cards = {rank: parsed[text] for rank, text in posted}
    first, *others = parsed.values()
    for name, value in first.options.items():
        if any(card.options[name] != value for card in others):
            differing = contrast((rank, card.options[name]) for rank, card in cards.items())
            raise RankMismatchError(f"gather: {name} is {differing}; pass the same on all ranks")
    if unclear := [path for card in parsed.values() for path in card.unclear_lists]:
        raise ValueError(
            f"gather: {name_leaf(min(unclear))} is a list whose items could be samples or "
            "structure. Pass lists='batch' to keep each item whole, or lists='structure' to join "
            "it with the item at that position on the other ranks"
        )
    for card in others:
        if unshared := card.forms.keys() ^ first.forms.keys():
            raise RankMismatchError(_explain_structure(min(unshared), cards))
    if others:
        pad = first.options["pad"]
        joints = [
            _join(path, {rank: LeafForm(*card.forms[path]) for rank, card in cards.items()}, pad)
            for path in first.forms
        ]
    else:
        joints = [_repeat(path, LeafForm(*form), len(cards)) for path, form in first.forms.items()]
    if (length := first.options["length"]) is not None:
        for joint in joints:
            if has_samples(joint) and sum(joint.rows) < length:
                raise ValueError(
                    f"gather: length={length}, but {name_leaf(joint.path)} has only "
                    f"{sum(joint.rows)} rows over all ranks; gather every batch of the dataset"
                )
    return json.dumps(joints)


def has_samples(joint: Joint) -> bool:
    return joint.kind != "None" and joint.path not in (INDEX_PATH, ITEM_TENSORS_PATH)


def _explain_structure(unshared: str, cards: dict[int, Description]) -> str:
    """Name the outermost place, on the way to a leaf that some ranks lack, where they differ."""

    def node(card: Description, path: str) -> str:
        if path not in card.forms:
            return card.containers.get(path, "absent")
        kind, _, _, _, rows, _ = card.forms[path]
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
    if kinds := contrast((rank, form.kind) for rank, form in telling.items()):
        raise RankMismatchError(f"{leaf} has type {kinds}; pass the same type on all ranks")
    if dtypes := contrast((rank, form.dtype) for rank, form in telling.items()):
        raise RankMismatchError(f"{leaf} has dtype {dtypes}; cast it to one dtype")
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
    extents = list(map(_extent, forms.values()))
    rows = [form.rows for form in forms.values()]
    side = model.kind != "list" and any(form.on_accelerator for form in forms.values())
    is_mixed = any(form.on_accelerator != side for form in telling.values())
    flags = side, is_mixed, shapes is not None
    return Joint(path, model.kind, model.dtype, shape, model.axis, extents, rows, *flags)


def _repeat(path: str, form: LeafForm, count: int) -> Joint:
    """`_join`, for ranks that all have the same form."""
    extents = [_extent(form)] * count
    rows = [form.rows] * count
    shape = list(form.shape)
    return Joint(path, form.kind, form.dtype, shape, form.axis, extents, rows, form.on_accelerator)


def _extent(form: LeafForm) -> int:
    return form.shape[form.axis] if form.rows else 0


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
            dtype = _dtype(joint)
            views = []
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
            source = typed[dtype]
            axis = joint.axis
            itemsize = dtype.itemsize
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


class Plan(NamedTuple):
    """Host and accelerator leaves cross apart, so that neither has to visit the other's memory."""

    joints: dict[str, Joint]
    packings: dict[bool, Packing]  # by whether the leaves are on an accelerator
    takes_host_bytes: bool  # just as each rank had them before it knew the plan


@functools.lru_cache(maxsize=8)  # a loop gathers the same shapes again and again
def read_plan(text: str) -> Plan:
    """From what `make_plan` returned."""
    joints = [Joint(*fields) for fields in json.loads(text)]
    packings = {
        side: Packing([joint for joint in joints if joint.on_accelerator == side])
        for side in sorted({joint.on_accelerator for joint in joints})
    }
    alters = any(j.is_mixed or (j.is_padded and not j.on_accelerator) for j in joints)
    return Plan({joint.path: joint for joint in joints}, packings, not alters)


def place_of(path: str, dtype: torch.dtype) -> tuple[int, str]:
    """The order of the leaves, which a rank can tell before it has heard from the others."""
    return -dtype.itemsize, path


def _dtype(joint: Joint) -> torch.dtype:
    dtype = getattr(torch, joint.dtype)
    assert isinstance(dtype, torch.dtype)
    return dtype


def _shape(joint: Joint, extent: int) -> list[int]:
    return [*joint.shape[: joint.axis], extent, *joint.shape[joint.axis + 1 :]]
