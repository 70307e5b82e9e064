"""Writing the run directory."""

import contextlib
import dataclasses
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

from distlog.job.threads import start_thread
from distlog.run import codec, lock, manifest
from distlog.run.records import Alert, Config, Message, Progress, Record, Row, RunInfo, count_of
from distlog.run.writing import history
from distlog.run.writing.appender import Appender
from distlog.run.writing.provenance import launch_facts

# NFS keeps a dead host's lock until its lease ends, often after 90 s.
LONGEST_LEASE = 150.0
_MOST_EARLY_RECORDS = 100_000


class RankValues(NamedTuple):
    """A line of ranks.jsonl. Each column follows `ranks`, with None where a rank has no value."""

    step: int
    phase: str | None
    windows: int
    ranks: list[int]
    columns: Mapping[str, Sequence[float | None]]


class Facts(NamedTuple):
    """New fields for this attempt's entry in run.json."""

    fields: dict[str, Any]


ForDisk: TypeAlias = Record | RankValues | Facts


class RunDirectory:
    """The sink that is always there.

    Until the disk lets it read what earlier attempts left, it describes a new run, holds its
    records, and writes nothing.
    """

    writes_to_run_directory = True

    def __init__(
        self,
        path: Path,
        name: str,
        config: dict[str, Any],
        facts: dict[str, Any],
        on_removal: Callable[[], None],
    ) -> None:
        self.path = path
        # These describe a new run until the disk has told of an earlier one.
        self.run_id = secrets.token_hex(6)
        self.config = config
        self.attempt = 0
        self.last_step = 0
        self.has_rows = False
        self.refusal: Exception | None = None
        self.is_waiting_for_lock = False
        self._name = name
        self._on_removal = on_removal
        self._progress: Callable[[], Progress] = Progress
        self._manifest_path = path / "run.json"
        self._manifest: dict[str, Any] | None = None
        self._facts: dict[str, Any] = {
            "attempt": 0,
            "status": "running",
            "unwritten": 0,
            "started": time.time(),
            "ended": None,
            "git": None,
            **facts,
            **launch_facts(),
        }
        self._files = {n: Appender(path / f"{n}.jsonl") for n in ("metrics", "events", "ranks")}
        self._early: list[ForDisk] = []
        self._dropped = 0
        self._locked = False
        self._saved = False  # whether run.json has been written
        self._changed = True
        self._has_given_up = False
        self._answered = threading.Event()  # the claim has succeeded, failed, or has to wait
        self._claimed = threading.Event()

    def claim(self, patience: float) -> None:
        """Raises if the directory is another's. A broken or hung disk costs at most `patience`.

        A lock that another host holds is waited out in the background, and may end in `refusal`.
        """
        start_thread("claim", self._claim)
        self._answered.wait(patience)
        if self.refusal:
            raise self.refusal

    def await_lock(self) -> None:
        """For whatever else writes in the directory: it may be a live job's."""
        if self.is_waiting_for_lock:
            self._claimed.wait()
        if self.refusal:
            raise self.refusal

    def give_up(self) -> None:
        self._has_given_up = True

    @property
    def unwritten(self) -> int:
        held = (self._files[name].unwritten for name in ("metrics", "events"))
        return sum(held) + sum(not isinstance(r, RankValues) for r in self._early) + self._dropped

    def open(self, info: RunInfo) -> None:
        self._progress = info.progress
        self._claimed.wait()
        self.await_lock()

    def write(self, record: ForDisk) -> None:
        if isinstance(record, Facts):
            self._facts.update(record.fields)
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
            self._files["metrics"].add(codec.row_line(record))
        elif isinstance(record, Config):
            self._set_config(self._manifest, dict(record.config))
            self._changed = True
        elif isinstance(record, RankValues):
            self._files["ranks"].add(msgspec.json.encode(self._rank_fields(record)) + b"\n")
        else:
            fields = codec.event_fields(record, self.path)
            if not isinstance(record, Alert) and (count := self._progress().step) < record.step:
                fields["logged_at"] = count  # so that a resume does not take it for its own future
            self._files["events"].add(codec.line(fields | {"attempt": self.attempt}))

    def flush(self) -> None:
        if self._saved and not self._manifest_path.exists():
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
            for file in self._files.values():
                whatever_fails.callback(file.flush)
            if self._changed:  # first, since readers need an attempt's start step with its rows
                manifest.save(self.path, self._manifest)
                self._saved, self._changed = True, False

    def close(self) -> None:
        if self._locked and self._saved and self._facts["status"] != "running":
            if self._changed or self.unwritten:
                with contextlib.suppress(OSError):
                    _end_in_place(self._manifest_path, self._facts["status"], self.unwritten)
        if self._locked:
            self._locked = False
            lock.release(self.path)

    def amend(self, *records: ForDisk) -> None:
        """Write after `close`, unless another attempt has begun since."""
        with contextlib.suppress(OSError, ValueError, lock.DirectoryInUseError):
            lock.acquire(self.path)
            self._locked = True
            try:
                if manifest.load(self.path)["attempts"][-1]["started"] == self._facts["started"]:
                    for record in records:
                        self.write(record)
                    self.flush()
            finally:
                self.close()

    def _claim(self) -> None:
        deadline = time.monotonic() + LONGEST_LEASE
        try:
            while self._must_wait(deadline):
                if not self.is_waiting_for_lock:
                    self._with_this_attempt()  # reading needs no lock, and sinks ask for the id
                    self.is_waiting_for_lock = True
                    self._answered.set()
                time.sleep(0.5)
        except (ValueError, lock.DirectoryInUseError) as refusal:
            self.refusal = refusal
            self.close()
        except OSError:
            pass  # the next flush reports it
        finally:
            self.is_waiting_for_lock = self.refusal is not None and self.is_waiting_for_lock
            self._claimed.set()
            self._answered.set()

    def _must_wait(self, deadline: float) -> bool:
        try:
            self.flush()
        except lock.DirectoryInUseError as error:
            if error.is_on_another_host and time.monotonic() < deadline and not self._has_given_up:
                return True
            raise
        return False

    def _rank_fields(self, values: RankValues) -> dict[str, Any]:
        fields = {"_step": values.step, "_time": time.time(), "_phase": values.phase}
        fields |= {"_attempt": self.attempt, "_windows": values.windows}
        cells = {
            key: column
            if math.isfinite(sum(filter(None, column)))
            else [cell and codec.strict(cell) for cell in column]
            for key, column in values.columns.items()
        }
        return {**fields, "_ranks": values.ranks, **cells}

    def _set_config(self, described: dict[str, Any], config: dict[str, Any]) -> None:
        """Earlier attempts keep the one that they had."""
        if config and config != described["config"]:
            for attempt in described["attempts"]:
                if attempt is not self._facts:
                    attempt.setdefault("config", described["config"])
            described["config"] = config

    def _with_this_attempt(self) -> dict[str, Any]:
        described: dict[str, Any] = {"format": codec.FORMAT, "id": self.run_id, "name": self._name}
        described |= {"config": {}, "attempts": []}
        rows: list[Row] = []
        with contextlib.suppress(FileNotFoundError):
            described = manifest.load(self.path)
        with contextlib.suppress(FileNotFoundError):
            rows = history.last_rows(self.path)
        attempts = described["attempts"]
        for attempt in attempts:
            if attempt["status"] == "running":  # or it would still hold the lock
                attempt["status"] = "killed"
        self._set_config(described, self.config)
        used = [*(attempt["attempt"] for attempt in attempts), *(row.attempt for row in rows)]
        self.attempt = self._facts["attempt"] = max(used, default=-1) + 1
        self.last_step = max(map(count_of, rows), default=0)
        self.has_rows = bool(rows)
        self.run_id, self.config = described["id"], described["config"]
        attempts.append(self._facts)
        return described


def _end_in_place(path: Path, status: str, unwritten: int) -> None:
    """Overwrite the last attempt's ending where it stands, which needs no room on a full disk."""
    with path.open("r+b", buffering=0) as file:
        places = list(
            re.finditer(rb'\n {6}"status": "\w+",\s+"unwritten": \d+,\s+', file.readall())
        )
        if places:
            fields = f'"status":"{status}","unwritten":{unwritten},'.encode()
            file.seek(places[-1].start())
            file.write(fields.ljust(len(places[-1][0])))
