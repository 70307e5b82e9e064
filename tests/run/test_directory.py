import argparse
import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

import distlog
from distlog.run.config import plain_config
from distlog.run.writing import provenance
from tests.support.logs import quiet, train


def test_metrics_are_flat_strict_json(tmp_path):
    with quiet(tmp_path) as log, log.phase("val"):
        log.scalars({"a": math.nan, "b": -math.inf, "c": 0.1})
    row = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    expected = {"_step": 0, "_phase": "val", "_attempt": 0, "_ranks": 1}
    assert row.items() > (expected | {"val/a": "NaN", "val/b": "-Infinity", "val/c": 0.1}).items()


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    model: dict = dataclasses.field(default_factory=lambda: {"_target_": "x", "size": (1, 2)})


@pytest.mark.parametrize(
    "config",
    [
        Settings(),
        argparse.Namespace(**dataclasses.asdict(Settings())),
        OmegaConf.create(
            {"lr": 0.1, "model": {"_target_": "${name}", "size": [1, 2]}, "name": "x"}
        ),
    ],
)
def test_kinds_of_config(config):
    assert plain_config(config).items() >= {"lr": 0.1}.items()
    assert plain_config(config)["model"] == {"_target_": "x", "size": [1, 2]}


def test_odd_config_values_become_json():
    odd = {"path": Path("a"), "dtype": torch.half, "clip": math.inf, 3: {2, 1}}
    assert plain_config(odd) == {
        "path": "a",
        "dtype": "torch.float16",
        "clip": "Infinity",
        "3": [1, 2],
    }


def test_secrets_reach_no_file(tmp_path, monkeypatch):
    command = "train.py --api-key hunter2 --password=hunter2 db.secret=hunter2 --max-tokens 5"
    monkeypatch.setattr(sys, "argv", command.split())
    config = {"hub": {"token": "hunter2"}, "db": "pg://me:hunter2@db/x", "max_tokens": 5}
    with quiet(tmp_path, config=config, sinks="tensorboard") as log:
        log.info("fetching https://example.com/data?access_token=hunter2&page=1")
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
    run = distlog.read(tmp_path)
    assert run.config == {"hub": {"token": "***"}, "db": "pg://me:***@db/x", "max_tokens": 5}
    assert " ".join(run.attempts[0]["command"]) == command.replace("hunter2", "***")


def test_provenance_in_and_out_of_git(tmp_path, monkeypatch):
    def git(*arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *who, *arguments], text=True).strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), False)
    assert provenance.git_facts() is None
    Path("train.py").touch()
    git("init", "-qb", "trunk"), git("add", "."), git("commit", "-qm", "first")
    commit = git("rev-parse", "HEAD")
    assert provenance.git_facts() == {"commit": commit, "branch": "trunk", "dirty": False}
    git("checkout", "-q", "--detach")
    Path("train.py").write_text("changed")
    with quiet("run") as log:
        train(log, 1)
    [attempt] = distlog.read("run").attempts
    assert attempt["git"] == {"commit": commit, "branch": None, "dirty": True}
    assert (attempt["slurm_job_id"], attempt["versions"]["torch"]) == ("77", torch.__version__)
    monkeypatch.setenv("PATH", "")
    assert provenance.git_facts() is None


@pytest.mark.parametrize("text", ['{"format": 2}', '{"tool": "other"}', "{"])
def test_a_run_json_that_is_not_ours_to_extend_is_never_replaced(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=r"upgrade distlog|not written by distlog|damaged"):
        quiet(tmp_path).close()
    assert (tmp_path / "run.json").read_text() == text
