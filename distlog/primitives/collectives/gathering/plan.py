"""Deciding, from every rank's leaves, what a gather will send. A function of plain data."""

import functools
import json
import math
from typing import Any, NamedTuple

import torch

from distlog.job.errors import RankMismatchError
from distlog.primitives.collectives.gathering.leaves import Form
from distlog.primitives.collectives.gathering.tree import name_leaf
from distlog.primitives.collectives.rollcall import contrast

# Leaves of gather's own: the dataset indices, and the bytes of lists' tensors on an accelerator.
INDEX_PATH, ITEM_TENSORS_PATH = "index=", "lists="


class Description(NamedTuple):
    """One rank's part in a gather. `containers` serves only to explain a mismatch."""

    options: dict[str, Any]
    forms: dict[str, Form]
    containers: dict[str, str]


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
    for card in others:
        if unshared := card.forms.keys() ^ first.forms.keys():
            raise RankMismatchError(_explain_structure(min(unshared), cards))
    if others:
        pad = first.options["pad"]
        joints = [
            _join(path, {rank: Form(*card.forms[path]) for rank, card in cards.items()}, pad)
            for path in first.forms
        ]
    else:
        joints = [_repeat(path, Form(*form), len(cards)) for path, form in first.forms.items()]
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


def _join(path: str, forms: dict[int, Form], pad: str | None) -> Joint:
    # An empty batch says nothing of shape or dtype, so it takes those of the other ranks.
    telling = {rank: form for rank, form in forms.items() if form.rows or form.kind == "None"}
    model = next(iter(telling.values()), None) or max(forms.values(), key=_detail)
    leaf, shape = f"gather: {name_leaf(path)}", list(model.shape)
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


def _repeat(path: str, form: Form, count: int) -> Joint:
    """`_join`, for ranks that all have the same form."""
    extents, rows = [_extent(form)] * count, [form.rows] * count
    shape = list(form.shape)
    return Joint(path, form.kind, form.dtype, shape, form.axis, extents, rows, form.on_accelerator)


def _extent(form: Form) -> int:
    return form.shape[form.axis] if form.rows else 0


def _holds(dtype: torch.dtype, pad: str) -> bool:
    number = int(pad) if pad.lstrip("-").isdecimal() else float(pad)
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    if dtype == torch.bool:
        return number in (0, 1)
    return isinstance(number, int) and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _detail(form: Form) -> tuple[bool, int]:
    return form.kind != "list", len(form.shape)


def _starred(form: Form) -> str:
    sizes = ("*" if axis == form.axis else str(size) for axis, size in enumerate(form.shape))
    return f"({', '.join(sizes)})"
