"""Reducing tensors over ranks element by element, with all-reduces of int64 and float64."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from distlog.job.checks import MAX_KEYS, check_key
from distlog.job.device import streams
from distlog.job.device.tensors import copies_of, widened
from distlog.primitives.collectives.exchange import HOST, Wire, all_reduce, wire_for
from distlog.primitives.collectives.rollcall import (
    Group,
    agree,
    members,
    process_group,
    require_same,
)
from distlog.primitives.stats import samples
from distlog.primitives.stats.kinds import KINDS

LONE_KEY = "value"  # of a value that came without a dict
_LOWEST = -(2**63)
_HIGHEST = 2**63 - 1


class _Weighted(NamedTuple):
    values: torch.Tensor
    weights: torch.Tensor  # 0-d, or a mask


class _KeyFacts(NamedTuple):
    """What ranks must know of a key: first one rank's, then that of all ranks together."""

    kind: str  # "tensor", "array", or "numbers" for one or a list of them
    dtype: str
    shape: list[int]
    on_accelerator: bool
    has_mask: bool
    has_float_weight: bool
    may_overflow: bool
    copies: int  # of one rank: as in `StateTable`
    spare: list[int]  # of all ranks: those whose value is a copy of a lower rank's


def reduce_elementwise(
    values: Any, *, op: str, weight: Any, group: Group, timeout: float | None
) -> Any:
    """`reduce(elementwise=True)`: a tensor, array, list or number, or a dict of them, as given.

    >>> counts = torch.tensor([[200, 1], [0, 7]], dtype=torch.uint8)
    >>> reduce_elementwise(counts, op="sum", weight=2, group=None, timeout=None).tolist()
    [[400, 2], [0, 14]]
    """
    group = process_group(group, "reduce")
    ranks = members(group, "reduce")
    named = values if isinstance(values, Mapping) else {LONE_KEY: values}
    own: dict[str, _Weighted] = {}

    def describe_own() -> list[Any]:
        if op not in KINDS:
            raise ValueError(f"reduce: unknown op {op!r}; use one of {', '.join(KINDS)}")
        if len(named) > MAX_KEYS:
            raise ValueError(f"reduce: over {MAX_KEYS:,} keys; stack their values")
        weights, forms = _read_weight(weight), {}
        for key, value in named.items():
            tensor = _read(value, f"the value of {check_key(key)!r}")
            own[key] = _Weighted(tensor, weights)
            forms[key] = _describe(key, value, tensor, weights, op, len(ranks))
        return [op, "a dict" if named is values else "a lone value", forms]

    agreed = agree("reduce(elementwise=True)", describe_own, _decide, group, timeout)
    forms = {key: _KeyFacts(*fields) for key, fields in agreed.items()}
    devices = [tensor.device for tensor, _ in own.values() if not tensor.is_cpu]
    place = ranks.index(dist.get_rank()) if len(ranks) > 1 else 0
    reduced: dict[str, torch.Tensor] = {}
    for on_accelerator in sorted({form.on_accelerator for form in forms.values()}):
        wire = wire_for(group, devices, on_accelerator) if len(ranks) > 1 else None
        parts = {
            key: _own_part(form, own.get(key), wire)
            for key, form in forms.items()
            if form.on_accelerator == on_accelerator
        }
        if op in ("mean", "sum"):
            reduced |= _add(parts, forms, op, wire)
        else:
            reduced |= _choose(parts, op, place, wire)

    def restore(key: str, form: _KeyFacts) -> Any:
        kind = _kind(named[key]) if key in own else form.kind
        if kind != "tensor":
            return reduced[key].cpu().numpy() if kind == "array" else reduced[key].tolist()
        if key in own:
            return reduced[key].to(own[key].values.device)
        accelerator = devices[0] if devices else streams.active_accelerator() or reduced[key].device
        return reduced[key].to(accelerator if form.on_accelerator else HOST)

    results = {key: restore(key, form) for key, form in forms.items()}
    return results if named is values else results[LONE_KEY]


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    return "array" if isinstance(value, np.ndarray) else "numbers"


def _read(value: Any, what: str) -> torch.Tensor:
    too_large = f"reduce: {what} does not fit in int64; pass it as a float"
    checked = samples.checked(value, f"reduce: {what}")
    if isinstance(checked, int) and not _LOWEST <= checked <= _HIGHEST:
        raise ValueError(too_large)
    tensor = widened(samples.as_tensor(checked))
    if tensor.is_meta:
        raise ValueError(f"reduce: {what} is on the meta device, so it has no values")
    if tensor.dtype == torch.uint64 and ((tensor := tensor.view(torch.int64)) < 0).any():
        raise ValueError(too_large)
    return tensor


def _read_weight(weight: Any) -> torch.Tensor:
    weights = _read(1 if weight is None else weight, "the weight")
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("reduce: the weight is negative or non-finite; use 0 to leave a value out")
    return weights


def _describe(
    key: str, value: Any, tensor: torch.Tensor, weights: torch.Tensor, op: str, count: int
) -> _KeyFacts:
    samples.fitted(weights, tensor.shape, key, "weight")  # raises if it does not fit
    may_overflow = False
    if op in ("mean", "sum") and tensor.numel() and not tensor.is_floating_point():
        largest = max(-int(tensor.min()), int(tensor.max()))
        may_overflow = largest * int(weights.max()) * count > _HIGHEST
    return _KeyFacts(
        _kind(value),
        str(tensor.dtype).removeprefix("torch."),
        list(tensor.shape),
        not tensor.is_cpu,
        weights.dim() > 0,
        weights.is_floating_point(),
        may_overflow,
        copies_of(value) if op == "sum" else 0,
        [],
    )


def require_same_call(cards: dict[int, Any], call: str) -> None:
    """A reduction's card begins with its op, and with whether it has a dict or a lone value."""
    require_same(((rank, card[0]) for rank, card in cards.items()), f"{call}: op is")
    require_same(((rank, card[1]) for rank, card in cards.items()), f"{call}: the input is")


def _decide(cards: dict[int, Any]) -> dict[str, _KeyFacts]:
    require_same_call(cards, "reduce")
    holders: dict[str, dict[int, _KeyFacts]] = {}
    for rank, card in cards.items():
        for key, fields in card[2].items():
            holders.setdefault(key, {})[rank] = _KeyFacts(*fields)
    joined = {}
    for key, forms in holders.items():
        shapes = ((rank, tuple(form.shape)) for rank, form in forms.items())
        fix = "elementwise=True needs one shape on all ranks"
        require_same(shapes, f"reduce: {key!r} has shape", fix)
        kinds, dtypes, (shape, *_), *flags, _, _ = zip(*forms.values(), strict=True)
        firsts = {form.copies: rank for rank, form in sorted(forms.items(), reverse=True)}
        spare = [rank for rank, form in forms.items() if form.copies and firsts[form.copies] < rank]
        dtype = dtypes[0]
        if len(set(dtypes)) > 1:
            dtype = "float64" if any("float" in name for name in dtypes) else "int64"
        joined[key] = _KeyFacts._make([kinds[0], dtype, shape, *map(any, flags), 0, spare])
    return joined


def _own_part(form: _KeyFacts, held: _Weighted | None, wire: Wire | None) -> _Weighted:
    """In the dtype and shape that all ranks use. A rank that lacks the key has weight 0."""
    dtype = getattr(torch, form.dtype)
    if form.spare and dist.get_rank() in form.spare:
        held = None
    values, weights = held or (torch.zeros((), dtype=dtype, device=HOST),) * 2
    home = wire.home if wire else values.device if streams.has_float64(values) else HOST
    return _Weighted(
        values.to(home).to(dtype).expand(form.shape),
        weights.to(home).expand(form.shape if form.has_mask else ()),
    )


def _add(
    parts: dict[str, _Weighted], forms: dict[str, _KeyFacts], op: str, wire: Wire | None
) -> dict[str, torch.Tensor]:
    sums = {}
    for key, part in parts.items():
        is_whole = not (part.values.is_floating_point() or forms[key].has_float_weight)
        sums[key, "total"] = _terms(part, torch.int64 if is_whole else torch.float64)
        if is_whole and forms[key].may_overflow:
            sums[key, "rough"] = _terms(part, torch.float64)
        if op == "mean":
            sums[key, "weight"] = part.weights.double()
    _reduce_all(sums, dist.ReduceOp.SUM, wire)
    results = {}
    for key, (values, _) in parts.items():
        total = sums[key, "total"]
        if (rough := sums.get((key, "rough"))) is not None:
            # int64 wraps around, so it is right whenever the true sum fits, which float64 shows.
            has_wrapped = (rough - total).abs() > 2.0**62
            if op == "mean":
                total = torch.where(has_wrapped, rough, total.double())
            elif has_wrapped.any():
                raise OverflowError(
                    f"reduce: the sum of {key!r} does not fit in int64; pass floats"
                )
        if op == "mean":
            total = total.double() / sums[key, "weight"]
        is_narrow = values.is_floating_point() and values.itemsize < 8
        results[key] = total.to(torch.float32 if is_narrow else total.dtype, copy=True)
    return results


def _terms(part: _Weighted, dtype: torch.dtype) -> torch.Tensor:
    # A NaN times 0 is still NaN.
    return (part.values.to(dtype) * part.weights.to(dtype)).masked_fill_(part.weights == 0, 0)


def _choose(
    parts: dict[str, _Weighted], op: str, place: int, wire: Wire | None
) -> dict[str, torch.Tensor]:
    """Min, max and last are each a maximum of integers, since backends' maxima may drop a NaN."""
    # Of the ranks that give an element any weight, the lowest has the highest claim.
    claims = {key: torch.where(part.weights != 0, -place, _LOWEST) for key, part in parts.items()}
    winners = dict(claims)
    _reduce_all(winners, dist.ReduceOp.MAX, wire)
    codes = {}
    for key, (values, weights) in parts.items():
        is_left_out = claims[key] != winners[key] if op == "last" else weights == 0
        codes[key] = _encoded(values, op).masked_fill(is_left_out, _LOWEST)
    _reduce_all(codes, dist.ReduceOp.MAX, wire)
    results = {}
    for key, (values, _) in parts.items():
        chosen = _decoded(codes[key], op, values.dtype)
        if (is_missing := winners[key] == _LOWEST).any():
            chosen = chosen if chosen.is_floating_point() else chosen.double()
            chosen.masked_fill_(is_missing, math.nan)
        results[key] = chosen
    return results


def _encoded(values: torch.Tensor, op: str) -> torch.Tensor:
    """Integers of which the highest is the one to choose. A NaN's is the highest of all."""
    is_float = values.is_floating_point()
    codes = _flip_negatives(values.double().view(torch.int64)) if is_float else values.long()
    codes = ~codes if op == "min" else codes
    return codes.masked_fill(values.isnan(), _HIGHEST) if is_float else codes


def _decoded(codes: torch.Tensor, op: str, dtype: torch.dtype) -> torch.Tensor:
    codes = ~codes if op == "min" else codes
    values = _flip_negatives(codes).view(torch.float64) if dtype.is_floating_point else codes
    return values.to(dtype, copy=True)


def _flip_negatives(bits: torch.Tensor) -> torch.Tensor:
    """Between a float64's bits and an integer that sorts as the float does, in both directions."""
    return bits ^ ((bits >> 63) & _HIGHEST)


def _reduce_all(tensors: dict[Any, torch.Tensor], op: Any, wire: Wire | None) -> None:
    """Replace each tensor by its reduction over ranks, in one all-reduce for each dtype."""
    for dtype in (torch.int64, torch.float64):
        sizes = {key: tensor.numel() for key, tensor in tensors.items() if tensor.dtype == dtype}
        if wire is not None and any(sizes.values()):
            flat = torch.cat([tensors[key].reshape(-1) for key in sizes])
            for key, part in zip(sizes, flat.split([*sizes.values()]), strict=True):
                tensors[key] = part.view(tensors[key].shape)
            all_reduce(flat, op, wire)
