"""Several runs: finding, following and naming them, and telling them apart."""

import difflib
import math
import os
import re
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len

from distlog.job.notice import notice
from distlog.run.reading.files import ATTACHED_FOLDER
from distlog.run.reading.run import Run, history_of, read, read_on
from distlog.sinks.formatting import number
from distlog.view.findings import Findings
from distlog.view.headline import better, flat_config, result

_DEEPEST = 4  # folders; Hydra's sweeps put a run three deep, and a wrong path must not walk a disk


def read_all(paths: Sequence[Path]) -> dict[str, Run]:
    """Each path is a run or a folder of runs. They come back under short, different names."""
    runs: dict[Path, Run] = {}
    for path in paths:
        found = list(_runs_in(path.expanduser(), _DEEPEST))
        for directory in found or [path]:
            try:
                runs[directory.resolve()] = read(directory)
            except (OSError, ValueError) as error:
                if len(found) < 2:
                    raise
                notice(f"left out a run: {error}")  # one damaged run must not hide a sweep
    if not runs:
        raise ValueError("none of the runs could be read")
    return _named(list(runs.values()))


def follow(paths: Sequence[Path]) -> Iterator[dict[str, Run]]:
    """The runs now and after each change, until none is running. Only new lines are read."""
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
        if not is_live(runs):
            return
        time.sleep(max(1, 5 * (time.monotonic() - began)))  # a login node is shared
        began = time.monotonic()
        runs = _read_again(paths, runs.values())


def is_live(runs: Mapping[str, Run]) -> bool:
    return any(run.status in ("running", "waiting") for run in runs.values())


def _read_again(paths: Sequence[Path], known: Iterable[Run]) -> dict[str, Run]:
    """A sweep starts new runs meanwhile, and may remove old ones."""
    earlier = {run.directory.resolve(): run for run in known}
    runs = {}
    for directory in (one for path in paths for one in _runs_in(path.expanduser(), _DEEPEST)):
        place = directory.resolve()
        try:
            if place in earlier:
                read_on(earlier[place])
            runs[place] = earlier.get(place) or read(directory)
        except (OSError, ValueError):
            continue
    return _named(list(runs.values())) if runs else read_all(paths)  # which says what is wrong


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


def short_names(names: Sequence[str], most: int = 32) -> list[str]:
    """Names of runs or hosts. Where one is too long, what they all have in common goes first.

    >>> short_names([f"model=vit_large,data=imagenet,lr={lr},seed=0" for lr in (0.1, 0.01)])
    ['…lr=0.1…', '…lr=0.01…']
    >>> short_names([f"gpu-h100-{n}.rack7.cluster.example.org" for n in ("014", "015")], 20)
    ['…014…', '…015…']
    """
    different = list(dict.fromkeys(names))
    if all(cell_len(name) <= most for name in different):
        return list(names)
    short = different
    # Whole settings or folders if that is enough, and otherwise words and numbers.
    for piece in (r"[^,/]+|.", r"[0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?|[^\W\d_]+|."):
        short = _differences([re.findall(piece, name, re.DOTALL) for name in different])
        if all(cell_len(name) <= most for name in short):
            break
    cut = [shortened(name, most) for name in short]
    chosen = next(some for some in (cut, short, different) if len(set(some)) == len(different))
    by_name = dict(zip(different, chosen, strict=True))
    return [by_name[name] for name in names]


def _differences(names: list[list[str]]) -> list[str]:
    """Each name with "…" for the pieces that it shares with all the others."""
    if len(names) < 2:
        return ["".join(pieces) for pieces in names]
    is_aligned = len(set(map(len, names))) == 1
    counts = Counter(piece for pieces in names for piece in set(pieces))
    short = []
    for pieces in names:
        if is_aligned:
            is_own = [len(set(column)) > 1 for column in zip(*names, strict=True)]
        else:
            is_own = [counts[piece] < len(names) for piece in pieces]
        for place in range(1, len(pieces) - 1):  # a separator between two that stay
            is_own[place] |= is_own[place - 1] and is_own[place + 1] and len(pieces[place]) == 1
        marked = (piece if own else "…" for piece, own in zip(pieces, is_own, strict=True))
        short.append(re.sub("…+", "…", "".join(marked)) if any(is_own) else "".join(pieces))
    return short


def shortened(text: str, most: int) -> str:
    """At most this many cells. The middle goes, since paths tend to differ at their ends."""
    if cell_len(text) <= most:
        return text
    keep = most // 2
    while cell_len(cut := f"{text[: keep - 1]}…{text[-keep:]}") > most and keep > 1:
        keep -= 1
    return cut


def differing(configs: Sequence[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len({config.get(name) for config in configs}) > 1]


def group_keys(runs: Mapping[str, Run], keys: Sequence[str]) -> list[str]:
    """The config's dotted names for what `--group-by` was given: names, "a,b", or a section."""
    known = dict.fromkeys(name for run in runs.values() for name in flat_config(run.config))
    names = []
    for key in (
        part for given in keys for part in ([given] if given in known else given.split(","))
    ):
        found = [name for name in known if name == key or name.startswith(f"{key}.")]
        if not (found or is_live(runs)):  # a live run may yet add to its config
            raise ValueError(f"--group-by: no run's config has {key!r}{suggestion(key, known)}")
        names += found or [key]
    return list(dict.fromkeys(names))


def groups(runs: Mapping[str, Run], keys: Sequence[str]) -> dict[str, list[str]]:
    """The names of the runs that have equal values of these config keys, such as "lr=0.1"."""
    names = group_keys(runs, keys)
    found: dict[str, list[str]] = {}
    for run_name, run in runs.items():
        config = flat_config(run.config)
        label = ", ".join(f"{name}={config.get(name, '-')}" for name in names)
        found.setdefault(label, []).append(run_name)
    return {label: found[label] for label in sorted(found, key=by_value)}


def suggestion(given: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [name for name in known if re.search(f"[./]{re.escape(given)}$", name)]
    close = close[:3] or difflib.get_close_matches(given, known)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""


class SeedSummary(NamedTuple):
    """Of the last whole values of some runs. `runs` counts those that have a finite one."""

    mean: float
    std: float | None  # the sample's, which one run does not have
    lowest: float
    highest: float
    runs: int


def spread_of(group: Sequence[Findings], key: str) -> SeedSummary | None:
    results = (result(found.history, key) for found in group)
    finals = [one.final for one in results if one and one.final is not None]
    values = [value for value in finals if math.isfinite(value)]
    if not values:
        return None
    # Of halves, so that the widest spread does not overflow.
    std = 2 * statistics.stdev(value / 2 for value in values) if len(values) > 1 else None
    return SeedSummary(statistics.mean(values), std, min(values), max(values), len(values))


def spread_cells(spread: SeedSummary | None, runs: int) -> tuple[str, str, str]:
    """The mean with its spread, the lowest and the highest, for a group of so many `runs`."""
    if spread is None:
        return "-", "-", "-"
    text = number(spread.mean)
    if spread.std is not None:
        text += f" ± {number(spread.std)}"
    if spread.runs < runs:
        text += f" ({spread.runs} of {runs})"
    return text, number(spread.lowest), number(spread.highest)


def best(entries: Mapping[str, Sequence[Findings]], key: str) -> str | None:
    """The run or group whose last value is best, where the key's name says which end that is."""
    rivals = [group for group in entries.values() if any(key in one.history.keys for one in group)]
    if len(rivals) < 2 or not better(key):
        return None
    sound = (name for name, group in entries.items() if not any(one.divergence for one in group))
    means = {name: spread.mean for name in sound if (spread := spread_of(entries[name], key))}
    top = (min if better(key) == "lowest" else max)(means.values(), default=None)
    leaders = [name for name, mean in means.items() if mean == top]
    return leaders[0] if len(leaders) == 1 else None
