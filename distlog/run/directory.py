"""Writing the run directory."""

import contextlib
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distlog.run import codec, lock, manifest
from distlog.run.appender import Appender
from distlog.run.provenance import launch_facts
from distlog.run.reader import last_rows
from distlog.run.records import Message, Record, Row, RunInfo


class RunDirectory:
    """The sink that is always there. Besides records it takes dicts, which update run.json."""

    def __init__(
        self,
        path: Path,
        name: str,
        config: dict[str, Any],
        facts: dict[str, Any],
        on_removal: Callable[[], None],
    ) -> None:
        """Claims the directory. Raises if it is another's, but not if the disk is broken."""
        self.path = path
        self._on_removal = on_removal
        self._metrics = Appender(path / "metrics.jsonl")
        self._events = Appender(path / "events.jsonl")
        self._manifest: dict[str, Any] = {"format": codec.FORMAT, "id": secrets.token_hex(6)}
        self._manifest |= {"name": name, "config": {}, "attempts": []}
        self._locked = self._saved = False
        earlier: list[Row] = []
        try:
            with contextlib.suppress(OSError):  # flush() tries again, and reports it
                self._claim()
            with contextlib.suppress(FileNotFoundError):
                self._manifest = manifest.load(path)
            with contextlib.suppress(OSError):
                earlier = last_rows(path)
        except BaseException:
            self.close()
            raise
        attempts = self._manifest["attempts"]
        self.run_id: str = self._manifest["id"]
        self.last_step = max((row.step for row in earlier), default=0)
        self.attempt = 1 + max(
            [-1, *(a["attempt"] for a in attempts), *(r.attempt for r in earlier)]
        )
        if attempts and config and config != self._manifest["config"]:
            for attempt in attempts:
                attempt.setdefault("config", self._manifest["config"])
        self.config: dict[str, Any] = config or self._manifest["config"]
        self._manifest["config"] = self.config
        self._facts = {"attempt": self.attempt, "status": "running", "started": time.time()}
        self._facts |= {"ended": None, "git": None, **facts, **launch_facts()}
        attempts.append(self._facts)
        self._changed = True
        with contextlib.suppress(OSError):
            self.flush()  # now, so that other ranks can tell whether they see this directory

    @property
    def unwritten(self) -> int:
        return self._metrics.unwritten + self._events.unwritten

    def open(self, info: RunInfo) -> None:
        pass

    def write(self, record: Record | dict[str, Any]) -> None:
        if isinstance(record, dict):
            self._facts.update(record)
            self._changed = True
        elif isinstance(record, Row):
            self._metrics.add(codec.line(codec.row_fields(record)))
        elif not isinstance(record, Message):
            fields = codec.event_fields(record, self.path)
            self._events.add(codec.line(fields | {"attempt": self.attempt}))

    def flush(self) -> None:
        if self._saved and not (self.path / "run.json").exists():
            self._on_removal()
            self.close()
            self._saved, self._changed = False, True
        if not self._locked:
            self._claim()
        try:
            if self._changed:  # first, since readers need an attempt's start step with its rows
                manifest.save(self.path, self._manifest)
                self._saved, self._changed = True, False
        finally:
            try:
                self._metrics.flush()
            finally:
                self._events.flush()

    def close(self) -> None:
        if self._locked:
            self._locked = False
            lock.release(self.path)

    def _claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        lock.acquire(self.path)
        self._locked = True
