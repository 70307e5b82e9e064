"""Reading a run directory, live or ended."""

import codecs
import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from distlog.run import codec, lock, manifest
from distlog.run.records import Alert, Histogram, Media, Row, Table, Text

T = TypeVar("T")


class Run:
    """A snapshot of a run directory, as `read` returns it.

    Attributes:
        rows: One `Row` per step and phase, in step order.
        events: Every `Media`, `Text` and `Histogram`, in step order.
        alerts: Every attempt's alerts, in the order they were raised.
        keys: The keys of rows and events, sorted.
        config: The latest configuration, with secrets masked.
        attempts: run.json's entry for each attempt.
        status: "running", "finished", "crashed", "interrupted", "terminated" or "killed".
        skipped: How many whole lines could not be read.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).expanduser()
        manifest.load(self.directory)  # before reading files that may be something else's
        was_held = lock.is_held(self.directory)
        self.skipped = 0
        rows = self._lines("metrics.jsonl", codec.parse_row)
        events = self._lines("events.jsonl", self._parse_event)
        # Read last, so that on a live run it knows the attempt of every line above.
        described = manifest.load(self.directory)
        self.id: str = described["id"]
        self.name: str = described["name"]
        self.config: dict[str, Any] = described["config"]
        self.attempts: list[dict[str, Any]] = described["attempts"]
        self.status: str = self.attempts[-1]["status"]
        if self.status == "running" and not was_held and not lock.is_held(self.directory):
            self.status = "killed"

        limit = _visibility(self.attempts, rows)
        rows = [row for row in rows if row.step <= limit(row.attempt)]
        self.rows: list[Row] = _one_per_step_and_phase(rows)
        self.alerts: list[Alert] = [event for _, event in events if isinstance(event, Alert)]
        self.events: list[Media | Text | Table | Histogram] = sorted(
            (
                event
                for attempt, event in events
                if isinstance(event, Media | Text | Table | Histogram)
                and event.step <= limit(attempt)
            ),
            key=lambda event: event.step,
        )
        self._series: dict[str, dict[int, float]] = {}
        for row in sorted(rows, key=lambda row: row.step):
            for key, value in row.values.items():
                self._series.setdefault(key, {})[row.step] = value
        self.keys: list[str] = sorted({*self._series, *(event.key for event in self.events)})

    def series(self, key: str) -> dict[int, float]:
        """`{step: value}` in step order; empty for a key with no values yet."""
        return dict(self._series.get(key, {}))

    def media(self, key: str) -> dict[int, list[Path]]:
        """`{step: [path, ...]}` in step order; empty for a key with no files yet."""
        files: dict[int, list[Path]] = {}
        for event in self.events:
            if isinstance(event, Media) and event.key == key:
                files.setdefault(event.step, []).append(event.path)
        return files

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r}, {self.status}, {len(self.rows)} rows)"

    def _parse_event(self, fields: dict[str, Any]) -> tuple[int, codec.Event]:
        return codec.typed(fields["attempt"], int), codec.parse_event(fields, self.directory)

    def _lines(self, name: str, parse: Callable[[dict[str, Any]], T]) -> list[T]:
        path = codec.inside(self.directory, name)
        if not path.is_file():
            return []
        with path.open("rb") as file:
            parsed, skipped = _parse_lines(file, parse)
        self.skipped += skipped
        return parsed


def read(directory: str | os.PathLike[str]) -> Run:
    """Read a run directory, whether its job is live, finished or was killed.

    Local; never waits for the device. Raises FileNotFoundError where there is no run, and
    ValueError for one that is foreign, damaged or of a newer format.
    """
    return Run(directory)


def last_rows(directory: Path) -> list[Row]:
    """The rows near the end of metrics.jsonl, without reading the rest."""
    with (directory / "metrics.jsonl").open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for tail in (2**16, 2**24):
            file.seek(max(size - tail, 0))
            if rows := _parse_lines(file, codec.parse_row)[0]:
                break
    return rows


def _parse_lines(
    lines: Iterable[bytes], parse: Callable[[dict[str, Any]], T]
) -> tuple[list[T], int]:
    parsed, skipped = [], 0
    for line in lines:
        try:
            parsed.append(parse(json.loads(line.removeprefix(codecs.BOM_UTF8).decode())))
        except codec.MALFORMED:
            # A last line with no newline is still being written, or was when the job died.
            skipped += line.endswith(b"\n") and bool(line.strip())
    return parsed, skipped


def _visibility(attempts: list[dict[str, Any]], rows: list[Row]) -> Callable[[int], float]:
    """For an attempt's number, the last of its steps that no later attempt has trained again."""
    starts = {attempt["attempt"]: attempt["start_step"] for attempt in attempts}
    trained = {
        row.attempt
        for row in rows
        if row.phase is None and row.step > starts.get(row.attempt, math.inf)
    }
    limits: dict[int, float] = {}

    def limit(attempt: int) -> float:
        if attempt not in limits:
            later = (starts[number] or -1 for number in trained if number > attempt)
            limits[attempt] = min(later, default=math.inf)
        return limits[attempt]

    return limit


def _one_per_step_and_phase(rows: list[Row]) -> list[Row]:
    merged: dict[tuple[int, str | None], Row] = {}
    for row in rows:
        if earlier := merged.get((row.step, row.phase)):
            row = dataclasses.replace(row, values={**earlier.values, **row.values})
        merged[row.step, row.phase] = row
    return sorted(merged.values(), key=lambda row: (row.step, row.phase is not None))
