"""Captions and titles as bands of white text on black."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from distlog.media.encoders import Array, fonts

SMALLEST = 11
_MOST_CHARACTERS, _FEW_LINES, _MOST_LINES = 2000, 4, 24
_WIDEST_NEEDED = 256
_MARGIN = 1
_CUT = "..."


class Lettering:
    """One size and family for all of a picture's texts."""

    def __init__(self, texts: Sequence[str], size: int) -> None:
        self._size, self._line_height = size, size + size // 5
        self._is_ascii = all(text.isascii() for text in texts)
        self._lengths: dict[str, float] = {}

    def width_needed(self, text: str) -> int:
        """To break no word and take few lines, within reason."""
        words = _words(text)
        width = int(max(map(self._length, words), default=0) + 2 * _MARGIN + 0.999)
        while width < _WIDEST_NEEDED and len(self._wrapped(words, width)) > _FEW_LINES:
            width += 4
        return min(width, _WIDEST_NEEDED)

    def bands(self, texts: Sequence[str], widths: Sequence[int]) -> list[Array]:
        """Grey `h w` bands of one height."""
        wrapped = [self._lines(text, width) for text, width in zip(texts, widths, strict=True)]
        height = self._line_height * max(map(len, wrapped)) + 2
        bands = []
        for lines, width in zip(wrapped, widths, strict=True):
            band = Image.new("L", (width, height))
            for place, line in enumerate(lines):
                self._draw(ImageDraw.Draw(band), line, place * self._line_height)
            bands.append(np.asarray(band))
        return bands

    def _lines(self, text: str, width: int) -> list[str]:
        lines = self._wrapped(_words(text), width)
        return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], _CUT]

    def _wrapped(self, words: Sequence[str], width: int) -> list[str]:
        room, lines = width - 2 * _MARGIN, [""]
        for word in words:
            if self._length(longer := f"{lines[-1]} {word}".strip()) <= room:
                lines[-1] = longer
            elif len(lines) > _MOST_LINES:
                break
            else:
                lines += [""] if lines[-1] else []
                for piece in [word] if self._length(word) <= room else word:
                    if lines[-1] and self._length(lines[-1] + piece) > room:
                        lines.append("")
                    lines[-1] += piece
        return lines

    def _runs(self, text: str) -> Iterator[tuple[ImageFont.FreeTypeFont, str]]:
        for path, run in [(None, text)] if self._is_ascii else fonts.runs(text):
            yield fonts.load(path, self._size), run

    def _length(self, text: str) -> float:
        if text not in self._lengths:
            self._lengths[text] = sum(font.getlength(run) for font, run in self._runs(text))
        return self._lengths[text]

    def _draw(self, draw: ImageDraw.ImageDraw, line: str, top: int) -> None:
        left, baseline = float(_MARGIN), top + fonts.load(None, self._size).getmetrics()[0]
        for font, run in self._runs(line):
            draw.text((left, baseline), run, fill=255, font=font, anchor="ls")
            left += font.getlength(run)


def _words(text: str) -> list[str]:
    return text[:_MOST_CHARACTERS].split() + ([_CUT] if len(text) > _MOST_CHARACTERS else [])
