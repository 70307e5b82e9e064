"""Histograms over steps: bands of quantiles, and the shape at some of the steps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from distlog.run.keys import natural_key
from distlog.run.reading.columns import Floats
from distlog.run.reading.run import Run
from distlog.run.records import Histogram
from distlog.view.report.blocks import Blocks, compact
from distlog.view.report.thinning import edges, evenly

_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_ALL_SHAPES, _FEWEST_SHAPES, _MOST_SHAPES = 5_000, 5, 100
_BINS, _BANDS_PER_SHAPE = 64, 5


def distributions(runs: Sequence[Run], blocks: Blocks) -> list[dict[str, Any]]:
    found: defaultdict[str, list[dict[int, Histogram]]] = defaultdict(lambda: [{} for _ in runs])
    for place, run in enumerate(runs):
        for event in run.events:
            if isinstance(event, Histogram) and _can_be_drawn(event):
                found[event.key][place][event.step] = event
    shapes = min(max(_ALL_SHAPES // max(len(found) * len(runs), 1), _FEWEST_SHAPES), _MOST_SHAPES)
    charts = []
    for key in sorted(found, key=natural_key):
        each = [_over_steps([*one.values()], shapes) if one else None for one in found[key]]
        charts.append({"key": key, "block": blocks.add(each)})
    return charts


def _can_be_drawn(one: Histogram) -> bool:
    is_counted = min(one.counts) >= 0 and 0 < sum(one.counts) < 2**63
    return is_counted and bool(np.isfinite(one.edges).all())


def _shares_below(histogram: Histogram) -> tuple[Floats, Floats]:
    """The edges, without empty bins at the ends, and the share of the values below each."""
    filled = np.flatnonzero(histogram.counts)
    counts = np.array(histogram.counts[filled[0] : filled[-1] + 1], float)
    bounds = np.array(histogram.edges[filled[0] : filled[-1] + 2], float)
    return bounds, np.append(0, counts.cumsum()) / counts.sum()


def _over_steps(histograms: list[Histogram], shapes: int) -> dict[str, Any]:
    ends = edges(len(histograms), shapes * _BANDS_PER_SHAPE)
    spans = np.array([_shares_below(one)[0][[0, -1]] for one in histograms])
    drawn = [histograms[place] for place in ends[1:] - 1]
    bands = np.array([np.interp(_QUANTILES, *_shares_below(one)[::-1]) for one in drawn])
    return {
        "steps": np.array([one.step for one in drawn]),
        "bands": [compact(band) for band in bands.T],
        "lowest": compact(np.minimum.reduceat(spans[:, 0], ends[:-1])),
        "highest": compact(np.maximum.reduceat(spans[:, 1], ends[:-1])),
        "shapes": [_shape(histograms[place]) for place in evenly(len(histograms), shapes)],
    }


def _shape(histogram: Histogram) -> dict[str, Any]:
    """In equal bins, so that a bar's height means the same everywhere."""
    bounds, below = _shares_below(histogram)
    # A distribution's edges are a little uneven. Binning those again would smear whole numbers.
    even, width = np.linspace(bounds[0], bounds[-1], len(bounds), retstep=True)
    is_even = np.allclose(bounds, even, rtol=0, atol=width / 2)
    if len(bounds) > 2 * _BINS or not is_even:
        bins = min(round(2 * sum(histogram.counts) ** 0.5), _BINS)  # more would show only noise
        even = np.linspace(bounds[0], bounds[-1], bins + 1)
        bounds, below = even, np.append(0, np.interp(even[1:], bounds, below))
    return {
        "step": histogram.step,
        "count": sum(histogram.counts),
        "nonFinite": histogram.non_finite,
        "span": bounds[[0, -1]],
        "shares": np.diff(below).astype(np.float32),
    }
