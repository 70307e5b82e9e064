"""Groups, distributions, totals and derived keys from two ranks, read back from every sink."""

import contextlib
import io

import pytest
import torch

import distlog
from distlog import sinks
from tests.support.logs import quiet
from tests.support.ranks import on_ranks
from tests.support.readers import mlflow_runs, tensorboard_events, wandb_runs

EXPECTED = {"loss_max": 3, "total/tokens": 30, "val/loss/web": 2, "val/loss/code": 5}
EXPECTED |= {"val/reward/count": 4, "val/reward/mean": 2.5, "val/reward/p99": 4, "val/gap": 3}


def log_statistics(rank, root):
    console = io.StringIO()
    tracking = sinks.Mlflow(tracking_uri=f"sqlite:///{root}/mlflow.db")
    chosen = ["tensorboard", "wandb", tracking, sinks.Console(console)]
    with contextlib.chdir(root), quiet(root / "run", sinks=chosen, timeout=100) as log:
        log.derive("val/gap", lambda row: row["val/loss/code"] - row["val/loss/web"])
        log.scalar("loss", 1 + 2 * rank)
        log.step(tokens=10 + 10 * rank)
        for entry in range(2):
            with log.phase("val"):
                log.scalar("loss", 1 + 3 * entry + 2 * rank, by=entry, names=["web", "code"])
                log.distribution("reward", torch.tensor([1.0 + entry + 2 * rank]))
    return console.getvalue()


@pytest.mark.ranks
def test_every_sink_has_them(tmp_path):
    printed = on_ranks(2, log_statistics, tmp_path)[0]
    run, board = distlog.read(tmp_path / "run"), tensorboard_events(tmp_path / "run/tensorboard")
    [wandb], [mlflow] = wandb_runs(tmp_path / "run"), mlflow_runs(f"sqlite:///{tmp_path}/mlflow.db")
    for key, value in EXPECTED.items():
        assert run.series(key) == wandb.series(key) == mlflow.series(key) == {1: value}, key
        if not key.endswith(("_rank", "_step")):  # those are text
            points = board.Scalars("~worst/" * key.endswith("_max") + key)
            assert {point.step: point.value for point in points} == {1: value}, key
    [histogram] = run.events
    assert sum(histogram.counts) == board.Histograms("val/reward")[-1].histogram_value.num == 4
    assert sum(wandb.series("val/reward")[1]["values"]) == 4
    assert ("loss/code=5" in printed, "loss_max" in printed, run.alerts) == (True, False, [])
