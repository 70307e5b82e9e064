"""The Logger's methods for media. Each checks its arguments and hands over a draft."""

import abc
from typing import Any

from distlog.job.eager import eager
from distlog.media.audio import audio_draft
from distlog.media.draft import Draft, Labels
from distlog.media.pictures import Look, images_draft, video_draft
from distlog.media.pixels import ValueRange
from distlog.media.plots import (
    bars_draft,
    figure_draft,
    heatmap_draft,
    histogram_draft,
    spectrogram_draft,
)
from distlog.media.save import FromRanks as FromRanks
from distlog.media.table import table_draft, text_draft


class MediaCalls(abc.ABC):
    """The part of `Logger` that logs media. The abstract method is all that it needs."""

    @abc.abstractmethod
    def _media(
        self, key: str, draft: Draft | None, step: int | None, from_ranks: FromRanks
    ) -> None:
        """Queue the draft for encoding, if it is this rank's to log. None is an empty batch."""

    @eager
    def images(
        self,
        key: str,
        *batches: Any,
        layout: str | None = None,
        value_range: ValueRange = None,
        mean: Any = None,
        std: Any = None,
        captions: Labels = None,
        limit: int | None = 16,
        columns: int | None = None,
        cmap: Any = None,
        scale: int | None = None,
        titles: Labels = None,
        step: int | None = None,
        from_ranks: FromRanks = None,
    ) -> None:
        """Log the first `limit` samples as a grid, with several batches side by side.

        Local; never waits for the device. Like all media it is the writer's unless `from_ranks`
        says otherwise, and it waits, up to `timeout`, only while too much media is queued.

        uint8 is 0-255 and floats are 0-1, unless `value_range`, or `mean` and `std`, say
        otherwise. `layout` is an einops pattern such as "b h w c"; with a `t`, frames form a strip.
        `value_range` may be "each", for each sample's own extremes, or a list with one for each
        batch. `cmap` colours one channel, and sets several out as tiles. `scale` enlarges by a
        whole factor. `captions` has one for each sample, and `titles` one for each batch.
        Other integers, and bools, with three axes are label maps, with a colour for each class.
        """
        look = Look(layout, value_range, mean, std, captions, limit, columns, cmap, scale, titles)
        self._media(key, images_draft(f"images {key!r}", batches, look), step, from_ranks)

    @eager
    def video(
        self,
        key: str,
        *clips: Any,
        fps: float = 8,
        format: str | None = None,
        layout: str | None = None,
        value_range: ValueRange = None,
        mean: Any = None,
        std: Any = None,
        captions: Labels = None,
        limit: int | None = 16,
        columns: int | None = None,
        cmap: Any = None,
        scale: int | None = None,
        titles: Labels = None,
        audio: Any = None,
        sample_rate: int | None = None,
        step: int | None = None,
        from_ranks: FromRanks = None,
    ) -> None:
        """Log clips as "mp4" (the default, with `av`) or "gif". Local; no wait; see `images`.

        `audio` is one waveform at `sample_rate`, which becomes the mp4's sound track.
        """
        look = Look(layout, value_range, mean, std, captions, limit, columns, cmap, scale, titles)
        draft = video_draft(f"video {key!r}", clips, look, fps, format, audio, sample_rate)
        self._media(key, draft, step, from_ranks)

    @eager
    def audio(
        self,
        key: str,
        waveform: Any,
        *,
        sample_rate: int,
        format: str = "wav",
        layout: str | None = None,
        captions: Labels = None,
        limit: int | None = 16,
        step: int | None = None,
        from_ranks: FromRanks = None,
    ) -> None:
        """Log `(samples,)`, or 2-D either way round, as "wav" or "flac". Local; no device wait.

        A batch gives one file for each of its first `limit` clips. It is 3-D, or a list, or has a
        `layout` of `b`, `c` and `t`, such as "b t".
        """
        draft = audio_draft(
            f"audio {key!r}", waveform, sample_rate, format, layout, captions, limit
        )
        self._media(key, draft, step, from_ranks)

    @eager
    def heatmap(
        self,
        key: str,
        matrix: Any,
        *,
        x_labels: Labels = None,
        y_labels: Labels = None,
        value_range: tuple[Any, Any] | None = None,
        cmap: Any = None,
        step: int | None = None,
        from_ranks: FromRanks = None,
    ) -> None:
        """Plot a matrix with a colour bar, the first row on top. Local; no device wait."""
        draft = heatmap_draft(f"heatmap {key!r}", matrix, x_labels, y_labels, value_range, cmap)
        self._media(key, draft, step, from_ranks)

    @eager
    def spectrogram(
        self,
        key: str,
        power: Any,
        *,
        scale: str = "power",
        step: int | None = None,
        from_ranks: FromRanks = None,
    ) -> None:
        """Plot `(frequencies, frames)` in decibels. Local; never waits for the device.

        `scale` says what the values are: "power", "db", or "log" for the natural log of power.
        """
        draft = spectrogram_draft(f"spectrogram {key!r}", power, scale)
        self._media(key, draft, step, from_ranks)

    @eager
    def bars(
        self,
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
        self,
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
        self,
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
        self, key: str, text: str, *, step: int | None = None, from_ranks: FromRanks = None
    ) -> None:
        """Log text, which every sink shows as typed. Local; never waits for the device."""
        self._media(key, text_draft(f"text {key!r}", text), step, from_ranks)

    @eager
    def table(
        self, key: str, columns: Any, *, step: int | None = None, from_ranks: FromRanks = None
    ) -> None:
        """Log a dict of equally long columns. Local; never waits for the device.

        A cell is text, a number or None, or a list or dict, which is shown as JSON. A table that is
        too large is shortened, with an alert.
        """
        self._media(key, table_draft(f"table {key!r}", columns), step, from_ranks)
