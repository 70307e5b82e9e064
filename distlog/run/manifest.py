"""Reading and replacing run.json."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from distlog.job.naming import PIPELINE_DIMS, name_coordinates, name_culprits
from distlog.run.codec import FORMAT, MALFORMED, Time, inside

MOST_RANKS = 2**20  # a damaged run.json may claim any number


class Process(msgspec.Struct):
    rank: int
    host: str
    pid: int


class MeshLayout(msgspec.Struct):
    """`coordinates` has each rank's place along `dims`, or None where that is not known."""

    dims: list[str]
    same_data: list[str]
    coordinates: list[list[int] | None]


class Attempt(msgspec.Struct):
    """The fields of an attempt that distlog reads back. Those with defaults may be absent."""

    attempt: int
    status: str
    start_step: int
    total_steps: int | None
    world_size: int
    started: Time = 0.0
    ended: Time | None = None
    hosts: list[str] | None = None
    host_of_rank: list[int | None] | None = None
    writer: Process | None = None
    start_is_inferred: bool = False  # `start_step` is a guess from the first step that was logged
    unwritten: int = 0  # records that the disk refused
    mesh: MeshLayout | None = None
    config: dict[str, Any] | None = None  # only where a later attempt has changed the run's

    def host(self, rank: int) -> str | None:
        hosts = self.hosts or []
        places = self.host_of_rank or []
        place = places[rank] if 0 <= rank < len(places) else None
        if place is not None and 0 <= place < len(hosts):
            return hosts[place]
        return hosts[0] if len(hosts) == 1 and not places else None

    def hosts_of(self, ranks: Iterable[int]) -> tuple[str, ...]:
        """Those that are known, each once."""
        return tuple(dict.fromkeys(filter(None, map(self.host, ranks))))

    def coordinates(self, rank: int) -> dict[str, int]:
        """Empty where the job gave no mesh."""
        if self.mesh is None or not 0 <= rank < len(self.mesh.coordinates):
            return {}
        return dict(zip(self.mesh.dims, self.mesh.coordinates[rank] or (), strict=False))

    def places(self) -> list[dict[str, int]]:
        """Each rank's coordinates. Empty where the job gave no mesh."""
        ranks = range(len(self.mesh.coordinates) if self.mesh else 0)
        return [self.coordinates(rank) for rank in ranks]

    def stages(self) -> dict[int, tuple[int, ...]]:
        """By rank, what is equal for the ranks of one pipeline stage."""
        return {
            rank: tuple(at for dim, at in place.items() if dim.lower() in PIPELINE_DIMS)
            for rank, place in enumerate(self.places())
        }

    def who(self, ranks: Sequence[int]) -> str:
        """Such as "rank 2 on node1 (dp=1, tp=0)", as they were in this attempt."""
        shared = name_coordinates([self.coordinates(rank) for rank in ranks])
        return name_culprits(ranks, self.hosts_of(ranks), shared)

    def coordinates_text(self, rank: int) -> str:
        """Such as "dp=1, tp=0"."""
        return name_coordinates([self.coordinates(rank)])


class _Manifest(msgspec.Struct):
    id: str
    name: str
    config: dict[Any, Any]
    attempts: Annotated[list[Attempt], msgspec.Meta(min_length=1)]


def load(directory: Path) -> dict[str, Any]:
    """Raises FileNotFoundError, or a ValueError that names what is wrong."""
    path = inside(directory, "run.json")
    if not path.is_file():
        cause = (
            "has no run.json, so it is not a run" if directory.is_dir() else "is not a directory"
        )
        raise FileNotFoundError(f"{directory} {cause if directory.exists() else 'does not exist'}")
    try:
        manifest = json.loads(path.read_bytes())
    except MALFORMED as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or type(manifest.get("format")) is not int:
        raise ValueError(f"{path} was not written by distlog")
    if manifest["format"] > FORMAT:
        raise ValueError(
            f"{directory} has format {manifest['format']}, but this distlog reads up to format "
            f"{FORMAT}; upgrade distlog"
        )
    try:
        msgspec.convert(manifest, _Manifest)
    except MALFORMED as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return manifest


def save(directory: Path, manifest: dict[str, Any]) -> None:
    draft = directory / ".run.json.new"
    with draft.open("w", encoding="ascii") as file:
        json.dump(manifest, file, indent=2, allow_nan=False)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave an empty run.json
    draft.replace(directory / "run.json")
