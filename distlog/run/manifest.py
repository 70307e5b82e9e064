"""Reading and replacing run.json."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from distlog.run.codec import FORMAT, MALFORMED, Time, inside


class Writer(msgspec.Struct):
    rank: int
    host: str
    pid: int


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
    writer: Writer | None = None

    def host(self, rank: int) -> str | None:
        hosts, places = self.hosts or [], self.host_of_rank or []
        place = places[rank] if 0 <= rank < len(places) else None
        if place is not None and 0 <= place < len(hosts):
            return hosts[place]
        return hosts[0] if len(hosts) == 1 and not places else None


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
