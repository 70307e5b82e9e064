"""Drafts of images and video."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.checks import is_installed, positive_number, require, whole_number
from distlog.media.audio import checked_rate, find_waves, read_clips
from distlog.media.batches import Source, find_sources, is_pil
from distlog.media.draft import (
    Draft,
    Encoded,
    Portion,
    Warn,
    as_text,
    checked_labels,
    defer,
    percent,
)
from distlog.media.formats import (
    Array,
    Sound,
    encode_gif,
    encode_mp4,
    encode_png,
)
from distlog.media.pixels import (
    Range,
    choose_range,
    choose_ranges,
    colour_map,
    colour_table,
    to_levels,
)
from distlog.media.tensors import (
    copied,
    is_on_device,
    joined,
)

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
    tracks, rate = [], 0
    if audio is not None:
        if format == "gif":
            raise ValueError(f"{what}: a GIF has no sound; use mp4, or leave out audio")
        require("av", f"{what}: a sound track")
        waves, rate = find_waves(audio, None, f"{what}: audio"), checked_rate(sample_rate, what)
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
    columns = None if look.columns is None else whole_number(f"{what}: columns", look.columns, 1)
    colours = None if look.cmap is None else colour_table(colour_map(look.cmap, what))
    sources, total, shown = find_sources(
        what,
        batches,
        look.layout,
        look.limit,
        video=kind == "video",
        any_channels=colours is not None,
    )
    count = len(batches)
    ranges = choose_ranges(look.value_range, look.mean, look.std, count, what)
    for source in sources:
        if not is_pil(source.values[0]):
            ranges[source.panel].check_channels(source.layout.size("c"), what)
    scale = _checked_scale(look.scale, sources, what)
    captions = checked_labels(look.captions, "captions", what, total, shown, "samples")
    titles = checked_labels(look.titles, "titles", what, count, count, "batches")
    deferred, option_portions = defer([captions, titles, ranges], what)
    if not shown:
        return None
    strips = kind == "image" and any("t" in source.layout.axes for source in sources)
    places = [(source.panel, source.shape) for source in sources]
    # Data on the host whose range is on a device has to wait for it, and so is converted last.
    is_raw: list[bool] = []

    def load() -> list[Portion]:
        portions = [
            _portion(source, source.range(ranges[source.panel]), what) for source in sources
        ]
        is_raw[:] = [portion.shrink is copied for portion in portions]
        return portions + option_portions

    def encode(portions: list[list[Array]], warn: Warn) -> list[Encoded]:
        from distlog.media.grid import Style, arrange

        captions, titles, numbers = deferred.read(portions)
        known = [choose_range(b or None, m or None, s or None, what) for b, m, s in numbers]
        panels: list[list[Array]] = [[] for _ in range(count)]
        shares = []
        for (panel, shape), raw, pieces in zip(
            places, is_raw, portions[-len(places) :], strict=True
        ):
            if raw:
                frames = torch.from_numpy(joined(pieces, shape))
                pieces = [piece.numpy() for piece in to_levels([frames], known[panel])]
            shares.append(pieces.pop())
            panels[panel].extend(joined(pieces, shape))
        missing, clamped = np.average(shares, 0, [math.prod(shape) for _, shape in places])
        _report(what, missing, clamped, any(map(any, known)), warn)
        texts = tuple(map(as_text, captions))
        style = Style(columns, strips, scale, colours, texts, tuple(map(as_text, titles)))
        canvas = arrange(panels, style, lambda text: warn("font", f"{what}: {text}"))
        return [Encoded(kind, encode_canvas(canvas, portions[: -len(places)], warn), texts)]

    return Draft(load, encode, _doubt(sources, colours is not None, what))


def _checked_scale(given: Any, sources: Sequence[Source], what: str) -> int | None:
    if given is None:
        return None
    scale = whole_number(f"{what}: scale", given, 1)
    shapes = [source.shape for source in sources]
    pixels = scale**2 * sum(math.prod(s) // (3 if s[2] == 3 else 1) for s in shapes)
    if scale > 1 and pixels > _MOST_ENLARGED:
        raise ValueError(
            f"{what}: scale={scale} gives {pixels:,} pixels, and the limit is "
            f"{_MOST_ENLARGED:,}; lower scale or limit"
        )
    return scale


def _portion(source: Source, shown: Range, what: str) -> Portion:
    tensors, size = source.tensors(what), math.prod(source.shape)
    if shown.is_on_device and not is_on_device(tensors[0]):
        return Portion(tensors, copied, size * max(tensors[0].itemsize, 4))
    return Portion(tensors, functools.partial(to_levels, shown=shown), size)


def _doubt(sources: Sequence[Source], has_cmap: bool, what: str) -> str | None:
    for source in sources:
        if source.layout.size("c") == 4 and source.is_float and not has_cmap:
            return (
                f"{what}: took shape {source.layout.shape} as RGBA, so the fourth channel is "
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
