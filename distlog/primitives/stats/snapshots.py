"""From a caller's tensors to entries that no longer depend on them.

A few samples are copied to the host as they are, and many are first made small where they are.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.device import streams
from distlog.job.device.readback import Array, Readback, host_array
from distlog.primitives.stats import samples
from distlog.primitives.stats.batch import Entry, Form, Lane, LaneName
from distlog.primitives.stats.kinds.groups import Groups
from distlog.primitives.stats.samples import Checked
from distlog.primitives.stats.tables import KINDS

CHUNK = 2**20  # samples that are made small at once, which keeps temporaries under 64 MiB
_WHOLE = Groups()


class Call(NamedTuple):
    """One key's share of a call. Tensors have one shape, and `by` points into `keys`."""

    keys: tuple[str, ...]
    op: str
    values: torch.Tensor
    weights: Checked | None = None
    by: torch.Tensor | None = None
    options: Any = None


class Snapshot(NamedTuple):
    lane: LaneName
    values: Any
    weights: Any
    size: int = 0  # in numbers


def as_tensor(value: Checked) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.from_numpy(np.array(value, float if abs(value) >= 2**63 else None))


def lined_up(
    key: str, values: torch.Tensor, weight: Checked | None, by: torch.Tensor | None, names: int
) -> tuple[Checked | None, torch.Tensor | None]:
    """The weight and the positions, checked against the values and given their shape."""
    shape, is_one_each = tuple(values.shape), values.numel() == 1
    if names and by is None:
        if shape[-1:] != (names,):
            raise ValueError(
                f"{key!r} has shape {shape}, but with no by= its last axis needs one entry for "
                f"each of the {names:,} names"
            )
        is_one_each, is_few = values.numel() == names, values.numel() <= KINDS["sum"].most_raw
        by = torch.arange(names, device="cpu" if is_few else values.device).expand(shape)
    elif by is not None:
        by = samples.fitted(by, shape, key, "by")
    if isinstance(weight, torch.Tensor) and (weight.ndim or not is_one_each):
        weight = samples.fitted(weight, shape, key, "weight")
    elif weight is not None and not is_one_each:
        raise samples.shape_error(key, shape, "weight", ())
    elif weight is not None and names:
        weight = as_tensor(weight).expand(shape)
    if by is not None:
        samples.check_positions(by, weight, names, repr(key))
    return weight, by


def take(call: Call, readback: Readback) -> Iterator[Snapshot]:
    keys, op, values, weights, by, options = call
    kind, count = KINDS[op], values.numel()
    tensors = [t for t in (values, weights, by) if isinstance(t, torch.Tensor)]
    on = list(map(streams.of, tensors))
    shrinks = count > kind.most_raw and _can_shrink(tensors)
    for pieces in samples.chunks(tensors, CHUNK) if count else ():
        own_weights = pieces[1] if isinstance(weights, torch.Tensor) else None
        dtypes = (type(weights), *(piece.dtype for piece in pieces))
        if shrinks:
            groups = _WHOLE if by is None else Groups(pieces[-1], len(keys) - 1)
            shrunk = [
                _copy(p, on[0], readback) for p in kind.shrink(pieces[0], own_weights, groups)
            ]
            lane = LaneName(keys, op, Form.SHRUNK, any(on), options, dtypes)
            yield Snapshot(lane, shrunk, None, sum(getattr(part, "size", 1) for part in shrunk))
            continue
        copies = [_copy(piece, stream, readback) for piece, stream in zip(pieces, on, strict=True)]
        form = Form.SAMPLES if by is None else Form.GROUPED
        yield Snapshot(
            LaneName(keys, op, form, any(on), options, dtypes),
            copies[0] if by is None else (copies[0], copies[-1]),
            weights if own_weights is None else copies[1],
            len(pieces) * pieces[0].numel(),
        )


def take_again(lane: Lane, values: torch.Tensor, other: torch.Tensor) -> Entry | None:
    """`take`, for host tensors like those that made `lane`. `other` is their mask or positions."""
    if values.requires_grad:
        values = values.detach()
    if lane.form is Form.GROUPED:
        positions = other.numpy().flatten()
        is_inside = positions[positions.argmax()] < len(lane.keys) - 1
        return (lane, (host_array(values).flatten(), positions), None) if is_inside else None
    if lane.form is Form.SHRUNK and len(lane.keys) == 1 and not KINDS[lane.op].is_ordered:
        shrunk = KINDS[lane.op].shrink(values, other, _WHOLE)
        return lane, [_copy(part, None, None) for part in shrunk], None
    return None


def _can_shrink(tensors: Sequence[torch.Tensor]) -> bool:
    first = tensors[0]
    return streams.has_float64(first) and all(
        tensor.device == first.device and tensor.dtype != torch.uint64 for tensor in tensors
    )


def _copy(part: Any, stream: streams.Stream | None, readback: Readback | None) -> Array | float:
    if not isinstance(part, torch.Tensor):
        return part  # type: ignore[no-any-return]
    if part.is_meta:
        return math.nan
    if stream and readback:
        return readback.copy(part, stream)
    return host_array(part).flatten() if part.ndim else part.item()
