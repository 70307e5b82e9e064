"""Drafts of plots, and of histograms, which are binned where the values are."""

import functools
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from distlog.job.checks import require, whole_number
from distlog.job.forks import no_fork
from distlog.media.draft import (
    BinCounts,
    Draft,
    Encoded,
    Portion,
    Warn,
    as_text,
    checked_labels,
    exact_portions,
    percent,
    with_options,
)
from distlog.media.formats import Array
from distlog.media.pixels import checked_range, choose_range, colour_map
from distlog.media.tensors import (
    check_one_device,
    chunks,
    converted,
    finite_extremes,
    joined,
    rows_of,
    shape_of,
    view_of,
    widest_float,
)

_MOST_BINS = 512  # W&B's limit
_DECIBELS_PER_UNIT = {"db": 1.0, "log": 10 / math.log(10)}


def heatmap_draft(
    what: str, matrix: Any, x_labels: Any, y_labels: Any, value_range: Any, cmap: Any
) -> Draft | None:
    rows, shape = _checked(what, matrix, "(rows, columns)")
    # The default is left as a name, so that the call need not import matplotlib.
    colours = "viridis" if cmap is None else colour_map(cmap, what)
    bounds = choose_range(value_range, None, None, what).bounds
    if 0 in shape:
        return None
    across = checked_labels(x_labels, "x_labels", what, shape[1], shape[1], "columns")
    down = checked_labels(y_labels, "y_labels", what, shape[0], shape[0], "rows")

    def draw(values: Array, options: Any, warn: Warn) -> bytes:
        from distlog.media import charts, lettering

        across, down = ([as_text(label) for label in labels] for labels in options[:2])
        if complaint := lettering.complaint(across + down):
            warn("font", f"{what}: {complaint}")
        bounds = choose_range(options[2] or None, None, None, what).bounds
        fixed: Any = None if bounds == "each" else bounds
        return charts.heatmap(values, across, down, fixed, colours)

    return _plot(what, rows, shape, [across, down, bounds], draw)


def spectrogram_draft(what: str, power: Any, scale: str) -> Draft | None:
    if scale not in ("power", "db", "log"):
        raise ValueError(f"{what}: unknown scale {scale!r}; use 'power', 'db' or 'log'")

    def draw(values: Array, options: Any, warn: Warn) -> bytes:
        from distlog.media import charts

        if scale != "power":
            decibels = values.astype(float) * _DECIBELS_PER_UNIT[scale]
            return charts.spectrogram(np.maximum(decibels, charts.SILENCE))
        if share := (values < 0).mean():
            warn(
                "negative",
                f"{what}: power cannot be negative, but {percent(share)} of the values are; pass "
                "scale='db' for decibels, or scale='log' for a natural logarithm",
            )
        least = 10 ** (charts.SILENCE / 10)
        return charts.spectrogram(10 * np.log10(np.maximum(values.astype(float), least)))

    return _plot(what, *_checked(what, power, "(frequencies, frames)"), None, draw)


def bars_draft(what: str, heights: Any, x_range: Any) -> Draft | None:
    def draw(values: Array, bounds: Any, warn: Warn) -> bytes:
        from distlog.media import charts

        return charts.bars(values, *checked_range(bounds, "x_range", what))

    bounds = checked_range(x_range, "x_range", what)
    return _plot(what, *_checked(what, heights, "(bars,)"), bounds, draw)


def figure_draft(what: str, figure: Any) -> Draft:
    if not hasattr(figure, "savefig"):
        raise TypeError(f"{what} is a {type(figure).__name__}; pass a matplotlib Figure")
    file = io.BytesIO()
    failures = []

    def load() -> list[Portion]:
        # Drawn at the call: a figure cannot be copied faster, nor shared with another thread.
        try:
            with no_fork():
                figure.savefig(file, format="png", pil_kwargs={"compress_level": 1})
        except Exception as error:
            failures.append(error)
        return exact_portions([torch.from_numpy(np.array(file.getbuffer()))] if file.tell() else [])

    def encode(portions: list[list[Array]], warn: Warn) -> list[Encoded]:
        if failures:
            raise failures[0]
        return [Encoded("image", {"png": joined(portions[0], [-1]).tobytes()})]

    return Draft(load, encode)


def _checked(what: str, data: Any, wanted: str) -> tuple[Any, tuple[int, ...]]:
    """The data's rows, and its shape without leading axes of size 1."""
    require("matplotlib", what)
    rows, shape = rows_of(data, what)
    rank = wanted.count(" ") + 1
    if 0 in shape:
        return rows, shape
    if len(shape) < rank or any(size != 1 for size in shape[:-rank]):
        raise ValueError(f"{what}: shape {shape} does not fit {wanted}; pass a single one")
    return rows, shape[-rank:]


def _plot(
    what: str,
    rows: Any,
    shape: tuple[int, ...],
    options: Any,
    draw: Callable[[Array, Any, Warn], bytes],
) -> Draft | None:
    if 0 in shape:
        return None

    def load() -> list[Portion]:
        return exact_portions([view_of(row, what) for row in rows])

    def encode(portions: list[list[Array]], options: Any, warn: Warn) -> list[Encoded]:
        values = joined([piece for pieces in portions for piece in pieces], shape)
        values = values if values.dtype.kind == "f" else values.astype(np.float32)
        if share := np.isnan(values).mean():
            warn("NaN", f"{what}: {percent(share)} of the values are NaN, and are left blank")
        return [Encoded("image", {"png": draw(values, options, warn)})]

    return with_options(what, options, load, encode)


def histogram_draft(what: str, values: Any, bins: int) -> Draft | None:
    bins = whole_number(f"{what}: bins", bins, 1)
    if bins > _MOST_BINS:
        raise ValueError(f"{what}: bins is {bins}; use at most {_MOST_BINS}")
    is_list = isinstance(values, list | tuple)
    are_arrays = is_list and all(isinstance(one, torch.Tensor | np.ndarray) for one in values)
    given = values if are_arrays else rows_of(values, what)[0]  # arrays may differ in shape
    rows = [row for row in given if 0 not in shape_of(row, what)]
    if not rows:
        return None
    check_one_device(rows, f"{what}: the list is")

    def load() -> list[Portion]:
        tensors = [view_of(row, what) for row in rows]
        return [Portion(tensors, functools.partial(_count, bins=bins), 8 * (bins + 3))]

    def encode(portions: list[list[Array]], warn: Warn) -> list[BinCounts]:
        counts = portions[0][0].tolist()
        low, high = portions[0][1].tolist()
        non_finite = counts.pop()
        if not low < high:  # one value, or no finite one
            middle = low if low == high else 0.0
            half = max(0.5, abs(middle) * 1e-6)
            return [BinCounts((sum(counts),), (middle - half, middle + half), non_finite)]
        shares = np.linspace(0, 1, bins + 1)
        edges = low * (1 - shares) + high * shares
        return [BinCounts(tuple(counts), tuple(edges.tolist()), non_finite)]

    return Draft(load, encode)


def _count(tensors: Sequence[torch.Tensor], bins: int) -> list[torch.Tensor]:
    """Counts, the non-finite values' last, and the range. `histc` would read the range back."""
    work = widest_float(tensors[0])
    extremes = (finite_extremes(chunk, work) for _, chunk in chunks(tensors, work))
    low, high = functools.reduce(lambda a, b: (a[0].minimum(b[0]), a[1].maximum(b[1])), extremes)
    span = high - low
    one = low.new_ones(1, dtype=torch.int64)
    counts = one.new_zeros(bins + 1)

    def add(chunk: torch.Tensor) -> None:
        wide = converted(chunk, work).view(-1)
        is_broken = wide.isfinite().logical_not_()
        # Multiplied first, so that a whole number on an edge lands exactly there.
        place = wide.sub_(low).mul_(bins).div_(span).nan_to_num_(0).clamp_(0, bins - 1)
        index = place.long().masked_fill_(is_broken, bins)
        counts.scatter_add_(0, index, one.expand_as(index))

    # Places are int64, so a chunk is sized for that even where `work` is narrower.
    for _, chunk in chunks(tensors, torch.int64):
        add(chunk)
    return [counts, torch.stack([low, high])]
