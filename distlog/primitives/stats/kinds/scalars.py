"""The kinds that give one number for a key. Their state is a total or a sample, and a weight."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.job.device import streams
from distlog.job.device.readback import Array, host_array, readable
from distlog.primitives.stats.kinds.groups import Groups, neutral
from distlog.primitives.stats.kinds.kind import Finished

# Past this many terms at once, extended precision takes the place of exact rounding.
_MOST_EXACT_TERMS = 20_000


def add_up(numbers: Sequence[float]) -> float:
    """The sum: exact for integers, and for floats rounded once, so their order cannot matter."""
    rough = sum(numbers)
    if type(rough) is int or not math.isfinite(rough):
        return rough
    try:
        return math.fsum(numbers)
    except OverflowError:
        return rough


def _add_columns(terms: Array) -> Array:
    if terms.dtype == float:
        if terms.size > _MOST_EXACT_TERMS:
            return np.asarray(terms.sum(0, dtype=np.longdouble), float)
        try:
            return np.array(list(map(math.fsum, terms.T.tolist())))
        except (OverflowError, ValueError):  # where `add_up` gives infinity or NaN
            pass
    return np.array(list(map(add_up, terms.T.tolist())), terms.dtype)


def _exactly(numbers: Any) -> Array:
    """Floats as float64, and integers as Python's, which cannot overflow."""
    array = np.asarray(numbers)
    if array.dtype.kind == "f":
        return array.astype(float, copy=False)
    return (array.view(np.uint8) if array.dtype == bool else array).astype(object, copy=False)


def _state(totals: Array, weights: Any) -> Array:
    state = np.empty((*totals.shape, 2), totals.dtype)
    state[..., 0], state[..., 1] = totals, weights
    return state


class _OneNumber:
    fields, most_raw, keeps_objects, is_ordered = 2, 1024, True, False

    def fold(self, samples: Array, weights: Array | None, options: Any) -> Array:
        if weights is None:
            return _state(self._of(_exactly(samples), None), len(samples))
        listed = weights.tolist()
        weight = add_up(listed)
        if not (math.isfinite(weight) and min(listed) >= 0):  # on a device, it could not raise
            return _state(np.full(samples.shape[1], math.nan), 1)
        if not weight:
            return np.zeros((samples.shape[1], 2), _exactly(samples[:0]).dtype)
        if not all(listed):
            samples, weights = samples[weights != 0], weights[weights != 0]
        return _state(self._of(_exactly(samples), weights[:, None]), weight)

    def _of(self, samples: Array, weights: Array | None) -> Array:
        raise NotImplementedError

    def restore(self, shrunk: Sequence[Array], options: Any) -> Array:
        weights = shrunk[1]
        state = _state(_exactly(shrunk[0]), weights)
        state[~np.isfinite(weights)] = math.nan, 1
        state[weights == 0] = 0
        return state

    def finish(self, keys: Sequence[str], state: Array) -> Finished:
        lines = zip(keys, state.tolist(), strict=True)
        return Finished({key: +total for key, (total, weight) in lines if weight}, {})

    def non_finite(self, keys: Sequence[str], state: Array) -> dict[str, str]:
        totals = state[:, 0].tolist()
        if math.isfinite(sum(totals)):
            return {}
        return {k: f"is {t}" for k, t in zip(keys, totals, strict=True) if not math.isfinite(t)}


class Sum(_OneNumber):
    def _of(self, samples: Array, weights: Array | None) -> Array:
        if weights is not None:
            samples = samples * (_exactly(weights) if samples.dtype == object else weights)
        return _add_columns(samples)

    def fold_columns(self, columns: list[Sequence[float]], weights: list[float] | None) -> Array:
        """`fold`, for each key's Python numbers and weights above 0. NumPy would only slow it."""
        weight = len(columns[0]) if weights is None else add_up(weights)
        if weights is not None:
            columns = [[*map(operator.mul, column, weights)] for column in columns]
        totals = [*map(add_up, columns)]
        dtype = object if int in map(type, totals) else float
        return np.array([(total, weight) for total in totals], dtype)

    def shrink(
        self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups
    ) -> Sequence[torch.Tensor | float]:
        if samples.is_floating_point() or (weights is not None and weights.is_floating_point()):
            if weights is not None and groups.is_whole and streams.of(samples) is None:
                if quick := _weighted_on_host(samples, weights):
                    return quick
            return _total(samples, weights, groups, torch.float64), groups.weight(samples, weights)
        whole = _total(samples, weights, groups, torch.int64), groups.weight(samples, weights)
        if samples.itemsize < 8 and (weights is None or weights.dtype == torch.bool):
            return whole
        # int64 may have wrapped around. A float total is close enough to say how many times.
        return *whole, _total(samples, weights, groups, torch.float64)

    def restore(self, shrunk: Sequence[Array], options: Any) -> Array:
        totals, weights, *rough = shrunk
        if rough and np.abs(rough[0]).max() >= 2.0**62:
            laps = np.rint((rough[0] - totals) / 2.0**64).astype(np.int64)
            totals = _exactly(totals) + _exactly(laps) * 2**64
        return super().restore((totals, weights), options)

    def merge(self, states: Array, ranks: Array | None) -> Array:
        if len(states) == 2:  # one addition is exactly rounded already
            return np.asarray(states[0] + states[1])
        return _add_columns(states.reshape(len(states), -1)).reshape(-1, 2)


def _total(
    samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups, dtype: torch.dtype
) -> torch.Tensor:
    if weights is not None and weights.dtype == torch.bool:
        samples = torch.where(weights, samples, 0)
    elif weights is not None:
        samples = (samples.to(dtype) * weights.to(dtype)).masked_fill_(weights == 0, 0)
    return groups.sum(samples, dtype)


def _weighted_on_host(samples: torch.Tensor, weights: torch.Tensor) -> tuple[float, float] | None:
    """Multiplying is much quicker than masking, but keeps a NaN of weight 0. Then it gives None."""
    values, factors = readable(host_array(samples)), readable(host_array(weights))
    with np.errstate(all="ignore"):
        if factors.dtype == bool:
            total, weight = (values * factors).sum(dtype=float), np.count_nonzero(factors)
        else:
            total = np.multiply(values, factors, dtype=float).sum()
            weight = factors.sum(dtype=float)
    return (float(total), float(weight)) if math.isfinite(total) else None


class Mean(Sum):
    keeps_objects = False

    def finish(self, keys: Sequence[str], state: Array) -> Finished:
        lines = zip(keys, state.tolist(), strict=True)
        return Finished({key: total / weight for key, (total, weight) in lines if weight}, {})


class Extreme(_OneNumber):
    def __init__(self, *, highest: bool) -> None:
        self._highest = highest

    def _of(self, samples: Array, weights: Array | None) -> Array:
        chosen: Array = samples.max(0) if self._highest else samples.min(0)
        if samples.dtype == object:  # Python's comparisons would skip a NaN
            chosen[(samples != samples).any(0)] = math.nan
        return chosen

    def shrink(
        self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups
    ) -> Sequence[torch.Tensor | float]:
        if samples.itemsize < 4:
            samples = samples.float() if samples.is_floating_point() else samples.int()
        if weights is not None:
            filler = neutral(samples.dtype, highest=self._highest)
            samples = samples.masked_fill(weights == 0, filler)
        return groups.extreme(samples, highest=self._highest), groups.weight(samples, weights)

    def merge(self, states: Array, ranks: Array | None) -> Array:
        counted, weights = states[..., 1] != 0, states[..., 1].sum(0)
        samples = np.where(counted, states[..., 0], -math.inf if self._highest else math.inf)
        return _state(np.where(weights != 0, self._of(samples, None), 0), weights)


class Latest(_OneNumber):
    """The lowest rank's latest sample."""

    is_ordered = True

    def _of(self, samples: Array, weights: Array | None) -> Array:
        return np.asarray(samples[-1])

    def shrink(
        self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups
    ) -> Sequence[torch.Tensor | float]:
        places = torch.arange(len(samples), device=samples.device)
        if weights is not None:
            places.masked_fill_(weights == 0, 0)
        latest = groups.extreme(places, highest=True).clamp_min(0).view(-1)
        return samples.gather(0, latest), groups.weight(samples, weights)

    def merge(self, states: Array, ranks: Array | None) -> Array:
        order = np.arange(len(states))[:, None] - (0 if ranks is None else ranks * len(states))
        winners = np.where(states[..., 1] != 0, order, -math.inf).argmax(0)
        return _state(states[winners, np.arange(len(winners)), 0], states[..., 1].sum(0))
