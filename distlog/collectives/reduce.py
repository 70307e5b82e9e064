"""Reductions by key. The numbers ride on the roll call, so the process group is not used."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, overload

from distlog.collectives.rollcall import Group, agree, contrast
from distlog.job.eager import eager
from distlog.job.errors import RankMismatchError
from distlog.stats.accumulator import Accumulator
from distlog.stats.samples import Value
from distlog.stats.stat import Stat, add_up, combine, values_of

_LONE_KEY = "value"


class Spread(NamedTuple):
    """How one number varies over ranks. `max_rank` is the lowest global rank with the maximum."""

    min: float
    median: float
    mean: float
    max: float
    max_rank: int


@overload
def reduce(
    values: Mapping[str, Value],
    *,
    op: str = ...,
    weight: Value | None = ...,
    group: Group = ...,
    timeout: float | None = ...,
) -> dict[str, float]: ...
@overload
def reduce(
    values: Value,
    *,
    op: str = ...,
    weight: Value | None = ...,
    group: Group = ...,
    timeout: float | None = ...,
) -> float: ...
@eager
def reduce(
    values: Mapping[str, Value] | Value,
    *,
    op: str = "mean",
    weight: Value | None = None,
    group: Group = None,
    timeout: float | None = None,
) -> dict[str, float] | float:
    """Reduce a value, or a dict of values, over all ranks' samples, to Python numbers.

    Collective; waits for the device. Every rank gets the same result. Keys match by name and may
    be missing on some ranks. A key with no samples is left out; a lone value with none gives 0
    for `sum` and NaN otherwise.

    >>> import torch
    >>> reduce({"loss": torch.tensor([1.0, 3.0])})
    {'loss': 2.0}
    """
    reduced = _exchange("reduce", values, op, weight, _reduce_by_key, group, timeout)
    if isinstance(values, Mapping):
        return reduced
    return reduced.get(_LONE_KEY, 0 if op == "sum" else math.nan)  # type: ignore[no-any-return]


@overload
def spread(
    values: Mapping[str, Value], *, group: Group = ..., timeout: float | None = ...
) -> dict[str, Spread]: ...
@overload
def spread(values: Value, *, group: Group = ..., timeout: float | None = ...) -> Spread: ...
@eager
def spread(
    values: Mapping[str, Value] | Value, *, group: Group = None, timeout: float | None = None
) -> dict[str, Spread] | Spread:
    """How a number, or each of a dict of numbers, varies over ranks: for timings and memory.

    Collective; waits for the device if given tensors. Keys may be missing on some ranks.

    >>> spread(2.5)
    Spread(min=2.5, median=2.5, mean=2.5, max=2.5, max_rank=0)
    """
    found = _exchange("spread", values, "last", None, _spread_by_key, group, timeout)
    spreads = {key: Spread(*fields) for key, fields in found.items()}
    return spreads if isinstance(values, Mapping) else spreads[_LONE_KEY]


def reduce_stats(
    call: str, stats: Callable[[], dict[str, Stat]], group: Group, timeout: float | None
) -> dict[str, float]:
    return dict(agree(call, stats, lambda cards: _reduce_by_key(call, cards), group, timeout))


def _exchange(
    call: str,
    values: Mapping[str, Value] | Value,
    op: str,
    weight: Value | None,
    by_key: Callable[[str, dict[int, Any]], dict[str, Any]],
    group: Group,
    timeout: float | None,
) -> dict[str, Any]:
    def describe_own() -> list[Any]:
        named = values if isinstance(values, Mapping) else {_LONE_KEY: values}
        for key, value in named.items() if call == "spread" else ():
            if math.prod(shape := getattr(value, "shape", ())) != 1:
                raise ValueError(f"spread: {key!r} has shape {tuple(shape)}; pass one number")
        accumulator = Accumulator()
        accumulator.add_many(named, weight, op)
        return [op, "a dict" if named is values else "a lone value", accumulator.stats()]

    def decide(cards: dict[int, Any]) -> dict[str, Any]:
        for index, what in enumerate(("op", "the input")):
            if differing := contrast((rank, card[index]) for rank, card in cards.items()):
                raise RankMismatchError(f"{call}: {what} is {differing}; pass the same on all")
        return by_key(call, {rank: card[2] for rank, card in cards.items()})

    return dict(agree(call, describe_own, decide, group, timeout))


def _holders(cards: dict[int, Any]) -> dict[str, dict[int, Stat]]:
    holders: dict[str, dict[int, Stat]] = {}
    for rank in sorted(cards):
        for key, stat in cards[rank].items():
            holders.setdefault(key, {})[rank] = Stat(*stat)
    return holders


def _reduce_by_key(call: str, cards: dict[int, Any]) -> dict[str, float]:
    merged = {}
    for key, stats in _holders(cards).items():
        if differing := contrast((rank, stat.op) for rank, stat in stats.items()):
            raise RankMismatchError(f"{call}: key {key!r} has op {differing}; use one op per key")
        ops, totals, weights = zip(*reversed(stats.values()), strict=True)  # lowest rank last
        merged[key] = combine(ops[0], totals, weights)
    return values_of(merged)


def _spread_by_key(call: str, cards: dict[int, Any]) -> dict[str, Spread]:
    spreads = {}
    for key, stats in _holders(cards).items():
        numbers = [stat.total for stat in stats.values()]
        broken = [rank for rank, stat in stats.items() if math.isnan(stat.total)]
        if broken:
            spreads[key] = Spread(math.nan, math.nan, math.nan, math.nan, broken[0])
            continue
        top = max(numbers)
        middle, mean = statistics.median(numbers), add_up(numbers) / len(numbers)
        spreads[key] = Spread(min(numbers), middle, mean, top, list(stats)[numbers.index(top)])
    return spreads
