"""Requests that wait their turn, and outlive a server that is away.

MLflow retries for minutes, and its settings for that belong to the whole process. So they are left
alone, and each request runs on a thread that is waited for only so long.
"""

from collections import deque
from collections.abc import Callable

from distlog.sinks.background import BackgroundCall


class Requests:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._queue: deque[Callable[[], None]] = deque()
        self._running: BackgroundCall | None = None  # the first of the queue

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def add(self, request: Callable[[], None]) -> None:
        self._queue.append(request)

    def send(self, *, is_last_chance: bool = False) -> None:
        """Raises the first error. A request that may work later is kept for the next call."""
        errors = []
        while self._queue:
            self._running = call = self._running or BackgroundCall("mlflow", self._queue[0])
            if not call.ends_within(self._timeout * (2 if is_last_chance else 1)):
                raise TimeoutError(f"MLflow has not answered in {self._timeout:g} s")
            request, self._running = self._queue.popleft(), None
            if call.error is not None:
                errors.append(call.error)
                if _may_pass(call.error) and not is_last_chance:
                    self._queue.append(request)  # last, so that it cannot hold up the rest for good
                    break
        if errors:
            raise errors[0]


def _may_pass(error: Exception) -> bool:
    status = getattr(error, "get_http_status_code", lambda: 0)()
    return status >= 500 or status in (408, 429)
