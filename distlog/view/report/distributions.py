"""Distributions over steps: the run's own quantiles, and the histogram at some of the steps."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from distlog.run.keys import natural_key
from distlog.run.reading.columns import Floats, Ints
from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of
from distlog.run.records import Histogram
from distlog.view.report.blocks import Blocks, compact
from distlog.view.report.thinning import edges, evenly

_ALL_SHAPES = 5_000
_FEWEST_SHAPES = 5
_MOST_SHAPES = 100
_STEPS_PER_SHAPE = 5
_MOST_BINS = 128
_WIDE = 4  # times the width of the bin that holds the median
_LEAST_BULK = 0.75  # of the values
_QUANTILE = re.compile(r"(.+)/p([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")


def distributions(runs: Sequence[Run], blocks: Blocks) -> list[dict[str, Any]]:
    found: defaultdict[str, list[dict[int, Histogram]]] = defaultdict(lambda: [{} for _ in runs])
    for place, run in enumerate(runs):
        for event in run.events:
            if isinstance(event, Histogram) and _is_sound(event):
                found[event.key][place][event.step] = event
    shapes = min(max(_ALL_SHAPES // max(len(found) * len(runs), 1), _FEWEST_SHAPES), _MOST_SHAPES)
    histories = [history_of(run) for run in runs]
    quantiles = [_quantile_keys(history) for history in histories]
    charts = []
    for key in sorted(found, key=natural_key):
        each = [
            _over_steps([*by_step.values()], history, own[key], shapes) if by_step else None
            for by_step, history, own in zip(found[key], histories, quantiles, strict=True)
        ]
        having = [place for place, one in enumerate(each) if one]
        charts.append({"key": key, "runs": having, "block": blocks.add(each)})
    return charts


def _is_sound(one: Histogram) -> bool:
    is_counted = min(one.counts, default=0) >= 0 and sum(one.counts) < 2**63
    return is_counted and (not any(one.counts) or bool(np.isfinite(one.edges).all()))


def _quantile_keys(history: History) -> defaultdict[str, list[str]]:
    """Such as {"reward": ["reward/p50", "reward/p90"]}, lowest first."""
    found = defaultdict(list)
    matches = filter(None, map(_QUANTILE.fullmatch, history.keys))
    for match in sorted(matches, key=lambda match: float(match[2])):
        found[match[1]].append(match[0])
    return found


def _over_steps(
    histograms: list[Histogram], history: History, quantile_keys: list[str], shapes: int
) -> dict[str, Any]:
    """Without quantiles, as from `log.histogram`, two edges that enclose the bulk stand in."""
    key = histograms[0].key
    bounds = edges(len(histograms), shapes * _STEPS_PER_SHAPE)
    steps = np.array([one.step for one in histograms])
    lowest, highest = np.array([_enclosing(one, 1) for one in histograms]).T
    drawn = bounds[1:] - 1
    if quantile_keys:
        lowest = np.fmax(lowest, history.series(f"{key}/min").at(steps))
        highest = np.fmin(highest, history.series(f"{key}/max").at(steps))
        inner = {
            one.removeprefix(f"{key}/"): history.series(one).at(steps[drawn])
            for one in quantile_keys
        }
    else:
        low, high = np.array([_enclosing(histograms[place], 0.9) for place in drawn]).T
        inner = {"90% from": low, "90% up to": high}
    odd = [one for one in histograms if one.non_finite]
    return {
        "steps": steps[drawn],
        "lowest": compact(np.fmin.reduceat(lowest, bounds[:-1])),
        "highest": compact(np.fmax.reduceat(highest, bounds[:-1])),
        "inner": [(name, compact(values)) for name, values in inner.items()],
        "hasQuantiles": bool(quantile_keys),
        "odd": [_odd(odd[place]) for place in evenly(len(odd), shapes)],
        "shapes": [_shape(histograms[place]) for place in evenly(len(histograms), shapes)],
    }


def _odd(histogram: Histogram) -> tuple[int, str]:
    total = sum(histogram.counts) + histogram.non_finite
    return histogram.step, f"{histogram.non_finite:,} of {total:,} values are not finite"


def _enclosing(histogram: Histogram, share: float) -> tuple[float, float]:
    """The edges of the bins that hold at least this share of the values, about the middle."""
    if not any(histogram.counts):
        return np.nan, np.nan
    below = np.cumsum(histogram.counts)
    tail = int(below[-1] * (1 - share) / 2)
    first, last = np.searchsorted(below, [tail + 1, below[-1] - tail]).tolist()
    return histogram.edges[first], histogram.edges[last + 1]


def _shape(histogram: Histogram) -> dict[str, Any]:
    """The bins as they were logged. Sharing them out among other bins would invent peaks."""
    shape: dict[str, Any] = {
        "step": histogram.step,
        "count": sum(histogram.counts),
        "nonFinite": histogram.non_finite,
    }
    if not any(histogram.counts):
        return shape
    filled = np.flatnonzero(histogram.counts)
    counts = np.array(histogram.counts[: filled[-1] + 1])
    starts = np.arange(filled[0], len(counts), math.ceil((len(counts) - filled[0]) / _MOST_BINS))
    bounds = np.array(histogram.edges, float)[np.append(starts, len(counts))]
    counts = np.add.reduceat(counts, starts)
    return shape | {"edges": compact(bounds), "counts": counts, "bulk": _bulk(bounds, counts)}


def _bulk(bounds: Floats, counts: Ints) -> list[int]:
    """The first and last edge to show. Wide outer bins of outliers would squeeze the others."""
    widths = np.diff(bounds)
    middle = np.searchsorted(counts.cumsum(), counts.sum() / 2)
    narrow = np.flatnonzero((widths <= _WIDE * widths[middle]) & (counts > 0))
    if counts[narrow].sum() < _LEAST_BULK * counts.sum():
        return [0, len(counts)]
    return [narrow.item(0), narrow.item(-1) + 1]
