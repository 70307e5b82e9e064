"""A statistic as a value: the same merge serves steps, windows and ranks."""

import math
from collections.abc import Iterable, Mapping, Sequence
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
    if op in ("mean", "sum"):
        total = add_up(totals)
    elif op == "last":
        total = totals[-1]
    elif any(map(math.isnan, totals)):  # min() and max() skip a NaN unless it comes first
        total = math.nan
    else:
        total = min(totals) if op == "min" else max(totals)
    return Stat(op, +total, add_up(weights))  # + turns a bool into an int


def from_samples(
    op: str, values: Sequence[float], weights: Sequence[float] | None, *, weighted: bool = False
) -> Stat | None:
    """The statistic of the samples, or None when none of them counts.

    `weighted` says that each value has already been multiplied by its weight.
    """
    if weights is None:
        return combine(op, values, [len(values)]) if values else None
    if not (min(weights) >= 0 and math.isfinite(sum(weights))):
        return Stat(op, math.nan, 1)  # a bad weight on a device could not raise at the call
    if not all(weights):
        values = [value for value, weight in zip(values, weights, strict=True) if weight]
        weights = [weight for weight in weights if weight]
        if not values:
            return None
    if op in ("mean", "sum") and not weighted:
        values = list(map(mul, values, weights))
    return combine(op, values, weights)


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
