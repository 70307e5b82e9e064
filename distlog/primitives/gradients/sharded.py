"""Whole norms of DTensor parameters and gradients, from their shards."""

import math
import zlib
from typing import Any

import torch
import torch.distributed as dist

from distlog.job.errors import RankMismatchError
from distlog.primitives.collectives.exchange import run, upload, wire_for
from distlog.primitives.collectives.rollcall import agree, contrast
from distlog.primitives.gradients.norms import NormTable, norms


def sharded_norms(parameters: list[Any]) -> list[NormTable]:
    """The norms of those parameters that have a gradient. Collective if any is sharded.

    Parameters whose meshes lie within a larger one share its all-reduce, so FSDP2, alone or with
    tensor parallelism, needs one for the whole model.
    """
    if not parameters:
        return []
    meshes = {id(p.device_mesh): p.device_mesh for p in parameters}
    with torch.device("cpu"):  # a newer mesh builds this tensor when asked, on the default device
        ranks = {key: set(mesh.mesh.flatten().tolist()) for key, mesh in meshes.items()}
    largest_first = sorted(ranks, key=lambda key: -len(ranks[key]))
    covers = {key: next(k for k in largest_first if ranks[key] <= ranks[k]) for key in ranks}
    covered: dict[int, list[Any]] = {}
    for parameter in parameters:
        covered.setdefault(covers[id(parameter.device_mesh)], []).append(parameter)
    tables = (_norms_over(meshes[key], within) for key, within in covered.items())
    return [table for table in tables if table is not None]


def _norms_over(mesh: Any, parameters: list[Any]) -> NormTable | None:
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    tensors = [parameter.grad for parameter in trained] + trained
    is_split = any(not p.is_replicate() for t in tensors + parameters for p in t.placements)
    groups = _groups(mesh) if is_split else []
    for group in groups:
        _roll_call(parameters, group)
    if not trained:
        return None
    tensors = [_without_partial_sums(tensor) for tensor in tensors]
    local = norms([tensor.to_local() for tensor in tensors])
    if not groups:
        return NormTable(trained, local.view(2, -1))
    # A shard held by k ranks of the mesh counts 1/k on each.
    fractions = [_shards(tensor) / mesh.size() for tensor in tensors]
    shares = torch.tensor(fractions, dtype=torch.float64, device="cpu")
    device = wire_for(groups[0], [local.device], mesh.device_type != "cpu").device
    squares = upload(local, device).square() * upload(shares, device)
    for group in groups:
        run(dist.all_reduce, squares, group=group)
    return NormTable(trained, squares.sqrt().view(2, -1))


def _groups(mesh: Any) -> list[Any]:
    if mesh.size() == dist.get_world_size():
        return [None] if mesh.size() > 1 else []
    # Making one group of the mesh's ranks would be a collective over the whole job.
    return [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]


def _roll_call(parameters: list[Any], group: Any) -> None:
    def describe_own() -> str:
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
