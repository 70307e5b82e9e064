"""Finding the samples in batches of images or clips: which axis is which, and how many there are."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.checks import whole_number
from distlog.media.pixels import Range
from distlog.media.tensors import is_on_device, shape_of, view_of

AXES = ("b", "t", "c", "h", "w")
CHANNELS = (1, 3, 4)

# In order of preference, by number of axes.
_IMAGES = {2: ["h w"], 3: ["c h w", "h w c", "b h w"], 4: ["b c h w", "b h w c"]}
_VIDEOS = {
    3: ["t h w"],
    4: ["t c h w", "t h w c", "c t h w"],
    5: ["b t c h w", "b c t h w", "b t h w c"],
}
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")  # one channel of over 8 bits


class Layout(NamedTuple):
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    warning: str | None = None

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def pattern(self) -> str:
        """The einops pattern to `b t c h w`."""
        return f"{' '.join(self.axes)} -> {' '.join(a if a in self.axes else '1' for a in AXES)}"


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


def resolve(
    shape: tuple[int, ...],
    given: str | None,
    what: str,
    *,
    video: bool,
    in_list: bool = False,
    any_channels: bool = False,
) -> Layout:
    """The given layout, checked against `shape`, or else the one that fits it.

    >>> resolve((8, 32, 32, 3), None, "images", video=False).axes
    ('b', 'h', 'w', 'c')
    """
    table = _VIDEOS if video else _IMAGES
    candidates = [Layout(tuple(text.split()), shape) for text in table.get(len(shape), [])]
    if any_channels and all("c" in c.axes for c in candidates):
        # There are fewer channels than rows and columns, as a rule.
        likely = [c for c in candidates if c.size("c") < max(min(c.size("h"), c.size("w")), 2)]
        fitting = _usual(likely) or likely or candidates[:1]
    else:
        fitting = _usual(candidates)
    if given is None and fitting:
        layout = fitting[0]
        if len(fitting) > 1:
            warning = (
                f"{what}: shape {shape} fits {_list(fitting)}; took {_list(fitting[:1])}. "
                "Pass layout= to choose"
            )
            layout = layout._replace(warning=warning)
    elif given is None:
        strips = "" if video else ", or layout='b t c h w' for strips of frames"
        raise ValueError(f"{what}: shape {shape} fits no layout; {_advice(table)}{strips}")
    else:
        layout = Layout(_parse(given, what, video), shape)
        if in_list and "b" in layout.axes and len(layout.axes) == len(shape) + 1:
            layout = Layout(tuple(axis for axis in layout.axes if axis != "b"), shape)
        if not _fits(layout, any_channels):
            advice = f"it fits {_list(fitting)}" if fitting else _advice(table)
            raise ValueError(f"{what}: shape {shape} does not fit layout {given!r}; {advice}")
    if not (layout.size("h") and layout.size("w") and layout.size("c")):
        raise ValueError(f"{what}: shape {shape} has no pixels; height and width must be positive")
    return layout


def _usual(candidates: list[Layout]) -> list[Layout]:
    return (
        [c for c in candidates if "c" in c.axes and c.size("c") in (1, 3)]
        or [c for c in candidates if "c" in c.axes and c.size("c") == 4]
        or [c for c in candidates if "c" not in c.axes]
    )


def _parse(given: str, what: str, video: bool) -> tuple[str, ...]:
    if not isinstance(given, str):
        raise TypeError(f"{what}: layout is a {type(given).__name__}; pass one such as 'b c h w'")
    axes = tuple(re.findall(r"\S", given.lower().replace("()", "1").replace("n", "b")))
    named = [axis for axis in axes if axis != "1"]
    needed = {"t", "h", "w"} if video else {"h", "w"}
    if len(set(named)) < len(named) or not needed <= set(named) <= set(AXES):
        raise ValueError(
            f"{what}: layout {given!r} must name each axis once, from b (batch), t (time), "
            f"c (channel), h and w, and include {', '.join(sorted(needed))}"
        )
    return axes


def _fits(layout: Layout, any_channels: bool) -> bool:
    if len(layout.axes) != len(layout.shape):
        return False
    if not (any_channels or layout.size("c") in CHANNELS):
        return False
    return all(n == 1 for axis, n in zip(layout.axes, layout.shape, strict=True) if axis == "1")


def _list(layouts: list[Layout]) -> str:
    return " or ".join(repr(" ".join(layout.axes)) for layout in layouts)


def _advice(table: dict[int, list[str]]) -> str:
    known = ", ".join(repr(text) for texts in table.values() for text in texts)
    return f"use one of {known}, with c of size 1, 3 or 4 (or any, with cmap=)"
