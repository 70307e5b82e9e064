"""The console sink, and its plain lines for a log file. terminal.py has its look on a terminal."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO, cast

from distlog.job.naming import name_ranks
from distlog.job.notice import emit
from distlog.job.threads import start_thread
from distlog.run.records import Alert, Message, Record, Row, RunInfo, Table, Text
from distlog.sinks.ending import ENDINGS, EndingAlerts, summary
from distlog.sinks.formatting import cell, clock, number, one_line, printable
from distlog.sinks.selection import Reading, reading

if TYPE_CHECKING:
    from distlog.sinks.terminal import Terminal

_MOST_TEXT = 2_000
_MOST_TABLE_ROWS = 3
_MOST_TABLE_COLUMNS = 6
_WIDEST_CELL = 24


class Console:
    """Prints to `stream`, by default stdout.

    A terminal gets a live progress bar, and anything else gets plain timestamped lines. Rows that
    come faster than anyone reads give way to the latest. The root logger is left alone.

    A row shows the caller's keys, then the step time, rates and memory. `keys` is one glob or
    several, such as `["*loss", "time/*"]`, of the keys to print instead.
    """

    shows_alerts = True
    _globs: tuple[str, ...] | None = None

    def __init__(
        self, stream: TextIO | None = None, *, keys: str | Iterable[str] | None = None
    ) -> None:
        if keys is not None:
            is_many = isinstance(keys, Iterable) and not isinstance(keys, str)
            self._globs = tuple(keys) if is_many else (cast(str, keys),)
            if not all(isinstance(glob, str) for glob in self._globs):
                raise TypeError(f"sinks.Console: keys is {keys!r}; pass globs, such as ['*loss']")
        self._stream = stream
        self._previewed: set[tuple[float, str]] = set()

    def preview(self, message: Message) -> None:
        """Show a message before the sink is open, and not again afterwards."""
        _print_line(self._stream, message.time, printable(_message(message)))
        self._previewed.add((message.time, message.text))

    def open(self, info: RunInfo) -> None:
        self._info = info
        self._opened = time.monotonic()
        self._ending = EndingAlerts()
        self._display = _display_for(self._stream, info)
        # The latest row for each set of keys that has not been shown, the oldest first.
        self._waiting: dict[tuple[str, ...], Row] = {}
        self._rows_shown_at = -math.inf
        self._lock = threading.Lock()  # keeps the sink's thread and the ticker apart
        self._closing = threading.Event()
        ranks = f"{info.world_size:,} rank{'s' * (info.world_size > 1)}"
        attempt = f", attempt {info.attempt}" if info.attempt else ""
        self._say(time.time(), f"logging to {info.directory} in a job of {ranks}{attempt}")
        self._ticker = start_thread("console", self._tick)

    def write(self, record: Record) -> None:
        self._ending.note(record)
        with self._lock:
            if isinstance(record, Row):
                keys = tuple(record.values)
                self._waiting.pop(keys, None)
                self._waiting[keys] = record
                self._show_rows_if_due()
            elif isinstance(record, Message):
                if (record.time, record.text) not in self._previewed:
                    self._say(record.time, _message(record), record.level)
            elif isinstance(record, Alert):
                self._show_rows()  # they led up to it
                # Python prints a crash's traceback itself.
                text = summary(record) if record.kind == "crash" else record.message
                level = "warning" if record.kind == "returned" else "error"
                self._say(record.time, f"ALERT {record.kind}: {text}", level)
            elif isinstance(record, Text):
                cut = record.text[:_MOST_TEXT] + " [...]" * (len(record.text) > _MOST_TEXT)
                self._say(record.time, f"step {record.step} {record.key}: {cut}")
            elif isinstance(record, Table):
                self._say(record.time, _short_table(record))

    def close(self) -> None:
        self._closing.set()
        self._ticker.join()
        self._show_rows()
        elapsed = clock(time.monotonic() - self._opened)
        if cause := self._ending.cause:
            text = f"{ENDINGS[cause.kind]} at step {cause.step} after {elapsed}: {summary(cause)}"
        elif step := self._info.progress().step:
            text = f"finished at step {step} after {elapsed}"
        else:  # it logged only points, as an evaluator does
            text = f"finished after {elapsed}"
        self._display.close(printable(text), "error" if cause else "info")

    def _say(self, when: float, text: str, level: str = "info") -> None:
        self._display.show_text(when, printable(text), level)

    def _tick(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # the sink's own thread reports these
            while not self._closing.wait(self._display.seconds_between_refreshes):
                with self._lock:
                    self._show_rows_if_due()
                    self._display.refresh()

    def _show_rows_if_due(self) -> None:
        if time.monotonic() >= self._rows_shown_at + self._display.seconds_between_rows:
            self._show_rows()

    def _show_rows(self) -> None:
        rows = list(self._waiting.values())
        self._waiting.clear()
        for row in rows:
            if any(shown := reading(row, self._globs)):
                self._rows_shown_at = time.monotonic()
                if row.missing:
                    shown.standouts.insert(0, f"without {name_ranks(row.missing)}")
                self._display.show_row(row, shown)


class _LogFile:
    """Has the methods of `Terminal`."""

    seconds_between_rows = 1.0
    seconds_between_refreshes = 3.0  # only for a row that waits while no other comes

    def __init__(self, stream: TextIO | None, info: RunInfo) -> None:
        self._stream = stream
        self._info = info

    def show_row(self, row: Row, shown: Reading) -> None:
        head = f"step {row.step}"
        if self._info.total_steps:
            head += f"/{self._info.total_steps}"
            if (left := self._info.progress().seconds_left) is not None:
                head += f" eta {clock(left)}"
        pairs = [f"{key}={number(value).replace(',', '')}" for key, value in shown.values.items()]
        if shown.left_out:
            pairs.append(f"({shown.left_out}; see Console(keys=))")
        parts = head, one_line(" ".join(pairs)), ", ".join(shown.speed), ", ".join(shown.standouts)
        _print_line(self._stream, row.time, " | ".join(filter(None, parts)))

    def show_text(self, when: float, text: str, level: str) -> None:
        _print_line(self._stream, when, text)

    def refresh(self) -> None:
        pass

    def close(self, last_line: str, level: str) -> None:
        _print_line(self._stream, time.time(), last_line)


def _display_for(stream: TextIO | None, info: RunInfo) -> "Terminal | _LogFile":
    isatty = getattr(stream or sys.stdout, "isatty", None)
    if isatty and isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from distlog.sinks.terminal import Terminal  # importing rich takes a while

        return Terminal(stream or sys.stdout, info)
    return _LogFile(stream, info)


def _print_line(stream: TextIO | None, when: float, text: str) -> None:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
    emit(stream or sys.stdout, f"{stamp} {text}\n")


def _message(message: Message) -> str:
    if message.level == "info":
        return message.text
    return f"{message.level.upper()} [rank {message.rank}] {message.text}"


def _short_table(table: Table) -> str:
    """The table's size, and its top left corner."""
    import rich.console
    import rich.table

    height = len(next(iter(table.columns.values()), ()))
    size = f"a table of {height:,} row(s) and {len(table.columns):,} column(s)"
    corner = [(name, *cells[:_MOST_TABLE_ROWS]) for name, cells in table.columns.items()]
    grid = rich.table.Table.grid(padding=(0, 2))
    for cells in zip(*corner[:_MOST_TABLE_COLUMNS], strict=True):
        grid.add_row(*map(_short_cell, cells))
    plain = rich.console.Console(width=1000, markup=False, emoji=False)
    lines = ["  " + "".join(part.text for part in line) for line in plain.render_lines(grid)]
    return "\n".join(
        [f"step {table.step} {one_line(table.key)}: {size}", *map(str.rstrip, lines)]
    ).rstrip()


def _short_cell(value: str | float | None) -> str:
    text = number(value) if isinstance(value, float) else one_line(cell(value)[: _WIDEST_CELL + 1])
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."
