"""Reading each sink back with its own tool."""

import contextlib
import hashlib
import json
import os
import re
import struct
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from distlog.sinks import RunInfo
from tests.support.ranks import launch, until


def replay(sink, directory, records, **info):
    """Give `records` to a sink as the writer would."""
    run_id = hashlib.sha256(bytes(directory)).hexdigest()[:12]
    facts = {"run_id": run_id, "name": "main", "attempt": 0, "config": {}, "world_size": 1}
    sink.open(RunInfo(directory, **facts | info))
    for record in records:
        sink.write(record)
        getattr(sink, "flush", lambda: None)()
    sink.close()


def tensorboard_events(directory):
    from tensorboard.backend.event_processing import event_accumulator as reader

    keep_all = reader.STORE_EVERYTHING_SIZE_GUIDANCE
    return reader.EventAccumulator(str(directory), keep_all).Reload()


@contextlib.contextmanager
def tensorboard_server(directory, *, fast=True):
    """Yields `get(route, **query)`, which waits until the server has loaded what is asked for."""
    options = ["--host=127.0.0.1", "--port=0", f"--load_fast={str(fast).lower()}"]
    options += ["--reload_interval=1", "--samples_per_plugin=scalars=9999,text=999,images=999"]
    server = launch([sys.executable, "-m", "tensorboard.main", f"--logdir={directory}", *options])
    try:
        address = next(m[0] for line in server.stdout if (m := re.search(r"http://127\S+/", line)))
        threading.Thread(
            target=server.stdout.read, daemon=True
        ).start()  # or its log fills the pipe
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def fetch(route, query):
            url = f"{address}data/{route}?{urllib.parse.urlencode(query)}"
            with contextlib.suppress(urllib.error.HTTPError), direct.open(url, timeout=30) as reply:
                return json.load(reply)

        def get(route, *, wait=True, **query):
            return until(lambda: fetch(route, query)) if wait else fetch(route, query)

        yield get
    finally:
        os.killpg(server.pid, 9)
        server.wait()


class WandbRun:
    """An offline run's file, decoded with W&B's own protobuf."""

    def __init__(self, path):
        from wandb.proto.wandb_internal_pb2 import Record

        self.files = path.parent / "files"

        def is_finished():  # W&B's own process may still be writing after finish() has returned
            self.records = [Record.FromString(payload) for payload in _payloads(path.read_bytes())]
            return self.of_type("exit")

        until(is_finished)
        self.id = self.of_type("run")[0].run_id
        self.history = [_row(history.item) for history in self.of_type("history")]
        updates = [self.of_type("run")[0].config, *self.of_type("config")]
        self.config = _row([item for config in updates for item in config.update])

    def of_type(self, name):
        return [getattr(r, name) for r in self.records if r.WhichOneof("record_type") == name]

    def series(self, key):
        return {row["distlog/step"]: row[key] for row in self.history if key in row}

    def media(self, key):
        return {step: self.files / item["path"] for step, item in self.series(key).items()}


def wandb_runs(directory):
    return [WandbRun(path) for path in sorted(Path(directory).glob("wandb/offline-run-*/*.wandb"))]


class MlflowRun:
    def __init__(self, client, run):
        self.client, self.info, self.data = client, run.info, run.data
        root = Path(urllib.parse.unquote(urllib.parse.urlsplit(run.info.artifact_uri).path))
        self.files = {p.relative_to(root).as_posix(): p for p in root.rglob("*") if p.is_file()}

    def series(self, key):
        points = self.client.get_metric_history(self.info.run_id, key)
        return {point.step: point.value for point in sorted(points, key=lambda p: p.timestamp)}


def mlflow_runs(uri, experiment="Default"):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return [MlflowRun(client, run) for run in runs]


def _payloads(data):
    at, payload = 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        payload += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4) and at <= len(data):
            yield payload
            payload = b""


def _row(items):
    row = {}
    for item in items:
        *parents, name = item.nested_key or [item.key]
        level = row
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = json.loads(item.value_json)
    return row
