"""Finding an installed font for each character."""

import functools
import importlib.util
import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import ImageFont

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


@functools.lru_cache(64)
def load(path: str | None, size: int) -> ImageFont.FreeTypeFont:
    """None is Pillow's own font, which has little more than ASCII."""
    if path is None:
        return ImageFont.load_default(size)  # type: ignore[return-value]
    return ImageFont.truetype(path, size)


def runs(text: str) -> Iterator[tuple[str | None, str]]:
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
        font = load(path, _PROBE_SIZE)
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
