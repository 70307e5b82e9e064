"""The one thread of a Logger that calls the store.

No timeout bounds a call to a frozen store, so nothing else may depend on this thread's return.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from distlog.job.notice import describe
from distlog.job.store import Store
from distlog.job.threads import start_thread

_FIRST_RETRY, _LONGEST_RETRY, _TRIES = 0.05, 10.0, 4


class RunningClock:
    """Seconds in which this process ran. When it is stopped and continued, no one else is late."""

    def __init__(self) -> None:
        self.now = 0.0
        self._read_at = time.monotonic()

    def advance(self) -> float:
        """For the dispatcher alone, which comes by several times a second."""
        self._read_at, before = time.monotonic(), self._read_at
        self.now += min(self._read_at - before, 1.0)
        return self.now


class Link:
    def __init__(
        self,
        connect: Callable[[], Store | None],
        exchange: Callable[[Store, bool], float | None],
        clock: RunningClock,
    ) -> None:
        """`exchange` does one round, and returns the pause before the next, or None to end.

        It is also told whether the connection is new.
        """
        self.failure: str | None = None  # set while several tries in a row have failed
        self._connect, self._exchange, self._clock = connect, exchange, clock
        self._busy_since: float | None = None
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()  # cheaper than an Event
        self._stopping = False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = start_thread("store", self._run)

    @property
    def has_ended(self) -> bool:
        return self._thread is None or not self._thread.is_alive()

    def busy_for(self) -> float:
        since = self._busy_since
        return 0 if since is None else self._clock.now - since

    def wake(self) -> None:
        if not self.failure and self._wake_ups.empty():  # a failure's back-off must hold
            self._wake_ups.put(None)

    def join(self, seconds: float) -> None:
        if self._thread is not None:
            self._thread.join(max(seconds, 0))

    def stop(self, seconds: float) -> None:
        # A daemon thread that is inside a store call when Python exits aborts the process.
        self._stopping = True
        self._wake_ups.put(None)
        self.join(seconds)

    def _run(self) -> None:
        store, failures = None, 0
        pause: float | None = 0
        while pause is not None and not self._stopping:
            self._busy_since = self._clock.now
            try:
                is_new, store = store is None, store or self._connect()
                pause = 0.1 if store is None else self._exchange(store, is_new)
                failures, self.failure = 0, None
            except Exception as error:
                store, pause = None, min(_FIRST_RETRY * 2 ** min(failures, 20), _LONGEST_RETRY)
                failures += 1
                self.failure = describe(error) if failures >= _TRIES else None
            self._busy_since = None
            if pause is not None:
                with contextlib.suppress(queue.Empty):
                    self._wake_ups.get(timeout=pause)
