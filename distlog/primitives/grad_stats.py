"""Gradient statistics that stay on the device, in few kernels, for sharded models too.

The square of a float32 or bfloat16 can overflow or vanish in float32 long before the norm does, so
squares are added in float64, or in float32 only where the result shows that this did no harm.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from distlog.job import internals
from distlog.job.checks import whole_number
from distlog.job.device import streams
from distlog.job.device.tensors import is_dtensor
from distlog.job.eager import eager
from distlog.job.mesh import ranks_of
from distlog.job.parameters import Parameters
from distlog.primitives.collectives.exchange import run, upload, wire_for
from distlog.primitives.collectives.rollcall import (
    Group,
    agree,
    members,
    process_group,
    require_same,
)

Model: TypeAlias = torch.nn.Module | Iterable[Any] | Mapping[str, torch.nn.Module | torch.Tensor]

_NAMES = ("min", "max", "mean", "std", "median")
_KEYS = ("grad_norm/total", *(f"grad_{of}/{name}" for of in ("norm", "ratio") for name in _NAMES))
_SMALL = 2048  # on the CPU, tensors up to this size are quicker to stack than to take one by one
_PIECE = 2**16  # a float32 sum of more squares loses digits, and their float64 copy the cache
_LEAST_SAFE_SQUARE = 1e-25  # beside this, the squares that vanish in float32 do not show


class _Norms(NamedTuple):
    """Of some parameters that have a gradient."""

    parameters: list[torch.Tensor]
    table: torch.Tensor  # shape (2, n): their gradients' norms, then their own


class _NormTable(NamedTuple):
    """A column for each parameter that has a gradient."""

    table: torch.Tensor  # as in `_Norms`
    layers: dict[str, list[int]]  # the columns of each layer, in the model's order


@eager
def grad_stats(
    model: Model, *, across: Group = None, depth: int | None = None
) -> dict[str, torch.Tensor]:
    """Statistics over the parameters' gradient norms, as 0-d tensors.

    Local, except that it is collective over `across`, and over the mesh of sharded DTensor
    parameters (FSDP2, tensor parallelism). Never waits for the device, except to coalesce a sparse
    gradient.

    `model` is a module, a list of modules, or named parameters. `across` is a process group or a
    1-D mesh whose ranks hold different parameters, as pipeline stages or experts do; the result
    covers them all.

    Gives `grad_norm/{total,min,max,mean,std,median}` and `grad_ratio/{min,max,mean,std,median}`.
    A ratio is gradient norm over parameter norm, leaving out all-zero parameters. Parameters with
    no gradient are left out, and a model with none gives an empty dict.

    `depth=2` adds `grad_norm/layer/blocks.0` and so on: the norm of all gradients within the
    modules of that name, not counting the names of wrappers such as DDP.

    >>> layer = torch.nn.Linear(2, 1, bias=False)
    >>> layer.weight.grad = torch.tensor([[3.0, 4.0]])
    >>> grad_stats(layer)["grad_norm/total"].item()
    5.0
    >>> grad_stats(torch.nn.Sequential(layer), depth=1)["grad_norm/layer/0"].item()
    5.0
    """
    with torch.no_grad():
        if (group := process_group(across, "grad_stats", "across")) is not None:
            table, layers = _all_columns(model, depth, group)
        else:
            table, layers = _own_columns(model, depth, [])
        if table.shape[1] == 0:
            return {}
        stats = dict(zip(_KEYS, _summarise(table).unbind(), strict=True))
        return stats | _by_layer(table[0], layers)


def _own_columns(model: Model, depth: int | None, earlier_ranks: list[int]) -> _NormTable:
    """Leaves out the DTensors that one of `earlier_ranks` holds too, and so will count."""
    if depth is not None:
        depth = whole_number("grad_stats: depth", depth, least=1)
    parameters = Parameters(model, "grad_stats")
    _check(parameters, depth)
    parts = _distributed_norms([p for p in parameters.tensors if is_dtensor(p)])
    parts += _plain_norms([p for p in parameters.tensors if not is_dtensor(p)])
    if not parts:
        return _NormTable(torch.empty(2, 0, dtype=torch.float64, device="cpu"), {})
    measured = [parameter for part in parts for parameter in part.parameters]
    table = torch.cat(_on_one_device([part.table for part in parts]), dim=1)
    if earlier_ranks and (shared := _shared_with(earlier_ranks, measured)):
        kept = [column for column, tensor in enumerate(measured) if id(tensor) not in shared]
        measured = [measured[column] for column in kept]
        table = _select(table, kept) if kept else table[:, :0]
    layers: dict[str, list[int]] = {}
    if depth is not None:
        columns = {id(parameter): column for column, parameter in enumerate(measured)}
        for key, name in parameters.names.items():
            if key in columns:
                # A parameter of the model itself is in no module, so it keeps its own name.
                layers.setdefault(".".join(name[:-1][:depth] or name), []).append(columns[key])
    return _NormTable(table, layers)


def _check(parameters: Parameters, depth: int | None) -> None:
    tensors = parameters.tensors
    if tensors and not any(isinstance(t, torch.nn.Parameter) or t.requires_grad for t in tensors):
        raise TypeError(
            "grad_stats: got plain tensors, as in a state_dict(), which have no gradients; pass "
            "the model or its named_parameters()"
        )
    if depth is not None and not all(parameters.names.values()):
        raise TypeError("grad_stats: depth= needs names; pass named_parameters(), not parameters()")


def _shared_with(ranks: list[int], parameters: list[Any]) -> set[int]:
    distributed = list(filter(is_dtensor, parameters))
    meshes = {id(p.device_mesh): p.device_mesh for p in distributed}
    shared = {key for key, mesh in meshes.items() if not ranks_of(mesh).isdisjoint(ranks)}
    return {id(p) for p in distributed if id(p.device_mesh) in shared}


def _all_columns(model: Model, depth: int | None, group: dist.ProcessGroup) -> _NormTable:
    """The roll call settles where each rank's columns go, and one all-reduce fills them in."""
    ranks = members(group, "grad_stats")
    own_index = ranks.index(dist.get_rank())
    own: list[torch.Tensor] = []

    def describe_own() -> list[Any]:
        table, layers = _own_columns(model, depth, ranks[:own_index])
        _refuse_capture(table)
        own.append(table)
        return [depth and int(depth), table.shape[1], layers, not table.is_cpu]

    verdict = agree("grad_stats(across=)", describe_own, _lay_out, group, None)
    starts, layers, on_accelerator = verdict
    if len(ranks) == 1 or starts[-1] == 0:
        return _NormTable(own[0], layers)
    device = wire_for(group, [own[0].device], on_accelerator).device
    table = torch.zeros(2, starts[-1], dtype=torch.float64, device=device)
    table[:, starts[own_index] : starts[own_index + 1]] = upload(own[0], device)
    run(dist.all_reduce, table, group=group)
    return _NormTable(table, layers)


def _lay_out(cards: dict[int, Any]) -> list[Any]:
    require_same(((rank, card[0]) for rank, card in cards.items()), "grad_stats: depth is")
    starts = [0]
    layers: dict[str, list[int]] = {}
    for _, count, own_layers, _ in cards.values():
        for name, columns in own_layers.items():
            layers.setdefault(name, []).extend(starts[-1] + column for column in columns)
        starts.append(starts[-1] + count)
    return [starts, layers, any(card[3] for card in cards.values())]


def _select(values: torch.Tensor, columns: list[int]) -> torch.Tensor:
    """An index would have to be uploaded through pinned memory, which breaks a graph capture."""
    each = values.unbind(-1)
    return torch.stack([each[column] for column in columns], dim=-1)


def _by_layer(gradients: torch.Tensor, layers: dict[str, list[int]]) -> dict[str, torch.Tensor]:
    if not layers:
        return {}
    grouped = _select(gradients, [column for columns in layers.values() for column in columns])
    norms = internals.norms(grouped.split([len(columns) for columns in layers.values()]))
    return {f"grad_norm/layer/{name}": norm for name, norm in zip(layers, norms, strict=True)}


def _summarise(table: torch.Tensor) -> torch.Tensor:
    """From gradient norms over parameter norms, shape (2, n), to the values of `_KEYS`."""
    gradients, sizes = table
    values = torch.stack([gradients, gradients / sizes])
    # Masks in place of indexing, which would have to read the count back from the device.
    left_out = torch.stack([torch.zeros_like(sizes, dtype=torch.bool), sizes == 0])
    count = (len(sizes) - left_out.sum(1, keepdim=True)).clamp_min(1)
    mean = values.masked_fill(left_out, 0).sum(1, keepdim=True) / count
    variance = (values - mean).masked_fill(left_out, 0).square().sum(1, keepdim=True) / count
    ordered = values.masked_fill(left_out, math.inf).sort(1).values
    low, high, below, above = ordered.gather(
        1, torch.cat([count * 0, count - 1, (count - 1) // 2, count // 2], 1)
    ).split(1, 1)
    summary = torch.cat([low, high, mean, variance.sqrt(), (below + above) / 2], 1)
    summary = summary.masked_fill(left_out.all(1, keepdim=True), 0)
    summary = summary.masked_fill(mean.isnan(), math.nan)  # sorting would hide it at the end
    return torch.cat([torch.linalg.vector_norm(gradients).view(1), summary.view(-1)])


# Measuring each parameter


def _refuse_capture(tensor: torch.Tensor) -> None:
    """The ranks agree on the host before a collective, and a replay would leave that out."""
    if (stream := streams.of(tensor)) and stream.is_capturing():
        raise RuntimeError(
            "grad_stats: a sharded model or across= makes this a collective, which cannot be "
            "captured in a CUDA graph; call it after each replay"
        )


def _plain_norms(parameters: list[torch.Tensor]) -> list[_Norms]:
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
            parts.append(_Norms(owners, _norms(gradients + owners).view(2, -1)))
        else:
            stacked = torch.stack(gradients + owners).reshape(2, len(owners), owners[0].numel())
            wide = stacked.to(torch.complex128 if stacked.is_complex() else torch.float64)
            parts.append(_Norms(owners, torch.linalg.vector_norm(wide, dim=2)))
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


def _distributed_norms(parameters: list[Any]) -> list[_Norms]:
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


def _norms_over(mesh: Any, parameters: list[Any]) -> _Norms | None:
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
        return _Norms(trained, local.view(2, -1))
    # A shard held by k ranks of the mesh counts 1/k on each.
    fractions = [_shards(tensor) / mesh.size() for tensor in tensors]
    shares = torch.tensor(fractions, dtype=torch.float64, device="cpu")
    device = wire_for(groups[0], [local.device], mesh.device_type != "cpu").device
    squares = upload(local, device).square() * upload(shares, device)
    for group in groups:
        run(dist.all_reduce, squares, group=group)
    return _Norms(trained, squares.sqrt().view(2, -1))


def _groups(mesh: Any) -> list[Any]:
    if mesh.size() == dist.get_world_size():
        return [None] if mesh.size() > 1 else []
    # Making one group of the mesh's ranks would be a collective over the whole job.
    return [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]


def _roll_call(parameters: list[Any], group: Any) -> None:
    def describe_own() -> str:
        _refuse_capture(parameters[0])
        held = [p.grad is not None and str(p.grad.placements) for p in parameters]
        return f"{sum(map(bool, held))} gradients (set {zlib.crc32(str(held).encode()):08x})"

    def decide(cards: dict[int, Any]) -> None:
        fix = "call it at the same point of the step on all ranks"
        require_same(cards.items(), "grad_stats: the sharded model has", fix)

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
