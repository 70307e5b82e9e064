"""Each rank's own log file."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from distlog.run import manifest
from distlog.run.records import Alert, Message
from distlog.run.writing.appender import Appender
from distlog.sinks.formatting import printable


class RankLog:
    """A sink for messages and alerts.

    The file goes in the writer's directory if this rank can see it, since ranks may have named
    theirs differently, and otherwise in this rank's own. It opens once `settle` has been called.
    """

    def __init__(self, own_directory: Path, rank: int, on_file: Callable[[Path], None]) -> None:
        """`on_file` gets the path before the first line is written."""
        self._on_file: Callable[[Path], None] | None = on_file
        self._directory, self._rank = own_directory, rank
        self._writers: tuple[str, str] | None = None
        self._settled = threading.Event()

    @property
    def path(self) -> Path:
        return self._directory / "logs" / f"rank{self._rank}.log"

    def settle(self, writers: tuple[str, str] | None) -> None:
        """`writers` is the directory and the run's id, as the writer has them."""
        if not self._settled.is_set():
            self._writers = writers
            self._settled.set()

    def open(self, info: None) -> None:
        self._settled.wait()
        if self._writers is not None:
            directory, run_id = self._writers
            with contextlib.suppress(OSError, ValueError):
                if manifest.load(Path(directory))["id"] == run_id:
                    self._directory = Path(directory)
        self._appender = Appender(self.path)

    def write(self, record: Message | Alert) -> None:
        if isinstance(record, Alert):
            label, text = "ALERT", f"{record.kind}: {record.message}"
        else:
            label, text = record.level.upper(), record.text
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.time))
        self._appender.add(f"{stamp} {label} step {record.step}: {printable(text)}\n".encode())

    def flush(self) -> None:
        if self._on_file:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            on_file, self._on_file = self._on_file, None
            on_file(self.path)
        self._appender.flush()

    def close(self) -> None:
        pass
