"""Finding runs, naming them, and following them as they grow."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from distlog.job.notice import notice
from distlog.run.reading.files import ATTACHED_FOLDER
from distlog.run.reading.run import Run, history_of, read, read_on

_DEEPEST = 4  # folders; Hydra's sweeps put a run three deep, and a wrong path must not walk a disk


def read_all(paths: Sequence[Path], known: Collection[Run] = ()) -> dict[str, Run]:
    """Each path is a run or a folder of runs. They come back under short, different names.

    Runs that are `known` from the last call are read only where they have grown.
    """
    earlier = {run.directory.resolve(): run for run in known}
    runs: dict[Path, Run] = {}
    for path in paths:
        found = list(_runs_in(path.expanduser(), _DEEPEST))
        for directory in found or [path]:
            place = directory.resolve()
            try:
                if place in earlier:
                    read_on(earlier[place])
                runs[place] = earlier.get(place) or read(directory)
            except (OSError, ValueError) as error:
                if known:  # a sweep may remove old runs meanwhile
                    continue
                if len(found) < 2:
                    raise
                notice(f"left out a run: {error}")  # one damaged run must not hide a sweep
    if runs:
        return _named(list(runs.values()))
    if known:
        return read_all(paths)  # which says what is wrong
    raise ValueError("none of the runs could be read")


def is_live(runs: Mapping[str, Run]) -> bool:
    return any(run.status in ("running", "waiting") for run in runs.values())


def follow(
    paths: Sequence[Path], goes_on: Callable[[Mapping[str, Run]], bool] = is_live
) -> Iterator[dict[str, Run]]:
    """The runs now and after each change, for as long as `goes_on`. Only new lines are read."""
    began = time.monotonic()
    runs = read_all(paths)
    shown = None
    while True:
        state = [
            (run.directory, run.status, len(history_of(run).visible), len(run.events), run.alerts)
            for run in runs.values()
        ]
        if state != shown:
            yield runs
            shown = state
        if not goes_on(runs):
            return
        time.sleep(max(1, 5 * (time.monotonic() - began)))  # a login node is shared
        began = time.monotonic()
        runs = read_all(paths, runs.values())


def _named(runs: Sequence[Run]) -> dict[str, Run]:
    places = [Path(os.path.abspath(run.directory)) for run in runs]
    top = os.path.commonpath([place.parent for place in places])
    return {str(place.relative_to(top)): run for place, run in zip(places, runs, strict=True)}


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.exists(folder / "run.json") or any(folder.glob(f"{ATTACHED_FOLDER}/*/run.json")):
        yield folder
    elif depth and os.access(folder, os.R_OK) and folder.is_dir():
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.name[0] != "." and entry.is_dir()]
        for name in sorted(sorted(names), key=by_value):
            yield from _runs_in(folder / name, depth - 1)


def by_value(name: str) -> list[str | float]:
    """Sweeps name folders after fractions, which keys' order would take for two whole numbers.

    >>> sorted(["lr=0.001", "lr=3e-4", "lr=0.0001"], key=by_value)
    ['lr=0.0001', 'lr=3e-4', 'lr=0.001']
    """
    pieces = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", name)
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
