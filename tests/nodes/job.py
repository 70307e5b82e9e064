"""One rank of the job that scripts/nodes-check runs: job.py FOLDER DIRECTORY PLAN.

FOLDER is how the test steers the job, and holds its checkpoint. PLAN is a `Plan` as JSON.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

STEPS = 60
EVERY = 10
CHECKPOINTS = (23, 47)


class Plan(NamedTuple):
    pauses: tuple = ()  # after these steps, until the test lets the ranks go on
    timeout: float = 30  # the Logger's
    apart: tuple = ()  # the steps that have no collective
    collective_timeout: float = 120
    dies_at: int | None = None  # the last rank is killed there, once
    slow_clock_on: str | None = None  # a host


def loss(step, rank):
    return step + 100 * rank


def tokens(step, rank):
    return step * (rank + 1)


def set_clocks_back(seconds):
    for name in ("time", "monotonic"):
        setattr(time, name, lambda real=getattr(time, name): real() - seconds)  # noqa: B008


def join_group(folder):
    import torch.distributed as dist

    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and gloo would find the dead ranks' addresses there.
    fresh = dist.PrefixStore(f"{(folder / 'died').exists()}", store)
    dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size)
    dist.barrier()
    return rank, size


def train(folder, directory, plan):
    import torch
    import torch.distributed as dist

    import distlog

    rank, size = join_group(folder)
    group = dist.new_group(timeout=timedelta(seconds=plan.collective_timeout))
    life = os.open(folder / f"life-{rank}", os.O_CREAT | os.O_WRONLY)
    fcntl.flock(life, fcntl.LOCK_SH)  # until this process has ended
    log = distlog.Logger(directory, every=EVERY, timeout=plan.timeout, sinks="tensorboard")
    checkpoint = folder / "checkpoint.json"
    if checkpoint.exists():
        log.load_state_dict(json.loads(checkpoint.read_text()))
    for step in range(log.global_step + 1, STEPS + 1):
        if step not in plan.apart:
            dist.all_reduce(torch.ones(1), group=group)
        (folder / f"size-{step}-{rank}").write_text(str(size))
        log.scalar("loss", loss(step, rank))
        log.scalar("seen", tokens(step, rank), op="sum")
        log.step(tokens=tokens(step, rank))
        if step in CHECKPOINTS and rank == 0:
            checkpoint.write_text(json.dumps(log.state_dict()))
        if step in plan.pauses:
            (folder / f"at-{step}-{rank}").touch()
            while not (folder / f"go-{step}").exists():
                time.sleep(0.05)
        if step == plan.dies_at and rank == size - 1 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    log.close()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    given = Plan(*json.loads(sys.argv[3]))
    if socket.gethostname() == given.slow_clock_on:
        set_clocks_back(300)  # before distlog is imported
    train(Path(sys.argv[1]), sys.argv[2], given)
