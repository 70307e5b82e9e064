"""How long `state_dict()` waits for every rank's row to reach the disk."""

import statistics
import time

import torch.distributed as dist

import distlog
from scripts.bench.turns import default_sinks, say

SAVES = 200


def measure(directory, steps_between, savers, what):
    values, waits = {f"key{i}": 0.5 for i in range(20)}, []
    with distlog.Logger(directory, every=50, sinks=default_sinks()) as log:
        for _ in range(SAVES):
            for _ in range(steps_between):
                log.scalars(values)
                dist.barrier()
                log.step(tokens=1)
            if distlog.rank() in savers:
                began = time.perf_counter()
                log.state_dict()
                waits.append(1000 * (time.perf_counter() - began))
    waits = distlog.gather(waits, lists="batch")
    low, middle, high = statistics.quantiles(waits, n=4)
    say(f"  state_dict() {what}: {middle:.1f} ms ({low:.1f} to {high:.1f})")


def main(scratch):
    measure(scratch / "writer", 13, [0], "on the writer, with rank 1 in a collective")
    measure(scratch / "other", 13, [1], "on rank 1, with the writer in a collective")
    measure(scratch / "all", 1, [0, 1], "on both ranks, at every step")
