"""The console's look on a terminal.

Other ranks and the script print to the same terminal without telling anyone. So the only thing
redrawn is one line, and the cursor rests on an empty line above it: a stray print lands there
and scrolls away like any other line, where a live display would erase it.
"""

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from distlog.job.notice import emit
from distlog.job.threads import start_thread
from distlog.run.records import Progress, Row, RunInfo
from distlog.sinks.formatting import clock, is_timing, number, one_line, seconds

_REDRAW_EVERY = 0.5
_ROWS_EVERY = 2.0
_CELL = 23
_STYLES = {"warning": "yellow", "error": "red", "critical": "bold red"}
_ERASE_BELOW, _CURSOR_UP = "\x1b[J", "\x1b[A\r"


class Terminal:
    """The sink's thread prints and a thread of its own redraws; `_lock` keeps them apart."""

    def __init__(self, stream: TextIO, info: RunInfo) -> None:
        self._stream = stream
        self._info = info
        self._rich = Console(file=stream, force_terminal=True, force_jupyter=False)
        self._unicode = not self._rich.options.ascii_only
        self._lock = threading.RLock()
        self._waiting: tuple[Row, str] | None = None
        self._row_shown = -math.inf
        self._opened = time.monotonic()
        self._closing = threading.Event()
        self._thread = start_thread("bar", self._redraw)

    def show_row(self, row: Row, note: str) -> None:
        """Training rows that come faster than anyone reads give way to the latest."""
        with self._lock:
            if row.phase is None:
                self._waiting = row, note
                self._draw(self._due_row())
            else:
                self._draw(self._due_row(force=True) + table(row, self._rich.width, note))

    def show_text(self, text: str, level: str) -> None:
        with self._lock:
            self._draw([Text(text, _STYLES.get(level, ""))])

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._draw(self._due_row(force=True))

    def _redraw(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # the sink's own thread reports these
            while not self._closing.wait(_REDRAW_EVERY):
                with self._lock:
                    self._draw(self._due_row())

    def _due_row(self, *, force: bool = False) -> list[Text]:
        if self._waiting is None or not (force or time.monotonic() > self._row_shown + _ROWS_EVERY):
            return []
        (row, note), self._waiting, self._row_shown = self._waiting, None, time.monotonic()
        return table(row, self._rich.width, note)

    def _draw(self, lines: list[Text]) -> None:
        closing = self._closing.is_set()
        status = self._status(self._info.progress(), closing)
        with self._rich.capture() as drawn:
            for line in (*lines, Text(), status):
                self._rich.print(line, soft_wrap=True)
        text = drawn.get() if closing else drawn.get().removesuffix("\n") + _CURSOR_UP
        emit(self._stream, _ERASE_BELOW + text)

    def _status(self, progress: Progress, closing: bool) -> Text:
        total, left = self._info.total_steps, progress.seconds_left
        parts = [f"{progress.step:,}/{total:,}" if total else f"step {progress.step:,}"]
        if progress.phase:
            parts.append(one_line(progress.phase))
        if closing or left is None:
            parts.append(f"{clock(time.monotonic() - self._opened)} elapsed")
        else:
            parts += [f"{clock(left)} left", f"ends {_finish_time(left)}"]
        status = Text("  ".join(parts))
        room = min(self._rich.width - status.cell_len - 7, 40)
        if total and room >= 5:
            share = min(progress.step / total, 1)
            done, (full, empty) = int(room * share), "━─" if self._unicode else "#-"
            bar = (full * done, "cyan"), (empty * (room - done), "dim"), f" {int(share * 100):3}% "
            status = Text.assemble(*bar, status)
        status.truncate(self._rich.width - 1)  # a wrapped line would throw the cursor off
        return status


def _finish_time(seconds_left: float) -> str:
    end = time.localtime(time.time() + min(seconds_left, 1e10))
    day = "" if end[:3] == time.localtime()[:3] else "%b %d "
    return time.strftime(f"{day}%H:%M %Z", end)


def table(row: Row, width: int, note: str = "") -> list[Text]:
    """A heading, then each prefix's values in columns, then the note."""
    prefix = f"{row.phase}/" if row.phase else ""
    groups: dict[str, list[tuple[str, str]]] = {}
    for key, shown in _readable(row.values).items():
        group, _, name = one_line(key.removeprefix(prefix)).rpartition("/")
        groups.setdefault(group, []).append((name, shown))
    heading = f"{one_line(row.phase)} at step" if row.phase else "step"
    lines = [Text(f"{heading} {row.step:,}", "bold magenta" if row.phase else "bold")]
    margin = 11
    for group in sorted(groups, key=bool):
        line = Text(f" {group}", "cyan")
        if line.cell_len > margin:
            lines.append(line)
            line = Text()
        line.pad_right(margin - line.cell_len)
        for name, shown in groups[group]:
            size = -(-(cell_len(name) + len(shown) + 3) // _CELL) * _CELL
            if line.cell_len > margin and line.cell_len + size > width:
                lines.append(line)
                line = Text(" " * margin)
            gap = " " * (size - 2 - cell_len(name) - len(shown))
            line.append(f"  {name}{gap}", "default dim").append(shown, "default")
        lines.append(line)
    return lines + [Text(f" {note}", "dim")] * bool(note)


def _readable(values: Mapping[str, float]) -> dict[str, str]:
    """Times get units. The worst rank of a time or a system key shows only where it stands out."""
    shown = {}
    for key, value in values.items():
        base = key[: -len("_max")]
        is_worst = key.endswith(("_max", "_min")) and f"{key}_rank" in values and base in values
        text = seconds(value) if is_timing(key) else number(value)
        if key.endswith(("_max_rank", "_min_rank")):
            if key[: -len("_max_rank")] not in values:
                shown[key] = text
        elif not (is_worst and (is_timing(key) or "/system/" in f"/{key}")):
            shown[key] = text
        elif abs(value - values[base]) > (0.25 if is_timing(key) else 0.1) * values[base]:
            shown[f"{base} rank {values[f'{key}_rank']}"] = text
    return shown
