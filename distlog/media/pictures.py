"""Drafts of images and video."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from distlog.job.checks import is_installed, positive_number, require, whole_number
from distlog.media.audio import checked_rate, find_waves, read_clips
from distlog.media.batches import PictureSource, find_sources, holds_classes, is_pil
from distlog.media.draft import (
    SHORTENED,
    Draft,
    Encoded,
    Portion,
    Warn,
    as_text,
    caption_texts,
    checked_labels,
    percent,
    with_options,
)
from distlog.media.formats import Array, Sound, encode_gif, encode_mp4, encode_png
from distlog.media.pixels import (
    Range,
    choose_range,
    choose_ranges,
    class_colours,
    colour_map,
    colour_table,
    lists_ranges,
    to_classes,
    to_levels,
)
from distlog.media.tensors import copied, is_on_device, joined

_MOST_SCALE = 1024
_MOST_ENLARGED = 2**26  # pixels, over all samples and frames


class Look(NamedTuple):
    """The options that images and video share."""

    layout: str | None
    value_range: Any
    mean: Any
    std: Any
    captions: Any
    limit: int | None
    columns: int | None
    cmap: Any
    scale: int | None
    titles: Any


# What a source becomes where its data is. A copy waits for a range that is on a device.
_Conversion = Literal["levels", "classes", "copy"]
# Makes the files from a canvas, and from the portions that were loaded before the pictures'.
_Encoder = Callable[[Array, list[list[Array]], Warn], dict[str, bytes]]


def images_draft(what: str, batches: Sequence[Any], look: Look) -> Draft | None:
    """None for an empty batch."""
    return _draft(what, batches, look, "image", lambda canvas, *_: {"png": encode_png(canvas[0])})


def check_video_format(what: str, format: str | None) -> None:
    if format not in (None, "mp4", "gif"):
        raise ValueError(f"{what}: unknown format {format!r}; use 'mp4' or 'gif'")
    if format == "mp4":
        require("av", f"{what}: mp4")


def video_draft(
    what: str,
    clips: Sequence[Any],
    look: Look,
    fps: float,
    format: str | None,
    audio: Any = None,
    sample_rate: int | None = None,
    *,
    preview: bool = True,
) -> Draft | None:
    fps = positive_number(f"{what}: fps", fps)
    check_video_format(what, format)
    if (audio is None) != (sample_rate is None):
        raise ValueError(f"{what}: pass both audio and sample_rate, or neither")
    tracks = []
    rate = 0
    if audio is not None:
        if format == "gif":
            raise ValueError(f"{what}: a GIF has no sound; use mp4, or leave out audio")
        require("av", f"{what}: a sound track")
        waves = find_waves(audio, None, f"{what}: audio")
        rate = checked_rate(sample_rate, what)
        if waves.total > 1 or waves.shape[2] > 2:
            raise ValueError(
                f"{what}: audio has shape {tuple(audio.shape)}; a video has one sound track, so "
                "pass one mono or stereo waveform"
            )
        tracks = [] if 0 in waves.shape else [waves]
    as_mp4 = format != "gif" and is_installed("av")

    def encode(canvas: Array, portions: list[list[Array]], warn: Warn) -> dict[str, bytes]:
        sound = Sound(read_clips(tracks, portions, what, warn)[0], rate) if tracks else None
        files = {"mp4": encode_mp4(canvas, fps, sound)} if as_mp4 else {}
        return files | ({"gif": encode_gif(canvas, fps)} if preview or not as_mp4 else {})

    draft = _draft(what, clips, look, "video", encode)
    if draft is None:
        return None
    load = draft.load
    return draft._replace(load=lambda: [track.portion(audio, what) for track in tracks] + load())


def _draft(
    what: str, batches: Sequence[Any], look: Look, kind: str, encode_canvas: _Encoder
) -> Draft | None:
    if not batches:
        raise TypeError(f"{what}: pass at least one batch")
    count = len(batches)
    columns = None if look.columns is None else whole_number(f"{what}: columns", look.columns, 1)
    scale = _checked_scale(look.scale, what)
    colours = None if look.cmap is None else colour_table(colour_map(look.cmap, what))
    ranges = choose_ranges(look.value_range, look.mean, look.std, count, what)
    have_classes = [kind == "image" and holds_classes(batch, what) for batch in batches]
    are_labels = _label_maps(have_classes, ranges, look)
    # Integers with a range are maps of depth or the like, unless they can be RGB.
    are_maps = [
        is_labels or (has_classes and len(batch) != 3)
        for batch, has_classes, is_labels in zip(batches, have_classes, are_labels, strict=True)
    ]
    sources, total, shown = find_sources(
        what,
        batches,
        look.layout,
        look.limit,
        are_maps=are_maps,
        video=kind == "video",
        any_channels=colours is not None,
    )
    for source in sources:
        if not (is_pil(source.values[0]) or are_labels[source.panel]):
            ranges[source.panel].check_channels(source.layout.size("c"), what)
    captions = checked_labels(look.captions, "captions", what, total, shown, "samples")
    titles = checked_labels(look.titles, "titles", what, count, count, "batches")
    if not shown:
        return None
    # What `encode` needs of the sources, which hold the caller's tensors.
    places = [(source.panel, source.shape) for source in sources]
    doubt = _doubt(sources, colours is not None)
    strips = kind == "image" and any("t" in source.layout.axes for source in sources)
    conversions = [_conversion(s, ranges[s.panel], are_labels[s.panel]) for s in sources]

    def load() -> list[Portion]:
        pairs = zip(sources, conversions, strict=True)
        return [_portion(source, how, ranges[source.panel], what) for source, how in pairs]

    def encode(portions: list[list[Array]], options: Any, warn: Warn) -> list[Encoded]:
        from distlog.media.grid import Style, arrange

        if doubt:
            warn("shape", f"{what}: {doubt}")
        captions, titles, numbers = options
        known = [choose_range(b or None, m or None, s or None, what) for b, m, s in numbers]
        panels: list[list[Array]] = [[] for _ in range(count)]
        shares = []
        arrived = zip(places, conversions, portions[-len(places) :], strict=True)
        for (panel, shape), conversion, pieces in arrived:
            pixels, share = _pixels(pieces, shape, conversion, known[panel])
            panels[panel].extend(pixels)
            shares.append(share)
        shapes = [shape for _, shape in places]
        missing, clamped = np.average(shares, 0, list(map(math.prod, shapes)))
        _report(what, missing, clamped, any(map(any, known)), warn)
        texts = caption_texts(captions, what, warn)
        style = Style(
            columns=columns,
            strips=strips,
            scale=scale and _scale_that_fits(scale, shapes, what, warn),
            colours=colours,
            # Beside depth maps or latents, three channels are the photographs that they came from.
            keeps_rgb=any(shape[2] != 3 for shape in shapes),
            captions=texts,
            titles=tuple(map(as_text, titles)),
        )
        canvas = arrange(panels, style, lambda text: warn("font", f"{what}: {text}"))
        return [Encoded(kind, encode_canvas(canvas, portions[: -len(places)], warn), texts)]

    return with_options(what, [captions, titles, ranges], load, encode)


def _label_maps(have_classes: Sequence[bool], ranges: Sequence[Range], look: Look) -> list[bool]:
    """A range or a colour map makes integers levels, unless it may be meant for another batch."""
    are_alone = all(have_classes)
    if are_alone and look.cmap is not None:
        return [False] * len(ranges)
    is_own = are_alone or lists_ranges(look.value_range)
    pairs = zip(have_classes, ranges, strict=True)
    return [has_classes and not (is_own and any(shown)) for has_classes, shown in pairs]


def _checked_scale(given: Any, what: str) -> int | None:
    scale = None if given is None else whole_number(f"{what}: scale", given, 1)
    if scale and scale > _MOST_SCALE:
        raise ValueError(f"{what}: scale={scale} is a factor, at most {_MOST_SCALE}; lower scale")
    return scale


def _scale_that_fits(scale: int, shapes: Sequence[tuple[int, ...]], what: str, warn: Warn) -> int:
    pixels = sum(math.prod(shape) // (3 if shape[2] == 3 else 1) for shape in shapes)
    most = max(math.isqrt(_MOST_ENLARGED // pixels), 1)
    if scale > most:
        limit = f"scale={scale} would give over {_MOST_ENLARGED:,} pixels"
        warn(SHORTENED, f"{what} was enlarged {most} times, since {limit}")
    return min(scale, most)


def _conversion(source: PictureSource, given: Range, is_labels: bool) -> _Conversion:
    if is_labels and "c" not in source.layout.axes:
        return "classes"
    must_wait = source.range(given).is_on_device and not is_on_device(source.values[0])
    return "copy" if must_wait else "levels"


def _portion(source: PictureSource, conversion: _Conversion, given: Range, what: str) -> Portion:
    tensors = source.tensors(what)
    size = math.prod(source.shape)
    if conversion == "classes":
        return Portion(tensors, to_classes, 2 * size)
    if conversion == "copy":
        return Portion(tensors, copied, size * max(tensors[0].itemsize, 4))
    return Portion(tensors, functools.partial(to_levels, shown=source.range(given)), size)


def _pixels(
    pieces: list[Array], shape: tuple[int, ...], conversion: _Conversion, shown: Range
) -> tuple[Array, Array]:
    """One source as uint8 `b t c h w`, and its shares of NaN and of clamped values."""
    if conversion == "classes":
        return np.moveaxis(class_colours()[joined(pieces, shape)[:, :, 0]], -1, 2), np.zeros(2)
    if conversion == "copy":
        frames = torch.from_numpy(joined(pieces, shape))
        pieces = [piece.numpy() for piece in to_levels([frames], shown)]
    shares = pieces.pop()
    return joined(pieces, shape), shares


def _doubt(sources: Sequence[PictureSource], has_cmap: bool) -> str | None:
    for source in sources:
        if source.layout.size("c") == 4 and source.is_float and not has_cmap:
            return (
                f"took shape {source.layout.shape} as RGBA, so the fourth channel is "
                "transparency. Pass cmap= to see latents as tiles, layout= if the 4 are not "
                "channels, or uint8 for RGBA"
            )
    return next((source.layout.warning for source in sources if source.layout.warning), None)


def _report(what: str, missing: float, clamped: float, has_range: bool, warn: Warn) -> None:
    if missing:
        warn("NaN", f"{what}: {percent(missing)} of the values are NaN, and are shown as lowest")
    if clamped:
        fix = " (floats are 0-1 and integers 0-255 by default); pass value_range=(low, high) or "
        fix += "'each', or mean and std"
        if has_range:
            fix = "; widen value_range, pass 'each', or list one range for each batch"
        trouble = f"values lie far outside their range, and {percent(clamped)} were clamped"
        warn("clamped", f"{what}: {trouble}{fix}")
