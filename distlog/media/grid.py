"""Laying samples out on one canvas."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from distlog.media.draft import Array

GAP = 2
_LINE_HEIGHT, _MOST_LINES = 13, 4


def arrange(
    cells: list[list[Array]], columns: int | None, captions: Sequence[str], *, strips: bool
) -> Array:
    """One `t h w c` canvas, from each sample's `t c h w` panels.

    A sample's panels stand side by side. With `strips`, time runs along each panel instead, so
    the panels stand above one another.
    """
    channels = max(panel.shape[1] for cell in cells for panel in cell)
    if strips:
        cells = [[_tile([f[None] for f in p], len(p), channels) for p in cell] for cell in cells]
        columns = columns or 1
    tiles = [_tile(cell, 1 if strips else len(cell), channels) for cell in cells]
    if captions:
        tiles = [_captioned(tile, text) for tile, text in zip(tiles, captions, strict=True)]
    columns = columns or math.ceil(math.sqrt(len(tiles) / len(cells[0])))
    return _tile(tiles, min(columns, len(tiles)), channels).transpose(0, 2, 3, 1)


def _tile(panels: list[Array], columns: int, channels: int) -> Array:
    """Panels at their own size, with gaps between them and none around. Short clips hold still."""
    if len(panels) == 1 and panels[0].shape[1] == channels:
        return panels[0]
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(panel.shape[2] for panel in row) + GAP for row in rows]
    widths = [max(panel.shape[3] for panel in panels[c::columns]) + GAP for c in range(columns)]
    frames = max(len(panel) for panel in panels)
    # Channels last in memory, as the encoders want them.
    canvas = np.zeros((frames, sum(heights) - GAP, sum(widths) - GAP, channels), np.uint8)
    canvas = canvas.transpose(0, 3, 1, 2)
    top = 0
    for row, height in zip(rows, heights, strict=True):
        left = 0
        for panel, width in zip(row, widths, strict=False):
            length, own_channels, h, w = panel.shape
            place = canvas[:, :, top : top + h, left : left + w]
            for channel in range(channels):
                opaque = channel == 3 and own_channels < 4
                place[:length, channel] = 255 if opaque else panel[:, channel % own_channels]
            place[length:] = place[length - 1]
            left += width
        top += height
    return canvas


def _captioned(tile: Array, caption: str) -> Array:
    frames, channels, _, width = tile.shape
    font = ImageFont.load_default(11)
    lines = [""]
    for word in caption[:1000].split():
        longer = f"{lines[-1]} {word}".strip()
        if lines[-1] and font.getlength(longer) > width - 2:
            lines.append(word)
        else:
            lines[-1] = longer
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = ["..."]
    band = Image.new("L", (width, _LINE_HEIGHT * len(lines) + 2))
    for place, line in enumerate(lines):
        ImageDraw.Draw(band).text((1, place * _LINE_HEIGHT), line, fill=255, font=font)
    text = np.broadcast_to(np.asarray(band), (frames, channels, band.height, width)).copy()
    text[:, 3:] = 255
    return np.concatenate([tile, text], axis=2)
