"""The norms of many tensors, in few kernels.

The square of a float32 or bfloat16 can overflow or vanish in float32 long before the norm does, so
squares are added in float64, or in float32 only where the result shows that this did no harm.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch

from distlog.job.device import streams

_SMALL, _LARGE, _BLOCK, _BATCH, _STRIDED = 2048, 2**17, 2**14, 16, torch.strided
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
        wide = stacked.to(torch.complex128 if stacked.is_complex() else torch.float64)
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
    found: list[float] = []
    size, in_run = _BATCH, False
    while batch := alike[len(found) : len(found) + size]:
        results = [0.0] * len(batch) if in_run else _narrow_norms(batch)
        doubtful = [i for i, norm in enumerate(results) if not _LEAST_SAFE_NORM < norm < math.inf]
        for i, norm in zip(doubtful, _wide_norms([batch[i] for i in doubtful]), strict=True):
            results[i] = norm
        found += results
        in_run = not any(_LEAST_SAFE_NORM < norm < math.inf for norm in results[-4:])
        size = _BATCH if doubtful else 8 * size
    return torch.tensor(found, dtype=torch.float64, device="cpu")


def _narrow_norms(alike: list[torch.Tensor]) -> list[float]:
    dtype = torch.promote_types(alike[0].dtype, torch.float32)
    short = [_block_norms(t, dtype) if t.numel() > _LARGE else t for t in alike]
    return _host_numbers(
        torch._foreach_norm(short, 2, dtype=None if alike[0].itemsize > 2 else dtype)
    )


def _wide_norms(tensors: list[torch.Tensor]) -> list[float]:
    def square(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() > _LARGE:  # in pieces, so that the float64 copy stays in the cache
            return torch.stack(list(map(square, tensor.reshape(-1).split(_LARGE)))).sum()
        wide = tensor.double().flatten()
        return wide.dot(wide)

    return list(map(math.sqrt, _host_numbers(list(map(square, tensors))))) if tensors else []


def _host_numbers(scalars: Sequence[torch.Tensor]) -> list[float]:
    """NumPy refuses a device's memory, so this can never wait for one."""
    return list(torch.stack(list(scalars)).numpy().tolist())


def _block_norms(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A short vector with the same norm.

    The CPU adds all squares up in one float32 running sum, which is 0.05% off at 16 million.
    """
    flat = tensor.reshape(-1)
    whole = len(flat) - len(flat) % _BLOCK
    parts = flat[:whole].view(-1, _BLOCK), flat[whole:].unsqueeze(0)
    return torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts])
