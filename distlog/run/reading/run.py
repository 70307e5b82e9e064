"""A run directory, live or ended, as one object."""

import functools
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from distlog.run import codec, lock, manifest
from distlog.run.keys import natural_key
from distlog.run.reading.alerts import mark_old_rows
from distlog.run.reading.columns import Columns, parse_row
from distlog.run.reading.files import Lines, Logged, Source, find_attached
from distlog.run.reading.history import History, Item
from distlog.run.reading.ranks import RankFile
from distlog.run.reading.time_spent import time_spent
from distlog.run.records import Alert, Media, Row

if TYPE_CHECKING:
    import pandas


class Run:
    """A snapshot of a run directory, as `read` returns it.

    Attributes:
        events: Every `Media`, `Text`, `Table` and `Histogram`, in step order.
        alerts: Every attempt's alerts, in the order they were raised.
        keys: The keys of rows and events, sorted, with numbers in them by their value.
        config: The latest configuration, with secrets masked.
        attempts: run.json's entry for each attempt.
        status: "running", "finished", "crashed", "interrupted", "terminated" or "killed";
            or "waiting", where only attached processes have written so far.
        skipped: How many whole lines could not be read.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).expanduser()
        _describe(self.directory)  # before reading files that may be something else's
        self._start_over()
        self._read_on()

    @functools.cached_property
    def rows(self) -> list[Row]:
        """One `Row` per step and phase, in step order. They are built on first use.

        Values that lack ranks have a row of their own, which says so in `missing`.
        """
        return self._history.rows()

    @property
    def time_spent(self) -> dict[str, float]:
        """Seconds that add up to the time from the first start to the last end.

        The keys are `training`, `data`, `phase/NAME`, `repeated` (steps that a resume trained
        again), `down` (between attempts) and `other`.
        """
        return time_spent(self._history)

    def series(self, key: str) -> dict[int, float]:
        """`{step: value}` in step order; empty for a key with no values yet."""
        series = self._history.series(key)
        return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))

    def media(self, key: str) -> dict[int, list[Path]]:
        """`{step: [path, ...]}` in step order; empty for a key with no files yet."""
        files: dict[int, list[Path]] = {}
        for event in self.events:
            if isinstance(event, Media) and event.key == key:
                files.setdefault(event.step, []).append(event.path)
        return files

    def by_rank(self, key: str) -> dict[int, dict[int, float]]:
        """`{step: {rank: value}}` for a time, memory, system or watched key; otherwise empty.

        The first call reads ranks.jsonl, as far as it went when the snapshot was taken.
        """
        found = {row.step: row.by_rank(key) for row in self._history.rank_rows(key)}
        return {step: values for step, values in found.items() if values}

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each step, indexed by step, and one column for each key. Needs pandas.

        A step at which a key has no value holds NaN. A column with integers that float64 would
        round has the dtype `object`, so that they stay exact.
        """
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas() needs pandas: pip install pandas") from None
        columns = {}
        for key in self._history.keys:
            steps, values, *_ = self._history.series(key)
            if values.dtype == object or values.dtype == np.int64:
                is_huge = any(type(v) is int and abs(v) > 2**53 for v in values.tolist())
                is_mixed = values.dtype == object
                values = values.astype(object if is_huge else float if is_mixed else np.int64)
            columns[key] = pandas.Series(values, steps, dtype=values.dtype)
        return pandas.DataFrame(columns).sort_index().rename_axis("step")

    def __repr__(self) -> str:
        heads = self._history.heads
        visible = self._history.visible
        rows = set(zip(heads.steps[visible].tolist(), heads.phases[visible].tolist(), strict=True))
        return f"Run({str(self.directory)!r}, {self.status}, {len(rows)} rows)"

    def __getstate__(self) -> dict[str, Any]:
        """What was read, as plain data and public records. The rest is worked out again."""
        derived = ("rows", "events", "alerts", "keys")
        state = {k: value for k, value in vars(self).items() if k[0] != "_" and k not in derived}
        state["_lines"] = self._columns.to_plain()
        state["_events"] = [tuple(logged) for logged in self._logged]
        state["_rank_file"] = self._rank_file.directory, self._rank_file.size
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "_lines" in state else _from_old_state(state)
        vars(self).update({name: value for name, value in state.items() if name[0] != "_"})
        self._sources: dict[str, Source] = {}  # so that reading on starts over
        self._columns = Columns.from_plain(state["_lines"])
        self._logged = [Logged(*logged) for logged in state["_events"]]
        self._rank_file = RankFile(*state["_rank_file"])
        self._look_back()

    def _start_over(self) -> None:
        self._sources = {"": Source(self.directory)}  # and attached ones, by their folders
        self._columns = Columns()
        self._logged = []
        self._rank_file = RankFile(self.directory.absolute())

    def _files(self) -> list[Lines]:
        return [lines for one in self._sources.values() for lines in (one.metrics, one.events)]

    def _read_new(self) -> None:
        files = *self._files(), self._rank_file.lines
        if not self._sources or any(lines.has_shrunk() for lines in files):
            self._start_over()
        self._rank_file.size = self._rank_file.lines.size()
        find_attached(self.directory, self._sources)
        for source in self._sources.values():
            self._columns.extend(source.metrics.read(parse_row), source.name)
            self._logged += source.new_events()
        self.skipped: int = sum(lines.skipped for lines in self._files())
        # Read last, so that on a live run it knows the attempt of every line above.
        described = _describe(self.directory)
        self.id: str = described["id"]
        self.name: str = described["name"]
        self.config: dict[str, Any] = described["config"]
        self.attempts: list[dict[str, Any]] = described["attempts"]
        self.status: str = self.attempts[-1]["status"]
        self._look_back()

    def _read_on(self) -> None:
        was_held = lock.is_held(self.directory)
        self._read_new()
        if was_held and self.status != "running":  # it may have ended after its lines were read
            self._read_new()
        last = self._history.attempts[-1]
        if self.status == "running" and not was_held and not self._is_alive(last):
            self.status = last.status = "killed"

    def _look_back(self) -> None:
        """Work out what counts, of all the lines that have been read."""
        attempts = msgspec.convert(self.attempts, list[manifest.Attempt])
        attempts[-1].status = self.status
        mark_old_rows(self._logged, attempts, self._columns)
        self._history = History(self._columns, attempts, self._logged, self._rank_file)
        self.__dict__.pop("rows", None)
        self.alerts: list[Alert] = self._history.alerts
        visible = (logged.event for logged in self._history.visible_events())
        self.events: list[Item] = [event for event in visible if isinstance(event, Item)]
        keys = {*self._history.keys, *(event.key for event in self.events)}
        self.keys: list[str] = sorted(keys, key=natural_key)

    def _is_alive(self, attempt: manifest.Attempt) -> bool:
        if lock.is_held(self.directory):
            return True
        # Some file systems' locks do not reach other hosts.
        is_far = attempt.writer is not None and attempt.writer.host != socket.gethostname()
        return is_far and lock.has_pulse(self.directory, self._history.end(attempt))


def _describe(directory: Path) -> dict[str, Any]:
    """run.json, or a stand-in where processes have attached before the job has started."""
    try:
        return manifest.load(directory)
    except FileNotFoundError:
        attached: dict[str, Source] = {}
        find_attached(directory, attached)
        if not attached:
            raise
    first = manifest.load(next(iter(attached.values())).directory)
    attempt = {"attempt": 0, "status": "waiting", "start_step": 0, "total_steps": None}
    attempt |= {"world_size": 1, "started": first["attempts"][0].get("started", 0.0)}
    return {"id": first["id"], "name": "main", "config": {}, "attempts": [attempt]}


def _from_old_state(state: dict[str, Any]) -> dict[str, Any]:
    """0.1.0 pickled the rows and events that counted, and 0.2.0 its private objects."""
    if "_history" in state:
        old = state["_columns"]
        heads = dict(zip(("steps", "phases", "times", "attempts", "ranks"), old.heads, strict=True))
        lines = {"heads": heads, "parts": old._parts, "phases": old.phases}
        events = state["_history"]._events
        rank_file = state["_history"]._rank_file  # None if 0.2.0 had loaded it from 0.1.0
        ranks = (rank_file._unread._path.parent, rank_file._size) if rank_file else (Path(), 0)
    else:
        columns = Columns()
        columns.extend(parse_row(codec.row_fields(row)) for row in state["rows"])
        lines = columns.to_plain()
        ranks = Path(), 0
        starts = [(one["attempt"], one.get("started", 0)) for one in state["attempts"]]
        events = [(starts[-1][0], event) for event in state["events"]]
        for alert in state["alerts"]:
            events.append((max((n for n, at in starts if at <= alert.time), default=0), alert))
    logged = [(attempt, event.step, event) for attempt, event in events]
    return state | {"_lines": lines, "_events": logged, "_rank_file": ranks}


def read(directory: str | os.PathLike[str]) -> Run:
    """Read a run directory, whether its job is live, finished or was killed.

    Local; never waits for the device. Raises FileNotFoundError where there is no run, and
    ValueError for one that is foreign, damaged or of a newer format.
    """
    return Run(directory)


def history_of(run: Run) -> History:
    return run._history


def read_on(run: Run) -> None:
    """Bring a snapshot up to date, reading only the lines that are new."""
    run._read_on()
