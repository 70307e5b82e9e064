"""Drafts of images and video."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.device.tensors import real_tensor
from distlog.job.checks import is_installed, positive_number, require, whole_number
from distlog.media.draft import Array, Draft, Encoded, Part, Warn, shape_of
from distlog.media.layout import Layout, resolve
from distlog.media.pixels import Scale, check_channels, choose_scale, is_far_outside, to_levels
from distlog.media.png import encode_png


class Look(NamedTuple):
    """The options that images and video share."""

    layout: str | None
    value_range: Any
    mean: Any
    std: Any
    captions: Sequence[str] | str | None
    limit: int | None
    columns: int | None


class _Source(NamedTuple):
    """The first `shown` samples of one tensor, array or PIL image, in the `panel`th batch."""

    panel: int
    value: Any
    layout: Layout
    shown: int


def images_draft(what: str, batches: Sequence[Any], look: Look) -> Draft | None:
    """None for an empty batch."""
    return _draft(what, batches, look, "image", lambda canvas: {"png": encode_png(canvas[0])})


def video_draft(
    what: str,
    clips: Sequence[Any],
    look: Look,
    fps: float,
    format: str | None,
    *,
    preview: bool = True,
) -> Draft | None:
    fps = positive_number(f"{what}: fps", fps)
    if format not in (None, "mp4", "gif"):
        raise ValueError(f"{what}: unknown format {format!r}; use 'mp4' or 'gif'")
    if format == "mp4":
        require("av", f"{what}: mp4")
    as_mp4 = format != "gif" and is_installed("av")

    def encode(canvas: Array) -> dict[str, bytes]:
        from distlog.media import movies

        files = {"mp4": movies.encode_mp4(canvas, fps)} if as_mp4 else {}
        return files | ({"gif": movies.encode_gif(canvas, fps)} if preview or not as_mp4 else {})

    return _draft(what, clips, look, "video", encode)


def _draft(
    what: str,
    batches: Sequence[Any],
    look: Look,
    kind: str,
    encode_canvas: Callable[[Array], dict[str, bytes]],
) -> Draft | None:
    scale = choose_scale(look.value_range, look.mean, look.std, what)
    columns = None if look.columns is None else whole_number(f"{what}: columns", look.columns, 1)
    sources, total, shown = _sources(what, batches, look, video=kind == "video")
    for source in sources:
        if not _is_pil(source.value):
            check_channels(scale, source.layout.size("c"), what)
    captions = _captions(what, look.captions, total, shown)
    if not shown:
        return None
    layouts = [(source.panel, source.layout) for source in sources]
    strips = kind == "image" and any("t" in layout.axes for _, layout in layouts)
    panel_count = len(batches)  # `encode` must not keep the caller's tensors alive

    def load() -> list[Part]:
        _import_pillow()
        return [_part(source, scale, what) for source in sources]

    def encode(parts: list[list[Array]], warn: Warn) -> Encoded:
        from distlog.media.grid import arrange

        panels: list[list[Array]] = [[] for _ in range(panel_count)]
        for (panel, _), (levels, (low, high)) in zip(layouts, parts, strict=True):
            panels[panel].extend(levels)
            if is_far_outside(low, high):
                warn(
                    f"{what}: values lie far outside their range and were clamped (floats are "
                    "0-1 and integers 0-255 by default); pass value_range, or mean and std"
                )
        cells = [list(cell) for cell in zip(*panels, strict=True)]
        canvas = arrange(cells, columns, captions, strips=strips)
        return Encoded(kind, encode_canvas(canvas), captions)

    return Draft(load, encode, next((lay.warning for _, lay in layouts if lay.warning), None))


def _sources(
    what: str, batches: Sequence[Any], look: Look, *, video: bool
) -> tuple[list[_Source], int, int]:
    """What to show, the size of the batches, and how many samples of each are shown."""
    if not batches:
        raise TypeError(f"{what}: pass at least one batch")
    limit = sys.maxsize if look.limit is None else whole_number(f"{what}: limit", look.limit, 1)
    sources, totals = [], []
    for panel, batch in enumerate(batches):
        in_list = isinstance(batch, list | tuple)
        if video and in_list and batch and _are_frames(batch, look.layout, what):
            batch, in_list = _Frames(batch), False
        total = 0
        for value in batch if in_list else [batch]:
            layout = _layout_of(value, look.layout, what, video, in_list)
            size = layout.size("b") if layout.size("t") else 0
            if count := max(min(size, limit - total), 0):
                sources.append(_Source(panel, value, layout, count))
            total += size
        totals.append(total)
    if len({min(total, limit) for total in totals}) > 1:
        raise ValueError(f"{what}: the batches hold {totals} samples; pass batches of one size")
    return sources, totals[0], min(totals[0], limit)


class _Frames(NamedTuple):
    """A list of still images that makes one clip."""

    stills: Sequence[Any]


def _are_frames(items: Sequence[Any], layout: str | None, what: str) -> bool:
    if _is_pil(items[0]):
        return True
    shape = shape_of(items[0], what)
    return layout is None and (
        len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))
    )


def _layout_of(value: Any, given: str | None, what: str, video: bool, in_list: bool) -> Layout:
    if isinstance(value, _Frames):
        stills = {_layout_of(still, None, what, False, True) for still in value.stills}
        if len(stills) > 1:
            shapes = sorted(still.shape for still in stills)
            raise ValueError(f"{what}: the frames have shapes {shapes}; pass frames of one shape")
        still = stills.pop()
        return Layout(("t", *still.axes), (len(value.stills), *still.shape), still.warning)
    if _is_pil(value):
        shape = (value.height, value.width, len(_pil_mode(value)))
        return resolve(shape, "h w c", what, video=False)
    return resolve(shape_of(value, what), given, what, video=video, in_list=in_list)


def _part(source: _Source, scale: Scale | None, what: str) -> Part:
    import einops

    def tensor_of(value: Any) -> Any:
        if _is_pil(value):
            value = np.atleast_3d(np.array(value.convert(_pil_mode(value))))
        elif "b" in source.layout.axes:
            leading = (slice(None),) * source.layout.axes.index("b")
            value = value[(*leading, slice(source.shown))]  # before anything could copy it
        return real_tensor(value, what)

    stills = source.value.stills if isinstance(source.value, _Frames) else None
    tensor = torch.stack([tensor_of(s) for s in stills]) if stills else tensor_of(source.value)
    own_scale = None if _is_pil(stills[0] if stills else source.value) else scale
    frames = einops.rearrange(tensor, source.layout.pattern)
    return Part(frames, functools.partial(to_levels, scale=own_scale))


def _captions(what: str, given: Any, total: int, shown: int) -> tuple[str, ...]:
    if given is None:
        return ()
    captions: Any = [given] if isinstance(given, str) else given
    if not hasattr(captions, "__len__") or not shown <= len(captions) <= total:
        raise ValueError(f"{what}: captions must be a list with one for each of {total} samples")
    first = captions[:shown].tolist() if hasattr(captions, "tolist") else list(captions)[:shown]
    return tuple(str(caption).encode(errors="replace").decode() for caption in first)


def _is_pil(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _pil_mode(image: Any) -> str:
    if image.has_transparency_data:
        return "RGBA"
    return "L" if image.mode in ("1", "L", "I", "F", "I;16") else "RGB"


@functools.cache
def _import_pillow() -> None:
    # On the caller's thread: a DataLoader worker forked in the middle of another thread's import
    # would wait forever on that module's lock, and workers do use Pillow.
    from PIL import Image

    import distlog.media.grid  # noqa: F401

    Image.preinit()
