"""One sink's queue and thread."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from distlog.job.threads import start_thread
from distlog.run.records import Row, RunInfo

# In units of one number, which is about 100 bytes of Python objects.
CAPACITY = 200_000
_RETRY_AFTER = 0.5


class Worker:
    """Only its own thread calls the sink. `_changed` guards the queue."""

    def __init__(
        self,
        name: str,
        sink: Any,
        info: RunInfo | None,
        on_error: Callable[["Worker", Exception], None],
        on_open: Callable[[], None] = lambda: None,
    ) -> None:
        self.name, self.sink = name, sink
        self.dropped = self.failed = 0
        self.is_healthy = True
        self._on_error, self._on_open = on_error, on_open
        self._queue: deque[tuple[Any, int]] = deque()
        self._load = self._limit = 0
        self._closing = False
        self._busy_since: float | None = None
        self._changed = threading.Condition(threading.Lock())
        self._thread = start_thread(name, self._run, info)

    def put(self, records: list[Any]) -> None:
        """Never blocks: a full queue drops."""
        with self._changed:
            # When a late rank is given up on, the rows that waited for it come all at once. A
            # sink that has kept up takes such a burst whole, on top of its usual capacity.
            has_kept_up = self._load <= CAPACITY
            for record in records:
                if self._closing or (not has_kept_up and self._load > self._limit):
                    self.dropped += 1
                else:
                    self._queue.append((record, cost := _cost(record)))
                    self._load += cost
            if has_kept_up:
                self._limit = self._load + CAPACITY
            self._changed.notify()

    def busy_for(self, now: float) -> float:
        since = self._busy_since
        return 0 if since is None else now - since

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    @property
    def unwritten(self) -> int:
        return self.dropped + self.failed + len(self._queue)

    def _run(self, info: RunInfo | None) -> None:
        if not self._call(self.sink.open, info):
            self.close()
            return
        self._on_open()
        flush = getattr(self.sink, "flush", None)
        must_retry = flush is not None and not self._call(flush)
        while True:
            with self._changed:
                if not self._queue and not self._closing:
                    self._changed.wait(_RETRY_AFTER if must_retry else None)
                count, closing = len(self._queue), self._closing
            for _ in range(min(count, 1000)):
                with self._changed:
                    record, cost = self._queue.popleft()
                    self._load -= cost
                self.failed += 1  # until the call has returned
                self.failed -= self._call(self.sink.write, record)
            must_retry = flush is not None and not self._call(flush)
            if closing and count <= 1000:
                break
        self._call(self.sink.close)

    def _call(self, method: Callable[..., object], *args: object) -> bool:
        self._busy_since = time.monotonic()
        try:
            method(*args)
        except (Exception, SystemExit) as error:
            self.is_healthy = False
            self._on_error(
                self, error if isinstance(error, Exception) else RuntimeError(repr(error))
            )
            return False
        finally:
            self._busy_since = None
        return True


def _cost(record: object) -> int:
    if isinstance(record, Row):
        return 5 + len(record.values)
    text = getattr(record, "text", "") or getattr(record, "message", "")
    return 5 + len(text) // 100 + len(getattr(record, "counts", ()))
