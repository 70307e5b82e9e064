"""A Logger's arguments, checked."""

import collections
import dataclasses
import fnmatch
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from distlog.job.checks import positive_number, require, whole_number
from distlog.job.mesh import Mesh, SameData
from distlog.primitives.every import Every
from distlog.sinks import Console, Memory, Mlflow, Sink, TensorBoard, Wandb

_BY_NAME: dict[str, type[Sink]] = {
    "console": Console,
    "tensorboard": TensorBoard,
    "wandb": Wandb,
    "memory": Memory,
    "mlflow": Mlflow,
}
_made: collections.Counter[tuple[str, tuple[int, ...] | None]] = collections.Counter()


@dataclasses.dataclass(frozen=True)
class Options:
    directory: Path
    every: Every
    total_steps: int | None
    config: dict[str, Any]
    sinks: list[Sink]
    ranks: tuple[int, ...] | None
    name: str
    mesh: "Mesh | None"
    same_data: SameData | None
    peak_flops: float | Literal["auto"] | None
    timeout: float
    stall_after: float | None
    is_watched: Callable[[str], object] | None
    system: bool
    signals: bool
    store_prefix: str
    row_timeout: float  # for a late rank; tests make it shorter than `timeout`
    is_attached: bool = False  # then any of its ranks may stay away
    formulas: dict[str, Callable[[Mapping[str, float]], Any]] = dataclasses.field(
        default_factory=dict
    )

    @property
    def writer_rank(self) -> int:
        return self.ranks[0] if self.ranks else 0


def next_store_prefix(name: str, ranks: tuple[int, ...] | None) -> str:
    """Loggers pair across ranks by name and ranks, the nth with the nth."""
    _made[name, ranks] += 1
    return f"{zlib.crc32(repr((name, ranks)).encode()):08x}/{_made[name, ranks] - 1}"


def run_directory(given: str | os.PathLike[str]) -> Path:
    # As a Path, "s3://bucket" has already lost a slash.
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+):/", os.fspath(given)):
        raise ValueError(
            f"the directory {os.fspath(given)!r} is a {scheme[1]} URL, but a run needs a file "
            "system that can append; give a local or shared path, and copy the run from there"
        )
    return Path(given)


def watch_pattern(given: Any) -> Callable[[str], object] | None:
    globs = [given] if isinstance(given, str) else given or []
    globs = list(globs) if isinstance(globs, Iterable) else [globs]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"watch is {given!r}; pass keys or globs, such as ('loss', 'grad_norm/*')")
    either = "|".join(f"{re.escape(glob)}$|{fnmatch.translate(glob)}" for glob in globs)
    return re.compile(either).match if globs else None


def peak_speed(given: Any) -> float | Literal["auto"] | None:
    if isinstance(given, str):
        if given != "auto":
            raise ValueError(f"peak_flops is {given!r}; pass a number of FLOP/s, or 'auto'")
        return "auto"
    return None if given is None else positive_number("peak_flops", given)


def samples_system(given: object) -> bool:
    if given:
        require("psutil", "Logger(system=True)")
    return bool(given)


def schedule(name: str, every: int | Every) -> Every:
    """A number stands for its multiples, and 0 is one of them."""
    return every if isinstance(every, Every) else Every(whole_number(name, every), first=True)


def rank_list(name: str, ranks: Any) -> tuple[int, ...]:
    if isinstance(ranks, str) or not isinstance(ranks, Iterable):
        raise TypeError(f"{name} is {ranks!r}; pass a list of global ranks")
    listed = tuple(sorted({whole_number(f"each of {name}", rank) for rank in ranks}))
    if not listed:
        raise ValueError(f"{name} is empty; name at least one rank")
    return listed


def make_sinks(given: Any) -> list[Sink]:
    several = isinstance(given, Iterable) and not isinstance(given, str | Sink)
    return [_sink(one) for one in (given if several else [given])]


def _sink(given: Any) -> Sink:
    if given == "notify":
        raise ValueError("the sink 'notify' needs URLs; pass distlog.sinks.Notify(urls)")
    if isinstance(given, str):
        if given not in _BY_NAME:
            raise ValueError(f"unknown sink {given!r}; use {', '.join(_BY_NAME)} or a Sink object")
        given = _BY_NAME[given]()
    if isinstance(given, type) or not isinstance(given, Sink):
        raise TypeError(f"{given!r} is not a sink; pass an object with open, write and close")
    return given
