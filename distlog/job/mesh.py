"""The shape of a job: which ranks see the same samples, and which hold the same weights.

>>> place = Place(dims=("dp", "tp"), coordinates=(1, 0), same_data=("tp",))
>>> place.text, place.replica
('dp=1, tp=0', (1,))
"""

import contextlib
import gc
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import torch
import torch.distributed as dist

from distlog.job.checks import plain_text, whole_number
from distlog.job.internals import process_groups
from distlog.job.naming import PIPELINE_DIMS
from distlog.job.ranks import has_process_group, world_size

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Mesh: TypeAlias = "DeviceMesh | Mapping[str, int] | Callable[[], DeviceMesh | Mapping[str, int]]"
SameData: TypeAlias = str | Iterable[str]

# The names that trainers give their dimensions, in lower case.
_MODEL = {"tp", "tensor_parallel", "pp", "pipeline_parallel"}
_DATA = {"dp", "data", "data_parallel", "batch", "ddp", "fsdp", "hsdp", "replicate", "shard"}
_DATA |= {"dp_replicate", "dp_shard", "data_parallel_replicate", "data_parallel_shard"}
_SEQUENCE = {"cp", "context_parallel", "sp", "sequence_parallel"}
_EXPERT = {"ep", "expert_parallel", "expert", "experts", "etp"}
# How DeviceMesh and Megatron describe the process groups of those dimensions.
_MODEL_GROUPS = {f"mesh_{name}": name for name in _MODEL}
_MODEL_GROUPS |= {"tensor_model_parallel_group": "tp", "pipeline_model_parallel_group": "pp"}


class Place(msgspec.Struct, frozen=True, array_like=True):
    """Where one rank is in the job's mesh."""

    dims: tuple[str, ...]
    coordinates: tuple[int, ...]
    same_data: tuple[str, ...]  # the dimensions along which ranks report the same samples

    @property
    def replica(self) -> tuple[int, ...]:
        """Equal for the ranks that are copies: those that differ only along `same_data`."""
        return self._along(lambda dim: dim not in self.same_data)

    @property
    def stage(self) -> tuple[int, ...]:
        """Equal for the ranks of one pipeline stage."""
        return self._along(lambda dim: dim.lower() in PIPELINE_DIMS)

    @property
    def model_part(self) -> tuple[int, ...]:
        """Equal for the ranks that hold the same part of the model, and so the same weights."""

        def splits_the_model(dim: str) -> bool:
            if dim.lower() in _SEQUENCE:
                return False
            return dim in self.same_data or dim.lower() in _MODEL | PIPELINE_DIMS | _EXPERT

        return self._along(splits_the_model)

    @property
    def text(self) -> str:
        pairs = zip(self.dims, self.coordinates, strict=True)
        return ", ".join(f"{dim}={coordinate}" for dim, coordinate in pairs)

    def _along(self, is_wanted: Callable[[str], bool]) -> tuple[int, ...]:
        pairs = zip(self.dims, self.coordinates, strict=True)
        return tuple(coordinate for dim, coordinate in pairs if is_wanted(dim))


def check_mesh(mesh: "Mesh | None", same_data: SameData | None) -> None:
    """Raise for whatever can be seen to be wrong before the job's ranks exist."""
    chosen = _chosen_names(same_data)
    if mesh is None and chosen:
        raise ValueError(f"Logger: same_data={chosen} names dimensions of a mesh; pass mesh= too")
    if mesh is not None and not callable(mesh):
        _place(mesh, chosen, world_size() if has_process_group() else None)


def place_of(mesh: "Mesh | None", same_data: SameData | None) -> Place | None:
    """This rank's place, or None for a job that gave no mesh. Local."""
    if mesh is None:
        return None
    return _place(mesh() if callable(mesh) else mesh, _chosen_names(same_data), world_size())


def is_device_mesh(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.device_mesh.DeviceMesh)


def ranks_of(mesh: "DeviceMesh") -> set[int]:
    with torch.device("cpu"):  # a newer mesh builds this tensor when asked, on the default device
        return set(mesh.mesh.flatten().tolist())


def _chosen_names(same_data: object) -> tuple[str, ...] | None:
    if same_data is None:
        return None
    if isinstance(same_data, str):
        return (plain_text(same_data),)
    # An iterator would be empty when it is read again, as the Logger starts.
    if not isinstance(same_data, Iterable) or isinstance(same_data, Iterator | Mapping):
        raise TypeError(f"Logger: same_data is a {type(same_data).__name__}; pass a list of names")
    return _names(same_data, "same_data")


def _names(names: Iterable[object], what: str) -> tuple[str, ...]:
    found = []
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"Logger: {what} has the name {name!r}; use strings such as 'tp'")
        found.append(plain_text(name))
    return tuple(found)


def _place(mesh: Any, chosen: tuple[str, ...] | None, ranks: int | None) -> Place:
    """`ranks` is the size of the job, if that is known yet."""
    if is_device_mesh(mesh):
        coordinates = _device_mesh_coordinates(mesh, ranks)
        # Nothing depends on what a dimension of size 1 stands for.
        in_use = [dim for dim, size in zip(coordinates, mesh.shape, strict=True) if size > 1]
    elif isinstance(mesh, Mapping):
        coordinates = _dict_coordinates(mesh, ranks)
        in_use = list(coordinates)
    else:
        raise TypeError(
            f"Logger: mesh is a {type(mesh).__name__}; pass a DeviceMesh, a dict of this rank's "
            "coordinates such as {'dp': 1, 'tp': 0}, or a function that returns either"
        )
    dims = tuple(coordinates)
    if chosen is None:
        chosen = _default_same_data(dims, in_use)
    if unknown := [name for name in chosen if name not in dims]:
        raise ValueError(f"Logger: same_data has {unknown[0]!r}, but the mesh has only {dims}")
    return Place(dims, tuple(coordinates.values()), tuple(dim for dim in dims if dim in chosen))


def _device_mesh_coordinates(mesh: Any, ranks: int | None) -> dict[str, int]:
    if not mesh.mesh_dim_names:
        raise ValueError(
            f"Logger: the mesh of shape {tuple(mesh.shape)} has no names for its dimensions; "
            "make it with mesh_dim_names=, such as ('dp', 'tp')"
        )
    dims = _names(mesh.mesh_dim_names, "the mesh")
    if mesh.get_coordinate() is None or (ranks is not None and mesh.size() != ranks):
        raise ValueError(
            f"Logger: the mesh {dims} has {mesh.size()} of the job's {ranks} ranks; pass the whole "
            "mesh, not a slice of it, or else a dict of this rank's coordinates"
        )
    return dict(zip(dims, map(int, mesh.get_coordinate()), strict=True))


def _dict_coordinates(mesh: Mapping[object, object], ranks: int | None) -> dict[str, int]:
    if not mesh:
        raise ValueError("Logger: mesh is empty; give coordinates such as {'dp': 1, 'tp': 0}")
    pairs = zip(_names(mesh, "the mesh"), mesh.values(), strict=True)
    found = {dim: whole_number(f"Logger: mesh[{dim!r}]", value) for dim, value in pairs}
    if ranks is not None and max(math.prod(found.values()), *found.values()) >= ranks:
        raise ValueError(
            f"Logger: mesh={found} lies outside a job of {ranks} rank{'s' * (ranks > 1)}; give "
            "this rank's coordinates, counted from 0, not the sizes of the dimensions"
        )
    return found


def _default_same_data(dims: tuple[str, ...], in_use: list[str]) -> tuple[str, ...]:
    usual = [dim for dim in dims if dim.lower() in _MODEL]
    if unknown := [dim for dim in in_use if dim.lower() not in _MODEL | _DATA]:
        raise ValueError(
            f"Logger: do ranks along {' and '.join(map(repr, unknown))} of the mesh {dims} report "
            f"the same samples? If so pass same_data={usual + unknown}; if each counts only its "
            f"own share, pass same_data={usual}"
        )
    return tuple(usual)


def visible_copies() -> tuple[str, tuple[int, ...]] | None:
    """A tensor- or pipeline-parallel dimension of this job, and this rank's group along it.

    Local, but it looks through the heap, which takes tens of milliseconds: call it once.
    """
    return next(iter(_visible_dims().items()), None)


def visible_stage() -> tuple[int, ...]:
    """Stands in for `Place.stage` in a job that gave no mesh. It costs as `visible_copies` does."""
    pipelines = [ranks for dim, ranks in _visible_dims().items() if dim.lower() in PIPELINE_DIMS]
    return tuple(ranks.index(dist.get_rank()) for ranks in pipelines[:1])


def _visible_dims() -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    if has_process_group() and dist.get_world_size() > 1:
        # An object that is half built or half destroyed is no error: there is just less to see.
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):
            for dim, group in _model_groups():
                if len(ranks := dist.get_process_group_ranks(group)) > 1:
                    found.setdefault(dim, tuple(ranks))
    return found


def _model_groups() -> Iterator[tuple[str, Any]]:
    for group in process_groups():
        if name := _MODEL_GROUPS.get(group.group_desc.lower()):
            yield name, group
    # A dimension that spans the job uses the default group, so only its owner can tell.
    kinds: list[Any] = [dist.device_mesh.DeviceMesh]
    if pipelining := sys.modules.get("torch.distributed.pipelining"):
        kinds.append(pipelining.PipelineStage)
    for owner in gc.get_referrers(*kinds):
        if type(owner) in kinds[:1]:
            names = owner.mesh_dim_names or ()
            yield from ((dim, owner.get_group(dim)) for dim in names if dim.lower() in _MODEL)
        elif type(owner) in kinds:
            yield "pp", owner.group or dist.group.WORLD
