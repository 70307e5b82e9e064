"""Drafts of plots. Each draws on a Figure of its own: no pyplot, no display."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distlog.device.tensors import real_tensor
from distlog.job.checks import require
from distlog.media.draft import Array, Draft, Encoded, Part, Warn, as_numeric, shape_of
from distlog.media.pixels import checked_range
from distlog.media.png import encode_png

_DECIBELS_SHOWN = 80


def heatmap_draft(what: str, matrix: Any) -> Draft | None:
    def draw(axes: Any, values: Array, warn: Warn) -> None:
        shown = axes.imshow(np.ma.masked_invalid(values), aspect="auto", cmap="viridis")
        axes.locator_params(integer=True)
        axes.figure.colorbar(shown)

    return _plot(what, matrix, "(rows, columns)", draw)


def spectrogram_draft(what: str, power: Any) -> Draft | None:
    def draw(axes: Any, values: Array, warn: Warn) -> None:
        if (values < 0).any():
            warn(f"{what}: power cannot be negative; log values already in dB with heatmap()")
        decibels = np.ma.masked_invalid(10 * np.log10(np.maximum(values.astype(float), 1e-30)))
        top = decibels.max() if decibels.count() else 0
        scale = {"vmin": top - _DECIBELS_SHOWN, "vmax": top, "cmap": "magma"}
        shown = axes.imshow(decibels, aspect="auto", origin="lower", **scale)
        axes.set(xlabel="frame", ylabel="frequency bin")
        axes.figure.colorbar(shown, label="dB")

    return _plot(what, power, "(frequencies, frames)", draw)


def bars_draft(what: str, heights: Any, x_range: Any) -> Draft | None:
    low, high = checked_range(x_range, "x_range", what)

    def draw(axes: Any, values: Array, warn: Warn) -> None:
        finite = np.where(np.isfinite(values), values, 0)
        axes.stairs(finite, np.linspace(low, high, len(values) + 1), fill=True)
        axes.set_xlim(low, high)

    return _plot(what, heights, "(bars,)", draw)


def figure_draft(what: str, figure: Any) -> Draft:
    if not hasattr(figure, "savefig"):
        raise TypeError(f"{what} is a {type(figure).__name__}; pass a matplotlib Figure")
    file, failures = io.BytesIO(), []

    def load() -> list[Part]:
        # Drawn at the call: a figure cannot be copied faster, nor shared with another thread.
        try:
            figure.savefig(file, format="png", pil_kwargs={"compress_level": 1})
        except Exception as error:
            failures.append(error)
        return [Part(torch.from_numpy(np.array(file.getbuffer())), lambda data: [data.clone()])]

    def encode(parts: list[list[Array]], warn: Warn) -> Encoded:
        if failures:
            raise failures[0]
        return Encoded("image", {"png": parts[0][0].tobytes()})

    return Draft(load, encode)


def _plot(
    what: str, data: Any, wanted: str, draw: Callable[[Any, Array, Warn], None]
) -> Draft | None:
    require("matplotlib", what)
    data = as_numeric(data, what)
    shape, rank = shape_of(data, what), wanted.count(" ") + 1
    if 0 in shape:
        return None
    if len(shape) < rank or any(size != 1 for size in shape[:-rank]):
        raise ValueError(f"{what}: shape {shape} does not fit {wanted}; pass a single one")

    def load() -> list[Part]:
        return [Part(real_tensor(data, what).reshape(shape[-rank:]), _as_floats)]

    def encode(parts: list[list[Array]], warn: Warn) -> Encoded:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        # Fixed margins, since a layout engine would draw everything twice while holding the GIL.
        canvas = FigureCanvasAgg(Figure(figsize=(6.4, 4), dpi=100))
        canvas.figure.subplots_adjust(left=0.11, right=0.96, bottom=0.13, top=0.94)
        draw(canvas.figure.add_subplot(), parts[0][0], warn)
        canvas.draw()
        return Encoded("image", {"png": encode_png(np.asarray(canvas.buffer_rgba())[..., :3])})

    return Draft(load, encode)


def _as_floats(values: torch.Tensor) -> list[torch.Tensor]:
    return [values.to(torch.promote_types(values.dtype, torch.float32), copy=True)]
