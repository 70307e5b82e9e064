"""Reductions by key. The numbers ride on the roll call, so the process group is not used."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from distlog.job.device.readback import Array
from distlog.job.eager import eager
from distlog.job.errors import RankMismatchError
from distlog.job.notice import warn_caller
from distlog.primitives.collectives.elementwise import (
    LONE_KEY,
    reduce_elementwise,
    require_same_call,
)
from distlog.primitives.collectives.rollcall import Group, agree, contrast
from distlog.primitives.stats import tables
from distlog.primitives.stats.accumulator import Accumulator
from distlog.primitives.stats.kinds import add_up
from distlog.primitives.stats.samples import By, Names, Value
from distlog.primitives.stats.tables import StateTable, from_plain, to_plain


class Spread(NamedTuple):
    """How one number varies over ranks. `max_rank` is the lowest global rank with the maximum."""

    min: float
    median: float
    mean: float
    max: float
    max_rank: int


@overload
def reduce(
    values: Any,
    *,
    op: str = ...,
    weight: Value | None = ...,
    elementwise: Literal[True],
    group: Group = ...,
    timeout: float | None = ...,
) -> Any: ...
@overload
def reduce(  # type: ignore[overload-overlap]
    values: Value,
    *,
    op: str = ...,
    weight: Value | None = ...,
    group: Group = ...,
    timeout: float | None = ...,
) -> float: ...
@overload
def reduce(
    values: Mapping[str, Value] | Value,
    *,
    op: str = ...,
    weight: Value | None = ...,
    by: By | None = ...,
    names: Names | None = ...,
    elementwise: Literal[False] = ...,
    group: Group = ...,
    timeout: float | None = ...,
) -> dict[str, float]: ...
@eager
def reduce(
    values: Mapping[str, Value] | Value,
    *,
    op: str = "mean",
    weight: Value | None = None,
    by: By | None = None,
    names: Names | None = None,
    elementwise: bool = False,
    group: Group = None,
    timeout: float | None = None,
) -> Any:
    """Reduce a value, or a dict of values, over all ranks' samples, to Python numbers.

    Collective; waits for the device. Every rank gets the same result. Keys match by name and may
    be missing on some ranks. A key with no samples is left out; a lone value with none gives 0
    for `sum` and NaN otherwise. `by` and `names` are as in `Logger.scalar`, and turn a lone value
    into a dict by name. With `elementwise`, tensors keep their shape and device instead.

    >>> import torch
    >>> reduce({"loss": torch.tensor([1.0, 3.0])})
    {'loss': 2.0}
    >>> reduce(torch.tensor([1.0, 3.0, 8.0]), by=[0, 0, 1], names=["web", "code"])
    {'web': 2.0, 'code': 8.0}
    """
    if elementwise and by is None and names is None:
        return reduce_elementwise(values, op=op, weight=weight, group=group, timeout=timeout)

    def add(accumulator: Accumulator, named: Mapping[str, Value]) -> None:
        if elementwise:
            raise ValueError("reduce: elementwise=True keeps every element; drop by= and names=")
        accumulator.add_many(named, weight, op, by, names)

    what = f"{op}" if names is None else f"{op} with names"
    reduced = _warned(*_exchange("reduce", values, what, add, _reduce_by_key, group, timeout))
    if isinstance(values, Mapping):
        return reduced
    if names is not None:
        return {key.removeprefix(f"{LONE_KEY}/"): value for key, value in reduced.items()}
    return reduced.get(LONE_KEY, 0 if op == "sum" else math.nan)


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

    def add(accumulator: Accumulator, named: Mapping[str, Value]) -> None:
        for key, value in named.items():
            shape = (len(value),) if isinstance(value, Sequence) else getattr(value, "shape", ())
            if math.prod(shape) != 1 and not isinstance(value, str):
                raise ValueError(f"spread: {key!r} has shape {tuple(shape)}; pass one number")
        accumulator.add_many(named, None, "last")

    found = _exchange("spread", values, "last", add, _spread_by_key, group, timeout)
    spreads = {key: Spread(*fields) for key, fields in found.items()}
    return spreads if isinstance(values, Mapping) else spreads[LONE_KEY]


def values_of(merged: list[StateTable]) -> dict[str, float]:
    return _warned(*_results(merged))


def reduce_tables(
    call: str,
    own: Callable[[], list[StateTable]],
    replica: tuple[int, ...] | None,
    group: Group,
    timeout: float | None,
) -> dict[str, float]:
    """Ranks with an equal `replica` reported the same samples, which count once."""

    def decide(cards: dict[int, Any]) -> Any:
        numbers: dict[object, int] = {}
        replica_of = np.zeros(max(cards) + 1, int)
        for rank, (given, _) in cards.items():
            name = rank if given is None else tuple(given)
            replica_of[rank] = numbers.setdefault(name, len(numbers) + 1)
        states = {rank: card[1] for rank, card in cards.items()}
        return _reduce_by_key(call, states, replica_of if len(numbers) < len(cards) else None)

    return _warned(*agree(call, lambda: [replica, to_plain(own())], decide, group, timeout))


def _results(merged: list[StateTable]) -> tuple[dict[str, float], list[str]]:
    """The caller's keys, and a warning for each key that lost samples."""
    values = tables.finish(merged).values
    own = {key: value for key, value in values.items() if key[0] != "_"}
    complaints = tables.complaints(merged) if len(own) < len(values) else []
    return own, [complaint.message for complaint in complaints]


def _warned(values: dict[str, float], messages: list[str]) -> dict[str, float]:
    for message in messages:
        warn_caller(message)
    return values


def _exchange(
    call: str,
    values: Mapping[str, Value] | Value,
    op: str,
    add: Callable[[Accumulator, Mapping[str, Value]], None],
    by_key: Callable[[str, dict[int, Any]], Any],
    group: Group,
    timeout: float | None,
) -> Any:
    def describe_own() -> list[Any]:
        named = values if isinstance(values, Mapping) else {LONE_KEY: values}
        add(accumulator := Accumulator(has_limits=False), named)
        return [op, "a dict" if named is values else "a lone value", to_plain(accumulator.tables())]

    def decide(cards: dict[int, Any]) -> Any:
        require_same_call(cards, call)
        return by_key(call, {rank: card[2] for rank, card in cards.items()})

    return agree(call, describe_own, decide, group, timeout)


def _reduce_by_key(
    call: str, cards: dict[int, Any], replica_of: Array | None = None
) -> tuple[dict[str, float], list[str]]:
    parts = [table.of_ranks([rank]) for rank, card in cards.items() for table in from_plain(card)]
    merged = tables.merge(parts) if replica_of is None else tables.count_once(parts, replica_of)[0]
    for key in tables.conflicts(merged):
        held = tables.select(parts, key.__eq__)
        ops = contrast((table.counted_keys()[key], table.op) for table in held)
        raise RankMismatchError(f"{call}: key {key!r} has op {ops}; use one op per key")
    return _results(merged)


def _spread_by_key(call: str, cards: dict[int, Any]) -> dict[str, Spread]:
    by_key: dict[str, dict[int, float]] = {}
    for rank in sorted(cards):
        for key, (_, number, _) in cards[rank].items():
            by_key.setdefault(key, {})[rank] = +number
    return {key: _spread(by_rank) for key, by_rank in by_key.items()}


def _spread(by_rank: dict[int, float]) -> Spread:
    for rank, number in by_rank.items():
        if math.isnan(number):
            return Spread(math.nan, math.nan, math.nan, math.nan, rank)
    numbers, top_rank = list(by_rank.values()), max(by_rank, key=by_rank.__getitem__)
    middle, mean = statistics.median(numbers), add_up(numbers) / len(numbers)
    return Spread(min(numbers), middle, mean, by_rank[top_rank], top_rank)
