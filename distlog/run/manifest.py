"""Reading and replacing run.json."""

import json
import os
from pathlib import Path
from typing import Any

from distlog.run.codec import FORMAT, MALFORMED, inside, typed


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
        typed(manifest["id"], str), typed(manifest["name"], str), typed(manifest["config"], dict)
        typed(manifest["attempts"], list)[0]
        for attempt in manifest["attempts"]:
            for field in ("attempt", "start_step", "world_size"):
                typed(attempt[field], int)
            typed(attempt["status"], str), typed(attempt["total_steps"], int, type(None))
    except MALFORMED as error:
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    return manifest


def save(directory: Path, manifest: dict[str, Any]) -> None:
    draft = directory / ".run.json.new"
    with draft.open("w", encoding="ascii") as file:
        json.dump(manifest, file, indent=2, allow_nan=False)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave an empty run.json
    draft.replace(directory / "run.json")
