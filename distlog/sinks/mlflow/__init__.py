"""The MLflow sink."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from distlog.job.checks import require
from distlog.run.records import Alert, Histogram, Media, Record, Row, RunInfo, Table, Text
from distlog.sinks.ending import Ending
from distlog.sinks.mlflow.limits import MOST_METRICS, batches, valid_name
from distlog.sinks.mlflow.requests import Requests
from distlog.sinks.mlflow.run import Point, TrackedRun

_MOST_WAITING = 500  # requests
_STATUS = {None: "FINISHED", "signal": "KILLED", "crash": "FAILED", "lost": "FAILED"}


class Mlflow:
    """Logs to one MLflow run per run directory. Needs `mlflow`.

    `tracking_uri` and `experiment` (a name, which is created if it is new) default to MLflow's own
    settings. If neither is given, a run that the script has already started is adopted, and is not
    ended.
    """

    def __init__(self, *, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        require("mlflow", "sinks.Mlflow")
        for name, value in (("tracking_uri", tracking_uri), ("experiment", experiment)):
            if not isinstance(value, str | None):
                raise TypeError(f"sinks.Mlflow: {name} is a {type(value).__name__}; pass a string")
        self._tracking_uri, self._experiment = tracking_uri, experiment
        self._adopted = None if tracking_uri or experiment else _scripts_run_id()

    def open(self, info: RunInfo) -> None:
        self._run = TrackedRun(info, self._tracking_uri, self._experiment, self._adopted)
        self._requests = Requests(info.timeout)
        self._ending = Ending(info.attempt)
        self._points: list[Point] = []
        self._latest: dict[str | None, tuple[int, int]] = {}  # each phase's step and time
        self._requests.add(self._run.connect)
        try:
            self._requests.send()
        except Exception:
            if not self._requests.waiting:  # else the server may come back, and flush() reports it
                raise
        self._requests.add(self._run.log_config)

    def write(self, record: Record) -> None:
        self._ending.note(record)
        if self._requests.waiting >= _MOST_WAITING:
            self._requests.send()  # raises while the server is away, which bounds the memory
        run = self._run
        if isinstance(record, Row):
            self._add_row(record)
        elif isinstance(record, Media):
            self._add(run.log_media, record)
        elif isinstance(record, Text):
            self._add(run.log_text, record)
        elif isinstance(record, Table):
            self._add(run.log_table, record)
        elif isinstance(record, Histogram):
            columns: dict[str, Any] = {"from": record.edges[:-1], "to": record.edges[1:]}
            columns["count"] = record.counts
            if record.non_finite:
                rest = {"from": "non-finite", "to": None, "count": record.non_finite}
                columns = {name: (*cells, rest[name]) for name, cells in columns.items()}
            self._add(run.log_histogram, Table(record.step, record.key, columns))
        elif isinstance(record, Alert):
            self._add(run.log_alert, record)

    def flush(self) -> None:
        self._requests.send()
        # Only now, so that the points of many rows share a request while the server is away.
        self._add_points()
        self._requests.send()

    def close(self) -> None:
        self._add_points()
        self._add(self._run.end, _STATUS[self._ending.cause])
        self._requests.send(is_last_chance=True)

    def _add(self, function: Callable[[Any], None], argument: object) -> None:
        self._requests.add(functools.partial(function, argument))

    def _add_row(self, row: Row) -> None:
        # Of two values at one step MLflow prefers the later, and at equal times the larger.
        when, (step, before) = round(row.time * 1000), self._latest.get(row.phase, (-1, 0))
        when = max(when, before + 1) if step == row.step else when
        self._latest[row.phase] = row.step, when
        self._points += [(valid_name(k), float(v), when, row.step) for k, v in row.values.items()]
        if len(self._points) >= MOST_METRICS:
            self._add_points()

    def _add_points(self) -> None:
        points, self._points = self._points, []
        for batch in batches(points, MOST_METRICS):
            self._add(self._run.log_points, batch)


def _scripts_run_id() -> str | None:
    """Must run on the script's thread, since each thread has its own active run."""
    active_run = getattr(sys.modules.get("mlflow"), "active_run", None)
    run = active_run() if active_run else None
    return str(run.info.run_id) if run else os.environ.get("MLFLOW_RUN_ID")
