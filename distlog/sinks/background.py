"""Calling other libraries from distlog's threads."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from distlog.job.notice import describe
from distlog.job.threads import on_own_thread, start_thread


class Requests:
    """Calls to one of MLflow's stores, made in order, that outlive a server that is away.

    They run on a thread that cannot keep the process alive, and each is waited for only `patience`
    seconds. One whose error may pass is kept, and the rest wait for the next `start`.
    """

    def __init__(self, store: str, patience: float) -> None:
        self._store = store  # MLflow's errors do not say which of its stores failed
        self._patience = patience
        self._queue: deque[Callable[[], object]] = deque()  # the first may be running
        self._errors: deque[Exception] = deque(maxlen=100)
        self._thread: threading.Thread | None = None
        self._deadline = 0.0  # of the running call
        self._has_paused = False  # whether the thread ended at an error that may pass
        self._is_last_chance = False

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, request: Callable[[], object]) -> None:
        self._queue.append(request)

    def start(self) -> None:
        if self._queue and not self._is_running():
            self._deadline = time.monotonic() + self._patience
            self._thread = start_thread(f"mlflow {self._store}", self._run)

    def wait(self) -> None:
        """Until all are made, one has to be made again, or one hangs."""
        while self._queue:
            self.start()
            assert self._thread is not None
            self._thread.join(max(self._deadline - time.monotonic(), 0))
            if self._is_hung() or (self._has_paused and not self._is_running()):
                return

    def check(self) -> None:
        """Raises the first error since the last check, or TimeoutError for a call that hangs."""
        if self._errors:
            error = self._errors.popleft()
            self._errors.clear()
        elif self._is_hung():
            error = TimeoutError(f"no answer in {self._patience:g} s")
        else:
            return
        kind = TimeoutError if isinstance(error, TimeoutError) else RuntimeError
        raise kind(f"MLflow's {self._store} failed ({describe(error)})") from error

    def finish(self, *, is_last_chance: bool = False) -> None:
        """Wait, and then check. At the last chance a failure does not stop the rest."""
        self._is_last_chance = is_last_chance
        self.wait()
        self.check()

    def _is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _is_hung(self) -> bool:
        return self._is_running() and time.monotonic() >= self._deadline

    def _run(self) -> None:
        self._has_paused = False
        while self._queue:
            self._deadline = time.monotonic() + self._patience
            try:
                self._queue[0]()
            except Exception as error:
                self._errors.append(error)
                if _may_pass(error) and not self._is_last_chance:
                    self._has_paused = True
                    self._queue.rotate(-1)  # last, so that it cannot hold up the rest for good
                    return
            self._queue.popleft()


def _may_pass(error: Exception) -> bool:
    """Whether the request may work later. An artifact store's errors are those of `requests`."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    status = getattr(error, "get_http_status_code", lambda: status)()
    return status >= 500 or status in (408, 429)


def mute_on_own_threads(logger: str) -> None:
    """The script's own use of the library still logs."""
    logging.getLogger(logger).addFilter(_not_from_a_sink)


def _not_from_a_sink(record: logging.LogRecord) -> bool:
    return not on_own_thread()
