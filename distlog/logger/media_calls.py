"""The Logger's methods for media. Each checks its arguments and hands over a draft."""

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from distlog.job.eager import eager
from distlog.media.audio import audio_draft
from distlog.media.histogram import histogram_draft
from distlog.media.pictures import Look, images_draft, video_draft
from distlog.media.plots import bars_draft, figure_draft, heatmap_draft, spectrogram_draft
from distlog.run.records import Text

if TYPE_CHECKING:
    from distlog.logger.logger import Logger

FromRanks: TypeAlias = Literal["all"] | Iterable[int] | None

MAX_TEXT_LENGTH = 2**20


@eager
def images(
    self: "Logger",
    key: str,
    *batches: Any,
    layout: str | None = None,
    value_range: tuple[float, float] | None = None,
    mean: Any = None,
    std: Any = None,
    captions: Sequence[str] | None = None,
    limit: int | None = 16,
    columns: int | None = None,
    step: int | None = None,
    from_ranks: FromRanks = None,
) -> None:
    """Log the first `limit` samples as a grid, with several batches side by side.

    Local; never waits for the device. Like all media it is the writer's unless `from_ranks`
    says otherwise, and it waits, up to `timeout`, only while too much media is queued.

    uint8 is 0-255 and floats are 0-1, unless `value_range`, or `mean` and `std`, say
    otherwise. `layout` is an einops pattern such as "b h w c"; with a `t`, frames form a strip.
    """
    look = Look(layout, value_range, mean, std, captions, limit, columns)
    self._media(key, images_draft(f"images {key!r}", batches, look), step, from_ranks)


@eager
def video(
    self: "Logger",
    key: str,
    *clips: Any,
    fps: float = 8,
    format: str | None = None,
    layout: str | None = None,
    value_range: tuple[float, float] | None = None,
    mean: Any = None,
    std: Any = None,
    captions: Sequence[str] | None = None,
    limit: int | None = 16,
    columns: int | None = None,
    step: int | None = None,
    from_ranks: FromRanks = None,
) -> None:
    """Log clips as "mp4" (the default, with `av`) or "gif". Local; no wait; see `images`."""
    look = Look(layout, value_range, mean, std, captions, limit, columns)
    self._media(key, video_draft(f"video {key!r}", clips, look, fps, format), step, from_ranks)


@eager
def audio(
    self: "Logger",
    key: str,
    waveform: Any,
    *,
    sample_rate: int,
    format: str = "wav",
    step: int | None = None,
    from_ranks: FromRanks = None,
) -> None:
    """Log `(samples,)`, or 2-D either way round, as "wav" or "flac". Local; no device wait."""
    draft = audio_draft(f"audio {key!r}", waveform, sample_rate, format)
    self._media(key, draft, step, from_ranks)


@eager
def heatmap(
    self: "Logger", key: str, matrix: Any, *, step: int | None = None, from_ranks: FromRanks = None
) -> None:
    """Plot a matrix with a colour bar. Local; never waits for the device."""
    self._media(key, heatmap_draft(f"heatmap {key!r}", matrix), step, from_ranks)


@eager
def spectrogram(
    self: "Logger", key: str, power: Any, *, step: int | None = None, from_ranks: FromRanks = None
) -> None:
    """Plot `(frequencies, frames)` of power in decibels. Local; never waits for the device."""
    self._media(key, spectrogram_draft(f"spectrogram {key!r}", power), step, from_ranks)


@eager
def bars(
    self: "Logger",
    key: str,
    heights: Any,
    *,
    x_range: tuple[float, float] = (0, 1),
    step: int | None = None,
    from_ranks: FromRanks = None,
) -> None:
    """Plot values that are already binned over `x_range`. Local; no device wait."""
    self._media(key, bars_draft(f"bars {key!r}", heights, x_range), step, from_ranks)


@eager
def figure(
    self: "Logger",
    key: str,
    matplotlib_figure: Any,
    *,
    step: int | None = None,
    from_ranks: FromRanks = None,
) -> None:
    """Log a figure, which is drawn at the call and left open. Local; no device wait."""
    self._media(key, figure_draft(f"figure {key!r}", matplotlib_figure), step, from_ranks)


@eager
def histogram(
    self: "Logger",
    key: str,
    values: Any,
    *,
    bins: int = 64,
    step: int | None = None,
    from_ranks: FromRanks = None,
) -> None:
    """Log the distribution of `values`. Local; never waits for the device."""
    self._media(key, histogram_draft(f"histogram {key!r}", values, bins), step, from_ranks)


@eager
def text(
    self: "Logger", key: str, text: str, *, step: int | None = None, from_ranks: FromRanks = None
) -> None:
    """Log text, which every sink shows as typed. Local; never waits for the device."""
    if not isinstance(text, str):
        raise TypeError(f"text {key!r} is a {type(text).__name__}; pass a string")
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"text {key!r} is over {MAX_TEXT_LENGTH:,} characters; shorten it")
    self._record(key, lambda at, full_key: Text(at, full_key, text, time.time()), step, from_ranks)
