"""What 0.1.0 wrote still opens, and what was written against it still runs."""

import json
import pickle
from pathlib import Path

import pytest

import distlog
from distlog import sinks
from distlog.view.demo import torchrun
from tests.support.logs import quiet, train
from tests.support.ranks import run
from tests.support.readers import tensorboard_events, wandb_runs

RELEASE = Path(__file__).parent / "fixtures/release-0.1.0"
ROW = sinks.Row(5, {"loss": 0.5}, "val", 1.5, 1, 2)


def load(name):
    return pickle.loads((RELEASE / f"pickles/{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    "expected",
    [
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
    ],
    ids=lambda value: type(value).__name__,
)
def test_pickled_values(expected):
    assert load(type(expected).__name__) == expected


def test_pickled_objects():
    means = load("StreamingMeans")
    means.update({"loss": 11.0})
    assert means.compute() == {"loss": 2, "n": 2**60 + 1, "min": 1, "max": 3, "last": 2}
    assert 0 < load("Timer").seconds < 1
    assert load("RankMismatchError").args == ("differ",)
    assert load("RankTimeoutError").missing == [3]
    assert [(batch.tolist(), n) for batch, n in load("unpadded")] == [([0, 1], 2), ([2], 1)]


def test_a_pickled_run():
    pickled, fresh = load("Run"), distlog.read(RELEASE.parent / "format1/run")
    assert pickled.series("loss") == {1: 1, 2: 2, 3: 30}
    for name in ("keys", "alerts", "config", "attempts", "status", "skipped", "id", "name"):
        assert getattr(pickled, name) == getattr(fresh, name)
    assert str(pickled.rows) == str(fresh.rows)  # as text, since NaN differs from itself
    assert list(pickled.media("val/image")) == [2]


def test_pickled_sinks_still_write(tmp_path, capsys):
    memory = load("Memory")
    assert (memory.records, type(load("Notify"))) == ([ROW], sinks.Notify)
    with quiet(tmp_path, sinks=[memory, *map(load, ("Console", "TensorBoard", "Wandb"))]) as log:
        train(log, 1)
    assert memory.records[-1].values["loss"] == 1
    assert "loss=1.000" in capsys.readouterr().out
    assert tensorboard_events(tmp_path / "tensorboard").Scalars("loss")[0].value == 1
    assert wandb_runs(tmp_path)[0].series("loss") == {1: 1}


@pytest.mark.ranks
def test_a_two_rank_program_gives_the_same_results(tmp_path):
    run(torchrun(2, RELEASE / "program.py", tmp_path))
    now, then = (json.loads((where / "results.json").read_text()) for where in (tmp_path, RELEASE))
    assert set(now.pop("keys")) >= set(then.pop("keys"))
    assert now == then
