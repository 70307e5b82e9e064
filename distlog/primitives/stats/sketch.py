"""Quantiles and a histogram from a summary that needs no range, and so no wait for the device.

The summary is sorted samples, each with the count of samples that it stands for. Up to `_STEPS`
distinct values are all kept. More are thinned: the sorted samples are cut at `_STEPS` even ranks
and wherever their bucket changes, and each piece is replaced by its middle sample.

A bucket is the sign, the exponent and the first seven fraction bits of a float64, so it is at most
0.78% wide. No sample ever leaves its bucket, which bounds a quantile's error in value. A thinning
moves ranks by at most 1/4096 of its samples, and a sample is thinned again only among at least
twice as many, which bounds the error in rank.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from distlog.job.device.readback import Array

MOST_QUANTILES = 100
MOST_RAW = 2**17  # up to this many samples are no larger than what `shrink` makes of them
_STEPS = 2048
_STORED_STEPS = 512  # for the one thinning before a sketch leaves its process
_SHIFT = 45  # from a float64's bits to its bucket
_MOST_PIECES = 70_000 + _STEPS  # float32 reaches just under 70,000 buckets
_BLOCK = 2**14  # samples that stay in the cache
_BINS = 32
_OUTLIER_BINS = 8


class Landmarks(NamedTuple):
    values: Array  # sorted, float64
    counts: Array  # int64
    total: int  # of the counts


class Sketch(msgspec.Struct, gc=False):
    """Of finite samples."""

    count: int
    mean: float
    squares: float  # of distances from the mean
    low: float
    high: float
    levels: list[Landmarks]  # each stands for more samples than all later ones together
    quantiles: tuple[float, ...]  # that were asked for


class Packed(NamedTuple):
    """A sketch as it crosses the store."""

    mean: float
    squares: float
    low: float
    high: float
    values: bytes
    counts: bytes
    quantiles: tuple[float, ...]


class Bins(NamedTuple):
    counts: tuple[int, ...]
    edges: tuple[float, ...]
    non_finite: int


def checked_quantiles(given: Any, what: str) -> tuple[float, ...]:
    listed = tuple(given) if isinstance(given, Iterable) else (given,)
    if len(listed) > MOST_QUANTILES:
        raise ValueError(f"{what} has {len(listed):,} quantiles; the limit is {MOST_QUANTILES}")
    if not all(isinstance(q, float | numbers.Real) and 0 <= float(q) <= 1 for q in listed):
        raise ValueError(f"{what}: quantiles is {given!r}; pass numbers from 0 to 1, as in (0.5,)")
    # Rounded, since a float32's 0.9 is 0.89999998, which would be the key's name.
    return tuple(sorted({abs(float(f"{float(q):.7g}")) for q in listed}))


def of_samples(samples: Array, quantiles: tuple[float, ...]) -> Sketch:
    """From flat samples on the host, which may be changed afterwards."""
    ordered = np.sort(samples if samples.dtype == np.float32 else samples.astype(float))
    if len(ordered) and not (math.isfinite(ordered[0]) and math.isfinite(ordered[-1])):
        ordered = ordered[np.isfinite(ordered)]
    if not (count := len(ordered)):
        return Sketch(0, 0.0, 0.0, math.inf, -math.inf, [], quantiles)
    squares = 0.0
    with np.errstate(all="ignore"):
        mean = float(ordered.sum(dtype=float)) / count
        for start in range(0, count, _BLOCK):
            distances = np.subtract(ordered[start : start + _BLOCK], mean, dtype=float)
            distances *= distances
            squares += float(distances.sum())
    kept = _thinned(ordered, None, _STEPS)
    kept = kept._replace(values=kept.values.astype(float, copy=False))
    return Sketch(count, mean, squares, float(ordered[0]), float(ordered[-1]), [kept], quantiles)


def shrink(samples: torch.Tensor, mask: torch.Tensor | None) -> list[torch.Tensor]:
    """`of_samples` on a device, in sizes that do not depend on the data. See `restored`."""
    size = len(samples)
    left_out = ~samples.isfinite()
    weight = left_out.new_full((), size, dtype=torch.int64)
    if mask is not None:
        weight = (mask != 0).sum()
        left_out |= mask == 0
    count = size - left_out.sum()
    is_narrow = samples.is_floating_point() and samples.itemsize < 8
    ordered = samples.to(torch.float32 if is_narrow else torch.float64)
    ordered = ordered.masked_fill(left_out, math.inf).sort().values.add_(0.0)  # no -0.0

    places = torch.arange(size, dtype=torch.int32, device=samples.device)
    left_out = places >= count
    wide = ordered.double().masked_fill(left_out, 0)
    mean = wide.sum() / count.clamp_min(1)
    squares = wide.sub_(mean).masked_fill_(left_out, 0).square_().sum()
    high = ordered.masked_fill(left_out, -math.inf).amax()
    moments = torch.stack([part.double() for part in (weight, mean, squares, ordered[0], high)])
    del wide

    buckets = (ordered.double().view(torch.int64) >> _SHIFT).int()
    is_at_step = places % (count // _STEPS + 1).int() == 0
    cuts = (buckets != buckets.roll(1)) | (is_at_step & ~left_out)
    differs = ordered != ordered.roll(1)
    cuts = torch.where(differs.sum() <= _STEPS, differs, cuts) | (places == 0)
    pieces = cuts.cumsum(0).sub_(1)
    slots = min(size, _MOST_PIECES)
    # Only float64 samples that fill more buckets than float32 has must share slots.
    pieces.mul_(slots).div_((cuts.sum()).clamp_min(slots), rounding_mode="floor")
    ends = torch.searchsorted(pieces, places[:slots].long(), right=True).minimum(count)
    counts = ends.diff(prepend=ends.new_zeros(1))
    middles = (ends - (counts + 1) // 2).clamp_max_(size - 1)
    return [moments, ordered.gather(0, middles), counts.int()]


def restored(shrunk: Sequence[Array], quantiles: tuple[float, ...]) -> tuple[Sketch, float]:
    """From host copies of what `shrink` gave. Also counts the samples, finite or not."""
    moments, values, counts = shrunk
    weight, *rest = moments.tolist()
    is_used = counts > 0
    return from_plain([*rest, values[is_used], counts[is_used], quantiles]), weight


def merge(sketches: Sequence[Sketch]) -> Sketch:
    quantiles = tuple(sorted(set().union(*[sketch.quantiles for sketch in sketches])))
    parts = [sketch for sketch in sketches if sketch.count]
    count = sum([part.count for part in parts])
    mean = sum([part.mean * (part.count / count) for part in parts], 0.0)
    apart = [p.squares + p.count * (p.mean - mean) * (p.mean - mean) for p in parts]
    low = min([part.low for part in parts], default=math.inf)
    high = max([part.high for part in parts], default=-math.inf)
    waiting = sorted([one for part in parts for one in part.levels], key=lambda one: one.total)
    levels, left = [], count
    while waiting and 2 * waiting[-1].total > left:
        levels.append(waiting.pop())
        left -= levels[-1].total
    if waiting:
        levels.append(_thinned(*_joined(waiting), _STEPS))
    return Sketch(count, mean, sum(apart, 0.0), low, high, levels, quantiles)


def _joined(levels: list[Landmarks]) -> tuple[Array, Array]:
    if len(levels) < 2:
        return levels[0][:2] if levels else (np.zeros(0), np.zeros(0, np.int64))
    values = np.concatenate([level.values for level in levels])
    order = values.argsort()
    return values[order], np.concatenate([level.counts for level in levels])[order]


def _thinned(values: Array, counts: Array | None, steps: int) -> Landmarks:
    """With no `counts`, each of the sorted values stands for itself."""
    total = len(values) if counts is None else int(counts.sum())
    if len(values) <= steps:
        return Landmarks(values, np.ones(total, np.int64) if counts is None else counts, total)
    cuts = values[1:] != values[:-1]
    at_steps = np.array([0, total])
    if np.count_nonzero(cuts) >= steps:
        for start in range(0, len(cuts), _BLOCK):
            block = values[start : start + _BLOCK + 1].astype(float, copy=False)
            buckets = block.view(np.int64) >> _SHIFT
            cuts[start : start + _BLOCK] &= buckets[1:] != buckets[:-1]
        at_steps = np.arange(steps + 1) * total // steps
    places = np.flatnonzero(cuts)
    reached = None if counts is None else counts.cumsum()
    ends = np.union1d(places + 1 if reached is None else reached[places], at_steps)
    middles = (ends[:-1] + ends[1:]) // 2
    chosen = middles if reached is None else reached.searchsorted(middles, "right")
    return Landmarks(values[chosen], np.diff(ends), total)


def finish(key: str, sketch: Sketch, weight: int) -> tuple[dict[str, float], Bins]:
    """The keys of a row, and the histogram. `weight` counts the samples, finite or not."""
    count = sketch.count
    figures: dict[str, float] = {f"{key}/count": count}
    if not count:
        return figures, Bins((0,), (0.0, 0.0), weight)
    low, high = sketch.low + 0.0, sketch.high + 0.0  # no -0.0
    figures[f"{key}/mean"] = sketch.mean if low < high else low
    figures[f"{key}/std"] = math.sqrt(sketch.squares / count) if low < high else 0.0
    figures[f"{key}/min"] = low
    figures[f"{key}/max"] = high
    values, counts = _joined(sketch.levels)
    reached = counts.cumsum()
    shares = _shares((*sketch.quantiles, 0.25, 0.5, 0.75))
    places = [max(-(-count * above // below), 1) for _, above, below in shares]
    *found, lower, median, upper = values[reached.searchsorted(places)].tolist()
    known = {1: low, count: high}
    for (name, _, _), place, value in zip(shares, places, found, strict=False):
        figures[f"{key}/{name}"] = known.get(place, value + 0.0)
    if median in (lower, upper):  # many samples are equal, so the others say what an outlier is
        others = values[values != median]
        if len(others) > 2:
            lower = min(lower, float(others[(len(others) + 2) // 4]))
            upper = max(upper, float(others[-1 - (len(others) + 2) // 4]))
    edges = _edges(values, low, high, lower, upper, is_discrete=len(values) < count)
    before = values.searchsorted(edges[1:-1])
    passed = [0, *np.concatenate([[0], reached])[before].tolist(), count]
    binned = [end - start for start, end in itertools.pairwise(passed)]
    return figures, Bins(tuple(binned), tuple(edges), weight - count)


@functools.lru_cache(maxsize=256)
def _shares(quantiles: tuple[float, ...]) -> list[tuple[str, int, int]]:
    """Each one's name and exact fraction. In binary, 0.07 * 100 is more than 7."""
    shares = [Decimal(repr(quantile)) for quantile in quantiles]
    return [(f"p{(share * 100).normalize():f}", *share.as_integer_ratio()) for share in shares]


def _edges(
    values: Array, low: float, high: float, lower: float, upper: float, *, is_discrete: bool
) -> list[float]:
    """Even bins over the bulk, and a few wider ones on a side that is far beyond the quartiles."""
    reach = 4 * (upper - lower) or math.inf
    first, last = low, high
    # A tail is set apart only where it would take most of the bins.
    if low < lower - 2 * reach:
        first = float(values[values.searchsorted(lower - reach)])
    if high > upper + 2 * reach:
        last = float(values[values.searchsorted(upper + reach, "right") - 1])
    inner = _even(first, last, _BINS)
    # Equal bins that held unequal numbers of integers, or of bfloat16s, would show false peaks.
    if _BINS < last - first < _BINS**2 and first.is_integer() and not (values % 1).any():
        width = math.ceil((last - first) / _BINS)
        inner = [first + width * step for step in range(math.ceil((last - first) / width))]
    elif is_discrete and len(values) > _BINS:
        places = values.searchsorted(inner[1:]).clip(1, len(values) - 1)
        left, right = values[places - 1] / 2, values[places] / 2
        is_close = right - left < (inner[1] - first) / 2
        inner[1:] = np.where(is_close, left + right, inner[1:]).tolist()
    below = _even(low, first, _OUTLIER_BINS) if low < first else []
    # A bin holds its left edge, and the bulk's last sample belongs to the bulk.
    above = _even(math.nextafter(last, high), high, _OUTLIER_BINS) if last < high else []
    edges = sorted({low, *below, *inner, *above, high})
    edges = edges[edges.index(low) : edges.index(high) + 1]  # rounding may have gone past them
    return edges if low < high else [low, high]


def _even(low: float, high: float, bins: int) -> list[float]:
    """Left edges."""
    half_width = (high / 2 - low / 2) / bins  # the whole range could overflow
    return [low + half_width * step + half_width * step for step in range(bins)]


def pack(sketch: Sketch) -> Packed:
    values, counts, _ = _thinned(*_joined(sketch.levels), _STORED_STEPS)
    moments = sketch.mean, sketch.squares, sketch.low, sketch.high
    return Packed(*moments, values.tobytes(), counts.tobytes(), sketch.quantiles)


def unpack(packed: Packed) -> Sketch:
    values = np.frombuffer(packed.values)
    counts = np.frombuffer(packed.counts, np.int64)
    return from_plain([*packed[:4], values, counts, packed.quantiles])


def to_plain(sketch: Sketch) -> list[Any]:
    values, counts, _ = _thinned(*_joined(sketch.levels), _STORED_STEPS)
    moments = sketch.mean, sketch.squares, sketch.low, sketch.high
    return [*moments, values.tolist(), counts.tolist(), sketch.quantiles]


def from_buckets(plain: Sequence[Any]) -> Sketch:
    """Version 0.2 stored a count for each bucket of six fraction bits, signed, and 0 for zero."""
    mean, squares, low, high, buckets, counts, quantiles = plain
    buckets = np.asarray(buckets, np.int64)
    middles = np.sign(buckets) * ((2 * np.abs(buckets) + 1) << _SHIFT).view(float)
    return from_plain([mean, squares, low, high, middles.clip(low, high), counts, quantiles])


def from_plain(plain: Sequence[Any]) -> Sketch:
    mean, squares, low, high, values, counts, quantiles = plain
    counts = np.asarray(counts, np.int64)
    points = Landmarks(np.asarray(values, float), counts, int(counts.sum()))
    is_sound = len(values) == len(counts) and points.total >= len(counts)
    is_sound &= not points.total or -math.inf < low <= high < math.inf
    if not is_sound or squares < 0 or not all(0 <= q <= 1 for q in quantiles):
        raise ValueError("a distribution's summary is damaged")
    levels = [points] if points.total else []
    return Sketch(points.total, mean, squares, low, high, levels, tuple(quantiles))
