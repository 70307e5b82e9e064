"""Reducing tensors over ranks element by element, with all-reduces of int64 and float64."""

import math
import numbers
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from distlog.job.checks import MAX_KEYS, check_key
from distlog.job.device import streams
from distlog.job.device.tensors import copies_of, real_tensor
from distlog.job.errors import RankMismatchError
from distlog.primitives.collectives.exchange import HOST, Wire, all_reduce, wire_for
from distlog.primitives.collectives.rollcall import Group, agree, contrast, members, process_group
from distlog.primitives.stats import samples
from distlog.primitives.stats.kinds import KINDS

_LONE_KEY = "value"
_LOWEST = -(2**63)
_HIGHEST = 2**63 - 1

# One key's reduction yields tensors, is sent them reduced over ranks, and returns its result.
# That lets all keys share the same all-reduces.
_Steps: TypeAlias = Generator[list[torch.Tensor], list[torch.Tensor], torch.Tensor]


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
    named = values if isinstance(values, Mapping) else {_LONE_KEY: values}
    own: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def describe_own() -> list[Any]:
        if op not in KINDS:
            raise ValueError(f"reduce: unknown op {op!r}; use one of {', '.join(KINDS)}")
        if len(named) > MAX_KEYS:
            raise ValueError(f"reduce: over {MAX_KEYS:,} keys; stack their values")
        weights, forms = _read_weight(weight), {}
        for key, value in named.items():
            tensor = _read(value, f"the value of {check_key(key)!r}")
            own[key] = tensor, weights
            forms[key] = _describe(key, value, tensor, weights, op, len(ranks))
        return [op, "a dict" if named is values else "a lone value", forms]

    agreed = agree("reduce(elementwise=True)", describe_own, _decide, group, timeout)
    forms = {key: _KeyFacts(*fields) for key, fields in agreed.items()}
    devices = [tensor.device for tensor, _ in own.values() if not tensor.is_cpu]
    place = ranks.index(dist.get_rank()) if len(ranks) > 1 else 0
    reduced: dict[str, torch.Tensor] = {}
    for on_accelerator in sorted({form.on_accelerator for form in forms.values()}):
        wire = wire_for(group, devices, on_accelerator) if len(ranks) > 1 else None
        steps = {
            key: _start(key, form, own.get(key), op, place, wire)
            for key, form in forms.items()
            if form.on_accelerator == on_accelerator
        }
        reduced |= _run_together(steps, op, wire)

    def restore(key: str, form: _KeyFacts) -> Any:
        kind = _kind(named[key]) if key in own else form.kind
        if kind != "tensor":
            return reduced[key].cpu().numpy() if kind == "array" else reduced[key].tolist()
        if key in own:
            return reduced[key].to(own[key][0].device)
        accelerator = devices[0] if devices else streams.active_accelerator() or reduced[key].device
        return reduced[key].to(accelerator if form.on_accelerator else HOST)

    results = {key: restore(key, form) for key, form in forms.items()}
    return results if named is values else results[_LONE_KEY]


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    return "array" if isinstance(value, np.ndarray) else "numbers"


def _read(value: Any, what: str) -> torch.Tensor:
    too_large = f"reduce: {what} does not fit in int64; pass it as a float"
    if isinstance(value, numbers.Integral | np.bool_):
        if not _LOWEST <= int(value) <= _HIGHEST:
            raise ValueError(too_large)
        return torch.tensor(int(value), device=HOST)
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64, device=HOST)
    if isinstance(value, list | tuple):
        value = samples.checked(value, f"reduce: {what}")
    tensor = real_tensor(value, f"reduce: {what}")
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
    fits = weights.dim() == tensor.dim() and all(
        size in (1, whole) for size, whole in zip(weights.shape, tensor.shape, strict=True)
    )
    if weights.dim() and not fits:
        raise ValueError(
            f"reduce: {key!r} has shape {tuple(tensor.shape)} but its weight has shape "
            f"{tuple(weights.shape)}; give a number, or a mask whose sizes are the value's or 1"
        )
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


def _decide(cards: dict[int, Any]) -> dict[str, _KeyFacts]:
    for index, what in enumerate(("op", "the input")):
        if differing := contrast((rank, card[index]) for rank, card in cards.items()):
            raise RankMismatchError(f"reduce: {what} is {differing}; pass the same on all")
    holders: dict[str, dict[int, _KeyFacts]] = {}
    for rank, card in cards.items():
        for key, fields in card[2].items():
            holders.setdefault(key, {})[rank] = _KeyFacts(*fields)
    joined = {}
    for key, forms in holders.items():
        if shapes := contrast((rank, tuple(form.shape)) for rank, form in forms.items()):
            raise RankMismatchError(
                f"reduce: {key!r} has shape {shapes}; elementwise=True needs one shape on all ranks"
            )
        kinds, dtypes, (shape, *_), *flags, _, _ = zip(*forms.values(), strict=True)
        firsts = {form.copies: rank for rank, form in sorted(forms.items(), reverse=True)}
        spare = [rank for rank, form in forms.items() if form.copies and firsts[form.copies] < rank]
        dtype = dtypes[0]
        if len(set(dtypes)) > 1:
            dtype = "float64" if any("float" in name for name in dtypes) else "int64"
        joined[key] = _KeyFacts._make([kinds[0], dtype, shape, *map(any, flags), 0, spare])
    return joined


def _start(
    key: str,
    form: _KeyFacts,
    held: tuple[torch.Tensor, torch.Tensor] | None,
    op: str,
    place: int,
    wire: Wire | None,
) -> _Steps:
    dtype = getattr(torch, form.dtype)
    if form.spare and dist.get_rank() in form.spare:
        held = None
    # A rank that lacks the key takes part with weight 0.
    tensor, weights = held or (torch.zeros((), dtype=dtype, device=HOST),) * 2
    home = wire.home if wire else tensor.device if streams.has_float64(tensor) else HOST
    tensor = tensor.to(home).to(dtype).expand(form.shape)
    weights = weights.to(home).expand(form.shape if form.has_mask else ())
    if op in ("mean", "sum"):
        return _add(key, form, tensor, weights, op)
    return _choose(tensor, weights != 0, op, place)


def _add(key: str, form: _KeyFacts, tensor: torch.Tensor, weights: torch.Tensor, op: str) -> _Steps:
    def terms(dtype: torch.dtype) -> torch.Tensor:
        # A NaN times 0 is still NaN.
        return (tensor.to(dtype) * weights.to(dtype)).masked_fill_(weights == 0, 0)

    is_whole = not (tensor.is_floating_point() or form.has_float_weight)
    sent = [terms(torch.int64 if is_whole else torch.float64)]
    if is_whole and form.may_overflow:
        sent.append(terms(torch.float64))
    if op == "mean":
        sent.append(weights.double())
    total, *rest = yield sent
    if is_whole and form.may_overflow:
        # int64 wraps around, so it is right whenever the true sum fits, which float64 shows.
        has_wrapped = (rest[0] - total).abs() > 2.0**62
        if op == "mean":
            total = torch.where(has_wrapped, rest[0], total.double())
        elif has_wrapped.any():
            raise OverflowError(f"reduce: the sum of {key!r} does not fit in int64; pass floats")
    if op == "mean":
        total = total.double() / rest[-1]
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 8
    return total.to(torch.float32 if is_narrow else total.dtype, copy=True)


def _choose(tensor: torch.Tensor, counts: torch.Tensor, op: str, place: int) -> _Steps:
    """Min, max and last are each a maximum of integers, since backends' maxima may drop a NaN."""
    is_float = tensor.is_floating_point()
    codes = _flip_negatives(tensor.double().view(torch.int64)) if is_float else tensor.long()
    if op == "min":
        codes = ~codes
    if is_float:
        codes = codes.masked_fill(tensor.isnan(), _HIGHEST)  # which also decodes to a NaN
    claim = torch.where(counts, -place, _LOWEST)
    if op == "last":
        (winner,) = yield [claim]
        (codes,) = yield [codes.masked_fill(claim != winner, _LOWEST)]
    else:
        winner, codes = yield [claim, codes.masked_fill(~counts, _LOWEST)]
    if op == "min":
        codes = ~codes
    chosen = _flip_negatives(codes).view(torch.float64) if is_float else codes
    chosen = chosen.to(tensor.dtype, copy=True)
    if not (is_missing := winner == _LOWEST).any():
        return chosen
    return (chosen if is_float else chosen.double()).masked_fill_(is_missing, math.nan)


def _flip_negatives(bits: torch.Tensor) -> torch.Tensor:
    """Between a float64's bits and an integer that sorts as the float does, in both directions."""
    return bits ^ ((bits >> 63) & _HIGHEST)


def _run_together(steps: dict[str, _Steps], op: str, wire: Wire | None) -> dict[str, torch.Tensor]:
    combine = dist.ReduceOp.SUM if op in ("mean", "sum") else dist.ReduceOp.MAX
    waiting, results = {key: next(step) for key, step in steps.items()}, {}
    while waiting:
        if wire is not None:
            for dtype in (torch.int64, torch.float64):
                _reduce_all_of(dtype, list(waiting.values()), combine, wire)
        for key in list(waiting):
            try:
                waiting[key] = steps[key].send(waiting[key])
            except StopIteration as finished:
                results[key] = finished.value
                del waiting[key]
    return results


def _reduce_all_of(
    dtype: torch.dtype, lists: list[list[torch.Tensor]], op: Any, wire: Wire
) -> None:
    """Replace each tensor of this dtype by its reduction, in one all-reduce."""
    places = [(held, i) for held in lists for i, t in enumerate(held) if t.dtype == dtype]
    sizes = [held[i].numel() for held, i in places]
    if any(sizes):
        flat = torch.cat([held[i].reshape(-1) for held, i in places])
        for (held, i), part in zip(places, flat.split(sizes), strict=True):
            held[i] = part.view(held[i].shape)
        all_reduce(flat, op, wire)
