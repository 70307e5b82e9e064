"""A launch-bound model with no logging, with `.item()` logging and with distlog.

Needs only the required dependencies: python -m scripts.bench gpu
"""

import collections
import functools
import hashlib
import statistics
import sys
import time

import torch

import distlog
from distlog.logger.health.fingerprints import Fingerprinter
from scripts.bench.turns import compare, default_sinks, say, take_turns, threads_cpu

KEYS = ["loss", *(f"key{i}" for i in range(19))]
ROUNDS = 600


def main(scratch):
    if not torch.cuda.is_available():
        sys.exit("the gpu benchmark needs a CUDA device")
    say(f"  {torch.cuda.get_device_name()}")
    launch_bound_step(scratch)
    large_tensors(scratch)


def launch_bound_step(scratch):
    """The contestants take turns at every step, since the host drifts by more than logging costs.

    The Logger's threads run in everyone's turns, so their CPU time is given apart.
    """
    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(100)]
    model, batch = torch.nn.Sequential(*layers).cuda(), torch.rand(32, 64, device="cuda")
    optimizer, pinned = torch.optim.SGD(model.parameters(), 1e-6), torch.zeros(20).pin_memory()
    in_calls = collections.defaultdict(list)

    def step(name):
        began = time.perf_counter()
        output = model(batch)
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        values, record = dict(zip(KEYS, output.detach()[0, :20], strict=True)), records[name]
        called = time.perf_counter()
        record(values)
        ended = time.perf_counter()
        in_calls[name].append(ended - called)
        return ended - began

    records = {
        "no logging": lambda values: None,
        "distlog": lambda values: (log.scalars(values, weight=32), log.step(samples=32)),
        "one stack and one copy": lambda values: pinned.copy_(
            torch.stack([*values.values()]), True
        ),
        ".item()": lambda values: [value.item() for value in values.values()],
    }
    with distlog.Logger(scratch / "step", sinks=default_sinks()) as log:
        turns = {name: functools.partial(step, name) for name in records}
        take_turns(turns, 60)
        in_calls.clear()
        before, began = threads_cpu(), time.perf_counter()
        results = take_turns(turns, ROUNDS)
        in_threads = (threads_cpu() - before) / (time.perf_counter() - began)
    plain = statistics.median(results["no logging"])
    for name in [*records][1:]:
        compare(
            f"a step that logs 20 scalars with {name}", results, own=name, overhead=["no logging"]
        )
        mean, median = (of(in_calls[name]) / plain for of in (statistics.mean, statistics.median))
        say(f"    its calls take {mean:.2%} of the step on average, and {median:.2%} in the median")
    say(f"  distlog's threads take {in_threads:.2%} of a core, with a quarter of the steps logged")


def large_tensors(scratch):
    """Until the device has finished."""
    losses = torch.rand(8, 4096, device="cuda")
    mask, many = losses > 0.2, torch.randn(2**20, device="cuda")
    source = torch.randint(100, (8, 1), device="cuda")

    def finished(call):
        def contestant():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(20):
                call()
            torch.cuda.synchronize()
            return (time.perf_counter() - began) / 20

        return contestant

    weights = {"weight": torch.randn(4096, 4096, device="cuda")}
    fingerprinter = Fingerprinter(None, world_size=2)  # a rank that is alone would skip the work
    with distlog.Logger(scratch / "large", every=0, sinks=()) as log:
        for work, own, name, peer in [
            (
                "a masked (8, 4096) mean",
                lambda: log.scalar("loss", losses, weight=mask),
                "two sums by hand",
                lambda: ((losses * mask).sum(dtype=torch.float64), mask.sum()),
            ),
            (
                "the same by 100 names",
                lambda: log.scalar("by", losses, weight=mask, by=source, names=range(100)),
                "two sums by hand",
                lambda: ((losses * mask).sum(dtype=torch.float64), mask.sum()),
            ),
            (
                "a distribution of a million samples",
                lambda: log.distribution("d", many),
                "torch.quantile",
                lambda: torch.quantile(many, 0.5),
            ),
            (
                "check_replicas of 64 MiB",
                lambda: fingerprinter.take(weights, step=0),
                "SHA-1 on the host",
                lambda: hashlib.sha1(weights["weight"].cpu().numpy()),
            ),
        ]:
            results = take_turns({"distlog": finished(own), name: finished(peer)})
            compare(work, results, within=[name])
