"""Calling other libraries from distlog's threads."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from distlog.job.threads import on_own_thread, start_thread


class Requests:
    """Calls with no time limit of their own, made in order, that outlive a server that is away.

    They run on a thread that is waited for only so long, and that cannot keep the process alive.
    One whose error `may_pass` is kept, and the rest wait for the next `start`.
    """

    def __init__(self, name: str, may_pass: Callable[[Exception], bool]) -> None:
        self._name = name
        self._may_pass = may_pass
        self._queue: deque[Callable[[], object]] = deque()  # the first may be running
        self._errors: deque[Exception] = deque(maxlen=100)
        self._thread: threading.Thread | None = None
        self._began = 0.0  # when the running call did
        self._has_paused = False  # whether the thread ended at an error that may pass
        self._is_last_chance = False

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, request: Callable[[], object]) -> None:
        self._queue.append(request)

    def start(self) -> None:
        if self._queue and not self._is_running():
            self._began = time.monotonic()
            self._thread = start_thread(self._name, self._run)

    def wait(self, patience: float, *, is_last_chance: bool = False) -> None:
        """Until all are made, one has to be made again, or one has taken `patience` seconds.

        At the last chance a failure does not stop the rest.
        """
        self._is_last_chance = is_last_chance
        while self._queue:
            self.start()
            assert self._thread is not None
            self._thread.join(max(self._left(patience), 0))
            is_hung = self._is_running() and self._left(patience) <= 0
            if is_hung or (self._has_paused and not self._is_running()):
                return

    def check(self, patience: float) -> None:
        """Raises the first error since the last check, or TimeoutError for a call that hangs."""
        if self._errors:
            error = self._errors.popleft()
            self._errors.clear()
            raise error
        if self._is_running() and self._left(patience) <= 0:
            raise TimeoutError(f"no answer in {patience:g} s")

    def _is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _left(self, patience: float) -> float:
        return self._began + patience - time.monotonic()

    def _run(self) -> None:
        self._has_paused = False
        while self._queue:
            self._began = time.monotonic()
            try:
                self._queue[0]()
            except Exception as error:
                self._errors.append(error)
                if self._may_pass(error) and not self._is_last_chance:
                    self._has_paused = True
                    self._queue.rotate(-1)  # last, so that it cannot hold up the rest for good
                    return
            self._queue.popleft()


def mute_on_own_threads(logger: str) -> None:
    """The script's own use of the library still logs."""
    logging.getLogger(logger).addFilter(_not_from_a_sink)


def _not_from_a_sink(record: logging.LogRecord) -> bool:
    return not on_own_thread()
