"""Loggers that outlive a process group, or are made before the job's processes."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distlog
from tests.support.logs import alerts, quiet, written
from tests.support.ranks import Job, free_port, processes, run, until

pytestmark = pytest.mark.ranks


def meet(rank, size, name):
    Path(f"{name}-{rank}").touch()
    until(lambda: len(list(Path().glob(f"{name}-*"))) == size)


def three_groups_on_one_port(rank, directory, port, starts_in):
    dist.destroy_process_group()
    log, sums = quiet(directory), []
    for group in range(3):
        address, wait = f"tcp://127.0.0.1:{port}", timedelta(seconds=30)
        dist.init_process_group("gloo", address, wait, world_size=3, rank=rank)
        for within in (None, dist.new_group()):
            dist.all_reduce(total := torch.tensor(rank + group), group=within)
            sums.append(total.item())
        sums.append(distlog.reduce(rank + group, op="sum"))
        if group == 0 and starts_in == "a message":
            log.debug("hello")
        elif starts_in != "no Logger":
            log.scalar("loss", rank + group)
            log.step()
        dist.barrier()
        del within
        dist.destroy_process_group()
        meet(rank, 3, f"destroyed{group}")  # torch needs that, with or without a Logger
    if starts_in != "no Logger":
        log.close()
    return sums


@pytest.mark.parametrize(
    ("starts_in", "losses"),
    [("no Logger", {}), ("a value", {1: 1, 2: 2, 3: 3}), ("a message", {1: 2, 2: 3})],
)
def test_groups_follow_each_other_on_one_port(tmp_path, starts_in, losses):
    with Job(3, three_groups_on_one_port, tmp_path, free_port(), starts_in) as job:
        assert job.results() == [[3] * 3 + [6] * 3 + [9] * 3] * 3
    if losses:
        assert (written(tmp_path), alerts(tmp_path)) == (losses, [])
        assert {row.ranks for row in distlog.read(tmp_path).rows} == {3}


FABRIC = """
import sys
import distlog
from lightning_fabric import Fabric

def train(fabric, log):
    log.scalar("loss", fabric.global_rank)
    log.step()

def through_fabric(fabric):
    fabric.log("loss", fabric.global_rank, step=1)

if __name__ == "__main__":
    for strategy, how in [("ddp_notebook", "own"), ("ddp_notebook", "log"), ("ddp_spawn", "own")]:
        with distlog.Logger(f"{strategy}-{how}", every=1, sinks="tensorboard", timeout=100) as log:
            loggers = [distlog.FabricLogger(log)] if how == "log" else []
            fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, loggers=loggers)
            fabric.launch(through_fabric) if loggers else fabric.launch(train, log)
"""


def test_a_logger_made_before_fabric_launches_a_function(tmp_path):
    (tmp_path / "script.py").write_text(FABRIC)
    assert "distlog" not in run([sys.executable, "script.py"], cwd=tmp_path)
    runs = [distlog.read(folder) for folder in tmp_path.glob("ddp_*")]
    found = [(one.series("loss"), one.status, len(one.attempts), one.alerts) for one in runs]
    assert found == [({1: 0.5}, "finished", 1, [])] * 3


def join_and_log(rank, log, folder):
    os.dup2(os.open(folder / "said", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    log.scalar("loss", rank)
    log.step()
    dist.barrier()


def launch_two(log, folder):
    children = [processes.Process(target=join_and_log, args=(r, log, folder)) for r in range(2)]
    for child in children:
        child.start()
    until(lambda: [child.exitcode for child in children] == [0, 0])


def test_ranks_say_so_if_their_parent_had_already_started_the_logger(tmp_path):
    with quiet(tmp_path / "run") as log:
        log.text("too", "early")
        launch_two(log, tmp_path)
    assert (tmp_path / "said").read_text().count("had started in the parent") == 2


def test_a_logger_given_to_a_fork_servers_children_closes_with_them(tmp_path):
    with quiet(tmp_path / "run", every=10) as log:
        launch_two(log, tmp_path)
    found = distlog.read(tmp_path / "run")
    assert (found.series("loss"), found.status, len(found.attempts)) == ({1: 0.5}, "finished", 1)
