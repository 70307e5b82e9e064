import math
import os
import sys
from pathlib import Path

import pytest

from distlog import sinks
from tests.support.logs import own_steps, quiet, train
from tests.support.ranks import Job
from tests.support.readers import wandb_runs


def test_resuming_continues_the_same_run_with_config_alerts_and_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "hunter2"])
    code = tmp_path / "code"
    for name in ("train.py", "pkg/model.py", "data.bin", ".env", "env/pyvenv.cfg", "env/lib.py"):
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        (code / name).write_text("x")
    for start in (0, 2):
        sink = sinks.Wandb(code=code, project="p")
        config = {"lr": 0.1, "api_key": "hunter2"}
        with quiet(tmp_path, start_step=start, sinks=sink, config=config, timeout=120) as log:
            log.scalar("broken", math.nan)
            train(log, 2)
        for folder in tmp_path.glob("wandb/offline-run-*"):  # named by the second, so keep apart
            folder.rename(folder.with_name(f"{folder.name}-{start}"))
    first, second = wandb_runs(tmp_path)
    assert first.id == second.id
    assert first.series("loss") | second.series("loss") == own_steps(1, 4)
    assert (first.config["lr"], first.config["api_key"]) == (0.1, "***")
    assert "'broken' is nan" in first.of_type("alert")[0].text
    assert any(
        m.glob_name == "*" and m.step_metric == "distlog/step" for m in first.of_type("metric")
    )
    saved = [entry.path for entry in first.of_type("artifact")[0].manifest.contents]
    assert sorted(saved) == ["pkg/model.py", "train.py"]
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_a_run_that_the_script_started_is_adopted_and_left_open(tmp_path):
    import wandb

    with wandb.init(dir=tmp_path, settings={"console": "off"}) as own:
        own.log({"own": 1}, step=500)
        with quiet(tmp_path / "run", sinks="wandb", timeout=120) as log:
            train(log, 2)
        own.log({"own": 2})
    [run] = wandb_runs(tmp_path)
    assert run.series("loss") == own_steps(1, 2)
    assert run.history[-1]["own"] == 2
    assert "*" not in [metric.glob_name for metric in run.of_type("metric")]


def log_without_a_login(rank, directory):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        os.environ.pop(name, None)
    # Were it to go online after all, it would find only a closed port on this machine.
    os.environ.update(NETRC=str(Path("none").absolute()), WANDB_BASE_URL="http://127.0.0.1:9")
    with quiet(directory, sinks="wandb", timeout=100) as log:
        train(log, 2)


@pytest.mark.ranks
def test_with_no_login_it_warns_and_goes_offline(tmp_path):
    with Job(2, log_without_a_login, tmp_path) as job:
        job.results()
    assert "".join(job.outputs).count("W&B has no login") == 1
    assert [run.series("loss") for run in wandb_runs(tmp_path)] == [own_steps(1, 2)]
