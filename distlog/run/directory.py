"""Writing the run directory."""

import contextlib
import dataclasses
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distlog.job.threads import start_thread
from distlog.run import codec, lock, manifest
from distlog.run.appender import Appender
from distlog.run.provenance import launch_facts
from distlog.run.reader import last_rows
from distlog.run.records import Message, Record, Row, RunInfo

_MOST_EARLY_RECORDS = 20_000


class RunDirectory:
    """The sink that is always there. Besides records it takes dicts, which update run.json.

    Until the disk lets it read what earlier attempts left, it describes a new run, holds its
    records, and writes nothing.
    """

    def __init__(
        self,
        path: Path,
        name: str,
        config: dict[str, Any],
        facts: dict[str, Any],
        on_removal: Callable[[], None],
    ) -> None:
        self.path = path
        self.run_id, self.config = secrets.token_hex(6), config
        self.attempt = self.last_step = 0
        self._name, self._on_removal = name, on_removal
        self._metrics = Appender(path / "metrics.jsonl")
        self._events = Appender(path / "events.jsonl")
        self._facts: dict[str, Any] = {"attempt": 0, "status": "running", "started": time.time()}
        self._facts |= {"ended": None, "git": None, **facts, **launch_facts()}
        self._manifest: dict[str, Any] | None = None
        self._early: list[Record] = []
        self._dropped = 0
        self._locked = self._saved = False
        self._changed = True
        self._claimed = threading.Event()

    def claim(self, patience: float) -> None:
        """Raises if the directory is another's. A broken or hung disk costs at most `patience`."""
        refusals: list[Exception] = []

        def first_flush() -> None:
            try:
                self.flush()
            except (ValueError, lock.DirectoryInUseError) as refusal:
                refusals.append(refusal)
                self.close()
            except OSError:
                pass  # the next flush reports it
            finally:
                self._claimed.set()

        start_thread("claim", first_flush).join(patience)
        if refusals:
            raise refusals[0]

    @property
    def unwritten(self) -> int:
        return self._metrics.unwritten + self._events.unwritten + len(self._early) + self._dropped

    def open(self, info: RunInfo) -> None:
        self._claimed.wait()

    def write(self, record: Record | dict[str, Any]) -> None:
        if isinstance(record, dict):
            self._facts.update(record)
            self._changed = True
        elif isinstance(record, Message):
            pass
        elif self._manifest is None and len(self._early) < _MOST_EARLY_RECORDS:
            self._early.append(record)
        elif self._manifest is None:
            self._dropped += 1
        elif isinstance(record, Row):
            if record.attempt != self.attempt:
                record = dataclasses.replace(record, attempt=self.attempt)
            self._metrics.add(codec.line(codec.row_fields(record)))
        else:
            fields = codec.event_fields(record, self.path)
            self._events.add(codec.line(fields | {"attempt": self.attempt}))

    def flush(self) -> None:
        if self._saved and not (self.path / "run.json").exists():
            self._on_removal()
            self.close()
            self._saved, self._changed = False, True
        if not self._locked:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(self.path)
            self._locked = True
        if self._manifest is None:
            self._manifest = self._with_this_attempt()
            early, self._early = self._early, []
            for record in early:
                self.write(record)
        with contextlib.ExitStack() as whatever_fails:
            whatever_fails.callback(self._events.flush)
            whatever_fails.callback(self._metrics.flush)
            if self._changed:  # first, since readers need an attempt's start step with its rows
                manifest.save(self.path, self._manifest)
                self._saved, self._changed = True, False

    def close(self) -> None:
        if self._locked:
            self._locked = False
            lock.release(self.path)

    def _with_this_attempt(self) -> dict[str, Any]:
        described: dict[str, Any] = {"format": codec.FORMAT, "id": self.run_id, "name": self._name}
        described |= {"config": {}, "attempts": []}
        rows: list[Row] = []
        with contextlib.suppress(FileNotFoundError):
            described = manifest.load(self.path)
        with contextlib.suppress(FileNotFoundError):
            rows = last_rows(self.path)
        attempts = described["attempts"]
        for attempt in attempts:
            if attempt["status"] == "running":  # or it would still hold the lock
                attempt["status"] = "killed"
        if self.config and self.config != described["config"]:
            for attempt in attempts:
                attempt.setdefault("config", described["config"])
            described["config"] = self.config
        used = [*(attempt["attempt"] for attempt in attempts), *(row.attempt for row in rows)]
        self.attempt = self._facts["attempt"] = max(used, default=-1) + 1
        self.last_step = max((row.step for row in rows), default=0)
        self.run_id, self.config = described["id"], described["config"]
        attempts.append(self._facts)
        return described
