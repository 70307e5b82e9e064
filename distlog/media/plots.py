"""Drafts of plots."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distlog.job.checks import require
from distlog.job.forks import no_fork
from distlog.media.draft import Draft, Encoded, Part, Warn, percent
from distlog.media.encoders import Array
from distlog.media.encoders.colours import colour_map
from distlog.media.values.chunks import joined
from distlog.media.values.deferred import defer, exact_parts
from distlog.media.values.inputs import rows_of, view_of
from distlog.media.values.labels import as_text, checked_labels
from distlog.media.values.ranges import checked_range

_DECIBELS_PER_UNIT = {"db": 1.0, "log": 10 / math.log(10)}


def heatmap_draft(
    what: str, matrix: Any, x_labels: Any, y_labels: Any, value_range: Any, cmap: Any
) -> Draft | None:
    rows, shape = _checked(what, matrix, "(rows, columns)")
    # The default is left as a name, so that the call need not import matplotlib.
    colours = "viridis" if cmap is None else colour_map(cmap, what)
    bounds = None if value_range is None else checked_range(value_range, "value_range", what)
    if 0 in shape:
        return None
    across = checked_labels(x_labels, "x_labels", what, shape[1], shape[1], "columns")
    down = checked_labels(y_labels, "y_labels", what, shape[0], shape[0], "rows")

    def draw(values: Array, options: Any, warn: Warn) -> bytes:
        from distlog.media.encoders import charts, fonts

        across, down = ([as_text(label) for label in labels] for labels in options[:2])
        if complaint := fonts.complaint(across + down):
            warn("font", f"{what}: {complaint}")
        bounds = options[2] and checked_range(options[2], "value_range", what)
        return charts.heatmap(values, across, down, bounds, colours)

    return _plot(what, rows, shape, [across, down, bounds], draw)


def spectrogram_draft(what: str, power: Any, scale: str) -> Draft | None:
    if scale not in ("power", "db", "log"):
        raise ValueError(f"{what}: unknown scale {scale!r}; use 'power', 'db' or 'log'")

    def draw(values: Array, options: Any, warn: Warn) -> bytes:
        from distlog.media.encoders import charts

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
        from distlog.media.encoders import charts

        return charts.bars(values, *checked_range(bounds, "x_range", what))

    bounds = checked_range(x_range, "x_range", what)
    return _plot(what, *_checked(what, heights, "(bars,)"), bounds, draw)


def figure_draft(what: str, figure: Any) -> Draft:
    if not hasattr(figure, "savefig"):
        raise TypeError(f"{what} is a {type(figure).__name__}; pass a matplotlib Figure")
    file, failures = io.BytesIO(), []

    def load() -> list[Part]:
        # Drawn at the call: a figure cannot be copied faster, nor shared with another thread.
        try:
            with no_fork():
                figure.savefig(file, format="png", pil_kwargs={"compress_level": 1})
        except Exception as error:
            failures.append(error)
        return exact_parts([torch.from_numpy(np.array(file.getbuffer()))] if file.tell() else [])

    def encode(parts: list[list[Array]], warn: Warn) -> list[Encoded]:
        if failures:
            raise failures[0]
        return [Encoded("image", {"png": joined(parts[0], [-1]).tobytes()})]

    return Draft(load, encode)


def _checked(what: str, data: Any, wanted: str) -> tuple[Any, tuple[int, ...]]:
    """The data's rows, and its shape without leading axes of size 1."""
    require("matplotlib", what)
    (rows, shape), rank = rows_of(data, what), wanted.count(" ") + 1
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
    deferred, option_parts = defer(options, what)

    def load() -> list[Part]:
        return exact_parts([view_of(row, what) for row in rows]) + option_parts

    def encode(parts: list[list[Array]], warn: Warn) -> list[Encoded]:
        options = deferred.read(parts)
        values = joined([piece for pieces in parts for piece in pieces], shape)
        values = values if values.dtype.kind == "f" else values.astype(np.float32)
        if share := np.isnan(values).mean():
            warn("NaN", f"{what}: {percent(share)} of the values are NaN, and are left blank")
        return [Encoded("image", {"png": draw(values, options, warn)})]

    return Draft(load, encode)
