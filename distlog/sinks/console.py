"""The console sink."""

import dataclasses
import functools
import operator
import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO, cast

from distlog.job.notice import emit
from distlog.run.records import Alert, Message, Record, Row, RunInfo, Table, Text
from distlog.sinks.formatting import cell, clock, number, one_line, printable
from distlog.sinks.selection import matching, overview

if TYPE_CHECKING:
    from distlog.sinks.terminal import Terminal

_AUTOMATIC = ("memory/", "rate/", "system/", "time/", "total/")
_MOST_KEYS, _MOST_TEXT = 50, 2_000
_MOST_TABLE_ROWS, _MOST_TABLE_COLUMNS, _WIDEST_CELL = 3, 6, 24


class Console:
    """Prints to `stream`, by default stdout.

    A terminal gets a live progress bar and metrics grouped by prefix. Anything else gets plain
    timestamped lines, one for each row. The root logger is left alone.

    `keys` is one glob or several, such as `["*loss", "lr"]`, of the keys to print from each row.
    By default a row of more than 50 keys leaves out its largest groups, and says so.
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
            self._show_row(record)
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

    def preview(self, message: Message) -> None:
        """Show a message before the Logger has started, and not again afterwards."""
        self.write(message)
        self._previewed.add((message.time, message.text))

    def _show_row(self, row: Row) -> None:
        keys, rest = _choose(tuple(row.values), row.phase, self._globs)
        if not keys and not rest:
            return
        note = f"({rest}; see Console(keys=))" if rest else ""
        if self._terminal:
            shown = {key: row.values[key] for key in keys}
            self._terminal.show_row(dataclasses.replace(row, values=shown), note)
        else:
            self._print_line(row.time, f"{self._row_line(row, keys)} {printable(note)}".rstrip())

    def _row_line(self, row: Row, keys: tuple[str, ...]) -> str:
        assert self._info is not None
        head = f"step {row.step}"
        if self._info.total_steps:
            head += f"/{self._info.total_steps}"
            if (left := self._info.progress().seconds_left) is not None:
                head += f" eta {clock(left)}"
        numbers = " ".join([number(row.values[key]) for key in keys]).replace(",", "").split()
        return f"{head} | {' '.join(map(operator.add, _labels(keys), numbers))}"

    def _print(self, when: float, text: str, level: str) -> None:
        if self._terminal:
            self._terminal.show_text(printable(text), level)
        else:
            self._print_line(when, printable(text))

    def _print_line(self, when: float, text: str) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
        emit(self._target, f"{stamp} {text}\n")


@functools.lru_cache(maxsize=16)  # row after row has the same keys
def _choose(
    keys: tuple[str, ...], phase: str | None, globs: tuple[str, ...] | None
) -> tuple[tuple[str, ...], str]:
    """The caller's keys come first, and of them those without a prefix, as the loss is."""
    prefix = f"{phase}/" if phase else ""
    if globs is None:
        chosen, rest = overview(set(keys), _MOST_KEYS, prefix)
    else:
        chosen, rest = matching(set(keys), globs), ""

    def place(key: str) -> tuple[bool, bool]:
        return key.removeprefix(prefix).startswith(_AUTOMATIC), "/" in key.removeprefix(prefix)

    return tuple(sorted(chosen, key=place)), rest


@functools.lru_cache(maxsize=16)
def _labels(keys: tuple[str, ...]) -> list[str]:
    return [f"{one_line(key)}=" for key in keys]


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
