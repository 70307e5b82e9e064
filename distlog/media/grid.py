"""Laying samples out on one canvas. Pictures here are uint8 `t c h w`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distlog.media.formats import Array
from distlog.media.lettering import SMALLEST, Lettering, complaint

GAP = 2
_BORDER_LEVELS = (0, 128, 255, 64, 192)  # in order of preference
_LEAST_CONTRAST = 32
_MOST_OBLONG = 16  # a grid's longer side over its shorter, in panels
# How far samples are enlarged to make room for text: to this side, and this many bytes in all.
_LONGEST_SIDE = 512
_MOST_BYTES = 64 * 2**20


class Style(NamedTuple):
    """With `strips`, time runs along each panel, so a sample's panels stand above one another."""

    columns: int | None
    strips: bool
    scale: int | None
    colours: Array | None
    keeps_rgb: bool  # three channels are not to be given `colours`
    captions: Sequence[str]
    titles: Sequence[str]


class _Border(NamedTuple):
    level: int
    alpha: int


def arrange(batches: list[list[Array]], style: Style, warn: Callable[[str], None]) -> Array:
    """One `t h w c` canvas. Each sample has a cell, with a panel from each batch."""
    samples = [
        [_views(sample, style.colours, style.keeps_rgb) for sample in cell]
        for cell in zip(*batches, strict=True)
    ]
    views = [view for cell in samples for panel in cell for view in panel]
    channels = max(view.shape[1] for view in views)
    tiler = _Tiler(channels, _border(views))
    columns = style.columns or (1 if style.strips else _columns(len(samples), len(batches)))
    columns = min(columns, len(samples))

    def panels(scale: int) -> list[list[Array]]:
        return [[tiler.panel(panel, scale, style.strips) for panel in cell] for cell in samples]

    cells = panels(style.scale or 1)
    # Where a sample is several tiles, samples stand further apart than the tiles of one.
    outer = tiler._replace(gap=GAP if len(views) == len(samples) * len(batches) else 4 * GAP)
    across = 1 if style.strips else len(batches)
    if not (style.captions or style.titles):
        tiles = [tiler.tile(cell, across) for cell in cells]
        return outer.tile(tiles, columns).transpose(0, 2, 3, 1)

    texts = [*style.captions, *style.titles]
    if lacking := complaint(texts):
        warn(lacking)
    # A wide picture is shrunk to fit the page, so its letters must grow with it.
    widest = max(_width(cell, across) for cell in cells)
    panel_width = max(view.shape[3] for view in views) * (style.scale or 1)
    letters = Lettering(texts, max(SMALLEST, widest * columns // 96, panel_width // 40))
    for_titles = [letters.width_needed(title) for title in style.titles]
    for_captions = [letters.width_needed(caption) for caption in style.captions]
    if style.scale is None:
        scale = min(_scale_needed(cells, across, for_titles, for_captions), _most_scale(views))
        cells = panels(scale) if scale > 1 else cells
    if style.titles:
        for place, cell in enumerate(cells):
            cell[:] = map(tiler.widened, cell, for_titles)
            if style.strips or place < columns:
                cell[:] = tiler.lettered(cell, style.titles, letters, above=True)
    tiles = [tiler.tile(cell, across) for cell in cells]
    if style.captions:
        tiles = [tiler.widened(tile, max(for_captions)) for tile in tiles]
        for start in range(0, len(tiles), columns):
            row = slice(start, start + columns)
            tiles[row] = tiler.lettered(tiles[row], style.captions[row], letters, above=False)
    return outer.tile(tiles, columns).transpose(0, 2, 3, 1)


def _columns(cells: int, panels: int) -> int:
    """For the squarest grid with no hole, unless that is too long. Each cell is `panels` wide.

    >>> [_columns(cells, 1) for cells in (4, 7, 8, 12, 17)], _columns(8, 2)
    ([2, 7, 4, 4, 5], 2)
    """

    def oblong(columns: int) -> float:
        wide = columns * panels
        high = cells // columns
        return max(wide / high, high / wide)

    best = min((n for n in range(cells, 0, -1) if cells % n == 0), key=oblong)
    return best if oblong(best) <= _MOST_OBLONG else math.ceil(math.sqrt(cells / panels))


def _views(sample: Array, colours: Array | None, keeps_rgb: bool) -> list[Array]:
    """The sample itself, or each of its channels in colour."""
    if colours is None or (keeps_rgb and sample.shape[1] == 3):
        return [sample]
    return [colours[channel].transpose(0, 3, 1, 2) for channel in sample.swapaxes(0, 1)]


def _border(views: Sequence[Array]) -> _Border:
    """Black if it shows beside every sample, and otherwise a level that does."""
    hidden = np.zeros(len(_BORDER_LEVELS), int)
    levels = np.array(_BORDER_LEVELS, np.int16)[:, None, None, None]
    for view in views:
        some = view[:: math.ceil(len(view) / 16), :3]
        for edge in (some[:, :, 0], some[:, :, -1], some[..., 0], some[..., -1]):
            is_close = (np.abs(edge - levels) < _LEAST_CONTRAST).all(2)
            hidden += is_close.mean(2).max(1) > 0.5
    # Where samples have transparency the page shows between them, if both black and white would.
    shows_page = not (hidden[0] or hidden[_BORDER_LEVELS.index(255)])
    return _Border(_BORDER_LEVELS[hidden.argmin()], 0 if shows_page else 255)


def _width(cell: Sequence[Array], across: int) -> int:
    widths = [int(panel.shape[3]) for panel in cell]
    return max(widths) if across == 1 else sum(widths) + GAP * (across - 1)


def _scale_needed(
    cells: list[list[Array]], across: int, for_titles: list[int], for_captions: list[int]
) -> int:
    ratios = [need / _width(cell, across) for need, cell in zip(for_captions, cells, strict=False)]
    ratios += [need / panel.shape[3] for need, panel in zip(for_titles, cells[0], strict=False)]
    return math.ceil(max(ratios))


def _most_scale(views: Sequence[Array]) -> int:
    longest = max(max(view.shape[2:]) for view in views)
    room = math.isqrt(_MOST_BYTES // sum(view.size for view in views))
    return max(min(_LONGEST_SIDE // int(longest), room), 1)


class _Tiler(NamedTuple):
    """Joins pictures, on one background and with one number of channels."""

    channels: int
    border: _Border
    gap: int = GAP

    def panel(self, views: list[Array], scale: int, is_strip: bool) -> Array:
        if scale > 1:
            views = [view.repeat(scale, 3).repeat(scale, 2) for view in views]
        panel = self.tile(views, _columns(len(views), 1))
        return self.tile([frame[None] for frame in panel], len(panel)) if is_strip else panel

    def tile(self, panels: Sequence[Array], columns: int) -> Array:
        """Panels at their own size, with gaps between and none around. Short clips hold still."""
        if len(panels) == 1 and panels[0].shape[1] == self.channels:
            return panels[0]
        rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
        gap = self.gap
        heights = [max(panel.shape[2] for panel in row) + gap for row in rows]
        widths = [max(panel.shape[3] for panel in panels[c::columns]) + gap for c in range(columns)]
        canvas = self._blank(max(map(len, panels)), sum(heights) - gap, sum(widths) - gap)
        top = 0
        for row, height in zip(rows, heights, strict=True):
            left = 0
            for panel, width in zip(row, widths, strict=False):
                length, own_channels, h, w = panel.shape
                place = canvas[:, :, top : top + h, left : left + w]
                for channel in range(self.channels):
                    opaque = channel == 3 and own_channels < 4
                    place[:length, channel] = 255 if opaque else panel[:, channel % own_channels]
                place[length:] = place[length - 1]
                left += width
            top += height
        return canvas

    def widened(self, picture: Array, width: int) -> Array:
        frames, _, height, own_width = picture.shape
        if own_width >= width:
            return picture
        canvas = self._blank(frames, height, width)
        canvas[..., :own_width] = picture
        return canvas

    def lettered(
        self, pictures: Sequence[Array], texts: Sequence[str], letters: Lettering, *, above: bool
    ) -> list[Array]:
        joined = []
        bands = letters.bands(texts, [picture.shape[3] for picture in pictures])
        for picture, band in zip(pictures, bands, strict=True):
            text = np.broadcast_to(band, (len(picture), self.channels, *band.shape)).copy()
            text[:, 3:] = 255
            joined.append(np.concatenate([text, picture] if above else [picture, text], axis=2))
        return joined

    def _blank(self, frames: int, height: int, width: int) -> Array:
        # Channels last in memory, as the encoders want them.
        canvas = np.full((frames, height, width, self.channels), self.border.level, np.uint8)
        canvas[..., 3:] = self.border.alpha
        return canvas.transpose(0, 3, 1, 2)
