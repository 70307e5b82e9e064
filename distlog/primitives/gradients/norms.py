"""Each parameter's gradient norm and its own norm, in few kernels, sharded or not.

The square of a float32 or bfloat16 can overflow or vanish in float32 long before the norm does, so
squares are added in float64, or in float32 only where the result shows that this did no harm.
"""

import math
import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from distlog.job import internals
from distlog.job.device import streams
from distlog.job.device.tensors import is_dtensor
from distlog.job.errors import RankMismatchError
from distlog.job.mesh import ranks_of
from distlog.primitives.collectives.exchange import run, upload, wire_for
from distlog.primitives.collectives.rollcall import agree, contrast

_SMALL = 2048  # on the CPU, tensors up to this size are quicker to stack than to take one by one
_PIECE = 2**16  # a float32 sum of more squares loses digits, and their float64 copy the cache
_LEAST_SAFE_SQUARE = 1e-25  # beside this, the squares that vanish in float32 do not show


class Norms(NamedTuple):
    parameters: list[torch.Tensor]
    table: torch.Tensor  # shape (2, n): their gradients' norms, then their own


def measure(parameters: list[torch.Tensor]) -> Norms | None:
    """The parameters that have a gradient, in no particular order. Collective if any is sharded."""
    kinds = {type(parameter): parameter for parameter in parameters}
    distributed = {kind for kind, example in kinds.items() if is_dtensor(example)}
    parts = _distributed_norms([p for p in parameters if type(p) in distributed])
    parts += _plain_norms([p for p in parameters if type(p) not in distributed])
    if not parts:
        return None
    measured = [parameter for part in parts for parameter in part.parameters]
    return Norms(measured, torch.cat(_on_one_device([part.table for part in parts]), dim=1))


def refuse_capture(tensors: list[torch.Tensor]) -> None:
    """The ranks agree on the host before a collective, and a replay would leave that out."""
    if any(stream and stream.is_capturing() for stream in map(streams.of, tensors[:1])):
        raise RuntimeError(
            "grad_stats: a sharded model or across= makes this a collective, which cannot be "
            "captured in a CUDA graph; call it after each replay"
        )


def _plain_norms(parameters: list[torch.Tensor]) -> list[Norms]:
    alike: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        is_small = gradient.is_cpu and gradient.numel() <= _SMALL and not gradient.is_sparse
        form = (gradient.shape, gradient.dtype, parameter.dtype) if is_small else None
        gradients, owners = alike[form]
        gradients.append(gradient)
        owners.append(parameter)
    parts = []
    for form, (gradients, owners) in alike.items():
        if form is None or len(owners) < 4 or owners[0].layout != torch.strided:
            parts.append(Norms(owners, _norms(gradients + owners).view(2, -1)))
        else:
            stacked = torch.stack(gradients + owners).reshape(2, len(owners), owners[0].numel())
            wide = stacked.to(torch.complex128 if stacked.is_complex() else torch.float64)
            parts.append(Norms(owners, torch.linalg.vector_norm(wide, dim=2)))
    return parts


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each tensor's 2-norm, as one vector: of float64, on every device that has it."""
    places: dict[object, list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.dtype, tensor.device, tensor.layout].append(place)
    vectors = [_norms_of_one_kind([tensors[i] for i in alike]) for alike in places.values()]
    if len(vectors) == 1:
        return vectors[0]
    found: dict[int, torch.Tensor] = {}
    for alike, vector in zip(places.values(), _on_one_device(vectors), strict=True):
        found.update(zip(alike, vector.unbind(), strict=True))
    return torch.stack([found[place] for place in range(len(tensors))])


def _norms_of_one_kind(alike: list[torch.Tensor]) -> torch.Tensor:
    if alike[0].layout != torch.strided:
        # Repeated indices add up, so they must be merged before squaring.
        alike = [(t.coalesce() if t.is_sparse else t).values() for t in alike]
    if alike[0].is_complex():
        alike = [torch.view_as_real(tensor.resolve_conj()) for tensor in alike]
    # A subclass, such as a fake tensor, may have no memory to read.
    is_readable = {torch.Tensor, torch.nn.Parameter} >= set(map(type, alike))
    if is_readable and streams.of(alike[0]) is None and alike[0].dtype != torch.float64:
        with np.errstate(all="ignore"):
            squares = list(map(_host_square, alike))
        return torch.tensor(squares, dtype=torch.float64, device="cpu").sqrt()
    # An accelerator's kernel widens each element as it reads it, and makes no copy.
    dtype = torch.float64 if streams.has_float64(alike[0]) else torch.float32
    return torch.stack(internals.norms(alike, dtype))


def _host_square(tensor: torch.Tensor) -> float:
    """float64 takes the CPU twice as long, so it is kept for the tensors that need it."""
    if tensor.numel() > _PIECE:
        return sum(map(_host_square, tensor.reshape(-1).split(_PIECE)))
    narrow = tensor.float().numpy()
    square = float(np.vdot(narrow, narrow))
    if _LEAST_SAFE_SQUARE < square < math.inf:
        return square
    wide = tensor.double().flatten()
    return float(wide.dot(wide).numpy())


def _on_one_device(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On an accelerator if any of them is, since a copy to the host would have to wait."""
    model = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    return [tensor.to(model.device, model.dtype, non_blocking=True) for tensor in tensors]


def _distributed_norms(parameters: list[Any]) -> list[Norms]:
    """Parameters whose meshes lie within a larger one share its all-reduce.

    So FSDP2, alone or with tensor parallelism, needs one for the whole model.
    """
    meshes = {id(p.device_mesh): p.device_mesh for p in parameters}
    ranks = {key: ranks_of(mesh) for key, mesh in meshes.items()}
    largest_first = sorted(ranks, key=lambda key: -len(ranks[key]))
    covers = {key: next(k for k in largest_first if ranks[key] <= ranks[k]) for key in ranks}
    covered: dict[int, list[Any]] = defaultdict(list)
    for parameter in parameters:
        covered[covers[id(parameter.device_mesh)]].append(parameter)
    parts = [_norms_over(meshes[key], within) for key, within in covered.items()]
    return [part for part in parts if part is not None]


def _norms_over(mesh: Any, parameters: list[Any]) -> Norms | None:
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    tensors = [parameter.grad for parameter in trained] + trained
    is_split = any(not p.is_replicate() for t in tensors + parameters for p in t.placements)
    groups = _groups(mesh) if is_split else []
    for group in groups:
        _roll_call(parameters, group)
    if not trained:
        return None
    tensors = [_without_partial_sums(tensor) for tensor in tensors]
    local = _norms([tensor.to_local() for tensor in tensors])
    if not groups:
        return Norms(trained, local.view(2, -1))
    # A shard held by k ranks of the mesh counts 1/k on each.
    fractions = [_shards(tensor) / mesh.size() for tensor in tensors]
    shares = torch.tensor(fractions, dtype=torch.float64, device="cpu")
    device = wire_for(groups[0], [local.device], mesh.device_type != "cpu").device
    squares = upload(local, device).square() * upload(shares, device)
    for group in groups:
        run(dist.all_reduce, squares, group=group)
    return Norms(trained, squares.sqrt().view(2, -1))


def _groups(mesh: Any) -> list[Any]:
    if mesh.size() == dist.get_world_size():
        return [None] if mesh.size() > 1 else []
    # Making one group of the mesh's ranks would be a collective over the whole job.
    return [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]


def _roll_call(parameters: list[Any], group: Any) -> None:
    def describe_own() -> str:
        refuse_capture(parameters)
        held = [p.grad is not None and str(p.grad.placements) for p in parameters]
        return f"{sum(map(bool, held))} gradients (set {zlib.crc32(str(held).encode()):08x})"

    def decide(cards: dict[int, Any]) -> None:
        if differing := contrast(cards.items()):
            raise RankMismatchError(
                f"grad_stats: the sharded model has {differing}; call it at the same point of "
                "the step on all ranks"
            )

    agree("grad_stats", describe_own, decide, group, None)


def _without_partial_sums(tensor: Any) -> Any:
    """The norm of a sum does not follow from its terms' norms, so the terms must meet first."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    summed = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.redistribute(placements=summed)


def _shards(tensor: Any) -> int:
    placements = enumerate(tensor.placements)
    return math.prod(tensor.device_mesh.size(dim) for dim, p in placements if not p.is_replicate())
