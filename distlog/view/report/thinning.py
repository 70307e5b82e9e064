"""Choosing what to draw of more points than a chart has pixels."""

import numpy as np

from distlog.run.reading.columns import Floats, Ints

_SPIKE = 10  # times the median distance from the median; about seven standard deviations


def edges(count: int, most: int) -> Ints:
    """The edges of at most `most` nearly equal stretches of `count` items."""
    stretches = max(min(count, most), 1)
    return count * np.arange(stretches + 1) // stretches


def evenly(count: int, most: int) -> Ints:
    """The places of at most `most` of `count` items, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def thin(values: Floats, stretches: int) -> Ints:
    """The places of the values that keep a series' outline and its spikes.

    Each stretch keeps its lowest, its highest and its first non-finite value. Spikes that share a
    stretch are kept too: the largest of them, up to as many again.

    >>> values = np.zeros(1000)
    >>> values[[503, 505, 507]] = 5, 9, np.nan
    >>> {503, 505, 507} < set(thin(values, 4).tolist())
    True
    """
    if len(values) <= 2 * stretches:
        return np.arange(len(values))
    width = -(-len(values) // stretches)
    grid = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    is_odd = ~np.isfinite(grid)
    lowest = np.where(is_odd, np.inf, grid).argmin(1)
    highest = np.where(is_odd, -np.inf, grid).argmax(1)
    starts = np.arange(len(grid)) * width
    odd = (starts + is_odd.argmax(1))[is_odd.any(1)]
    grid = np.where(is_odd, np.nan, grid)
    distances = abs(grid - finite_median(grid)[:, None])
    spikes = np.flatnonzero(distances > _SPIKE * finite_median(distances)[:, None])
    spikes = spikes[np.argsort(-distances.ravel()[spikes])[: 2 * stretches]]
    places = np.concatenate([[0, len(values) - 1], starts + lowest, starts + highest, odd, spikes])
    kept = np.zeros(len(values), bool)
    kept[np.minimum(places, len(values) - 1)] = True
    return np.flatnonzero(kept)


def finite_median(grid: Floats) -> Floats:
    """Each row's lower median, of what is not NaN. It is much faster than np.nanmedian."""
    counts = (~np.isnan(grid)).sum(1)
    return np.take_along_axis(np.sort(grid), np.maximum(counts - 1, 0)[:, None] // 2, 1)[:, 0]


def means(values: Floats, stretches: int) -> Floats:
    """The mean of each stretch's finite values."""
    starts, is_finite = edges(len(values), stretches)[:-1], np.isfinite(values)
    sums = np.add.reduceat(np.where(is_finite, values, 0), starts)
    return np.divide(sums, np.add.reduceat(is_finite, starts, dtype=float), dtype=np.float64)
