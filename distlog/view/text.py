"""Laying text out: tables, sparklines, short names, and fitting a screen. Widths are in cells."""

import io
import math
import re
import shutil
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from distlog.run.reading.columns import Floats

_SPARK_WIDTH = 20
_ENDLESS = 10**6  # the width of a pipe or a file
_FIRST_HELPING = 8  # lines for each part of a screen, before any part gets more


class Paragraph(NamedTuple):
    """A paragraph. On a screen that is too short, those with a low `urgency` are cut first."""

    lines: list[str]
    urgency: int = 0


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def screen_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _ENDLESS


def table(lines: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """The columns at the places in `right` are aligned there. What does not fit is folded."""
    columns = (
        Column(justify="right" if place in right else "left", overflow="fold")
        for place in range(len(lines[0]))
    )
    grid = Table.grid(*columns, padding=(0, 2, 0, 0))
    if width_of(lines) <= screen_width():  # rich is three times as fast with one tall row
        lines = [["\n".join(column) for column in zip(*lines, strict=True)]]
    for line in lines:
        grid.add_row(*map(Text, line))  # as Text, brackets in a key are not markup
    output = io.StringIO()
    Console(file=output, width=screen_width(), height=1, color_system=None).print(grid)
    return [line.rstrip() for line in output.getvalue().split("\n")[:-1]]


def width_of(lines: Sequence[Sequence[str]]) -> int:
    """Of their table, if nothing is folded."""
    return sum(max(map(cell_len, column)) + 2 for column in zip(*lines, strict=True)) - 2


def sparkline(values: Floats) -> str:
    """Means of equal stretches of `values`, with `!` where one is not finite."""
    glyphs = "▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else "_.-:=+*#"
    count = min(len(values), _SPARK_WIDTH)
    if not count:
        return ""
    edges = len(values) * np.arange(count + 1) // count
    sizes = np.diff(edges)
    with np.errstate(invalid="ignore"):  # halved, so that the widest range does not overflow
        means = np.add.reduceat(values / np.repeat(2 * sizes, sizes), edges[:-1]).tolist()
    finite = [mean for mean in means if math.isfinite(mean)]
    low = min(finite, default=0)
    high = max(finite, default=0)
    span = high - low if high - low > 1e-12 * abs(high) else math.inf
    return "".join(glyphs[round((m - low) / span * 7)] if math.isfinite(m) else "!" for m in means)


def joined(parts: Sequence[Paragraph]) -> str:
    return "\n\n".join("\n".join(part.lines) for part in parts if part.lines)


def fitted(parts: Sequence[Paragraph], columns: int, rows: int) -> str:
    """As much as the screen holds without scrolling, with a line left for the cursor."""
    by_urgency = sorted(range(len(parts)), key=lambda place: -parts[place].urgency)
    taken = [0] * len(parts)
    left = rows  # the first part has no blank line before it, which leaves that one
    for most in (_FIRST_HELPING, rows):
        for place in by_urgency:
            size = len(parts[place].lines)
            blank = 0 if taken[place] else 1
            wanted = min(size, most, taken[place] + left - blank)
            if wanted > taken[place] and wanted >= min(size, 3):
                left -= wanted - taken[place] + blank
                taken[place] = wanted
    shown = []
    for part, count in zip(parts, taken, strict=True):
        lines = part.lines[:count]
        if 0 < count < len(part.lines):
            lines[-1] = f"... {len(part.lines) - count + 1:,} more lines"
        shown.append(Paragraph([_cropped(line, columns) for line in lines]))
    return joined(shown)


def _cropped(line: str, columns: int) -> str:
    line = line.expandtabs()
    return line if cell_len(line) <= columns else set_cell_size(line, max(columns - 3, 0)) + "..."


def short_names(names: Sequence[str], most: int = 32) -> list[str]:
    """Names of runs or hosts. Where one is too long, what they all have in common goes first.

    >>> short_names([f"model=vit_large,data=imagenet,lr={lr},seed=0" for lr in (0.1, 0.01)])
    ['…lr=0.1…', '…lr=0.01…']
    >>> short_names([f"gpu-h100-{n}.rack7.cluster.example.org" for n in ("014", "015")], 20)
    ['…014…', '…015…']
    """
    different = list(dict.fromkeys(names))
    if all(cell_len(name) <= most for name in different):
        return list(names)
    short = different
    # Whole settings or folders if that is enough, and otherwise words and numbers.
    for piece in (r"[^,/]+|.", r"[0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?|[^\W\d_]+|."):
        short = _differences([re.findall(piece, name, re.DOTALL) for name in different])
        if all(cell_len(name) <= most for name in short):
            break
    cut = [shortened(name, most) for name in short]
    chosen = next(some for some in (cut, short, different) if len(set(some)) == len(different))
    by_name = dict(zip(different, chosen, strict=True))
    return [by_name[name] for name in names]


def _differences(names: list[list[str]]) -> list[str]:
    """Each name with "…" for the pieces that it shares with all the others."""
    if len(names) < 2:
        return ["".join(pieces) for pieces in names]
    is_aligned = len(set(map(len, names))) == 1
    counts = Counter(piece for pieces in names for piece in set(pieces))
    short = []
    for pieces in names:
        if is_aligned:
            is_own = [len(set(column)) > 1 for column in zip(*names, strict=True)]
        else:
            is_own = [counts[piece] < len(names) for piece in pieces]
        for place in range(1, len(pieces) - 1):  # a separator between two that stay
            is_own[place] |= is_own[place - 1] and is_own[place + 1] and len(pieces[place]) == 1
        marked = (piece if own else "…" for piece, own in zip(pieces, is_own, strict=True))
        short.append(re.sub("…+", "…", "".join(marked)) if any(is_own) else "".join(pieces))
    return short


def shortened(text: str, most: int) -> str:
    """At most this many cells. The middle goes, since paths tend to differ at their ends."""
    if cell_len(text) <= most:
        return text
    keep = most // 2
    while cell_len(cut := f"{text[: keep - 1]}…{text[-keep:]}") > most and keep > 1:
        keep -= 1
    return cut
