"""What a point at every step costs, as CPU on all threads, from the first call to the close."""

import itertools
import time

import distlog
from scripts.bench.turns import compare, has, make_fabric, take_turns

STEPS = 3000
KEYS = ["loss", "lr", "accuracy", "grad_norm", "tokens"]


def cpu_per_step(logger):
    fabric, began = make_fabric(loggers=logger), time.process_time()
    for step in range(STEPS):
        fabric.log_dict(dict.fromkeys(KEYS, 2 + step % 7 / 8), step)
    logger.finalize("success")
    return (time.process_time() - began) / STEPS


def main(scratch):
    if not has("lightning_fabric"):
        return
    from lightning_fabric.loggers import TensorBoardLogger

    folders = (scratch / str(turn) for turn in itertools.count())
    peer = "Fabric's TensorBoardLogger"
    contestants = {
        "distlog": lambda: cpu_per_step(
            distlog.FabricLogger(distlog.Logger(next(folders), sinks="tensorboard"))
        ),
        peer: lambda: cpu_per_step(TensorBoardLogger(next(folders))),
    }
    compare("fabric.log_dict of 5 values", take_turns(contestants, 9), within=[peer])
