"""A launch-bound model with no logging, with `.item()` logging and with distlog.

Needs only the required dependencies: python -m scripts.bench gpu
"""

import statistics
import sys
import time

import torch

import distlog
from scripts.bench.turns import compare, default_sinks, say, take_turns, threads_cpu

KEYS = ["loss", *(f"key{i}" for i in range(19))]
ROUNDS, STEPS = 300, 5


def main(scratch):
    if not torch.cuda.is_available():
        sys.exit("the gpu benchmark needs a CUDA device")
    say(f"  {torch.cuda.get_device_name()}")
    launch_bound_step(scratch)
    large_tensors(scratch)


def launch_bound_step(scratch):
    """In short turns, since the host's speed drifts by more than logging costs.

    The Logger's threads run in everyone's turns, so their CPU time is added to its own figure.
    """
    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(100)]
    model, batch = torch.nn.Sequential(*layers).cuda(), torch.rand(32, 64, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def turn(record):
        began = time.perf_counter()
        for _ in range(STEPS):
            output = model(batch)
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            values = dict(zip(KEYS, output.detach()[0, :20], strict=True))
            called = time.perf_counter()
            record(values)
            in_calls.setdefault(record, []).append(time.perf_counter() - called)
        return (time.perf_counter() - began) / STEPS

    def with_distlog(values):
        log.scalars(values, weight=32)
        log.step(samples=32)

    records = {"no logging": lambda values: None, "distlog": with_distlog}
    records[".item()"] = lambda values: [value.item() for value in values.values()]
    in_calls = {}
    with distlog.Logger(scratch / "step", sinks=default_sinks()) as log:
        turns = {name: lambda record=record: turn(record) for name, record in records.items()}
        take_turns(turns, 20)
        in_calls, before, began = {}, threads_cpu(), time.perf_counter()
        results = take_turns(turns, ROUNDS)
        in_threads, wall = threads_cpu() - before, time.perf_counter() - began
    step = statistics.median(results["no logging"])
    for name in ("distlog", ".item()"):
        compare(
            f"a step that logs 20 scalars with {name}", results, own=name, overhead=["no logging"]
        )
        say(
            f"    {statistics.mean(in_calls[records[name]]) / step:.2%} of the step is in its calls"
        )
    logged = sum(results["distlog"]) * STEPS
    say(f"  distlog's threads: {in_threads / wall:.2%} of a core throughout, which would be")
    say(f"    {in_threads / logged:.2%} if it were all charged to the turns that log")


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
        ]:
            results = take_turns({"distlog": finished(own), name: finished(peer)})
            compare(work, results, within=[name])
