"""The console sink."""

import os
import sys
import time
from typing import TYPE_CHECKING, TextIO

from distlog.job.notice import emit
from distlog.run.records import Alert, Message, Record, Row, RunInfo, Table, Text
from distlog.sinks.formatting import cell, clock, number, one_line, printable

if TYPE_CHECKING:
    from distlog.sinks.terminal import Terminal

_MOST_TEXT = 2_000
_MOST_TABLE_ROWS, _MOST_TABLE_COLUMNS, _WIDEST_CELL = 3, 6, 24


class Console:
    """Prints to `stream`, by default stdout.

    A terminal gets a live progress bar and metrics grouped by prefix. Anything else gets plain
    timestamped lines, one for each row. The root logger is left alone.
    """

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream
        self._info: RunInfo | None = None
        self._terminal: Terminal | None = None
        self._previewed: set[tuple[float, str]] = set()

    @property
    def _target(self) -> TextIO:
        return self._stream or sys.stdout

    def open(self, info: RunInfo) -> None:
        self._info = info
        isatty = getattr(self._target, "isatty", None)
        if isatty and isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            from distlog.sinks.terminal import Terminal

            self._terminal = Terminal(self._target, info)

    def write(self, record: Record) -> None:
        if isinstance(record, Row):
            if self._terminal:
                self._terminal.show_row(record)
            else:
                self._print(record.time, self._row_line(record), "info")
        elif isinstance(record, Message):
            if (record.time, record.text) not in self._previewed:
                mark = "" if record.level == "info" else f"{record.level.upper()} "
                mark += f"[rank {record.rank}] " if mark else ""
                self._print(record.time, mark + record.text, record.level)
        elif isinstance(record, Alert):
            # Python prints a crash's traceback itself.
            text = record.message.partition("\n")[0] if record.kind == "crash" else record.message
            self._print(record.time, f"ALERT {record.kind}: {text}", "error")
        elif isinstance(record, Text):
            cut = record.text[:_MOST_TEXT] + (" [...]" if len(record.text) > _MOST_TEXT else "")
            self._print(record.time, f"step {record.step} {record.key}: {cut}", "info")
        elif isinstance(record, Table):
            self._print(record.time, _short_table(record), "info")

    def close(self) -> None:
        terminal, self._terminal = self._terminal, None
        if terminal:
            terminal.close()

    def _preview(self, message: Message) -> None:
        """Show a message before the Logger has started, and not again afterwards."""
        self.write(message)
        self._previewed.add((message.time, message.text))

    def _row_line(self, row: Row) -> str:
        assert self._info is not None
        head = f"step {row.step}"
        if self._info.total_steps:
            head += f"/{self._info.total_steps}"
            if (left := self._info.progress().seconds_left) is not None:
                head += f" eta {clock(left)}"
        pairs = (f"{one_line(k)}={number(v).replace(',', '')}" for k, v in row.values.items())
        return f"{head} | {' '.join(pairs)}"

    def _print(self, when: float, text: str, level: str) -> None:
        if self._terminal:
            self._terminal.show_text(printable(text), level)
            return
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
        emit(self._target, f"{stamp} {printable(text)}\n")


def _short_table(table: Table) -> str:
    """The table's size, and its top left corner."""
    height = len(next(iter(table.columns.values()), ()))
    columns = []
    for name, cells in list(table.columns.items())[:_MOST_TABLE_COLUMNS]:
        texts = [_short_cell(value) for value in (name, *cells[:_MOST_TABLE_ROWS])]
        columns.append([text.ljust(max(map(len, texts))) for text in texts])
    size = f"a table of {height:,} row(s) and {len(table.columns):,} column(s)"
    lines = ("  " + "  ".join(texts).rstrip() for texts in zip(*columns, strict=True))
    return "\n".join([f"step {table.step} {one_line(table.key)}: {size}", *lines])


def _short_cell(value: str | float | None) -> str:
    text = number(value) if isinstance(value, float) else one_line(cell(value)[: _WIDEST_CELL + 1])
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."
