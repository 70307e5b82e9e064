"""Memory over a long job, and time as keys and rows grow."""

import os
import time

import torch
import torch.distributed as dist

import distlog
from distlog.job.store import group_store
from scripts.bench.turns import compare, default_sinks, repeated, resident_mib, say, take_turns


def main(scratch):
    scratch = distlog.gather(str(scratch))[0]
    values = {f"key{i}": torch.rand(()) for i in range(5)}
    with distlog.Logger(f"{scratch}/long", every=10, sinks=default_sinks()) as log:
        for step in range(1, 1_000_001):
            log.scalars(values)
            log.step(samples=1)
            if step % 1000 == 0:
                dist.barrier()  # as training would keep the ranks together
            if step in (100_000, 500_000, 1_000_000):
                ranks = " and ".join(f"{mib:.0f}" for mib in distlog.gather(resident_mib()))
                store = resident_mib(os.getppid())
                say(f"  after {step:9,} steps: ranks {ranks} MiB, torchrun's store {store:.0f} MiB")

    counts = []
    for calls in (10, 100_000):
        repeated(lambda: distlog.reduce(1), calls)()
        counts.append(group_store().num_keys())
    say(f"  store keys: {counts[0]} before 100,000 collectives, {counts[1]} after")

    def with_keys(count):
        many = {f"key{i}": torch.rand(()) for i in range(count)}

        def contestant():
            began = time.process_time()
            with distlog.Logger(f"{scratch}/{count}", every=1, sinks=default_sinks()) as log:
                for _ in range(10):
                    log.scalars(many)
                    log.step()
            return time.process_time() - began

        return contestant

    results = take_turns({"distlog": with_keys(10_000), "1,000 keys": with_keys(1000)}, 5)
    compare("CPU for ten windows of 10,000 keys", results, within=["1,000 keys"])

    with distlog.Logger(f"{scratch}/short", every=10, sinks=(), ranks=[0]) as log:
        for _ in range(100_000):
            log.scalars(values)
            log.step(samples=1)
    reads = {
        name: repeated(lambda run=run: distlog.read(f"{scratch}/{run}"), 1)
        for name, run in (("distlog", "long"), ("10,000 rows", "short"))
    }
    compare("read, 100,000 rows", take_turns(reads, 3), within=["10,000 rows"])
