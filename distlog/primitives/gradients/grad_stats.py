"""Gradient statistics that stay on the device."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from distlog.job import internals
from distlog.job.checks import whole_number
from distlog.job.device.tensors import is_dtensor
from distlog.job.eager import eager
from distlog.job.errors import RankMismatchError
from distlog.job.mesh import ranks_of
from distlog.job.parameters import Parameters
from distlog.primitives.collectives.exchange import run, upload, wire_for
from distlog.primitives.collectives.rollcall import Group, agree, contrast, members, process_group
from distlog.primitives.gradients.norms import measure, refuse_capture

Model: TypeAlias = torch.nn.Module | Iterable[Any] | Mapping[str, torch.nn.Module | torch.Tensor]

_NAMES = ("min", "max", "mean", "std", "median")
_KEYS = ("grad_norm/total", *(f"grad_{of}/{name}" for of in ("norm", "ratio") for name in _NAMES))


class _NormTable(NamedTuple):
    """A column for each parameter that has a gradient."""

    table: torch.Tensor  # shape (2, n): their gradients' norms, then their own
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
    if (norms := measure(parameters.tensors)) is None:
        return _NormTable(torch.empty(2, 0, dtype=torch.float64, device="cpu"), {})
    measured, table = norms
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
        refuse_capture([table])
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
    if depths := contrast((rank, card[0]) for rank, card in cards.items()):
        raise RankMismatchError(f"grad_stats: depth is {depths}; pass the same on all ranks")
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
