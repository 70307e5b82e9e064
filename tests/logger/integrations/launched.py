"""One training script for every launcher: launched.py MODE DIRECTORY [ADDRESS]."""

import os
import sys

import torch
import torch.distributed as dist

import distlog

MODE, DIRECTORY, *ADDRESS = sys.argv[1:]
# Made on import, before any process knows its rank.
log = distlog.Logger(DIRECTORY, every=1, sinks=os.environ.get("SINKS", "").split(), timeout=100)


def train(steps=3):
    for _ in range(steps):
        log.scalar("loss", 10 * distlog.rank() + log.global_step)
        log.step()
    log.images("own", torch.ones(3, 8, 8), from_ranks="all")


def spawned(rank):
    dist.init_process_group("gloo", init_method=ADDRESS[0], rank=rank, world_size=2)
    train()
    dist.barrier()
    dist.destroy_process_group()  # the Logger closes after this, at exit


def restarted():
    """With no process group: the Logger needs only torchrun's store."""
    from tests.support.logs import written
    from tests.support.ranks import until

    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        train(5)
        until(lambda: len(written(DIRECTORY)) == 5)
        if distlog.rank() == 1:
            os._exit(1)
        until(lambda: False)
    log.load_state_dict({"format": 1, "step": 1})
    train(2)


if __name__ == "__main__":
    if MODE == "spawn":
        torch.multiprocessing.spawn(spawned, nprocs=2)
    elif MODE == "restart":
        restarted()
    elif MODE.startswith("fabric"):
        from lightning_fabric import Fabric

        options = {"accelerator": "cpu", "devices": 2} if MODE == "fabric.launch" else {}
        fabric = Fabric(loggers=distlog.FabricLogger(log), **options)
        if options:
            fabric.launch()
        for step in range(3):
            fabric.log("loss", 10 * fabric.global_rank + step, step=step + 1)
        log.images("own", torch.ones(3, 8, 8), from_ranks="all")
    else:
        if MODE == "group":
            dist.init_process_group("gloo")
        train()
