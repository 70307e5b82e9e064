"""The norms of many tensors, in few kernels."""

from operator import attrgetter

import torch

_kind_of = attrgetter("dtype", "device", "layout")


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each tensor's 2-norm, as one vector of float32 or wider."""
    kinds = list(map(_kind_of, tensors))
    if kinds.count(kinds[0]) == len(kinds):
        return torch.stack(_fused(tensors))
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    places: dict[object, list[int]] = {}
    for place, kind in enumerate(kinds):
        places.setdefault(kind, []).append(place)
    found: dict[int, torch.Tensor] = {}
    for alike in places.values():
        stacked = torch.stack(_fused([tensors[place] for place in alike]))
        found.update(zip(alike, stacked.to(device, non_blocking=True).unbind(), strict=True))
    return torch.stack([found[place] for place in range(len(tensors))])


def _fused(alike: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    if alike[0].layout != torch.strided:
        # Repeated indices add up, so they must be merged before squaring.
        alike = [(t.coalesce() if t.is_sparse else t).values() for t in alike]
    if alike[0].is_complex():
        alike = [torch.view_as_real(tensor.resolve_conj()) for tensor in alike]
    if alike[0].itemsize >= 4:
        return torch._foreach_norm(alike)
    return torch._foreach_norm(alike, 2, dtype=torch.float32)  # half precision overflows
