"""W&B charts one key against another only if they were logged together."""

import bisect
import threading
from array import array
from collections.abc import Callable
from typing import Any

from distlog.job.threads import start_thread
from distlog.run.reading.run import read
from distlog.run.records import Row, RunInfo

TOTALS = ("total/samples", "total/tokens", "total/flops")
_LONGEST_WAIT = 10.0


class _Series:
    def __init__(self) -> None:
        self._steps, self._values = array("q"), array("d")

    def add(self, step: int, value: float) -> None:
        place = bisect.bisect_right(self._steps, step)
        self._steps.insert(place, step)
        self._values.insert(place, value)

    def at(self, step: int) -> float | None:
        place = bisect.bisect_right(self._steps, step)
        return self._values[place - 1] if place else None


class WithTotals:
    """Passes each item to `log` with the totals of the latest training row at or before its step.

    That row waits for every rank, so an item may overtake it. Such an item is held for a moment,
    until a training row reaches its step. `_lock` keeps the timer and the sink's thread apart.
    """

    def __init__(self, info: RunInfo, log: Callable[[int, dict[str, Any]], None]) -> None:
        self._info, self._log = info, log
        self.latest: dict[str, float] = {}
        self._series = {key: _Series() for key in TOTALS}
        self._first_step: int | None = None  # of this attempt's training rows
        self._step = 0
        self._has_read_earlier = info.attempt == 0
        self._held: dict[object, tuple[int, dict[str, Any]]] = {}
        self._lock = threading.RLock()
        self._released = threading.Event()
        self._error: Exception | None = None

    def add_row(self, row: Row) -> None:
        if row.phase is not None:
            self.add(row.step, dict(row.values), (row.step, row.phase))
            return
        with self._lock:
            self._first_step = row.step if self._first_step is None else self._first_step
            self._step = max(self._step, row.step)
            for key in TOTALS:
                if key in row.values:
                    self.latest[key] = row.values[key]
                    self._series[key].add(row.step, row.values[key])
            self._send(row.step, dict(row.values))
            self._release(row.step)

    def add(self, step: int, values: dict[str, Any], identity: object = None) -> None:
        """Of two held items with one `identity`, the later's values count."""
        with self._lock:
            if step <= self._step or not (self.latest or self._first_step is None):
                self._send(step, values)
                return
            if not self._held:
                self._released = threading.Event()
                start_thread("wandb totals", self._release_later, self._released)
            self._held.setdefault(identity or object(), (step, {}))[1].update(values)

    def close(self) -> None:
        with self._lock:
            self._release(None)
        if self._error:
            raise self._error

    def _release_later(self, released: threading.Event) -> None:
        if not released.wait(_LONGEST_WAIT):
            with self._lock:
                self._release(None)

    def _release(self, up_to: int | None) -> None:
        for identity, (step, values) in list(self._held.items()):
            if up_to is None or step <= up_to:
                del self._held[identity]
                try:
                    self._send(step, values)
                except Exception as error:  # one bad item must not cost the rest
                    self._error = error
        if not self._held:
            self._released.set()

    def _send(self, step: int, values: dict[str, Any]) -> None:
        if not self._has_read_earlier and (self._first_step is None or step < self._first_step):
            self._read_earlier_attempts()
        totals = {key: series.at(step) for key, series in self._series.items()}
        self._log(step, {key: v for key, v in totals.items() if v is not None} | values)

    def _read_earlier_attempts(self) -> None:
        self._has_read_earlier = True
        run, start = read(self._info.directory), self._info.progress().start_step
        for key in TOTALS:
            for step, value in run.series(key).items() if key in run.keys else ():
                if step <= start:
                    self._series[key].add(step, value)
