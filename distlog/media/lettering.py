"""Captions and titles as bands of white text on black, each character in a font that has it."""

import functools
import importlib.util
import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from distlog.media.formats import Array

SMALLEST = 11
_MOST_CHARACTERS = 2000
_FEW_LINES = 4
_MOST_LINES = 24
_WIDEST_NEEDED = 256
_MARGIN = 1
_CUT = "..."

_FOLDERS = (
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "~/.fonts",
    "~/.local/share/fonts",
    "/System/Library/Fonts",
    "/Library/Fonts",
)
_WIDE_COVERAGE = "DejaVuSans.ttf"
_PROBE_SIZE = 16
_NO_CHARACTER = "\U0010ffff"

_useful: dict[str, None] = {}  # the files that had a character, in the order found
_absent: set[str] = set()  # the scripts for which all files were searched in vain


class Lettering:
    """One size and family for all of a picture's texts."""

    def __init__(self, texts: Sequence[str], size: int) -> None:
        self._size = size
        self._line_height = size + size // 5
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
        room = width - 2 * _MARGIN
        lines = [""]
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
        for path, run in [(None, text)] if self._is_ascii else _font_runs(text):
            yield _font(path, self._size), run

    def _length(self, text: str) -> float:
        if text not in self._lengths:
            self._lengths[text] = sum(font.getlength(run) for font, run in self._runs(text))
        return self._lengths[text]

    def _draw(self, draw: ImageDraw.ImageDraw, line: str, top: int) -> None:
        left = float(_MARGIN)
        baseline = top + _font(None, self._size).getmetrics()[0]
        for font, run in self._runs(line):
            draw.text((left, baseline), run, fill=255, font=font, anchor="ls")
            left += font.getlength(run)


def _words(text: str) -> list[str]:
    return text[:_MOST_CHARACTERS].split() + ([_CUT] if len(text) > _MOST_CHARACTERS else [])


@functools.lru_cache(64)
def _font(path: str | None, size: int) -> ImageFont.FreeTypeFont:
    """None is Pillow's own font, which has little more than ASCII."""
    if path is None:
        return ImageFont.load_default(size)  # type: ignore[return-value]
    return ImageFont.truetype(path, size)


def _font_runs(text: str) -> Iterator[tuple[str | None, str]]:
    """The text in stretches, each with the file of a font that has its characters if any does."""
    chosen: list[str | None] = []
    for character in text:
        before = chosen[-1] if chosen else None
        # A space stays in its stretch, so that words written right to left keep their order.
        chosen.append(before if character == " " else file_with(character) or before)
    for path, pairs in itertools.groupby(zip(chosen, text, strict=True), lambda pair: pair[0]):
        yield path, "".join(character for _, character in pairs)


def complaint(texts: Iterable[str]) -> str | None:
    """What to tell the user, if some character cannot be drawn."""
    characters = dict.fromkeys(c for text in texts for c in text if not can_draw(c))
    if not characters:
        return None
    return (
        f"no installed font has {''.join(characters)[:8]!r}, so boxes are drawn instead; install "
        "one that does, such as Noto"
    )


def can_draw(character: str) -> bool:
    return character.isascii() or not character.isprintable() or bool(file_with(character))


@functools.lru_cache(8192)
def file_with(character: str) -> str | None:
    script = unicodedata.name(character, "").partition(" ")[0]
    likely = [*_installed()[:1], *_useful]
    for path in likely if script in _absent else [*likely, *_installed()]:
        if _has(path, character):
            _useful[path] = None
            return path
    _absent.add(script)
    return None


def _has(path: str, character: str) -> bool:
    """A font draws one and the same box for every character that it lacks."""
    try:
        font = _font(path, _PROBE_SIZE)
        return bytes(font.getmask(character)) != bytes(font.getmask(_NO_CHARACTER))
    except OSError:  # a broken file, or a font of fixed sizes
        return False


@functools.cache
def _installed() -> list[str]:
    """DejaVu Sans, which comes with matplotlib and with most systems, then the plainest names."""
    folders = [Path(os.path.expanduser(folder)) for folder in _FOLDERS]
    matplotlib = importlib.util.find_spec("matplotlib")
    found = [file for folder in folders for file in folder.rglob("*.[ot]t[fc]")]
    if matplotlib and matplotlib.origin:
        found += Path(matplotlib.origin).parent.glob(f"mpl-data/fonts/ttf/{_WIDE_COVERAGE}")

    def order(file: Path) -> tuple[bool, bool, int, Path]:
        plain = file.stem.replace("-Regular", "")
        return file.name != _WIDE_COVERAGE, "Sans" not in plain, len(plain), file

    # A "last resort" font has a different box for each script, and so would seem to have them all.
    return [str(file) for file in sorted(found, key=order) if "LastResort" not in file.name]
