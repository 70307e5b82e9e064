"""Finding the samples in batches of images or clips, and which axis is which."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.checks import whole_number
from distlog.media.pixels import Range
from distlog.media.tensors import check_one_device, rearranged, shape_of, view_of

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
_ORIENTATION = 0x0112  # the EXIF tag
_TURNS = {  # Pillow's name for what each orientation asks of a viewer
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class AxisOrder(NamedTuple):
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    warning: str | None = None

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def has_pixels(self) -> bool:
        return all(map(self.size, "chw"))


class PictureSource(NamedTuple):
    """The first `shown` samples of one value in the `panel`th batch, or the stills of one clip."""

    panel: int
    values: Sequence[Any]
    layout: AxisOrder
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
        views = []
        for value in self.values:
            if is_pil(value):
                value = _pil_array(value)
            elif "b" in self.layout.axes:
                leading = (slice(None),) * self.layout.axes.index("b")
                value = value if isinstance(value, np.ndarray) else view_of(value, what)
                value = value[(*leading, slice(self.shown))]  # before anything could copy it
            views.append(rearranged(view_of(value, what), self.layout.axes, AXES))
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


def holds_classes(batch: Any, what: str) -> bool:
    """Whether its type is that of label maps: three axes, of bools or of integers but uint8."""
    if isinstance(batch, list | tuple):
        maps = [item for item in batch if _is_whole(item) and len(shape_of(item, what)) == 2]
        return len(maps) == len(batch) > 0
    if not (_is_whole(batch) and len(shape := shape_of(batch, what)) == 3):
        return False
    return shape[2] not in CHANNELS or min(shape[:2]) <= max(CHANNELS)  # else it is `h w c`


def find_sources(
    what: str,
    batches: Sequence[Any],
    layout: str | None,
    limit: int | None,
    *,
    are_maps: Sequence[bool],
    video: bool,
    any_channels: bool,
) -> tuple[list[PictureSource], int, int]:
    """What to show, the size of the batches, and how many samples of each are shown.

    Three axes are one picture in colour, or a batch with no channel axis. They are a batch if
    `are_maps` says so, or if that gives the size of the batch beside them.
    """

    def layout_of(value: Any, given: str | None, in_list: bool, is_still: bool) -> AxisOrder:
        if is_pil(value):
            shape = (value.height, value.width, len(_pil_mode(value)))
            return _resolve(shape, "h w c", what, video=False)
        options = {"in_list": in_list, "any_channels": any_channels}
        given = None if is_still else given
        return _resolve(shape_of(value, what), given, what, video=video and not is_still, **options)

    most = math.inf if limit is None else whole_number(f"{what}: limit", limit, 1)
    is_unclear = [not video and getattr(batch, "ndim", None) == 3 for batch in batches]
    sources: list[PictureSource] = []
    totals: dict[int, int] = {}
    for panel in sorted(range(len(batches)), key=lambda p: (is_unclear[p], not are_maps[p])):
        batch = batches[panel]
        given = layout
        beside = next(iter(totals.values()), None)
        # A layout with more axes is meant for the batch beside this one.
        if is_unclear[panel] and (layout is None or (totals and len(_parse(layout, what)) > 3)):
            is_batch = len(batch) == beside or (are_maps[panel] and beside != 1)
            given = "b h w" if is_batch else None
        in_list = isinstance(batch, list | tuple)
        items = [_upright(item) for item in (batch if in_list else [batch])]
        are_stills = bool(video and in_list and items and _is_still(items[0], layout, what))
        total = 0
        for values in [items] if are_stills else [[item] for item in items]:
            found = _shared(
                values, [layout_of(v, given, in_list, are_stills) for v in values], what
            )
            size = found.size("b") if found.size("t") else 0
            if count := int(max(min(size, most - total), 0)):
                source = PictureSource(panel, values, found, count)
                sources += [source] if found.has_pixels else [_dot(panel)] * count
            total += size
        totals[panel] = total
    if len({min(total, most) for total in totals.values()}) > 1:
        sizes = [totals[panel] for panel in range(len(batches))]
        raise ValueError(f"{what}: the batches hold {sizes} samples; pass batches of one size")
    return sources, totals[0], int(min(totals[0], most))


def _dot(panel: int) -> PictureSource:
    """Keeps the place of a picture with no pixels, such as the crop of an empty box."""
    from PIL import Image

    return PictureSource(
        panel, [Image.new("RGB", (1, 1))], AxisOrder(("h", "w", "c"), (1, 1, 3)), 1
    )


def _is_whole(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biu" and value.dtype != np.uint8
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and not value.is_floating_point() and value.dtype != torch.uint8


def _is_still(item: Any, layout: str | None, what: str) -> bool:
    if is_pil(item):
        return True
    shape = shape_of(item, what)
    return layout is None and (
        len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))
    )


def _shared(stills: Sequence[Any], layouts: list[AxisOrder], what: str) -> AxisOrder:
    if len(set(layouts)) > 1:
        shapes = sorted({layout.shape for layout in layouts})
        raise ValueError(f"{what}: the frames have shapes {shapes}; pass frames of one shape")
    check_one_device(stills, f"{what}: the frames are")
    return layouts[0]


def is_pil(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _upright(value: Any) -> Any:
    """A photograph, turned as its EXIF data asks.

    `ImageOps.exif_transpose` would copy every image, and can fail in rewriting odd EXIF data.
    """
    if not is_pil(value) or value.getexif().get(_ORIENTATION) not in _TURNS:
        return value
    from PIL import Image

    value.load()  # a TIFF turns itself here, and drops the tag
    turn = _TURNS.get(value.getexif().get(_ORIENTATION))
    return value.transpose(Image.Transpose[turn]) if turn else value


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


def _resolve(
    shape: tuple[int, ...],
    given: str | None,
    what: str,
    *,
    video: bool,
    in_list: bool = False,
    any_channels: bool = False,
) -> AxisOrder:
    """The given layout, checked against `shape`, or else the one that fits it.

    >>> _resolve((8, 32, 32, 3), None, "images", video=False).axes
    ('b', 'h', 'w', 'c')
    """
    table = _VIDEOS if video else _IMAGES
    candidates = [AxisOrder(tuple(text.split()), shape) for text in table.get(len(shape), [])]
    if any_channels and all("c" in c.axes for c in candidates):
        # There are fewer channels than rows and columns, as a rule.
        likely = [c for c in candidates if c.size("c") < max(min(c.size("h"), c.size("w")), 2)]
        fitting = _usual(likely) or likely or candidates[:1]
    else:
        fitting = _usual(candidates)
    if given is None and fitting:
        layout = fitting[0]
        if len(set(map(_longer_axes, fitting))) > 1:
            doubt = f"shape {shape} fits {_list(fitting)}"
            if video:
                raise ValueError(f"{what}: {doubt}; pass layout= to choose")
            warning = f"{doubt}; took {_list([layout])}. Pass layout= to choose"
            layout = layout._replace(warning=warning)
    elif given is None:
        strips = "" if video else ", or layout='b t c h w' for strips of frames"
        raise ValueError(f"{what}: shape {shape} fits no layout; {_advice(table)}{strips}")
    else:
        layout = AxisOrder(_parse(given, what, video), shape)
        if in_list and "b" in layout.axes and len(layout.axes) == len(shape) + 1:
            layout = AxisOrder(tuple(axis for axis in layout.axes if axis != "b"), shape)
        if not _fits(layout, any_channels):
            advice = f"it fits {_list(fitting)}" if fitting else _advice(table)
            raise ValueError(f"{what}: shape {shape} does not fit layout {given!r}; {advice}")
    may_be_empty = in_list and not video and layout.size("c")
    if not (layout.has_pixels or may_be_empty):
        raise ValueError(f"{what}: shape {shape} has no pixels; height and width must be positive")
    return layout


def _longer_axes(layout: AxisOrder) -> tuple[str, ...]:
    """Layouts that differ only in their axes of size 1 show the same."""
    return tuple(axis for axis in layout.axes if layout.size(axis) != 1)


def _usual(candidates: list[AxisOrder]) -> list[AxisOrder]:
    return (
        [c for c in candidates if "c" in c.axes and c.size("c") in (1, 3)]
        or [c for c in candidates if "c" in c.axes and c.size("c") == 4]
        or [c for c in candidates if "c" not in c.axes]
    )


def _parse(given: str, what: str, video: bool = False) -> tuple[str, ...]:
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


def _fits(layout: AxisOrder, any_channels: bool) -> bool:
    if len(layout.axes) != len(layout.shape):
        return False
    if not (any_channels or layout.size("c") in CHANNELS):
        return False
    return all(n == 1 for axis, n in zip(layout.axes, layout.shape, strict=True) if axis == "1")


def _list(layouts: list[AxisOrder]) -> str:
    return " or ".join(repr(" ".join(layout.axes)) for layout in layouts)


def _advice(table: dict[int, list[str]]) -> str:
    known = ", ".join(repr(text) for texts in table.values() for text in texts)
    return f"use one of {known}, with c of size 1, 3 or 4 (or any, with cmap=)"
