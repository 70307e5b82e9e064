"""Deciding, from every rank's leaves, what a gather will send. A function of plain data."""

import json
from typing import Any, NamedTuple

from distlog.collectives.leaves import Form
from distlog.collectives.rollcall import contrast
from distlog.collectives.tree import name_leaf
from distlog.job.errors import RankMismatchError

INDEX_PATH = "index="


class Joint(NamedTuple):
    """One leaf over all ranks. `extents` is each rank's size along `axis`; `rows` its batch."""

    path: str
    kind: str
    dtype: str
    shape: list[int]
    axis: int
    extents: list[int]
    rows: list[int]


def make_plan(cards: dict[int, Any]) -> str:
    """As JSON: whether any rank has a leaf on an accelerator, and a `Joint` for each leaf.

    A card holds a rank's options, whether it uses an accelerator, and its forms by path.
    """
    # The roll call parses equal cards once, so comparing one rank of each is enough.
    distinct = list({id(card): card for card in cards.values()}.values())
    options, _, first_forms = distinct[0]
    for name, value in options.items():
        if any(card[0][name] != value for card in distinct):
            differing = contrast(((rank, card[0][name]) for rank, card in cards.items()), repr)
            raise RankMismatchError(f"gather: {name} is {differing}; pass the same on all ranks")
    for card in distinct[1:]:
        for path in sorted(card[2].keys() ^ first_forms.keys()):
            where = contrast((r, "present" if path in c[2] else "absent") for r, c in cards.items())
            raise RankMismatchError(
                f"gather: {name_leaf(path)} is {where}; pass the same structure on all ranks, "
                "with an empty batch where a rank has nothing"
            )
    if len(distinct) == 1:
        joints = [
            Joint(path, kind, dtype, shape, axis, [shape[axis]] * len(cards), [rows] * len(cards))
            for path, (kind, dtype, shape, axis, rows) in first_forms.items()
        ]
    else:
        joints = [
            _join(path, {rank: Form(*card[2][path]) for rank, card in cards.items()})
            for path in first_forms
        ]
    if (length := options["length"]) is not None:
        for joint in joints:
            if joint.kind != "None" and sum(joint.rows) < length:
                raise ValueError(
                    f"gather: length={length}, but {name_leaf(joint.path)} has only "
                    f"{sum(joint.rows)} rows over all ranks; gather every batch of the dataset"
                )
    return json.dumps([any(card[1] for card in distinct), joints])


def _join(path: str, forms: dict[int, Form]) -> Joint:
    # An empty batch says nothing of shape or dtype, so it takes those of the other ranks.
    telling = {rank: form for rank, form in forms.items() if form.rows or form.kind == "None"}
    model = next(iter(telling.values()), None) or max(forms.values(), key=_detail)
    leaf = f"gather: {name_leaf(path)}"
    if kinds := contrast((rank, form.kind) for rank, form in telling.items()):
        raise RankMismatchError(f"{leaf} has type {kinds}; pass the same type on all ranks")
    if dtypes := contrast((rank, form.dtype) for rank, form in telling.items()):
        raise RankMismatchError(f"{leaf} has dtype {dtypes}; cast it to one dtype")
    if shapes := contrast((rank, _starred(form)) for rank, form in telling.items()):
        raise RankMismatchError(f"{leaf} has shape {shapes}; only dim {model.axis} may differ")
    extents = [form.shape[form.axis] if form.rows else 0 for form in forms.values()]
    rows = [form.rows for form in forms.values()]
    return Joint(path, model.kind, model.dtype, list(model.shape), model.axis, extents, rows)


def _detail(form: Form) -> tuple[bool, int]:
    return form.kind != "list", len(form.shape)


def _starred(form: Form) -> str:
    sizes = ("*" if axis == form.axis else str(size) for axis, size in enumerate(form.shape))
    return f"({', '.join(sizes)})"
