"""Tables, sparklines and key patterns for the terminal."""

import fnmatch
import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from rich.cells import cell_len

from distlog.run.reading.columns import Floats
from distlog.sinks.formatting import one_line

_SPARK_WIDTH = 20


def matching(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [k for k in keys if any(k == p or fnmatch.fnmatchcase(k, p) for p in patterns)]


def screen_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def padded(text: str, width: int, *, right: bool = False) -> str:
    space = " " * (width - cell_len(text))
    return space + text if right else text + space


def shortened(text: str, most: int) -> str:
    """On one line. The middle goes, since paths and names tend to differ at their ends."""
    text = one_line(text)
    return text if len(text) <= most else f"{text[: most // 2 - 3]}...{text[-(most // 2) :]}"


def table(header: tuple[str, ...], lines: Sequence[tuple[str, ...]]) -> Iterator[str]:
    """Each line is a name, numbers, and a last cell that is dropped where it does not fit."""
    if not lines:
        return
    named = [(one_line(key), *rest) for key, *rest in (header, *lines)]
    width, columns = min(max(20, *(cell_len(line[0]) for line in named)), 48), screen_width()
    yield ""
    for key, *numbers, spark in named:
        line = padded(key, width) + "".join(f" {n:>10}" for n in numbers)
        yield (f"{line}  {spark}" if cell_len(line) + 2 + len(spark) <= columns else line).rstrip()


def sparkline(values: Floats) -> str:
    """Means of equal stretches of `values`, with `!` where one is not finite."""
    glyphs = "▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else "_.-:=+*#"
    count = min(len(values), _SPARK_WIDTH)
    edges = len(values) * np.arange(count + 1) // count
    sizes = np.diff(edges)
    with np.errstate(invalid="ignore"):  # halved, so that the widest range does not overflow
        means = np.add.reduceat(values / np.repeat(2 * sizes, sizes), edges[:-1]).tolist()
    finite = [mean for mean in means if math.isfinite(mean)]
    low, high = min(finite, default=0), max(finite, default=0)
    span = high - low if high - low > 1e-12 * abs(high) else math.inf
    return "".join(glyphs[round((m - low) / span * 7)] if math.isfinite(m) else "!" for m in means)
