"""A bridge from the standard `logging` module."""

import logging
from collections.abc import Callable

from distlog.job.threads import on_own_thread
from distlog.run.codec import LEVELS


class Handler(logging.Handler):
    def __init__(self, send: Callable[[str, str], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        if on_own_thread():  # what a sink logs while writing a message would loop forever
            return
        try:
            reached = [name for name, number in LEVELS.items() if record.levelno >= number]
            self._send(reached[-1] if reached else "debug", self.format(record))
        except Exception:
            self.handleError(record)
