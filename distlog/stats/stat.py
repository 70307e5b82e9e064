"""A statistic as a value: the same merge serves steps, windows and ranks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from operator import mul
from typing import NamedTuple

OPS = ("mean", "sum", "min", "max", "last")


class Stat(NamedTuple):
    """`total` is the weighted sum for mean and sum, and the chosen sample for the other ops.

    It is a Python int for as long as every sample and weight was one, so it stays exact.
    """

    op: str
    total: float
    weight: float

    @property
    def value(self) -> float:
        return self.total / self.weight if self.op == "mean" else self.total


def add_up(numbers: Sequence[float]) -> float:
    """The sum: exact for integers, and for floats rounded once, so their order cannot matter."""
    rough = sum(numbers)
    if type(rough) is int or not math.isfinite(rough):
        return rough
    try:
        return math.fsum(numbers)
    except OverflowError:
        return rough


def combine(op: str, totals: Sequence[float], weights: Sequence[float]) -> Stat:
    """Merge the parts of one statistic. For `last`, the final part wins."""
    return Stat(op, _total(op, totals), add_up(weights))


def _total(op: str, totals: Sequence[float]) -> float:
    if op in ("mean", "sum"):
        total = add_up(totals)
    elif op == "last":
        total = totals[-1]
    elif any(map(math.isnan, totals)):  # min() and max() skip a NaN unless it comes first
        total = math.nan
    else:
        total = min(totals) if op == "min" else max(totals)
    return +total  # + turns a bool into an int


def from_samples(
    op: str,
    columns: Iterable[Sequence[float]],
    weights: Sequence[float] | None,
    *,
    weighted: bool = False,
) -> list[Stat]:
    """A statistic for each column of samples, or none at all when no sample counts.

    The columns share the weights. `weighted` says that values are already multiplied by them.
    """
    if weights is None:
        return [Stat(op, _total(op, values), len(values)) for values in columns]
    if not (min(weights) >= 0 and math.isfinite(sum(weights))):
        # A bad weight on a device could not raise at the call.
        return [Stat(op, math.nan, 1) for _ in columns]
    counted = weights
    if not all(weights):
        counted = [weight for weight in weights if weight]
        columns = (list(compress(values, weights)) for values in columns)
    if op in ("mean", "sum") and not weighted:
        columns = (list(map(mul, values, counted)) for values in columns)
    weight = add_up(counted)
    return [Stat(op, _total(op, values), weight) for values in columns] if counted else []


def merge_into(stats: dict[str, Stat], later: Iterable[tuple[str, Stat]]) -> None:
    for key, stat in later:
        earlier = stats.get(key)
        if earlier is not None:
            check_same_op(key, earlier.op, stat.op)
            stat = combine(stat.op, (earlier.total, stat.total), (earlier.weight, stat.weight))
        stats[key] = stat


def check_same_op(key: str, earlier: str, later: str) -> None:
    if earlier != later:
        raise ValueError(
            f"key {key!r} already has op={earlier!r} and cannot take op={later!r} too; "
            "use one key for each op"
        )


def values_of(stats: Mapping[str, Stat]) -> dict[str, float]:
    return {key: stat.value for key, stat in stats.items()}
