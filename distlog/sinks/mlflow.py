"""The MLflow sink.

MLflow retries for minutes, and its settings for that belong to the whole process, so they are left
alone. Metrics and files go to different endpoints, and each has its own queue of requests.
"""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from distlog.job.checks import require
from distlog.job.notice import notice
from distlog.run.codec import strict
from distlog.run.config import flatten
from distlog.run.records import Alert, Config, Histogram, Media, Record, Row, RunInfo, Table, Text
from distlog.sinks.background import Requests, mute_on_own_threads
from distlog.sinks.ending import EndingAlerts
from distlog.sinks.formatting import utf8
from distlog.sinks.revisions import Ordinals, SettledRows

_Named = TypeVar("_Named", bound=tuple[Any, ...])
_Metric = tuple[str, float, int, int]  # name, value, milliseconds, step

# What MLflow accepts. One bad name, or one byte too many, loses a whole request.
_MOST_METRICS = 1_000
_MOST_PARAMS = 100
_LONGEST_PARAM = 6_000
_LONGEST_TAG = 5_000
_LONGEST_NAME = 250
_LONGEST_FILE_NAME = 100
_MOST_BYTES = 900_000
_BYTES_AROUND_AN_ITEM = 200

_MOST_WAITING = 500  # requests in each queue
_STATUS = {"signal": "KILLED", "crash": "FAILED", "lost": "FAILED"}
_ID_TAG = "distlog.run_id"
_TABLES_TAG = "mlflow.loggedArtifacts"
# Older MLflows configure logging by closing every handler, which ends the script's own log files.
_WHILE_IMPORTING = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_CONFIGURE_LOGGING": "false"}
_NARRATORS = ("mlflow.store.db.utils", "alembic.runtime.migration", "alembic.runtime.plugins")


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
        self._tracking_uri = tracking_uri
        self._experiment = experiment
        self._adopted = None if tracking_uri or experiment else _scripts_run_id()

    def open(self, info: RunInfo) -> None:
        self._run = _TrackedRun(info, self._tracking_uri, self._experiment, self._adopted)
        self._attempt = info.attempt
        patience = info.timeout * 0.8  # so that a failure is known before the Logger gives up
        self._tracking = Requests("tracking store", patience)
        self._artifacts = Requests("artifact store", patience)
        self._ending = EndingAlerts()
        self._rows = SettledRows()
        self._ordinals = Ordinals()
        self._metrics: list[_Metric] = []
        self._highest_step = -1
        self._latest_time = 0  # in milliseconds
        self._tracking.add(self._run.connect)
        try:
            self._tracking.finish()
        except Exception:
            if not self._tracking:  # else the server may come back, and flush() reports it
                raise
        self._add_config(info.config)

    def write(self, record: Record) -> None:
        self._ending.note(record)
        if len(self._tracking) >= _MOST_WAITING:
            self._tracking.finish()  # raises while the server is away, which bounds the memory
        run = self._run
        if isinstance(record, Row):
            for row in self._rows.add(record):
                self._add_row(row)
        elif isinstance(record, Media):
            self._upload(run.log_media, self._stem("media", record.key, record.step), record)
        elif isinstance(record, Text):
            path = f"{self._stem('text', record.key, record.step)}.txt"
            self._upload(run.log_text, path, record.text)
        elif isinstance(record, Table):
            path = f"{self._stem('tables', record.key, record.step)}.json"
            self._upload(run.log_table, path, _table_text(record.columns))
        elif isinstance(record, Histogram):  # one that comes again is a correction
            path = f"{_stem('histograms', record.key, record.step)}.json"
            self._upload(run.log_text, path, _table_text(_bins(record)))
        elif isinstance(record, Alert):
            attempt = f"-attempt{record.attempt}" if record.attempt else ""
            path = f"{self._stem('alerts', record.kind, record.step)}{attempt}.txt"
            self._upload(run.log_text, path, record.message)
        elif isinstance(record, Config):
            self._add_config(record.config)

    def flush(self) -> None:
        self._tracking.finish()
        # Only now, so that the metrics of many rows share a request while the server is away.
        self._queue_metrics()
        self._tracking.finish()
        self._artifacts.start()
        self._artifacts.check()

    def close(self) -> None:
        for row in self._rows.rest():
            self._add_row(row)
        self._queue_metrics()
        cause = self._ending.cause
        status = _STATUS[cause.kind] if cause else "FINISHED"
        self._tracking.add(functools.partial(self._run.end, status))
        try:
            self._tracking.finish(is_last_chance=True)
        finally:
            if self._tracking:
                # The Logger counts what was written as delivered, so it cannot tell of this.
                notice(
                    f"sinks.Mlflow closed with {len(self._tracking) + len(self._artifacts):,} "
                    "request(s) unanswered, so its run is incomplete; `distlog export` makes a "
                    "whole copy"
                )
            else:
                self._artifacts.finish(is_last_chance=True)

    def _upload(self, function: Callable[[str, Any], None], path: str, content: object) -> None:
        if len(self._artifacts) >= _MOST_WAITING:
            self._tracking.finish()  # which makes the run
            self._artifacts.finish()
        self._artifacts.add(functools.partial(function, path, content))

    def _stem(self, folder: str, key: str, step: int) -> str:
        """A later attempt's item gets the name of the earlier attempt's, and replaces it."""
        stem = _stem(folder, key, step)
        ordinal = self._ordinals.next(f"{folder}/{key}", step)
        return stem if ordinal == 1 else f"{stem}-{ordinal - 1}"

    def _add_config(self, config: Mapping[str, Any]) -> None:
        self._tracking.add(functools.partial(self._run.log_config, config))
        path = f"config/attempt{self._attempt}.json"
        self._upload(self._run.log_text, path, json.dumps(dict(config)))

    def _add_row(self, row: Row) -> None:
        when = round(row.time * 1000)
        if row.step <= self._highest_step:
            # Of two values at one step MLflow prefers the later, and at equal times the larger.
            when = max(when, self._latest_time + 1)
        self._highest_step = max(self._highest_step, row.step)
        self._latest_time = max(self._latest_time, when)
        self._metrics += [(valid_name(k), float(v), when, row.step) for k, v in row.values.items()]
        if len(self._metrics) + len(row.values) > _MOST_METRICS:  # the next row would not fit
            self._queue_metrics()
            self._tracking.wait()  # now, so that the Logger sees the pace

    def _queue_metrics(self) -> None:
        for batch in _batches(self._metrics, _MOST_METRICS):
            self._tracking.add(functools.partial(self._run.log_metrics, batch))
        self._metrics = []


class _TrackedRun:
    """One MLflow run. Every method may block, and may be called again after an error."""

    def __init__(
        self, info: RunInfo, tracking_uri: str | None, experiment: str | None, adopted: str | None
    ) -> None:
        self._mlflow = _import_mlflow()
        self._info = info
        self._experiment = experiment
        self._is_adopted = adopted is not None
        self._known_id = adopted
        self._uri = tracking_uri or self._mlflow.get_tracking_uri()
        self._clock_lag = 0  # milliseconds by which this host is behind the earlier attempts

    @functools.cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._uri)

    @property
    def _id(self) -> str:
        self._known_id = self._known_id or self._find_or_create()
        return self._known_id

    def connect(self) -> None:
        self._client.set_tag(self._id, "distlog.directory", utf8(str(self._info.directory)), True)

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Params cannot change, so a value that has changed becomes a tag."""
        entities = self._mlflow.entities
        stored = self._client.get_run(self._id).data
        params = []
        tags = []
        for key, value in flatten(config, ".").items():
            text = utf8(value if isinstance(value, str) else json.dumps(value))[:_LONGEST_PARAM]
            name = valid_name(key)
            tag = valid_name(f"config.{key}")
            if name not in stored.params:
                params.append((name, text))
            elif text != stored.tags.get(tag, stored.params[name]):
                tags.append((tag, text[:_LONGEST_TAG]))
        for batch in _batches(tags, _MOST_PARAMS):
            self._log_batch(tags=[entities.RunTag(*pair) for pair in batch])
        for batch in _batches(params, _MOST_PARAMS):
            self._log_batch(params=[entities.Param(*pair) for pair in batch])

    def log_metrics(self, metrics: list[_Metric]) -> None:
        make = self._mlflow.entities.Metric
        lag = self._clock_lag
        self._log_batch(metrics=[make(k, v, when + lag, step) for k, v, when, step in metrics])

    def log_media(self, stem: str, media: Media) -> None:
        if media.kind == "image":
            from PIL import Image

            with Image.open(media.path, formats=("PNG",)) as picture:
                self._client.log_image(
                    self._id,
                    picture,
                    key=valid_name(media.key, for_file=True),
                    step=media.step,
                    timestamp=round(media.time * 1000) + self._clock_lag,
                    synchronous=True,
                )
        else:
            folder, _, name = stem.rpartition("/")
            with tempfile.TemporaryDirectory(prefix="distlog-") as staging:
                shutil.copyfile(media.path, copy := Path(staging, name + media.path.suffix))
                self._client.log_artifact(self._id, str(copy), folder)
        if any(media.captions):
            self.log_text(f"{stem}.captions.txt", "\n".join(media.captions))

    def log_text(self, path: str, text: str) -> None:
        self._client.log_text(self._id, utf8(text), path)

    def log_table(self, path: str, text: str) -> None:
        """What `MlflowClient.log_table` stores, which needs pandas and rounds to ten digits."""
        self.log_text(path, text)
        listed = json.loads(self._client.get_run(self._id).data.tags.get(_TABLES_TAG, "[]"))
        if (entry := {"path": path, "type": "table"}) not in listed:
            listed.append(entry)
        while len(json.dumps(listed)) > _LONGEST_TAG:  # the list is one tag: keep the latest
            del listed[0]
        self._client.set_tag(self._id, _TABLES_TAG, json.dumps(listed), True)

    def end(self, status: str) -> None:
        if self._is_adopted:
            return
        try:
            number = self._mlflow.entities.RunStatus.from_string(status)
            store = self._client._tracking_client.store
            store.update_run_info(self._id, number, round(time.time() * 1000), None)
        except (AttributeError, TypeError):
            # The public way prints, and stops the script's own asynchronous logging.
            self._client.set_terminated(self._id, status)

    def _log_batch(self, **items: list[Any]) -> None:
        self._client.log_batch(self._id, **items, synchronous=True)

    def _find_or_create(self) -> str:
        experiment = self._experiment_id()
        own_id = valid_name(self._info.run_id)
        for run in self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{own_id}'"):
            self._client.update_run(run.info.run_id, status="RUNNING")
            with contextlib.suppress(AttributeError):
                latest = max((one.timestamp for one in run.data.to_proto().metrics), default=0)
                self._clock_lag = max(latest + 1 - round(time.time() * 1000), 0)
            return str(run.info.run_id)
        name = utf8(self._info.directory.name)
        return str(self._client.create_run(experiment, None, {_ID_TAG: own_id}, name).info.run_id)

    def _experiment_id(self) -> str:
        # mlflow.set_experiment() sets the id, which means nothing in another store.
        is_scripts_store = self._uri == self._mlflow.get_tracking_uri()
        chosen = os.environ.get("MLFLOW_EXPERIMENT_ID") if is_scripts_store else None
        name = self._experiment or (None if chosen else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        if not name:
            return chosen or _default_experiment(self._uri, is_scripts_store)
        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except self._mlflow.MlflowException:  # another job may have been quicker
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)


@functools.lru_cache(maxsize=2**15)
def valid_name(key: str, *, for_file: bool = False) -> str:
    """A key that needs changing gets a hash, so that no two meet, in this attempt or another.

    >>> valid_name("val/loss"), valid_name("val/acc@1")
    ('val/loss', 'val/acc_1-4739979c')
    """
    refused = r"[^a-zA-Z0-9_.\- ]" if for_file else r"[^\w.\- ]"  # older servers refuse ":" too
    parts = (re.sub(refused, "_", part) for part in key.split("/"))
    name = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    longest = _LONGEST_FILE_NAME if for_file else _LONGEST_NAME
    if name == key and len(key) <= longest:
        return key
    digest = hashlib.sha256(utf8(key).encode()).hexdigest()
    return f"{name[: longest - 9]}-{digest[:8]}"


def _stem(folder: str, key: str, step: int) -> str:
    """Artifacts have no step, so it goes in the name."""
    return f"{folder}/{valid_name(key, for_file=True)}/{step:08d}"


def _batches(items: Iterable[_Named], most: int) -> Iterator[list[_Named]]:
    """MLflow's client splits a request by count, but not by size."""
    batch: list[_Named] = []
    size = 0
    for item in items:
        cost = sum(len(json.dumps(part)) for part in item[:2] if isinstance(part, str))
        cost += _BYTES_AROUND_AN_ITEM
        if len(batch) == most or size + cost > _MOST_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(item)
        size += cost
    if batch:
        yield batch


def _bins(histogram: Histogram) -> dict[str, tuple[Any, ...]]:
    bins = {"from": histogram.edges[:-1], "to": histogram.edges[1:], "count": histogram.counts}
    if not histogram.non_finite:
        return dict(bins)
    rest = {"from": "non-finite", "to": None, "count": histogram.non_finite}
    return {name: (*cells, rest[name]) for name, cells in bins.items()}


def _table_text(columns: Mapping[str, tuple[Any, ...]]) -> str:
    rows = [
        [strict(cell) if isinstance(cell, float) else cell for cell in cells]
        for cells in zip(*columns.values(), strict=True)
    ]
    return json.dumps({"columns": list(columns), "data": rows})


def _default_experiment(uri: str, is_scripts_store: bool) -> str:
    """MLflow's own choice, which in a Databricks notebook is that notebook's experiment."""
    chosen = None
    if is_scripts_store:
        with contextlib.suppress(ImportError, AttributeError):
            registry = importlib.import_module("mlflow.tracking.default_experiment.registry")
            chosen = registry.get_experiment_id()
    if uri.startswith("databricks") and chosen in (None, "0"):
        raise ValueError("Databricks has no default experiment here; pass experiment='/Users/...'")
    return str(chosen or "0")


def _scripts_run_id() -> str | None:
    """Must run on the script's thread, since each thread has its own active run."""
    active_run = getattr(sys.modules.get("mlflow"), "active_run", None)
    run = active_run() if active_run else None
    return str(run.info.run_id) if run else os.environ.get("MLFLOW_RUN_ID")


def _import_mlflow() -> Any:
    """The script's own settings win, and so does its own earlier import."""
    for logger in _NARRATORS:  # of the making of a store
        mute_on_own_threads(logger)
    unset = () if "mlflow" in sys.modules else _WHILE_IMPORTING.keys() - os.environ.keys()
    os.environ.update({name: _WHILE_IMPORTING[name] for name in unset})
    try:
        return importlib.import_module("mlflow")
    finally:
        for name in unset:
            os.environ.pop(name, None)
