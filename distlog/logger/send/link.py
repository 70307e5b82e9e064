"""The threads of a Logger that call the store.

No timeout bounds a call to a frozen store, so nothing else may depend on their return.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NamedTuple

from distlog.job.notice import describe
from distlog.job.store import Store
from distlog.job.threads import start_thread
from distlog.logger.send.mailbox import bell_interval, bell_key

_FIRST_RETRY, _LONGEST_RETRY, _TRIES = 0.05, 10.0, 4
_LONGEST_WAIT = timedelta(days=20)  # torch counts milliseconds in 32 bits


class RunningClock:
    """Seconds in which this process ran. When it is stopped and continued, no one else is late."""

    def __init__(self) -> None:
        self.now = 0.0
        self._read_at = time.monotonic()

    def advance(self) -> float:
        """For the dispatcher alone, which comes by at least once a second."""
        self._read_at, before = time.monotonic(), self._read_at
        self.now += min(self._read_at - before, 1.0)
        return self.now


class Connections(NamedTuple):
    """Each gives a new connection to the job's store, or None if there is none to be had."""

    ordinary: Callable[[], Store | None]
    apart: Callable[[], Store | None]  # on which a thread may wait for days


class _Bell:
    """Wakes a rank's link when another rank sets its key."""

    def __init__(
        self, rank: int, size: int, connections: Connections, on_ring: Callable[[], None]
    ) -> None:
        self._key = bell_key(rank)
        self._interval = bell_interval(size)
        self._connect = connections.apart
        self._on_ring = on_ring
        self._thread: threading.Thread | None = None
        self._is_stopping = False

    def listen(self, links_store: Store) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = start_thread("bell", self._run, links_store)

    def stop(self, links_store: Store | None) -> None:
        self._is_stopping = True
        if links_store and self._thread and self._thread.is_alive():
            links_store.set(self._key, b"")
            self._thread.join()

    def _run(self, links_store: Store) -> None:
        # The link finds out about a failure too, and listens again.
        with contextlib.suppress(OSError, RuntimeError):
            own = self._connect()  # here, since torch's name look-up can take seconds
            store = own or links_store
            while not self._is_stopping:
                if own:
                    store.wait([self._key], _LONGEST_WAIT)
                elif not store.check([self._key]):
                    time.sleep(self._interval)
                    continue
                store.delete_key(self._key)
                self._on_ring()


def ring(store: Store, ranks: Iterable[int]) -> None:
    """Have these ranks look at what has just been set through this connection."""
    keys = [bell_key(rank) for rank in ranks]
    for start in range(0, len(keys), 256):  # the store is slow with one huge multi_set
        some = keys[start : start + 256]
        store.multi_set(some, [b""] * len(some))


class Link:
    def __init__(
        self,
        rank: int,
        size: int,
        connections: Connections,
        exchange: Callable[[Store, bool], float | None],
        clock: RunningClock,
    ) -> None:
        """`exchange` does one round, and returns the pause before the next, or None to end.

        It is also told whether the connection is new.
        """
        self.failure: str | None = None  # set while several tries in a row have failed
        self._connect = connections.ordinary
        self._exchange = exchange
        self._clock = clock
        self._bell = _Bell(rank, size, connections, self.wake)
        self._busy_since: float | None = None
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()  # cheaper than an Event
        self._stopping = False
        self._thread: threading.Thread | None = None

    def stop_listening(self, store: Store) -> None:
        """For `exchange`, before it tells the writer that the store is no longer needed."""
        self._bell.stop(store)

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
                if is_new and store is not None:
                    self._bell.listen(store)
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
        with contextlib.suppress(OSError, RuntimeError):
            self._bell.stop(store)
