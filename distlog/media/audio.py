"""Drafts of audio."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.job.checks import require, whole_number
from distlog.media.draft import (
    Draft,
    Encoded,
    Portion,
    Warn,
    caption_texts,
    checked_labels,
    percent,
    with_options,
)
from distlog.media.formats import CHANNEL_LAYOUTS, Array, Sound, encode_flac, encode_wav
from distlog.media.tensors import chunks, converted, joined, rearranged, shape_of, view_of

_MOST_CHANNELS = len(CHANNEL_LAYOUTS)
_FULL_SCALE = {1: 2**7, 2: 2**15, 4: 2**31, 8: 2**15}  # of integers, by their bytes
_HEAVY_CLIPPING = 0.001  # the share of samples from which it can be heard


class Waves(NamedTuple):
    """The first `shape[0]` clips of one tensor or array. `shape` is `b t c`."""

    axes: str
    shape: tuple[int, int, int]
    total: int
    warning: str | None

    def portion(self, value: Any, what: str) -> Portion:
        clips = rearranged(view_of(value, what), self.axes, "btc")[: self.shape[0]]
        return Portion([clips], _to_pcm, 2 * math.prod(self.shape))


def audio_draft(
    what: str,
    waveform: Any,
    sample_rate: float,
    format: str,
    layout: str | None = None,
    captions: Any = None,
    limit: int | None = None,
) -> Draft | None:
    """None for a waveform with no samples."""
    rate = checked_rate(sample_rate, what)
    if format not in ("wav", "flac"):
        raise ValueError(f"{what}: unknown format {format!r}; use 'wav' or 'flac'")
    if format == "flac":
        require("av", f"{what}: FLAC")
    room = math.inf if limit is None else whole_number(f"{what}: limit", limit, 1)
    in_list = isinstance(waveform, list | tuple)
    heard = []  # the batches that have samples
    values = []  # and their data
    places: list[int] = []  # of their clips, among all that are shown
    total = 0
    shown = 0
    for value in waveform if in_list else [waveform]:
        waves = find_waves(value, layout, what, room - shown, in_list=in_list)
        if 0 not in waves.shape:
            heard.append(waves)
            values.append(value)
            places += range(shown, shown + waves.shape[0])
        total += waves.total
        shown += waves.shape[0]
    labels = checked_labels(captions, "captions", what, total, shown, "clips")
    if not heard:
        return None

    def load() -> list[Portion]:
        return [waves.portion(value, what) for waves, value in zip(heard, values, strict=True)]

    def encode(portions: list[list[Array]], labels: Any, warn: Warn) -> list[Encoded]:
        if doubt := next((waves.warning for waves in heard if waves.warning), None):
            warn("shape", doubt)
        texts = caption_texts(labels, what, warn)
        encoded = []
        for place, samples in zip(places, read_clips(heard, portions, what, warn), strict=True):
            sound = Sound(samples, rate)
            files = {"flac": encode_flac(sound)} if format == "flac" else {}
            files["wav"] = encode_wav(sound)
            encoded.append(Encoded("audio", files, texts[place : place + 1]))
        return encoded

    return with_options(what, labels, load, encode)


def checked_rate(sample_rate: Any, what: str) -> int:
    if isinstance(sample_rate, float) and sample_rate.is_integer():
        sample_rate = int(sample_rate)
    return whole_number(f"{what}: sample_rate", sample_rate, 1)


def find_waves(
    value: Any, layout: str | None, what: str, room: float = math.inf, *, in_list: bool = False
) -> Waves:
    shape = shape_of(value, what)
    axes = _guessed(shape, what) if layout is None else _parsed(layout, shape, what, in_list)
    b, t, c = (shape[axes.index(axis)] if axis in axes else 1 for axis in "btc")
    if c > _MOST_CHANNELS:
        raise ValueError(
            f"{what}: shape {shape} has {c} channels as {' '.join(axes)!r}, and the limit is "
            f"{_MOST_CHANNELS}; pass a layout= of b (batch), c (channel) and t (time)"
        )
    warning = None
    if layout is None and c > 2:
        batch = f"layout={' '.join(axes.replace('c', 'b'))!r} if they are clips, or "
        warning = (
            f"{what}: took shape {shape} as {c} channels of one sound. Pass "
            f"{'' if 'b' in axes else batch}layout={' '.join(axes)!r} to confirm it"
        )
    return Waves(axes, (int(min(b, room)), t, c), b, warning)


def _guessed(shape: tuple[int, ...], what: str) -> str:
    if len(shape) == 1:
        return "t"
    if len(shape) in (2, 3) and min(shape[-2:]) <= _MOST_CHANNELS:
        return "b" * (len(shape) - 2) + ("ct" if shape[-2] <= shape[-1] else "tc")
    raise ValueError(
        f"{what}: shape {shape} is not one waveform; pass (samples,), (channels, samples) or "
        f"(samples, channels), with at most {_MOST_CHANNELS} channels. For a batch, pass "
        "(clips, channels, samples), or layout='b t'"
    )


def _parsed(layout: str, shape: tuple[int, ...], what: str, in_list: bool) -> str:
    if not isinstance(layout, str):
        raise TypeError(f"{what}: layout is a {type(layout).__name__}; pass one such as 'b c t'")
    axes = "".join(layout.lower().replace("n", "b").split())
    if len(set(axes)) < len(axes) or not {"t"} <= set(axes) <= set("bct"):
        raise ValueError(
            f"{what}: layout {layout!r} must name each axis once, from b (batch), c (channel) "
            "and t (time), and include t"
        )
    if in_list and len(axes) == len(shape) + 1:
        axes = axes.replace("b", "")
    if len(axes) != len(shape):
        raise ValueError(f"{what}: shape {shape} does not fit layout {layout!r}")
    return axes


def read_clips(
    batches: Sequence[Waves], portions: Sequence[list[Array]], what: str, warn: Warn
) -> list[Array]:
    """Each clip as int16 `t c`."""
    counts = np.sum([pieces.pop() for pieces in portions], axis=0, dtype=float)
    missing, clipped, far = counts / sum(math.prod(waves.shape) for waves in batches)
    if missing:
        warn("NaN sound", f"{what}: {percent(missing)} of the samples are NaN, and are silent")
    if far or clipped > _HEAVY_CLIPPING:
        warn(
            "clipped sound",
            f"{what}: {percent(clipped)} of the samples lie outside -1 to 1 and were clipped; "
            "scale them first",
        )
    given = zip(batches, portions, strict=True)
    return [clip for waves, pieces in given for clip in joined(pieces, waves.shape)]


def _to_pcm(clips: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Pieces of int16, then how many samples are NaN, past full scale, and past twice that."""
    counts = clips[0].new_zeros(3, dtype=torch.int64)

    def convert(chunk: torch.Tensor) -> torch.Tensor:
        values = converted(chunk, torch.float32)
        if not chunk.is_floating_point():
            values /= 2**15 if chunk.dtype == torch.bool else _FULL_SCALE[chunk.itemsize]
            if chunk.dtype in (torch.uint8, torch.uint16, torch.uint32):
                values -= 1  # silence is in the middle
        # Into floats, since a sum of bools first makes an int64 copy of them.
        scratch = torch.empty_like(values)
        found = [torch.ne(values, values, out=scratch).sum()]
        found += [torch.abs(values, out=scratch).gt_(level).sum() for level in (1, 2)]
        counts.add_(torch.stack(found).long())
        values.nan_to_num_(0).mul_(2**15).round_()
        return values.clamp_(-(2**15), 2**15 - 1).to(torch.int16)

    for _, chunk in chunks(clips, torch.float32):
        yield convert(chunk)
    yield counts
