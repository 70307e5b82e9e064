"""The one thread of a Logger that calls the store.

No timeout bounds a call to a frozen store, so nothing else may depend on this thread's return.
"""

import threading
import time
from collections.abc import Callable

from distlog.job.notice import describe
from distlog.job.store import Store
from distlog.job.threads import start_thread


class Link:
    def __init__(
        self,
        connect: Callable[[], Store | None],
        exchange: Callable[[Store], float | None],
        interval: float,
    ) -> None:
        """`exchange` does one round, and returns the pause before the next, or None to end."""
        self.failure: str | None = None
        self._connect, self._exchange, self._interval = connect, exchange, interval
        self._busy_since: float | None = None
        self._wake = threading.Event()
        self._stopping = False
        self._thread = start_thread("store", self._run)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def busy_for(self, now: float) -> float:
        since = self._busy_since
        return 0 if since is None else now - since

    def wake(self) -> None:
        self._wake.set()

    def join(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))

    def stop(self, deadline: float) -> None:
        # A daemon thread that is inside a store call when Python exits aborts the process.
        self._stopping = True
        self.wake()
        self.join(deadline)

    def _run(self) -> None:
        store = None
        pause: float | None = self._interval
        while pause is not None and not self._stopping:
            self._busy_since = time.monotonic()
            try:
                store = store or self._connect()
                pause = self._interval if store is None else self._exchange(store)
            except Exception as error:  # each further call to a dead store prints a C++ stack
                self.failure, pause = describe(error), None
            self._busy_since = None
            if pause is not None and self._wake.wait(pause):
                self._wake.clear()
