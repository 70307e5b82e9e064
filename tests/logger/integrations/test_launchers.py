"""Real launches of one script, which never calls close()."""

import sys
from pathlib import Path

import pytest

import distlog
from distlog.view.demo import torchrun
from tests.support.ranks import finish, free_port, launch, run
from tests.support.readers import wandb_runs

pytestmark = pytest.mark.ranks
SCRIPT = Path(__file__).with_name("launched.py")


def check(directory, size=2):
    found = distlog.read(directory)
    first = 5 * (size - 1)
    assert found.series("loss") == {1: first, 2: first + 1, 3: first + 2}
    assert ([row.ranks for row in found.rows], found.status) == ([size] * 3, "finished")
    assert list(found.media(f"own/rank{size - 1}")) == [3]
    return found


def test_plain_python(tmp_path):
    assert run([sys.executable, SCRIPT, "plain", tmp_path]) == ""
    check(tmp_path, 1)


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_mp_spawn(tmp_path, store):
    address = f"tcp://127.0.0.1:{free_port()}" if store == "tcp" else f"file://{tmp_path}/store"
    sinks = {"SINKS": "wandb" if store == "tcp" else ""}
    output = run([sys.executable, SCRIPT, "spawn", tmp_path, address], env=sinks)
    assert "distlog" not in output and "Exception raised" not in output
    assert len(check(tmp_path).attempts) == 1
    assert len(wandb_runs(tmp_path)) == (store == "tcp")


def test_fabric_launch(tmp_path):
    run([sys.executable, SCRIPT, "fabric.launch", tmp_path], env={"SINKS": "wandb"})
    assert check(tmp_path).alerts == []
    assert [found.series("loss") for found in wandb_runs(tmp_path)] == [{1: 5, 2: 6, 3: 7}]


def test_fabric_run(tmp_path):
    fabric = [sys.executable, "-c", "from lightning_fabric.cli import _main; _main()"]
    options = ["--accelerator=cpu", "--devices=2", f"--main-port={free_port()}"]
    run([*fabric, "run", *options, SCRIPT, "fabric run", tmp_path])
    check(tmp_path)


def test_two_nodes_with_separate_directories(tmp_path):
    port, agents = free_port(), []
    for node in ("a", "b"):
        (tmp_path / node).mkdir()
        meet = ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
        agents.append(launch(torchrun(1, *meet, SCRIPT, "group", "run"), cwd=tmp_path / node))
    for agent in agents:
        finish(agent)
    [directory] = tmp_path.glob("*/run")
    check(directory)


def test_a_restart_over_stale_keys(tmp_path):
    run(torchrun(2, "--max-restarts=1", SCRIPT, "restart", tmp_path))
    found = check(tmp_path)
    assert [(a["start_step"], a["status"]) for a in found.attempts] == [
        (0, "terminated"),
        (1, "finished"),
    ]
    assert [row.attempt for row in found.rows] == [0, 1, 1]
