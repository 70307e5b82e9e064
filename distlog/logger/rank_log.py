"""Each rank's own log file."""

import contextlib
import threading
import time
from pathlib import Path

from distlog.logger.routes.outbox import Welcome
from distlog.run import manifest
from distlog.run.appender import Appender
from distlog.run.records import Alert, Message
from distlog.sinks.formatting import printable


class RankLog:
    """A sink for messages and alerts.

    The file goes in the writer's directory if this rank can see it, since ranks may have named
    theirs differently, and otherwise in this rank's own. It opens once `settle` has been called.
    """

    def __init__(self, own_directory: Path, rank: int) -> None:
        self._directory, self._rank = own_directory, rank
        self._welcome: Welcome | None = None
        self._settled = threading.Event()

    @property
    def path(self) -> Path:
        return self._directory / "logs" / f"rank{self._rank}.log"

    def settle(self, welcome: Welcome | None) -> None:
        if not self._settled.is_set():
            self._welcome = welcome
            self._settled.set()

    def open(self, info: None) -> None:
        self._settled.wait()
        if self._welcome is not None:
            with contextlib.suppress(OSError, ValueError):
                if manifest.load(Path(self._welcome.directory))["id"] == self._welcome.run_id:
                    self._directory = Path(self._welcome.directory)
        self._appender = Appender(self.path)

    def write(self, record: Message | Alert) -> None:
        if isinstance(record, Alert):
            label, text = "ALERT", f"{record.kind}: {record.message}"
        else:
            label, text = record.level.upper(), record.text
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.time))
        self._appender.add(f"{stamp} {label} step {record.step}: {printable(text)}\n".encode())

    def flush(self) -> None:
        self._appender.flush()

    def close(self) -> None:
        pass
