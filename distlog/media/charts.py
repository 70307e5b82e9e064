"""Plots as PNG files. Each draws on a Figure of its own: no pyplot, no display."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from distlog.job.forks import no_fork
from distlog.media import lettering
from distlog.media.draft import cut
from distlog.media.formats import Array, encode_png

SILENCE = -300.0  # dB
_DECIBELS_SHOWN = 80
_INCHES = (6.4, 4.0)
_MOST_TICKS = 100
_LONGEST_LABEL = 40
_INCHES_PER_TICK = 0.17
_INCHES_PER_LETTER = 0.09


def heatmap(
    values: Array,
    x_labels: Sequence[str],
    y_labels: Sequence[str],
    bounds: Sequence[float] | None,
    cmap: Any,
) -> bytes:
    low, high = bounds or (None, None)
    finite = np.ma.masked_invalid(values)
    x_ticks = _ticks(x_labels)
    y_ticks = _ticks(y_labels)
    width = max(_INCHES[0], 1.6 + _INCHES_PER_TICK * len(x_ticks) + _inches(y_ticks))
    is_upright = (_inches(x_ticks) + 0.05) * len(x_ticks) > width - 1.6 - _inches(y_ticks)
    height = max(_INCHES[1], 0.6 + _INCHES_PER_TICK * len(y_ticks)) + is_upright * _inches(x_ticks)

    def draw(axes: Any) -> None:
        shown = axes.imshow(finite, aspect="auto", cmap=cmap, vmin=low, vmax=high)
        axes.locator_params(integer=True)
        _label(axes.xaxis, x_ticks, 90 if is_upright else 0)
        _label(axes.yaxis, y_ticks, 0)
        # A pointed end says that some values lie beyond it.
        below = low is not None and bool((finite < low).filled(False).any())
        above = high is not None and bool((finite > high).filled(False).any())
        axes.figure.colorbar(shown, extend=("neither", "min", "max", "both")[below + 2 * above])

    return _png(draw, (width, height) if x_labels or y_labels else None)


def spectrogram(decibels: Array) -> bytes:
    finite = np.ma.masked_invalid(decibels)
    loudest = finite.max() if finite.count() else SILENCE
    top = loudest if loudest > SILENCE else 0

    def draw(axes: Any) -> None:
        scale = {"vmin": top - _DECIBELS_SHOWN, "vmax": top, "cmap": "magma"}
        shown = axes.imshow(finite, aspect="auto", origin="lower", **scale)
        axes.set(xlabel="frame", ylabel="frequency bin")
        axes.figure.colorbar(shown, label="dB")

    return _png(draw)


def bars(heights: Array, low: float, high: float) -> bytes:
    def draw(axes: Any) -> None:
        finite = np.where(np.isfinite(heights), heights, 0)
        axes.stairs(finite, np.linspace(low, high, len(heights) + 1), fill=True)
        axes.set_xlim(low, high)

    return _png(draw)


def _png(draw: Callable[[Any], None], inches: tuple[float, float] | None = None) -> bytes:
    with no_fork():  # matplotlib draws under locks that all figures share
        figure = Figure(figsize=inches or _INCHES, dpi=100)
        figure.set_layout_engine("tight" if inches else "none")
        canvas = FigureCanvasAgg(figure)
        if inches is None:
            # Fixed margins where they do, since a layout engine draws twice, holding the GIL.
            figure.subplots_adjust(left=0.11, right=0.96, bottom=0.13, top=0.94)
        draw(figure.add_subplot())
        canvas.draw()
    return encode_png(np.asarray(canvas.buffer_rgba())[..., :3])


def _ticks(labels: Sequence[str]) -> dict[int, str]:
    """Labels by place: evenly fewer if there are too many, and each on one short line."""
    ticks = {}
    for place in range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS) or 1):
        # A token such as a line break is shown by its escape.
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in labels[place])
        ticks[place] = cut(text, _LONGEST_LABEL)
    return ticks


def _inches(ticks: dict[int, str]) -> float:
    return _INCHES_PER_LETTER * max(map(len, ticks.values()), default=0)


def _label(axis: Any, ticks: dict[int, str], rotation: int) -> None:
    if not ticks:
        return
    texts = ["".join(c if lettering.can_draw(c) else "□" for c in text) for text in ticks.values()]
    # Labels are the user's text, so a dollar sign starts no formula.
    axis.set_ticks(list(ticks), texts, rotation=rotation, parse_math=False, usetex=False)
    for label, text in zip(axis.get_ticklabels(), texts, strict=True):
        rare = [path for c in text if not c.isascii() and (path := lettering.file_with(c))]
        if rare:
            label.set_fontproperties(FontProperties(fname=max(rare, key=rare.count)))
