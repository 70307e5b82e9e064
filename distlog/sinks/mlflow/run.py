"""One MLflow run. Every method may block, and may be called again after an error."""

import functools
import importlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from distlog.run.codec import strict
from distlog.run.config import flatten
from distlog.run.records import Alert, Media, RunInfo, Table, Text
from distlog.sinks.background import mute_on_own_threads
from distlog.sinks.mlflow.limits import LONGEST_VALUE, MOST_PARAMS, batches, valid_name

Point = tuple[str, float, int, int]  # name, value, milliseconds, step

_ID_TAG, _TABLES_TAG = "distlog.run_id", "mlflow.loggedArtifacts"
_NO_TELEMETRY = "MLFLOW_DISABLE_TELEMETRY"
_DEFAULT_EXPERIMENT = "0"


class TrackedRun:
    def __init__(
        self, info: RunInfo, tracking_uri: str | None, experiment: str | None, adopted: str | None
    ) -> None:
        self._mlflow = _import_mlflow()
        self._info, self._experiment, self._adopted = info, experiment, adopted
        self._given_uri = tracking_uri
        self._uri = tracking_uri or self._mlflow.get_tracking_uri()
        self._known_id: str | None = None
        self._names: Counter[str] = Counter()

    @functools.cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._uri)

    @property
    def _id(self) -> str:
        self._known_id = self._known_id or self._adopted or self._find_or_create()
        return self._known_id

    def connect(self) -> None:
        self._client.set_tag(self._id, "distlog.directory", str(self._info.directory), True)

    def log_config(self) -> None:
        """Params cannot change, so a value that a resumed job changed becomes a tag."""
        entities, stored = self._mlflow.entities, self._client.get_run(self._id).data
        params, tags = [], []
        for key, value in flatten(self._info.config, ".").items():
            text = _utf8(value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]
            name, tag = valid_name(key), valid_name(f"config.{key}")
            if name not in stored.params:
                params.append((name, text))
            elif text != stored.tags.get(tag, stored.params[name]):
                tags.append((tag, text))
        for batch in batches(tags, MOST_PARAMS):
            self._log_batch(tags=[entities.RunTag(*pair) for pair in batch])
        for batch in batches(params, MOST_PARAMS):
            self._log_batch(params=[entities.Param(*pair) for pair in batch])
        self._write(f"config/attempt{self._info.attempt}.json", json.dumps(dict(self._info.config)))

    def log_points(self, points: list[Point]) -> None:
        self._log_batch(metrics=[self._mlflow.entities.Metric(*point) for point in points])

    def log_media(self, media: Media) -> None:
        stem = self._stem("media", media.key, media.step)
        if media.kind == "image":
            from PIL import Image

            with Image.open(media.path, formats=("PNG",)) as picture:
                self._client.log_image(
                    self._id,
                    picture,
                    key=valid_name(media.key, for_file=True),
                    step=media.step,
                    timestamp=round(media.time * 1000),
                    synchronous=True,
                )
        else:
            folder, _, name = stem.rpartition("/")
            with tempfile.TemporaryDirectory(prefix="distlog-") as staging:
                shutil.copyfile(media.path, copy := Path(staging, name + media.path.suffix))
                self._client.log_artifact(self._id, str(copy), folder)
        if any(media.captions):
            self._write(f"{stem}.captions.txt", "\n".join(media.captions))

    def log_text(self, text: Text) -> None:
        self._write(f"{self._stem('text', text.key, text.step)}.txt", text.text)

    def log_alert(self, alert: Alert) -> None:
        self._write(f"{self._stem('alerts', alert.kind, alert.step)}.txt", alert.message)

    def log_histogram(self, bins: Table) -> None:
        self._write_table("histograms", bins)

    def log_table(self, table: Table) -> None:
        """What `MlflowClient.log_table` stores, which needs pandas and rounds to ten digits."""
        path = self._write_table("tables", table)
        listed = json.loads(self._client.get_run(self._id).data.tags.get(_TABLES_TAG, "[]"))
        listed.append({"path": path, "type": "table"})
        while len(json.dumps(listed)) > LONGEST_VALUE:  # the list is one tag: keep the latest
            del listed[0]
        self._client.set_tag(self._id, _TABLES_TAG, json.dumps(listed), True)

    def end(self, status: str) -> None:
        if not self._adopted:
            # Not set_terminated(), which prints, and stops the script's own asynchronous logging.
            number = self._mlflow.entities.RunStatus.from_string(status)
            store = self._client._tracking_client.store
            store.update_run_info(self._id, number, round(time.time() * 1000), None)

    def _find_or_create(self) -> str:
        experiment, own_id = self._experiment_id(), valid_name(self._info.run_id)
        for run in self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{own_id}'"):
            self._client.update_run(run.info.run_id, status="RUNNING")
            return str(run.info.run_id)
        name = _utf8(self._info.directory.name)
        return str(self._client.create_run(experiment, None, {_ID_TAG: own_id}, name).info.run_id)

    def _experiment_id(self) -> str:
        # mlflow.set_experiment() sets the id, which means nothing in another store.
        is_scripts_store = self._given_uri in (None, self._mlflow.get_tracking_uri())
        chosen = os.environ.get("MLFLOW_EXPERIMENT_ID") if is_scripts_store else None
        name = self._experiment or (None if chosen else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        if not name:
            return chosen or _DEFAULT_EXPERIMENT
        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except self._mlflow.MlflowException:  # another job may have been quicker
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def _log_batch(self, **items: list[Any]) -> None:
        self._client.log_batch(self._id, **items, synchronous=True)

    def _stem(self, folder: str, key: str, step: int) -> str:
        """Artifacts have no step, so it goes in a name that no earlier item has."""
        stem = f"{folder}/{valid_name(key, for_file=True)}/{step:08d}"
        stem += f"-attempt{self._info.attempt}" if self._info.attempt else ""
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else f"{stem}-{self._names[stem] - 1}"

    def _write_table(self, folder: str, table: Table) -> str:
        rows = [
            [strict(cell) if isinstance(cell, float) else cell for cell in cells]
            for cells in zip(*table.columns.values(), strict=True)
        ]
        path = f"{self._stem(folder, table.key, table.step)}.json"
        self._write(path, json.dumps({"columns": list(table.columns), "data": rows}))
        return path

    def _write(self, path: str, text: str) -> None:
        self._client.log_text(self._id, _utf8(text), path)


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _import_mlflow() -> Any:
    """With its telemetry off, unless the script has imported it or has set the variable."""
    mute_on_own_threads("mlflow.store.db.utils")  # it narrates the making of a store
    if "mlflow" in sys.modules or _NO_TELEMETRY in os.environ:
        return importlib.import_module("mlflow")
    os.environ[_NO_TELEMETRY] = "true"
    try:
        return importlib.import_module("mlflow")
    finally:
        os.environ.pop(_NO_TELEMETRY, None)
