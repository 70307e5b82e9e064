"""Finding several runs, naming them, and telling their configs apart."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from distlog.job.notice import notice
from distlog.run.reading.run import Run, read

_DEEPEST = 4  # folders; Hydra's sweeps put a run three deep, and a wrong path must not walk a disk


def read_all(paths: Sequence[Path]) -> dict[str, Run]:
    """Each path is a run or a folder of runs. They come back under short, different names."""
    runs: dict[Path, Run] = {}
    for path in (path.expanduser() for path in paths):
        found = list(_runs_in(path, _DEEPEST))
        for directory in found or [path]:
            try:
                runs[directory.resolve()] = read(directory)
            except (OSError, ValueError) as error:
                if len(found) < 2:
                    raise
                notice(f"left out a run: {error}")  # one damaged run must not hide a sweep
    if not runs:
        raise ValueError("none of the runs could be read")
    places = [Path(os.path.abspath(run.directory)) for run in runs.values()]
    top = os.path.commonpath([place.parent for place in places])
    return {str(at.relative_to(top)): run for at, run in zip(places, runs.values(), strict=True)}


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.exists(folder / "run.json"):
        yield folder
    elif depth and os.access(folder, os.R_OK) and folder.is_dir():
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.name[0] != "." and entry.is_dir()]
        for name in sorted(sorted(names), key=_by_value):
            yield from _runs_in(folder / name, depth - 1)


def _by_value(name: str) -> list[str | float]:
    """Sweeps name folders after fractions, which keys' order would take for two whole numbers.

    >>> sorted(["lr=0.001", "lr=3e-4", "lr=0.0001"], key=_by_value)
    ['lr=0.0001', 'lr=3e-4', 'lr=0.001']
    """
    pieces = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", name)
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def flat_config(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Each value as text, under its dotted name.

    >>> flat_config({"lr": 0.1, "model": {"name": "vit", "sizes": [1, 2]}})
    {'lr': '0.1', 'model.name': 'vit', 'model.sizes': '[1, 2]'}
    """
    flat: dict[str, str] = {}
    for name, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flat_config(value, f"{prefix}{name}.")
        else:
            is_text = isinstance(value, str) and value
            flat[prefix + name] = value if is_text else json.dumps(value, ensure_ascii=False)
    return flat


def differing(configs: Sequence[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len({config.get(name) for config in configs}) > 1]
