"""The norms of many tensors, in few kernels."""

from operator import attrgetter

import torch

_SMALL, _LARGE, _BLOCK, _STRIDED = 2048, 2**17, 2**14, torch.strided
_kind_of = attrgetter("dtype", "device", "layout")


def paired_norms(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Tables of shape (2, n), gradient norms over parameter norms, in no particular order."""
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
            tables.append(norms(gradients + owners).view(2, -1))
            continue
        stacked = torch.stack(gradients + owners).reshape(2, len(owners), owners[0].numel())
        tables.append(
            torch.linalg.vector_norm(stacked.float() if stacked.itemsize < 4 else stacked, dim=2)
        )
    return tables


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
    is_wide = alike[0].itemsize >= 4
    if alike[0].is_cpu:
        alike = [_block_norms(t) if t.numel() > _LARGE else t for t in alike]
    if is_wide:
        return torch._foreach_norm(alike)
    return torch._foreach_norm(alike, 2, dtype=torch.float32)  # half precision overflows


def _block_norms(tensor: torch.Tensor) -> torch.Tensor:
    """A short vector with the same norm.

    The CPU adds all squares up in one float32 running sum, which is 0.05% off at 16 million.
    """
    flat, dtype = tensor.reshape(-1), torch.promote_types(tensor.dtype, torch.float32)
    whole = len(flat) - len(flat) % _BLOCK
    parts = flat[:whole].view(-1, _BLOCK), flat[whole:].unsqueeze(0)
    return torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts])
