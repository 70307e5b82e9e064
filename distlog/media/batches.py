"""Finding the samples in batches of images or clips, in whatever form they come."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.checks import whole_number
from distlog.media.layout import Layout, resolve
from distlog.media.values.inputs import is_on_device, shape_of, view_of
from distlog.media.values.ranges import Range

_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")  # one channel of over 8 bits


class Source(NamedTuple):
    """The first `shown` samples of one value in the `panel`th batch, or the stills of one clip."""

    panel: int
    values: Sequence[Any]
    layout: Layout
    shown: int

    @property
    def shape(self) -> tuple[int, ...]:
        """What is shown, as `b t c h w`."""
        t, *rest = (self.layout.size(axis) for axis in "tchw")
        return self.shown, t * len(self.values), *rest

    @property
    def is_float(self) -> bool:
        return "float" in str(getattr(self.values[0], "dtype", ""))

    def tensors(self, what: str) -> list[torch.Tensor]:
        """Views, each `b t c h w`."""
        import einops

        views = []
        for value in self.values:
            if is_pil(value):
                value = _pil_array(value)
            elif "b" in self.layout.axes:
                leading = (slice(None),) * self.layout.axes.index("b")
                value = value if isinstance(value, np.ndarray) else view_of(value, what)
                value = value[(*leading, slice(self.shown))]  # before anything could copy it
            views.append(einops.rearrange(view_of(value, what), self.layout.pattern))
        return views

    def range(self, given: Range) -> Range:
        """A PIL image is shown as a viewer would, unless it is deep enough to need a range."""
        image = self.values[0]
        if not is_pil(image) or given.bounds == "each":
            return given
        if image.mode not in _DEEP_MODES:
            return Range()
        if given.bounds:
            return given
        if image.mode.startswith("I;16"):
            return Range((0.0, 65535.0))
        # These two modes have no range of their own, so it is the least usual one that holds them.
        top = max(np.nanmax(np.asarray(still), initial=0) for still in self.values)
        white = 1 if image.mode == "F" and top <= 1.5 else 255 if top < 383 else 65535
        return Range((0.0, float(white)))


def find_sources(
    what: str,
    batches: Sequence[Any],
    layout: str | None,
    limit: int | None,
    *,
    video: bool,
    any_channels: bool,
) -> tuple[list[Source], int, int]:
    """What to show, the size of the batches, and how many samples of each are shown."""

    def layout_of(value: Any, in_list: bool, is_still: bool) -> Layout:
        if is_pil(value):
            shape = (value.height, value.width, len(_pil_mode(value)))
            return resolve(shape, "h w c", what, video=False)
        options = {"in_list": in_list, "any_channels": any_channels}
        given = None if is_still else layout
        return resolve(shape_of(value, what), given, what, video=video and not is_still, **options)

    if not batches:
        raise TypeError(f"{what}: pass at least one batch")
    most = math.inf if limit is None else whole_number(f"{what}: limit", limit, 1)
    sources, totals = [], []
    for panel, batch in enumerate(batches):
        in_list = isinstance(batch, list | tuple)
        are_stills = bool(video and in_list and batch and _is_still(batch[0], layout, what))
        total = 0
        for values in [batch] if are_stills else [[v] for v in (batch if in_list else [batch])]:
            found = _shared(values, [layout_of(v, in_list, are_stills) for v in values], what)
            size = found.size("b") if found.size("t") else 0
            if count := int(max(min(size, most - total), 0)):
                sources.append(Source(panel, values, found, count))
            total += size
        totals.append(total)
    if len({min(total, most) for total in totals}) > 1:
        raise ValueError(f"{what}: the batches hold {totals} samples; pass batches of one size")
    return sources, totals[0], int(min(totals[0], most))


def _is_still(item: Any, layout: str | None, what: str) -> bool:
    if is_pil(item):
        return True
    shape = shape_of(item, what)
    return layout is None and (
        len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))
    )


def _shared(stills: Sequence[Any], layouts: list[Layout], what: str) -> Layout:
    if len(set(layouts)) > 1:
        shapes = sorted({layout.shape for layout in layouts})
        raise ValueError(f"{what}: the frames have shapes {shapes}; pass frames of one shape")
    places = {str(still.device) if is_on_device(still) else "cpu" for still in stills}
    if len(places) > 1:
        raise ValueError(f"{what}: the frames are on {sorted(places)}; use one device")
    return layouts[0]


def is_pil(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _pil_mode(image: Any) -> str:
    if image.mode in _DEEP_MODES:
        return "L"
    if image.has_transparency_data:
        return "RGBA"
    return "L" if image.mode in ("1", "L") else "RGB"


def _pil_array(image: Any) -> Any:
    if image.mode not in _DEEP_MODES:
        image = (image.convert("LA") if image.mode == "La" else image).convert(_pil_mode(image))
    return np.atleast_3d(np.array(image))
