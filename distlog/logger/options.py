"""A Logger's arguments, checked."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distlog.job.checks import whole_number
from distlog.loop.every import Every
from distlog.sinks import Console, Memory, Sink, TensorBoard, Wandb

_BY_NAME = {"console": Console, "tensorboard": TensorBoard, "wandb": Wandb, "memory": Memory}


@dataclasses.dataclass(frozen=True)
class Options:
    directory: Path
    every: Every
    total_steps: int | None
    config: dict[str, Any]
    sinks: list[Sink]
    ranks: tuple[int, ...] | None
    name: str
    peak_flops: float | None
    timeout: float
    stall_after: float | None

    @property
    def writer_rank(self) -> int:
        return self.ranks[0] if self.ranks else 0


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
