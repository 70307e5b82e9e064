"""One output's queue and thread."""

import queue
import time
from collections.abc import Callable
from typing import Any

from distlog.job.threads import start_thread
from distlog.run.records import Alert, Row
from distlog.run.writing.directory import RankValues

# In units of one number, which is up to 100 bytes of Python objects.
CAPACITY = 200_000
_RETRY_AFTER, _MOST_IN_BURST = 0.5, 1_000


class OutputQueue:
    """The dispatcher puts, and only this queue's own thread calls the sink."""

    def __init__(
        self,
        name: str,
        sink: Any,
        on_error: Callable[["OutputQueue", Exception], None],
        open_sink: Callable[[], object] | None = None,
        room: int = 1,
    ) -> None:
        """`room` is in multiples of the usual capacity."""
        self.name, self.sink = name, sink
        self.dropped = 0
        self.is_healthy = True
        self._on_error, self._capacity = on_error, room * CAPACITY
        self._open_sink = open_sink or (lambda: sink.open(None))
        self._queue: queue.SimpleQueue[tuple[list[Any], int] | None] = queue.SimpleQueue()
        # Each count is changed by one thread alone.
        self._cost_in = self._cost_out = self._records_in = self._records_out = self._limit = 0
        self._batches_in = self._batches_out = 0
        self._is_closing = False
        self._busy_since: float | None = None
        self._thread = start_thread(name, self._run)

    def put(self, records: list[Any]) -> None:
        """Never blocks: a full queue drops all but alerts and notes for run.json."""
        load = self._cost_in - self._cost_out
        if self._is_closing or load > max(self._capacity, self._limit):
            has_spare_room = not self._is_closing and load < 2 * max(self._capacity, self._limit)
            kept = [r for r in records if has_spare_room and isinstance(r, Alert | dict)]
            self.dropped, records = self.dropped + _count(records) - _count(kept), kept
        cost = sum(map(_cost, records))
        if load <= self._capacity:
            # When a late rank is given up on, the rows that waited for it come all at once. A
            # sink that has kept up takes such a burst whole, on top of its usual capacity.
            self._limit = load + cost + self._capacity
        self._cost_in, self._records_in = self._cost_in + cost, self._records_in + _count(records)
        if records:
            self._batches_in += 1
            self._queue.put((records, cost))

    def busy_for(self, now: float) -> float:
        since = self._busy_since
        return 0 if since is None else now - since

    def close(self) -> None:
        self._is_closing = True
        self._queue.put(None)

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    @property
    def has_caught_up(self) -> bool:
        return self._batches_out == self._batches_in or self.is_done

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    @property
    def unwritten(self) -> int:
        return self.dropped + self._records_in - self._records_out

    def _run(self) -> None:
        if not self._call(self._open_sink):
            self._is_closing = True
            return
        flush, write = getattr(self.sink, "flush", None), self.sink.write
        must_retry, unflushed = flush is not None and not self._call(flush), 0
        while True:
            try:
                item = self._queue.get(timeout=_RETRY_AFTER if must_retry else None)
            except queue.Empty:
                item = [], 0
            for record in item[0] if item else ():
                self._records_out += self._call(write, record) and _count([record])
                if flush and (unflushed := unflushed + 1) >= _MOST_IN_BURST:
                    must_retry, unflushed = not self._call(flush), 0
            self._cost_out += item[1] if item else 0
            if flush and (item is None or self._queue.empty()):
                must_retry, unflushed = not self._call(flush), 0
            if item is None:
                break
            self._batches_out += bool(item[0])
        self._call(self.sink.close)

    def _call(self, method: Callable[..., object], *args: Any) -> bool:
        self._busy_since = time.monotonic()
        try:
            method(*args)
        except BaseException as error:  # even SystemExit, which would end only this thread
            self.is_healthy = False
            self._on_error(
                self, error if isinstance(error, Exception) else RuntimeError(repr(error))
            )
            return False
        finally:
            self._busy_since = None
        return True


def _count(records: list[Any]) -> int:
    """How many of them a user would call records."""
    return sum([not isinstance(record, RankValues | dict) for record in records])


def _cost(record: Any) -> int:
    if isinstance(record, Row):
        return 5 + len(record.values)
    if columns := getattr(record, "columns", None):
        return 5 + sum(map(len, columns.values()))
    text = getattr(record, "text", "") or getattr(record, "message", "")
    return 5 + len(text) // 100 + len(getattr(record, "counts", ()))
