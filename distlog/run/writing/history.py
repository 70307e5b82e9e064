"""What a new attempt needs from earlier ones. Only the end of metrics.jsonl is read."""

import contextlib
import heapq
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from distlog.run import codec, manifest
from distlog.run.keys import PEAK_MEMORY, STEP_TIME, TOTALS
from distlog.run.records import Row, count_of

_SIGNS_OF_STEPS = {STEP_TIME, PEAK_MEMORY, *TOTALS}
# A row can be corrected after later ones were written, but by no more than this many values.
_MOST_OUT_OF_ORDER = 300_000


class Earlier(NamedTuple):
    """The last whole window that a resume leaves visible: its step, and its totals by unit."""

    has_attempts: bool = False
    has_rows: bool = False
    step: int = 0
    totals: Mapping[str, float] = {}
    last_amounts: Mapping[str, float] = {}
    last_steps: int = 1


def last_rows(directory: Path) -> list[Row]:
    return list(itertools.islice(_newest_first(directory), 100))


def before(directory: Path, start_step: int, attempt: int) -> Earlier:
    """What attempts before this one left up to `start_step`."""
    found: list[Row] = []
    with contextlib.suppress(FileNotFoundError):
        starts = {one["attempt"]: one["start_step"] for one in manifest.load(directory)["attempts"]}
        found = _last_two(_visible(directory, starts, start_step, attempt), start_step)
    last, previous, *_ = *found, Row(0, {}), Row(0, {})
    totals, before_it = _totals(last), _totals(previous)
    if not before_it.keys() >= totals.keys():
        previous, before_it = Row(0, {}), dict.fromkeys(totals, 0)
    amounts = {unit: total - before_it[unit] for unit, total in totals.items()}
    steps = max(last.step - previous.step, 1)
    return Earlier(attempt > 0, bool(found), last.step, totals, amounts, steps)


def _totals(row: Row) -> dict[str, float]:
    return {key.removeprefix("total/"): row.values[key] for key in TOTALS if key in row.values}


def _last_two(rows: Iterator[Row], start_step: int) -> list[Row]:
    """The rows of the highest steps. One at `start_step` is enough, since nothing is missing."""
    by_step: dict[int, Row] = {}
    values = 0
    for row in rows:
        if row.step == start_step:
            return [row]
        by_step.setdefault(row.step, row)
        values += len(row.values)
        if values > _MOST_OUT_OF_ORDER and len(by_step) > 1:
            break
    return [by_step[step] for step in heapq.nlargest(2, by_step)]


def _visible(directory: Path, starts: dict[int, int], limit: float, attempt: int) -> Iterator[Row]:
    """Training rows, from the last line back, so a corrected row's later line comes first."""
    trained_from = math.inf
    for row in _newest_first(directory):
        if row.attempt < attempt:
            attempt, limit, trained_from = row.attempt, min(limit, trained_from), math.inf
        start = starts.get(row.attempt, 0)
        if row.phase is None and row.attempt == attempt and count_of(row) > start:
            trained_from = start
            if row.step <= limit and not row.missing and not _SIGNS_OF_STEPS.isdisjoint(row.values):
                yield row


def _newest_first(directory: Path) -> Iterator[Row]:
    with (directory / "metrics.jsonl").open("rb") as file:
        end, rest = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(end - 2**18, 0))
            lines = (file.read(end - start) + rest).splitlines()
            end, rest = start, lines.pop(0) if start and lines else b""
            for line in reversed(lines):
                try:
                    row = codec.parse_row(codec.parse_line(line))
                except codec.MALFORMED:
                    continue
                yield row
