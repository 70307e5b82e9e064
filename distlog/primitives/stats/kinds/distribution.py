"""Quantiles and a histogram from a sketch that needs no range, and so no wait for the device.

A sample's bucket is the sign, the exponent and the first six fraction bits of its float64. A bucket
is at most 1/64 of its values wide, so its harmonic middle is within 0.78% of each. Sketches merge
by adding counts.
"""

import math
import numbers
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.device import streams
from distlog.job.device.readback import Array, host_array, readable
from distlog.primitives.stats.kinds.groups import Groups
from distlog.primitives.stats.kinds.kind import Bins, Finished

MOST_QUANTILES = 100
_SHIFT, _HALF = 46, 2**17  # the buckets of negative numbers start at _HALF
_INFINITE = 0x7FF << 6
_FLOAT32 = slice((1023 - 149) << 6, (1023 + 128) << 6)  # all that narrower dtypes can reach
_BINS, _BLOCK = 32, 2**14  # a block of samples stays in the cache


class _Sketch(NamedTuple):
    finite: int  # samples
    weight: int  # of all samples
    mean: float
    squares: float  # of distances from the mean
    low: float
    high: float
    buckets: Any  # in the order of their values: negative for negative numbers, and 0 for zero
    counts: Any
    quantiles: Any


def checked_quantiles(given: Any, what: str) -> tuple[float, ...]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if len(listed) > MOST_QUANTILES:
        raise ValueError(f"{what} has {len(listed):,} quantiles; the limit is {MOST_QUANTILES}")
    if not all(isinstance(q, numbers.Real) and 0 <= float(q) <= 1 for q in listed):
        raise ValueError(f"{what}: quantiles is {given!r}; pass numbers from 0 to 1, as in (0.5,)")
    return tuple(sorted({float(f"{float(q):.7g}") for q in listed}))


class Distribution:
    fields, most_raw, keeps_objects, is_ordered = len(_Sketch._fields), 4096, True, False

    def fold(self, samples: Array, weights: Array | None, options: Any) -> Array:
        values = samples[:, 0] if weights is None else samples[weights != 0, 0]
        shrunk = [np.array([part]).reshape(1, -1) for part in _shrink_on_host(values)]
        return np.asarray(self.restore(shrunk, options)[0])

    def shrink(
        self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups
    ) -> Sequence[Any]:
        if streams.of(samples) is None:
            values = readable(host_array(samples))
            return _shrink_on_host(values if weights is None else values[(weights != 0).numpy()])
        left_out = ~samples.isfinite()
        weight = left_out.new_full((), len(samples), dtype=torch.float64)
        if weights is not None:
            weight = (weights != 0).sum(dtype=torch.float64)
            left_out |= weights == 0
        wide = samples.to(torch.float64, copy=True).masked_fill_(left_out, math.inf)
        index = (wide.view(torch.int64) >> _SHIFT).bitwise_and_(2 * _HALF - 1)
        counts = index.new_zeros(2 * _HALF, dtype=torch.int32)
        counts.scatter_add_(0, index, counts.new_ones(1).expand(len(index)))
        del index
        count, low = len(samples) - left_out.sum(dtype=torch.float64), wide.amin()
        high = wide.masked_fill_(left_out, -math.inf).amax()
        mean = wide.masked_fill_(left_out, 0).sum() / count.clamp_min(1)
        squares = wide.sub_(mean).masked_fill_(left_out, 0).square_().sum()
        span = slice(1, _INFINITE) if samples.dtype == torch.float64 else _FLOAT32
        moments = torch.stack([count, weight, mean, squares, low, high])
        return moments, counts.view(2, -1)[:, span], span.start

    def restore(self, shrunk: Sequence[Array], options: Any) -> Array:
        sketches = []
        for moments, dense, [first] in zip(*shrunk, strict=True):
            count, weight, *rest = moments.tolist()
            positive, negative = dense.reshape(2, -1)
            above, below = np.flatnonzero(positive), np.flatnonzero(negative)[::-1]
            buckets = np.concatenate([-(below + first), [0], above + first])
            counts = np.concatenate([negative[below], [0], positive[above]]).astype(np.int64)
            counts[len(below)] = count - counts.sum()  # the zeros
            used = counts > 0
            sketches.append((int(count), int(weight), *rest, buckets[used], counts[used], options))
        return _state(sketches)[:, None]

    def merge(self, states: Array, ranks: Array | None) -> Array:
        by_key = states.transpose(1, 0, 2).tolist()
        return _state([_merged([_Sketch(*part) for part in parts]) for parts in by_key])

    def finish(self, keys: Sequence[str], state: Array) -> Finished:
        finished = Finished({}, {})
        for key, sketch in _sketches(keys, state):
            finished.values.update({f"{key}/{name}": v for name, v in _figures(sketch).items()})
            finished.histograms[key] = _histogram(sketch)
        return finished

    def non_finite(self, keys: Sequence[str], state: Array) -> dict[str, str]:
        return {
            key: f"has {sketch.weight - sketch.finite:,} non-finite sample(s)"
            for key, sketch in _sketches(keys, state)
            if sketch.weight > sketch.finite
        }


def _shrink_on_host(values: Array) -> tuple[list[float], Array, int]:
    """What `shrink` gives. Here the samples can be read, so none needs a mask."""
    weight, span = len(values), slice(1, _INFINITE) if values.dtype == float else _FLOAT32
    low, high = (float(values.min()), float(values.max())) if weight else (math.inf, -math.inf)
    if weight and not (math.isfinite(low) and math.isfinite(high)):
        moments, dense, first = _shrink_on_host(values[np.isfinite(values)])
        return [moments[0], weight, *moments[2:]], dense, first
    counts, squares = np.zeros(2 * _HALF, np.int64), 0.0
    with np.errstate(all="ignore"):
        mean = float(values.sum(dtype=float)) / max(weight, 1)
        for start in range(0, weight, _BLOCK):
            wide = values[start : start + _BLOCK].astype(float)
            np.add.at(counts, (wide.view(np.uint64) >> np.uint64(_SHIFT)).view(np.int64), 1)
            wide -= mean
            squares += float(np.einsum("i,i->", wide, wide))
    dense = counts.reshape(2, -1)[:, span].astype(np.int32)
    return [weight, weight, mean, squares, low, high], dense, span.start


def _state(sketches: Sequence[Sequence[Any]]) -> Array:
    state = np.empty((len(sketches), len(_Sketch._fields)), object)
    for line, sketch in enumerate(sketches):
        for field, cell in enumerate(sketch):
            state[line, field] = cell
    return state


def _sketches(keys: Sequence[str], state: Array) -> list[tuple[str, _Sketch]]:
    return [(k, _Sketch(*line)) for k, line in zip(keys, state.tolist(), strict=True) if line[1]]


def _merged(parts: list[_Sketch]) -> _Sketch:
    count = sum(part.finite for part in parts)
    mean = math.fsum(part.mean * (part.finite / count) for part in parts) if count else 0.0
    apart = (p.squares + p.finite * (p.mean - mean) * (p.mean - mean) for p in parts if p.finite)
    buckets = np.concatenate([np.asarray(part.buckets, np.int64) for part in parts])
    counts = np.concatenate([np.asarray(part.counts, np.int64) for part in parts])
    first = buckets.min(initial=0)
    dense = np.bincount(buckets - first, counts).astype(np.int64)
    used = np.flatnonzero(dense)
    return _Sketch(
        count,
        sum(part.weight for part in parts),
        mean,
        sum(apart),
        min(part.low for part in parts),
        max(part.high for part in parts),
        used + first,
        dense[used],
        tuple(sorted({q for part in parts for q in part.quantiles})),
    )


def _bounds(sketch: _Sketch) -> tuple[Array, Array]:
    """Each bucket's bound that is nearer to zero, and the other."""
    buckets = np.asarray(sketch.buckets, np.int64)
    near, far = (((np.abs(buckets) + more) << _SHIFT).view(float) for more in (0, 1))
    return np.sign(buckets) * near, np.sign(buckets) * np.minimum(far, np.finfo(float).max)


def _figures(sketch: _Sketch) -> dict[str, float]:
    figures: dict[str, float] = {"count": sketch.finite}
    if not sketch.finite:
        return figures
    spread = math.sqrt(sketch.squares / sketch.finite) if sketch.low < sketch.high else 0.0
    figures |= {"mean": sketch.mean, "std": spread, "min": sketch.low, "max": sketch.high}
    (near, far), reached = _bounds(sketch), np.cumsum(sketch.counts)
    for quantile in sketch.quantiles:
        share = Decimal(repr(quantile))  # in binary, 0.07 * 100 is more than 7
        place = max(math.ceil(share * sketch.finite), 1)
        a, b = (float(bounds[reached.searchsorted(place)]) for bounds in (near, far))
        middle = a and min(max(a * (2 / (a / b + 1)), sketch.low), sketch.high)
        known = {1: sketch.low, sketch.finite: sketch.high}
        figures[f"p{(share * 100).normalize():f}"] = known.get(place, middle)
    return figures


def _histogram(sketch: _Sketch) -> Bins:
    """Bins of about equal width. Their edges are moved onto buckets', so the counts are exact."""
    low, high, apart = sketch.low, sketch.high, sketch.weight - sketch.finite
    if not low < high:
        middle = low if sketch.finite else 0.0
        half = max(0.5, abs(middle) * 1e-6)
        return Bins((sketch.finite,), (middle - half, middle + half), apart)
    shares = np.linspace(0, 1, _BINS + 1)[1:-1]
    even = low * (1 - shares) + high * shares
    inner = np.unique((even.view(np.int64) >> _SHIFT << _SHIFT).view(float))
    inner = inner[(low < inner) & (inner < high)]
    places = inner.searchsorted(np.minimum(*_bounds(sketch)), "right")
    counts = np.bincount(places, sketch.counts, len(inner) + 1).astype(np.int64)
    return Bins(tuple(counts.tolist()), (low, *inner.tolist(), high), apart)
