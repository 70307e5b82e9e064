"""The norms of many tensors, in few kernels.

The square of a float32 or bfloat16 can overflow or vanish in float32 long before the norm does, so
squares are added in float64, or in float32 only where the result shows that this did no harm.
"""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from distlog.device import streams

_SMALL, _LARGE, _BLOCK, _BATCH, _STRIDED = 2048, 2**17, 2**14, 12, torch.strided
# Beside a norm above this, the squares that vanish in float32 are too small to show, even 2**30.
_LEAST_SAFE_NORM = 1e-11
_kind_of = attrgetter("dtype", "device", "layout")


class NormTable(NamedTuple):
    """`norms` has shape (2, n): the gradient norms of n `parameters`, over their own norms."""

    parameters: list[torch.Tensor]
    norms: torch.Tensor


def paired_norms(parameters: list[torch.Tensor]) -> list[NormTable]:
    """The norms of those parameters that have a gradient, in no particular order."""
    # An accelerator fuses the norms of any shapes. The CPU takes them one by one, so there it is
    # quicker to stack the small tensors of one shape first.
    groups: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        is_small = gradient.is_cpu and gradient.layout is _STRIDED and gradient.numel() <= _SMALL
        form = (gradient.shape, gradient.dtype, parameter.dtype) if is_small else None
        gradients, owners = groups.get(form) or groups.setdefault(form, ([], []))
        gradients.append(gradient)
        owners.append(parameter)
    tables = []
    for key, (gradients, owners) in groups.items():
        if key is None or len(owners) < 4:
            tables.append(NormTable(owners, norms(gradients + owners).view(2, -1)))
            continue
        stacked = torch.stack(gradients + owners).reshape(2, len(owners), owners[0].numel())
        wide = stacked.cdouble() if stacked.is_complex() else stacked.double()
        tables.append(NormTable(owners, torch.linalg.vector_norm(wide, dim=2)))
    return tables


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each tensor's 2-norm, as one vector: of float64, on every device that has it."""
    kinds = list(map(_kind_of, tensors))
    if kinds.count(kinds[0]) == len(kinds):
        return _fused(tensors)
    places: dict[object, list[int]] = {}
    for place, kind in enumerate(kinds):
        places.setdefault(kind, []).append(place)
    vectors = on_one_device([_fused([tensors[i] for i in alike]) for alike in places.values()])
    found: dict[int, torch.Tensor] = {}
    for alike, vector in zip(places.values(), vectors, strict=True):
        found.update(zip(alike, vector.unbind(), strict=True))
    return torch.stack([found[place] for place in range(len(tensors))])


def on_one_device(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On an accelerator if any of them is, since a copy to the host would have to wait."""
    model = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    return [tensor.to(model.device, model.dtype, non_blocking=True) for tensor in tensors]


def _fused(alike: list[torch.Tensor]) -> torch.Tensor:
    if alike[0].layout != torch.strided:
        # Repeated indices add up, so they must be merged before squaring.
        alike = [(t.coalesce() if t.is_sparse else t).values() for t in alike]
    if alike[0].is_complex():
        alike = [torch.view_as_real(tensor.resolve_conj()) for tensor in alike]
    # A subclass, such as a fake tensor, may have no memory to read.
    if streams.of(alike[0]) is None and {torch.Tensor, torch.nn.Parameter} >= set(map(type, alike)):
        return _host_norms(alike)
    # An accelerator's kernel widens each element as it reads it, and makes no copy.
    dtype = torch.float64 if streams.has_float64(alike[0]) else torch.float32
    return torch.stack(torch._foreach_norm(alike, 2, dtype=dtype))


def _host_norms(alike: list[torch.Tensor]) -> torch.Tensor:
    """float64 takes the CPU twice as long, so it is kept for the tensors that turn out to need it.

    Vanishing or exploding gradients come in runs, and inside one the first attempt is skipped.
    """
    narrow = torch.promote_types(alike[0].dtype, torch.float32)
    found: list[float] = []
    in_run = False
    for start in range(0, len(alike), _BATCH):
        batch = alike[start : start + _BATCH]
        attempts = [0.0] * len(batch)
        if not in_run:
            short = [_block_norms(t, narrow) if t.numel() > _LARGE else t for t in batch]
            rough = torch.stack(torch._foreach_norm(short, 2, dtype=narrow))
            attempts = np.from_dlpack(
                rough
            ).tolist()  # host memory, so there is nothing to wait for
        for tensor, attempt in zip(batch, attempts, strict=True):
            found.append(attempt if _is_safe(attempt) else _wide_norm(tensor))
        in_run = not any(map(_is_safe, found[-4:]))
    return torch.tensor(found, dtype=torch.float64, device="cpu")


def _is_safe(norm: float) -> bool:
    return _LEAST_SAFE_NORM < norm < math.inf


def _wide_norm(tensor: torch.Tensor) -> float:
    flat, total = tensor.reshape(-1), 0.0
    for piece in flat.split(_LARGE) if len(flat) > _LARGE else (flat,):
        wide = piece.double()
        total += float(np.from_dlpack(wide.dot(wide)))
    return math.sqrt(total)


def _block_norms(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A short vector with the same norm.

    The CPU adds all squares up in one float32 running sum, which is 0.05% off at 16 million.
    """
    flat = tensor.reshape(-1)
    whole = len(flat) - len(flat) % _BLOCK
    parts = flat[:whole].view(-1, _BLOCK), flat[whole:].unsqueeze(0)
    return torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts])
