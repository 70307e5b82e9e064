"""TensorBoard shows what `read` gives, under both of its loaders."""

import dataclasses
import html
import importlib
import itertools
import json
import math
import random
import re
import sys
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

import distlog
from distlog import sinks
from distlog.sinks.tensorboard import event_log
from tests.support import written_runs
from tests.support.logs import quiet, train
from tests.support.ranks import until
from tests.support.readers import replay, tensorboard_events, tensorboard_server

MISSING = "distlog/missing_ranks"
EVAL = "attached/eval"
KEYS = ["loss", "lr", "accuracy", "val/loss"]


class Attempt:
    """Gives each record to a run directory and to the sink, as the writer does."""

    clock = itertools.count(written_runs.START)

    def __init__(self, directory, start=0, *, is_inferred=False):
        manifest = directory / "run.json"
        attempts = json.loads(manifest.read_text())["attempts"] if manifest.exists() else []
        self.directory = directory
        self.number = len(attempts)
        facts = {"start_step": start, "start_is_inferred": is_inferred, "world_size": 3}
        written_runs.write_run(
            directory, attempts=[*attempts, written_runs.attempt(self.number, **facts)]
        )
        progress = sinks.Progress(start, start, start_is_inferred=is_inferred)
        info = sinks.RunInfo(directory, "id", "main", self.number, {}, 3, progress=lambda: progress)
        self.sink = sinks.TensorBoard()
        self.sink.open(info)

    def row(self, step, values, phase=None, missing=(), count=math.inf, folder="", is_live=True):
        ahead = count if count < step else None
        row = sinks.Row(step, values, phase, next(self.clock), self.number, 3, missing, ahead)
        line = written_runs.row(step, values, phase=phase, attempt=self.number, ranks=3)
        line |= {"_time": row.time, "_missing": missing, "_logged_at": min(count, step)}
        if folder:
            written_runs.write_run(self.directory / folder)
        written_runs.append(self.directory / folder / "metrics.jsonl", [line])
        if is_live:
            self.sink.write(dataclasses.replace(row, attempt=-1) if folder else row)

    def text(self, step, text, count=math.inf):
        item = sinks.Text(step, "note", text, next(self.clock))
        line = dataclasses.asdict(item) | {"type": "text", "attempt": self.number}
        written_runs.append(
            self.directory / "events.jsonl", [line | {"logged_at": min(count, step)}]
        )
        self.sink.write(item)


def random_run(directory, seed):
    """Points at any step, corrections, and attempts that are killed, resumed or only evaluate."""
    chance = random.Random(seed)
    count = 0
    for is_last in [False] * chance.randrange(4) + [True]:
        count = chance.choice([0, count, chance.randint(0, count)])
        is_inferred = seed % 3 == 0 and directory.exists()
        attempt = Attempt(directory, count, is_inferred=is_inferred)
        trains = chance.random() < 0.8
        for _ in range(chance.randrange(40)):
            step = max(count + chance.choice([0, 0, 0, -1, -5, -30, 50]), 0)
            what = chance.choice(["train", "train", "point", "val", "text", "flush", "attached"])
            if what == "train" and trains:
                count += 1
                missing = chance.choice([(), (), (), (1,), (1, 2)]) * (seed % 3 == 1)
                attempt.row(count, {"loss": chance.random(), "lr": 0.1}, missing=missing)
            elif what == "point" and trains:
                attempt.row(step, {chance.choice(KEYS[:3]): chance.random()}, count=count)
            elif what == "val":
                attempt.row(step, {"val/loss": chance.random()}, "val", count=count)
            elif what == "text":
                attempt.text(step, f"{chance.random()}", count)
            elif what == "flush":
                attempt.sink.flush()
            elif what == "attached":
                attempt.row(step, {"attached": chance.random()}, folder=EVAL)
        if is_last or chance.random() < 0.5:
            attempt.sink.close()
        if not is_last and chance.random() < 0.3:
            attempt.row(count, {"attached": chance.random()}, folder=EVAL, is_live=False)


def expected(directory):
    """By tag, the points that TensorBoard should show."""
    run = distlog.read(directory)
    tags = {
        key: [[step, float(np.float32(value))] for step, value in run.series(key).items()]
        for key in [*KEYS, "attached"]
    }
    marks = {}
    for row in run.rows:
        marks[row.step] = max(marks.get(row.step, 0), len(row.missing))
    tags[MISSING] = [[step, size] for step, size in marks.items() if size]
    notes = [item for item in run.events if item.key == "note"]
    tags |= {"note": [], "note/2": [], "note/3": []}
    for step, items in itertools.groupby(notes, lambda item: item.step):
        for tag, item in zip(["note", "note/2", "note/3"], items, strict=False):
            tags[tag].append([step, item.text])
    return tags


def served(get, run, tag):
    if not tag.startswith(("note", "distlog/alerts", "~worst/loss_max_")):
        return [point[1:] for point in get("plugin/scalars/scalars", **at(run, tag)) or ()]
    texts = get("plugin/text/text", **at(run, tag)) or ()
    return [[one["step"], html.unescape(re.sub("<.*?>", "", one["text"])).strip()] for one in texts]


def at(run, tag):
    return {"run": f"{run}/tensorboard", "tag": tag, "wait": False}


def assert_served(get, root, run):
    wanted = expected(root / run)
    deadline = time.monotonic() + 20
    while (got := {tag: served(get, run, tag) for tag in wanted}) != wanted:
        if time.monotonic() > deadline:
            assert got == wanted, run
        time.sleep(0.1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tensorboard")
    for seed in range(30):
        random_run(root / f"random{seed}", seed)

    def attempt(name, start, steps, value):
        config = {"lr": value / 10, "model": {"layers": [1, 2]}}
        options = {"every": 10, "start_step": start, "sinks": "tensorboard", "config": config}
        with quiet(root / name, **options) as log:
            with log.phase("val"):
                log.scalar("loss", value)
            for _ in range(steps):
                log.scalar("loss", value + log.global_step / 7)
                log.step()
            if steps:
                with log.phase("val"):
                    log.scalar("loss", value)
                log.images("image", torch.ones(3, 8, 8), step=log.global_step - 10)

    attempt("resumed", 0, 150, 1)
    attempt("resumed", 100, 20, 2)
    attempt("restarted", 0, 50, 1)
    attempt("restarted", 0, 20, 2)
    attempt("evaluated", 0, 50, 1)
    attempt("evaluated", 20, 0, 2)

    for steps, value in (range(1, 60), 1), (range(41, 50), 2):  # resumed by Fabric's steps alone
        with distlog.Logger(root / "fabric", sinks="tensorboard") as log:
            fabric = distlog.FabricLogger(log)
            fabric.log_hyperparams({"lr": value})
            for step in steps:
                if step % 10 == 1:
                    fabric.log_metrics({"accuracy": value}, step=step // 10)
                fabric.log_metrics({"loss": value}, step=step)

    with mock.patch("time.time", lambda now=time.time: now() + 300):
        ahead = Attempt(root / "skewed")
        ahead.row(1, {"loss": 1.0})
        ahead.sink.close()
    behind = Attempt(root / "skewed")
    behind.row(1, {"loss": 2.0})
    behind.sink.close()

    watched = {"loss": 2.0, "loss_max": 9.0, "loss_max_rank": 3, "loss_max_step": 4, "huge": 1e300}
    records = [
        sinks.Row(5, watched),
        sinks.Histogram(5, "reward", (9,), (0.0, 1.0)),
        sinks.Histogram(6, "reward", (2,), (4.0, 4.0)),
        sinks.Histogram(5, "reward", (1, 2, 3), (-8.0, 0.0, 0.25, 64.0)),
        *(sinks.Alert("late", step, (1,), f"number {n}") for n, step in enumerate([7, 3, 7])),
        sinks.Config(7, {"lr": 0.5, "seed": 1}),
    ]
    replay(sinks.TensorBoard(), root / "odds", records, config={"lr": 0.5})
    return root


@pytest.fixture(scope="module", params=[True, False], ids=["rust loader", "python loader"])
def get(root, request):
    with tensorboard_server(root, fast=request.param) as get:
        yield get


@pytest.mark.ranks
def test_the_server_shows_what_read_gives(root, get):
    randoms = (path.name for path in root.glob("random*"))
    for run in "resumed", "restarted", "evaluated", "skewed", "fabric", *randoms:
        assert_served(get, root, run)
    assert served(get, "evaluated", "val/loss") == [[0, 1], [20, 2], [50, 1]]
    assert served(get, "fabric", "loss") == [[step, 1 + (step > 40)] for step in range(1, 50)]
    images = get("plugin/images/images", run="resumed/tensorboard", tag="image")
    assert [image["step"] for image in images] == [110]


@pytest.mark.ranks
def test_a_running_server_follows_corrections_and_a_resume(root, get, request):
    name = f"live {request.node.callspec.id}"
    first = Attempt(root / name)
    for step in range(1, 6):
        first.row(step, {"loss": 1.0, "lr": 1.0}, missing=(2,) * (step in (2, 5)))
        first.text(step, "dead")
    first.text(3, "dead too")
    first.sink.flush()
    assert_served(get, root, name)
    assert served(get, name, MISSING) == [[2, 1], [5, 1]]
    first.row(2, {"loss": 2.0, "lr": 2.0})
    first.sink.close()
    second = Attempt(root / name, 3)
    second.text(3, "alive")
    second.row(4, {"loss": 4.0})
    second.sink.flush()
    assert_served(get, root, name)
    assert served(get, name, "loss") == [[1, 1], [2, 2], [3, 1], [4, 4]]
    assert served(get, name, "note")[2:] == [[3, "alive"]]
    assert served(get, name, "note/2") == served(get, name, MISSING) == []
    # The dashboards' lists must bear tags whose every point is gone.
    for route in "scalars/tags", "text/tags", "timeseries/tags":
        assert get(f"plugin/{route}", wait=False)


@pytest.mark.ranks
def test_histograms_alerts_and_the_worst_values(get):
    histograms = get("plugin/histograms/histograms", run="odds/tensorboard", tag="reward")
    bins = {5: [[-8, 0, 1], [0, 0.25, 2], [0.25, 64, 3]], 6: [[4, 4, 2]]}
    assert [tuple(point[1:]) for point in histograms] == list(bins.items())
    alerts = {
        step: re.findall(r"number \d", s) for step, s in served(get, "odds", "distlog/alerts")
    }
    assert alerts == {3: ["number 1"], 7: ["number 0", "number 2"]}
    assert set(get("plugin/scalars/tags")["odds/tensorboard"]) == {
        "loss",
        "huge",
        "~worst/loss_max",
    }
    assert served(get, "odds", "~worst/loss_max_rank") == [[5, "3"]]
    assert served(get, "odds", "huge") == [[5, "Infinity"]]


@pytest.mark.ranks
def test_trials_have_the_runs_name_and_its_latest_config(get):
    request = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 99}

    def trials():
        found = get("plugin/hparams/session_groups", request=json.dumps(request))["sessionGroups"]
        return len(found) == 5 and {one["name"].split()[0]: one["hparams"] for one in found}

    found = until(trials)
    assert found["resumed"] == {"lr": 0.2, "model.layers": "[1, 2]"}
    assert found["fabric"] == {"lr": 2}
    assert found["odds"] == {"lr": 0.5, "seed": 1}


def test_a_resume_writes_only_what_differs(root):
    files = sorted((root / "resumed/tensorboard").glob("*.000[01].*"))
    assert files[1].stat().st_size < files[0].stat().st_size


def test_memory_and_the_file_stay_bounded_when_a_key_keeps_going_back(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "_ALLOWANCE", 100_000)
    sink = sinks.TensorBoard()
    sink.open(sinks.RunInfo(tmp_path, "id", "main", 0, {}, 1))
    tracemalloc.start()
    for step in range(1_500):
        sink.write(sinks.Row(step, {"loss": 1.0}))
    sink.flush()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10_000
    [file] = (tmp_path / "tensorboard").iterdir()
    size = file.stat().st_size
    for step in range(100):
        sink.write(sinks.Row(step, {"loss": 2.0}))
        sink.flush()
    sink.close()
    assert file.stat().st_size < 5 * size
    points = tensorboard_events(tmp_path / "tensorboard").Scalars("loss")
    assert [point.value for point in points] == [2] * 100 + [1] * 1_400


def test_without_the_fast_checksum(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "google_crc32c", None)
        importlib.reload(event_log)
        assert event_log.crc32c.__module__.startswith("tensorboard")
        with quiet(tmp_path, sinks=distlog.sinks.TensorBoard(tmp_path / "elsewhere")) as log:
            train(log, 2)
    importlib.reload(event_log)
    assert len(tensorboard_events(tmp_path / "elsewhere").Scalars("loss")) == 2


def test_several_items_at_one_step_and_their_captions_all_show(tmp_path):
    with quiet(tmp_path, sinks="tensorboard") as log:
        for step in (2, 1):
            clips, captions = torch.zeros(2, 1, 80), ["第一", "*second*"]
            log.audio("speech", clips, sample_rate=8000, captions=captions, step=step)
    events = tensorboard_events(tmp_path / "tensorboard")
    for tag, caption in zip(("speech", "speech/2"), captions, strict=True):
        assert [clip.step for clip in events.Audio(tag)] == [1, 2]
        assert caption in events.Tensors(f"{tag}/captions")[1].tensor_proto.string_val[0].decode()
