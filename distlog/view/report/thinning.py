"""Choosing what to draw of more points than a chart has pixels."""

import numpy as np

from distlog.run.reading.columns import Floats, Ints

_JUMP = 6  # times the median change from one value to the next
_ENOUGH = 20  # values for such a median


def edges(count: int, most: int) -> Ints:
    """The edges of at most `most` nearly equal stretches of `count` items."""
    stretches = max(min(count, most), 1)
    return count * np.arange(stretches + 1) // stretches


def evenly(count: int, most: int) -> Ints:
    """The places of at most `most` of `count` items, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def thin(values: Floats, stretches: int) -> Ints:
    """The places of the values that keep a series' outline, and the true shape of its jumps.

    Each stretch keeps its lowest and its highest value, and its first gap, where values begin or
    cease to be finite. Both ends of the largest jumps are kept too, so that a spike or a drop is
    drawn from its real neighbours and not as a ramp.

    >>> values = np.zeros(1000)
    >>> values[[503, 510, 520]] = 5, 9, np.nan
    >>> {502, 503, 504, 509, 510, 511, 519, 520, 521} < set(thin(values, 4).tolist())
    True
    """
    if len(values) <= 2 * stretches:
        return np.arange(len(values))
    width = -(-len(values) // stretches)

    def in_stretches(flat: Floats) -> Floats:
        return np.pad(flat, (0, -len(flat) % width), "edge").reshape(-1, width)

    grid = in_stretches(np.where(np.isfinite(values), values, np.nan))
    starts = np.arange(len(grid)) * width
    is_odd = np.isnan(grid)
    lowest = starts + np.where(is_odd, np.inf, grid).argmin(1)
    highest = starts + np.where(is_odd, -np.inf, grid).argmax(1)
    first_odd = (starts + is_odd.argmax(1))[is_odd.any(1)]
    gaps = first_odd[np.isfinite(values[first_odd - 1])]  # the others go on from the last stretch
    sizes = abs(np.diff(grid.ravel(), append=np.nan))
    usual = finite_median(in_stretches(sizes)).repeat(width)
    # Short stretches tell little of the noise, so a jump must stand out in the whole series too.
    usual = np.fmax(usual, finite_median(sizes[None]) if width < _ENOUGH else 0)
    jumps = np.flatnonzero(sizes > _JUMP * usual)
    jumps = jumps[np.argsort(-sizes[jumps])[: max(stretches // 2, 8)]]
    ends = [0, len(values) - 1]
    places = [ends, lowest, highest, first_odd, gaps - 1, gaps + 1, jumps, jumps + 1]
    return np.unique(np.concatenate(places).clip(0, len(values) - 1))


def finite_median(grid: Floats) -> Floats:
    """Each row's lower median, of what is not NaN. It is much faster than np.nanmedian."""
    counts = (~np.isnan(grid)).sum(1)
    return np.take_along_axis(np.sort(grid), np.maximum(counts - 1, 0)[:, None] // 2, 1)[:, 0]


def means(values: Floats, stretches: int) -> Floats:
    """The mean of each stretch's finite values. That of a constant is exact."""
    starts = edges(len(values), stretches)[:-1]
    is_finite = np.isfinite(values)
    base = values[is_finite].min(initial=np.inf)
    sums = np.add.reduceat(np.where(is_finite, values - base, 0), starts)
    mean: Floats = base + sums / np.add.reduceat(is_finite, starts, dtype=float)
    return mean
