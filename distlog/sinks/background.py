"""Calling other libraries from distlog's threads."""

import logging
import time
from collections.abc import Callable

from distlog.job.threads import on_own_thread, start_thread


class BackgroundCall:
    """For a call with no time limit of its own. One that hangs cannot keep the process alive."""

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self.error: Exception | None = None
        self._started = time.monotonic()
        self._thread = start_thread(name, self._run, function)

    def ends_within(self, seconds: float) -> bool:
        """Counted from the call's start, so that asking again does not wait again."""
        self._thread.join(max(self._started + seconds - time.monotonic(), 0))
        return not self._thread.is_alive()

    def _run(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Exception as error:
            self.error = error


def mute_on_own_threads(logger: str) -> None:
    """The script's own use of the library still logs."""
    logging.getLogger(logger).addFilter(_not_from_a_sink)


def _not_from_a_sink(record: logging.LogRecord) -> bool:
    return not on_own_thread()
