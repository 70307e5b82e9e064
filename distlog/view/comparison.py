"""Several runs as one table."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from distlog.run.keys import natural_key
from distlog.run.reading.run import Run, history_of
from distlog.sinks.formatting import number, one_line
from distlog.view.headline import main_keys
from distlog.view.outcome import outcome
from distlog.view.several import differing, flat_config
from distlog.view.text import matching, padded, screen_width, shortened

_DEFAULT_KEYS = 3


def comparison(runs: dict[str, Run], patterns: Sequence[str]) -> Iterator[str]:
    """With no `patterns`, the losses and the first results of phases are shown."""
    histories = [history_of(run) for run in runs.values()]
    endings = [outcome(run) for run in runs.values()]
    configs = [flat_config(run.config) for run in runs.values()]
    every_key = sorted({key for history in histories for key in history.keys}, key=natural_key)
    keys = matching(every_key, patterns) if patterns else main_keys(histories, _DEFAULT_KEYS)
    # Each block is one column, or one key's three. It has two lines of heading.
    blocks = [
        _column(["", "status", *(one_line(ending.attempt.status) for ending in endings)]),
        _column(["", "steps", *(f"{ending.step:,}" for ending in endings)], right=True),
    ]
    for name in differing(configs):
        values = (shortened(config.get(name, "-"), 32) for config in configs)
        title = f"config.{name}" if name in ("run", "status", "steps") else name
        blocks.append(_column(["", one_line(title), *values]))
    for key in keys:
        lines = [("last", "lowest", "highest")]
        for history in histories:
            ends = history.series(key).extremes()[:3] if key in history.keys else None
            lines.append(
                (number(ends[0]), number(ends[1]), number(ends[2])) if ends else ("-",) * 3
            )
        cells = (" ".join(f"{cell:>9}" for cell in line) for line in lines)
        blocks.append(_column([f" {one_line(key)} ".center(29, "-"), *cells], right=True))
    yield from _side_by_side(_column(["", "run", *map(one_line, runs)]), blocks)
    if patterns and not keys:
        yield f"\nno key matches {one_line(' or '.join(patterns))}"
    notes = []
    for (name, run), ending in zip(runs.items(), endings, strict=True):
        if ending.causes or ending.status != run.status:
            notes.append(": ".join([name, ending.status, *(c.line for c in ending.causes[:1])]))
        if run.skipped:
            notes.append(f"{name}: {run.skipped:,} damaged line(s) skipped")
    if notes:
        yield ""
        yield from map(one_line, notes)


def _column(cells: list[str], *, right: bool = False) -> list[str]:
    width = max(map(cell_len, cells))
    return [padded(cell, width, right=right) for cell in cells]


def _side_by_side(names: list[str], blocks: list[list[str]]) -> Iterator[str]:
    """Blocks that do not fit on the screen continue below, beside the names again."""
    pages = [names]
    for block in blocks:
        if pages[-1] is not names and cell_len(f"{pages[-1][0]}  {block[0]}") > screen_width():
            pages.append(names)
        pages[-1] = [f"{left}  {right}" for left, right in zip(pages[-1], block, strict=True)]
    text = "\n\n".join("\n".join(line.rstrip() for line in page).lstrip("\n") for page in pages)
    yield from text.split("\n")
