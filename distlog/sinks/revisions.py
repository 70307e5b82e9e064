"""What the charting sinks share: records come again, or lack ranks, at steps that they have had."""

import dataclasses
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from distlog.run.reading.columns import Series
from distlog.run.reading.history import History
from distlog.run.records import Row

# A chart cannot mark a point, so this key says how many ranks the values at its step lack.
MISSING_KEY = "distlog/missing_ranks"
# Older steps are forgotten, so that memory stays bounded.
_MOST_VALUES = 200_000
_MOST_ITEMS = 20_000
_LONGEST_WAIT = 300.0


class Marks:
    """Works out the value of `MISSING_KEY` at each step."""

    def __init__(self) -> None:
        # For each step that has a mark, how many ranks each key lacks.
        self._lacking: OrderedDict[int, dict[str, int]] = OrderedDict()

    def of(self, row: Row) -> int | None:
        """None where the row's step never had a mark, and 0 where the row takes it back."""
        if not row.missing and row.step not in self._lacking:
            return None
        by_key = self._lacking.setdefault(row.step, {})
        by_key.update(dict.fromkeys(row.values, len(row.missing)))
        most = max(by_key.values(), default=0)
        if not most:
            del self._lacking[row.step]
        while len(self._lacking) * len(by_key) > _MOST_VALUES:
            self._lacking.popitem(last=False)
        return most


class SettledRows:
    """For a service that cannot take a point back: a row that lacks ranks waits for its correction.

    If none comes in five minutes, or by the end, the row goes out with its mark.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._marks = Marks()
        # By step, the rows that wait and since when. Each keeps the keys that have not come again.
        self._waiting: OrderedDict[int, tuple[float, list[Row]]] = OrderedDict()
        self._count = 0  # of the values that wait

    def add(self, row: Row) -> list[Row]:
        """The rows to send now."""
        if row.step in self._waiting:
            _, rows = self._waiting[row.step]
            self._count -= _size(rows)
            rows[:] = [rest for old in rows if (rest := _without(old, row.values)).values]
            self._count += _size(rows)
        if row.missing:
            _, rows = self._waiting.setdefault(row.step, (self._clock(), []))
            rows.append(row)
            self._count += len(row.values)
        ready = []
        while self._is_overdue():
            ready += self._release_oldest()
        return ready if row.missing else [*ready, self._marked(row)]

    def rest(self) -> list[Row]:
        return [row for _ in range(len(self._waiting)) for row in self._release_oldest()]

    def _is_overdue(self) -> bool:
        for since, _ in self._waiting.values():
            return self._count > _MOST_VALUES or self._clock() > since + _LONGEST_WAIT
        return False

    def _release_oldest(self) -> list[Row]:
        _, (_, rows) = self._waiting.popitem(last=False)
        self._count -= _size(rows)
        return [self._marked(row) for row in rows]

    def _marked(self, row: Row) -> Row:
        if (mark := self._marks.of(row)) is None:
            return row
        return dataclasses.replace(row, values={**row.values, MISSING_KEY: mark})


class Ordinals:
    """Numbers the items of one key at one step, from 1, for a service that has room for one."""

    def __init__(self) -> None:
        self._counts: OrderedDict[tuple[str, int], int] = OrderedDict()

    def next(self, key: str, step: int) -> int:
        count = self._counts[key, step] = self._counts.pop((key, step), 0) + 1
        if len(self._counts) > _MOST_ITEMS:
            self._counts.popitem(last=False)
        return count


def missing_ranks(history: History, series: Iterable[Series]) -> Series:
    """The values of `MISSING_KEY` for these series of a run."""
    lines = {line for one in series for line in one.lines[one.lacking].tolist()}
    sizes = {line: len(history.missing(line)) for line in lines}
    by_step = {
        history.heads.steps.item(line): line for line in sorted(lines, key=sizes.__getitem__)
    }
    worst = np.array([by_step[step] for step in sorted(by_step)], np.int64)
    values = np.array([sizes[line] for line in worst.tolist()], np.int64)
    return Series(history.heads.steps[worst], values, worst, np.ones(len(worst), bool))


def _size(rows: list[Row]) -> int:
    return sum(len(row.values) for row in rows)


def _without(row: Row, keys: Mapping[str, float]) -> Row:
    values = {key: value for key, value in row.values.items() if key not in keys}
    return dataclasses.replace(row, values=values)
