"""The console's look on a terminal.

Other ranks and the script print to the same terminal without telling anyone. So the only thing
redrawn is one line, and the cursor rests on an empty line above it: a stray print lands there
and scrolls away like any other line, where a live display would erase it.
"""

import time
from typing import TextIO

from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from distlog.job.notice import emit
from distlog.run.keys import is_timing
from distlog.run.records import Row, RunInfo
from distlog.sinks.formatting import clock, number, one_line, seconds
from distlog.sinks.selection import Reading

_STYLES = {"warning": "yellow", "error": "red", "critical": "bold red"}
_ERASE_BELOW = "\x1b[J"
_CURSOR_UP = "\x1b[A\r"


class Terminal:
    seconds_between_rows = 2.0
    seconds_between_refreshes = 0.5

    def __init__(self, stream: TextIO, info: RunInfo) -> None:
        self._stream = stream
        self._info = info
        self._rich = Console(file=stream, force_terminal=True, force_jupyter=False)
        self._opened = time.monotonic()

    def show_row(self, row: Row, shown: Reading) -> None:
        """The step on the left, and beside it the values and the speed, on one line if they fit."""
        prefix = f"{row.phase}/" if row.phase else ""
        cells = []
        for key, value in shown.values.items():
            text = seconds(value) if is_timing(key, row.values) else number(value)
            name = one_line(key.removeprefix(prefix))
            cells.append(Text.assemble((name, "cyan"), " ", (f"{text:8}", "bold"), overflow="fold"))
        note = [Text(f"({shown.left_out}; see Console(keys=))", "dim")] * bool(shown.left_out)
        speed = [Text(words, "dim") for words in shown.speed]
        standouts = [Text(words, "yellow") for words in shown.standouts]
        steps = f"{row.step:,}".rjust(len(f"{self._info.total_steps or 0:,}"))
        heading = Text(f"{one_line(row.phase or 'step'):4} {steps}", "magenta" if row.phase else "")
        heading.pad_right(2)
        room = self._rich.width - heading.cell_len
        groups = [cells, note, speed, standouts]
        if sum(one.cell_len + 2 for group in groups for one in group) <= room:
            groups = [cells + note + speed + standouts]
        grid = Table.grid()
        grid.add_column(no_wrap=True, max_width=self._rich.width // 2)
        grid.add_column(width=max(room, self._rich.width // 2))
        grid.add_row(heading, Group(*(Columns(group, padding=(0, 2)) for group in groups)))
        self._draw(self._rendered(grid, wrap=True))

    def show_text(self, when: float, text: str, level: str) -> None:
        self._draw(self._rendered(Text(text, _STYLES.get(level, ""))))

    def refresh(self) -> None:
        self._draw("")

    def close(self, last_line: str, level: str) -> None:
        emit(self._stream, _ERASE_BELOW + self._rendered(Text(last_line, _STYLES.get(level, ""))))

    def _draw(self, lines: str) -> None:
        status = self._rendered(self._status()).removesuffix("\n")
        emit(self._stream, f"{_ERASE_BELOW}{lines}\n{status}{_CURSOR_UP}")

    def _rendered(self, what: RenderableType, *, wrap: bool = False) -> str:
        with self._rich.capture() as drawn:
            self._rich.print(what, soft_wrap=not wrap)
        return drawn.get()

    def _status(self) -> Text:
        progress = self._info.progress()
        total = self._info.total_steps
        parts = [f"{progress.step:,}/{total:,}" if total else f"step {progress.step:,}"]
        if progress.phase:
            parts.append(one_line(progress.phase))
        if (left := progress.seconds_left) is None:
            parts.append(f"{clock(time.monotonic() - self._opened)} elapsed")
        else:
            parts += [f"{clock(left)} left", f"ends {_finish_time(left)}"]
        status = Text("  ".join(parts))
        room = min(self._rich.width - status.cell_len - 7, 40)
        if total and room >= 5:
            share = min(progress.step / total, 1)
            done = int(room * share)
            full, empty = "#-" if self._rich.options.ascii_only else "━─"
            bar = (full * done, "cyan"), (empty * (room - done), "dim"), f" {int(share * 100):3}% "
            status = Text.assemble(*bar, status)
        status.truncate(self._rich.width - 1)  # a wrapped line would throw the cursor off
        return status


def _finish_time(seconds_left: float) -> str:
    end = time.localtime(time.time() + min(seconds_left, 1e10))
    day = "" if end[:3] == time.localtime()[:3] else "%b %d "
    return time.strftime(f"{day}%H:%M %Z", end)
