"""The ops that give one number for a key.

A key's state is a value and a weight. For a mean, the samples 1 and 3 with weights 9 and 1 have the
value 12 and the weight 10. A key of weight 0 has no samples, and its value is 0.

Values are float64, or Python objects where some are integers, which must stay exact.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from distlog.job.device.readback import Array

# Past this many terms at once, extended precision takes the place of exact rounding.
_MOST_EXACT_TERMS = 5_000


class Groups:
    """Reduces a flat tensor for each name, with as few kernels for many names as for one.

    Results have a slot for each of `count` names, and a last one for positions past the end. With
    no `positions`, all samples are one group, and results are 0-d.
    """

    def __init__(self, positions: torch.Tensor | None, count: int) -> None:
        # Slot 0 takes the negative positions, and is cut off.
        self.index = None if positions is None else positions.long().clamp(-1, count).add_(1)
        self._slots = count + 2

    def sum(self, terms: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.index is None:
            return terms.sum(dtype=dtype)
        slots = terms.new_zeros(self._slots, dtype=dtype)
        return slots.scatter_add_(0, self.index, terms.to(dtype))[1:]

    def extreme(self, values: torch.Tensor, *, highest: bool) -> torch.Tensor:
        if self.index is None:
            return values.amax() if highest else values.amin()
        slots = values.new_full((self._slots,), _neutral(values.dtype, highest=highest))
        return slots.scatter_reduce_(0, self.index, values, "amax" if highest else "amin")[1:]

    def weight(self, like: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor | int:
        """NaN where a weight is negative, which on a device could not raise at the call."""
        if weights is None:
            if self.index is None:
                return len(like)
            weights = like.new_ones(1, dtype=torch.bool).expand(len(like))
        if weights.dtype == torch.bool:
            return self.sum(weights, torch.int64)
        return self.sum(weights.double().masked_fill(weights < 0, math.nan), torch.float64)


class Shrunk(NamedTuple):
    """Each group's state: tensors on the samples' device, and later their copies on the host."""

    values: Any
    weights: Any
    rough: Any = 0  # `values` in float64, where int64 may have wrapped around


class Op(Protocol):
    def of_numbers(self, samples: Sequence[float], weights: Sequence[float] | None) -> float:
        """One key's value. There is a sample, and no weight is 0."""

    def shrink(self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups) -> Shrunk:
        """Make flat samples small on their own device, reading nothing back."""

    def merge(self, values: Array, weights: Array, ranks: Array | None) -> Array:
        """One value for each key, from arrays with a line for each part, the latest last."""


class Sum:
    def of_numbers(self, samples: Sequence[float], weights: Sequence[float] | None) -> float:
        return add_up(samples if weights is None else [*map(operator.mul, samples, weights)])

    def shrink(self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups) -> Shrunk:
        is_whole = not samples.is_floating_point()
        is_whole &= weights is None or not weights.is_floating_point()
        total = _total(samples, weights, groups, torch.int64 if is_whole else torch.float64)
        weight = groups.weight(samples, weights)
        if is_whole and (
            samples.itemsize == 8 or getattr(weights, "dtype", torch.bool) != torch.bool
        ):
            return Shrunk(total, weight, _total(samples, weights, groups, torch.float64))
        return Shrunk(total, weight)

    def merge(self, values: Array, weights: Array, ranks: Array | None) -> Array:
        if values.size > _MOST_EXACT_TERMS and values.dtype == float:
            with np.errstate(all="ignore"):
                return np.asarray(values.sum(0, dtype=np.longdouble), float)
        if values.dtype == object:  # the 0.0 of a key with no samples would round an integer
            values = np.where(weights, values, 0)
        return np.array([*map(add_up, values.T.tolist())], values.dtype)


class Extreme:
    def __init__(self, *, highest: bool) -> None:
        self._highest = highest

    def of_numbers(self, samples: Sequence[float], weights: Sequence[float] | None) -> float:
        if any(map(math.isnan, samples)):  # which Python's comparisons would skip
            return math.nan
        return +(max(samples) if self._highest else min(samples))

    def shrink(self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups) -> Shrunk:
        if samples.itemsize < 4:
            samples = samples.float() if samples.is_floating_point() else samples.int()
        if weights is not None:
            filler = _neutral(samples.dtype, highest=self._highest)
            samples = samples.masked_fill(weights == 0, filler)
        chosen = groups.extreme(samples, highest=self._highest)
        return Shrunk(chosen, groups.weight(samples, weights))

    def merge(self, values: Array, weights: Array, ranks: Array | None) -> Array:
        counted = np.where(weights != 0, values, -math.inf if self._highest else math.inf)
        with np.errstate(all="ignore"):
            chosen = counted.max(0) if self._highest else counted.min(0)
            chosen[(counted != counted).any(0)] = math.nan
        return np.where(weights.any(0), chosen, 0)


class Latest:
    """The lowest rank's latest sample."""

    def of_numbers(self, samples: Sequence[float], weights: Sequence[float] | None) -> float:
        return +samples[-1]

    def shrink(self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups) -> Shrunk:
        places = torch.arange(len(samples), device=samples.device)
        if weights is not None:
            places.masked_fill_(weights == 0, 0)
        latest = groups.extreme(places, highest=True).clamp_min(0).view(-1)
        return Shrunk(samples.gather(0, latest), groups.weight(samples, weights))

    def merge(self, values: Array, weights: Array, ranks: Array | None) -> Array:
        order = np.arange(len(values))[:, None] - (0 if ranks is None else ranks * len(values))
        winners = np.where(weights != 0, order, -math.inf).argmax(0)
        return np.asarray(values[winners, np.arange(len(winners))])


KINDS: dict[str, Op] = {
    "mean": Sum(),  # divided by its weight only when it is finished
    "sum": Sum(),
    "min": Extreme(highest=False),
    "max": Extreme(highest=True),
    "last": Latest(),
}


def add_up(numbers: Sequence[float]) -> float:
    """The sum: exact for integers, and for floats rounded once, so their order cannot matter."""
    if len(numbers) < 3 or (type(numbers[0]) is not float and type(sum(numbers)) is int):
        return sum(numbers)
    try:
        return math.fsum(numbers)
    except (OverflowError, ValueError):  # the latter is for infinities of both signs
        return sum(numbers)


def restored(shrunk: Shrunk) -> tuple[Array, Array]:
    """Values and weights, from host arrays with a line for each call."""
    weights = shrunk.weights.astype(float)
    if shrunk.values.dtype.kind == "f":
        values = shrunk.values.astype(float)
    else:
        values = shrunk.values.astype(np.int64).astype(object)
        if np.abs(shrunk.rough).max() >= 2.0**62:
            laps = np.rint((shrunk.rough - shrunk.values) / 2.0**64).astype(np.int64)
            values += laps.astype(object) * 2**64
    is_broken = ~np.isfinite(weights)
    values[is_broken] = math.nan
    weights[is_broken] = 1
    values[weights == 0] = 0
    return values, weights


def _neutral(dtype: torch.dtype, *, highest: bool) -> float:
    """What changes no maximum, or no minimum."""
    if dtype.is_floating_point:
        return -math.inf if highest else math.inf
    return torch.iinfo(dtype).min if highest else torch.iinfo(dtype).max


def _total(
    samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    if weights is not None and weights.dtype == torch.bool:
        samples = torch.where(weights, samples, 0)
    elif weights is not None:
        samples = (samples.to(dtype) * weights.to(dtype)).masked_fill_(weights == 0, 0)
    return groups.sum(samples, dtype)
