"""What earlier versions stored still opens, and what was written against them still runs."""

import json
import pickle
import pickletools
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import distlog
from distlog import sinks
from distlog.view.demo import torchrun
from tests.support.logs import quiet, train
from tests.support.ranks import run
from tests.support.readers import tensorboard_events, wandb_runs

FIXTURES = Path(__file__).parent / "fixtures"
FIRST = FIXTURES / "release-0.1.0"
SECOND = FIXTURES / "release-0.2.0"
RESULTS = json.loads((SECOND / "results.json").read_text())
ROW = sinks.Row(5, {"loss": 0.5}, "val", 1.5, 1, 2)
VALUES = [
    ROW,
    distlog.Every(8, warmup=True, first=True),
    distlog.Spread(1, 2, 3, 4, 5),
    sinks.Media(1, "k", "video", Path("a.mp4"), Path("a.gif"), ("c",), 2.0),
    sinks.Text(1, "k", "hello", 2.0),
    sinks.Histogram(1, "k", (1, 2), (0.0, 1.0, 2.0), 3, 2.0),
    sinks.Message(1, 2, "info", "hello", 2.0),
    sinks.Alert("late", 1, (2,), "hello", 2.0),
    sinks.Progress(1, 2, "val", 3.0),
    sinks.RunInfo(Path("run"), "id", "main", 1, {"lr": 1}, 2, 10, 5),
]
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)


def load(release, name):
    return pickle.loads((release / f"pickles/{name}.pickle").read_bytes())


@each_release
def test_pickled_values(release):
    assert [load(release, type(value).__name__) for value in VALUES] == VALUES


@each_release
def test_pickled_objects(release):
    means = load(release, "StreamingMeans")
    means.update({"loss": 11.0})
    expected = {"loss": 2, "n": 2**60 + 1, "min": 1, "max": 3, "last": 2}
    assert means.compute().items() >= expected.items()
    assert 0 < load(release, "Timer").seconds < 1
    assert load(release, "RankMismatchError").args == ("differ",)
    assert load(release, "RankTimeoutError").missing == [3]
    batches = [(batch.tolist(), n) for batch, n in load(release, "unpadded")]
    assert batches == [([0, 1], 2), ([2], 1)]


def test_what_only_the_second_release_pickled():
    assert load(SECOND, "Table") == sinks.Table(1, "k", {"a": (1, None)}, 2.0)
    functions = [distlog.gather, distlog.read, distlog.rank, distlog.grad_stats, distlog.Logger]
    assert load(SECOND, "functions") == functions


@pytest.mark.parametrize(("release", "directory"), [(FIRST, "format1"), (SECOND, SECOND.name)])
def test_a_pickled_run(release, directory):
    pickled, fresh = load(release, "Run"), distlog.read(FIXTURES / directory / "run")
    for copy in (pickled, pickle.loads(pickle.dumps(pickled))):
        for name in "keys alerts config attempts status skipped id name".split():
            assert getattr(copy, name) == getattr(fresh, name)
        assert str(copy.rows) == str(fresh.rows)  # as text, since NaN differs from itself
        assert list(copy.media("val/image")) == list(fresh.media("val/image")) != []


@each_release
def test_pickled_sinks_still_write(release, tmp_path, capsys):
    memory = load(release, "Memory")
    assert (memory.records, type(load(release, "Notify"))) == ([ROW], sinks.Notify)
    others = [load(release, name) for name in ("Console", "TensorBoard", "Wandb")]
    with quiet(tmp_path, sinks=[memory, *others], timeout=120) as log:
        train(log, 1)
    assert memory.records[-1].values["loss"] == 1
    assert "1.000" in capsys.readouterr().out
    assert tensorboard_events(tmp_path / "tensorboard").Scalars("loss")[0].value == 1
    assert wandb_runs(tmp_path)[0].series("loss") == {1: 1}


def test_pickles_load_with_no_import_and_without_torch_unless_they_need_it():
    names = "Run Every Row Alert RunInfo Memory TensorBoard Mlflow RankTimeoutError".split()
    script = f"""
import pathlib, pickle, sys
for name in {names}:
    for path in pathlib.Path({str(FIXTURES)!r}).glob(f"*/pickles/{{name}}.pickle"):
        print(type(pickle.loads(path.read_bytes())).__name__)
assert "torch" not in sys.modules
"""
    assert set(run([sys.executable, "-c", script]).split()) == set(names)


def test_new_pickles_name_only_public_paths():
    public = {f"{one.__name__} {name}" for one in (distlog, sinks) for name in one.__all__}
    things = [pickle.loads(path.read_bytes()) for path in SECOND.glob("pickles/[A-Zu]*")]
    things += [sinks.Config(1, {}), sinks.Console(), sinks.TensorBoard(), sinks.Memory()]
    things += [sinks.Wandb(), sinks.Mlflow(), sinks.Notify("json://example.invalid")]
    for thing in things:
        codes = pickletools.genops(pickle.dumps(thing, protocol=2))
        named = {text for code, text, _ in codes if code.name == "GLOBAL" and "distlog" in text}
        assert named and named <= public, thing
        assert type(pickle.loads(pickle.dumps(thing))) is type(thing)
    timer = load(SECOND, "Timer")
    assert pickle.loads(pickle.dumps(timer)).seconds == timer.seconds


def test_the_run_directory_opens_whole():
    found = distlog.read(SECOND / "run")
    now = {
        "series": {key: list(found.series(key).items()) for key in found.keys},
        "alerts": [[one.kind, one.step, one.ranks, one.message] for one in found.alerts],
        "events": [[type(one).__name__, one.key, one.step] for one in found.events],
        "by_rank": [[step, list(v.items())] for step, v in found.by_rank("time/forward").items()],
        "status": found.status,
    }
    assert json.dumps(now) == json.dumps({name: RESULTS[name] for name in now})
    assert (found.time_spent, found.skipped) == (pytest.approx(RESULTS["time_spent"]), 0)
    assert [(one.attempt, one.hosts, one.key, one.signal) for one in found.alerts] == [
        (0, ("node1",), "odd", None),
        (0, ("node1",), "time/forward", None),
        (1, ("node1",), None, None),
        (1, ("node0",), None, "SIGTERM"),
    ]
    assert [(row.step, row.missing) for row in found.rows if row.missing] == [(12, (1,))]


def test_a_streaming_means_state_loads():
    means = distlog.StreamingMeans()
    means.load_state_dict(json.loads((SECOND / "means_state.json").read_text()))
    assert means.compute() == RESULTS["means"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_checkpoint_resumes_the_run(tmp_path, is_sharded):
    directory = shutil.copytree(SECOND / "run", tmp_path / "run")
    with quiet(directory) as log:
        if is_sharded:
            state = {"log": log, "weight": torch.zeros(4)}
            dcp.load(state, checkpoint_id=SECOND / "checkpoint")
            assert state["weight"].tolist() == [0, 1, 2, 3]
        else:
            log.load_state_dict(json.loads((SECOND / "logger_state.json").read_text()))
        log.scalar("loss", -1)
        log.step(tokens=7)
    found = distlog.read(directory)
    assert found.series("loss") == {2: 2, 4: 4, 6: 6, 8: 8, 9: -1}
    assert (found.series("total/tokens")[9], len(found.alerts)) == (167, 4)


@pytest.mark.ranks
def test_a_two_rank_program_gives_the_same_results(tmp_path):
    run(torchrun(2, FIRST / "program.py", tmp_path))
    now, then = (json.loads((where / "results.json").read_text()) for where in (tmp_path, FIRST))
    assert set(now.pop("keys")) >= set(then.pop("keys"))
    assert now.pop("state")["step"] == then.pop("state")["step"]  # it now holds totals too
    assert now == then
