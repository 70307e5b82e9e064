"""A launch-bound model with no logging, with `.item()` logging and with distlog.

Needs only the required dependencies: python -m scripts.bench gpu
"""

import itertools
import sys
import time

import torch

import distlog
from scripts.bench.turns import compare, default_sinks, say, take_turns

STEPS, WARM_UP = 100, 30


def main(scratch):
    if not torch.cuda.is_available():
        sys.exit("the gpu benchmark needs a CUDA device")
    say(f"  {torch.cuda.get_device_name()}")
    measure(scratch, "cuda", torch.cuda.synchronize)


def measure(scratch, device, synchronize, rounds=21):
    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(100)]
    model, batch = torch.nn.Sequential(*layers).to(device), torch.rand(32, 64, device=device)
    optimizer, turns = torch.optim.SGD(model.parameters(), 1e-6), itertools.count()

    def run(record):
        for step in range(WARM_UP + STEPS):
            if step == WARM_UP:
                synchronize()
                began = time.perf_counter()
            output = model(batch)
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            record({f"key{i}": value for i, value in enumerate(output.detach()[0, :20])})
        synchronize()
        return (time.perf_counter() - began) / STEPS

    def with_distlog():
        with distlog.Logger(scratch / str(next(turns)), sinks=default_sinks()) as log:
            return run(lambda values: (log.scalars(values, weight=32), log.step(samples=32)))

    results = take_turns(
        {
            "no logging": lambda: run(lambda values: None),
            ".item()": lambda: run(lambda values: [value.item() for value in values.values()]),
            "distlog": with_distlog,
        },
        rounds,
    )
    for name in ("distlog", ".item()"):
        compare(
            f"a step that logs 20 scalars with {name}", results, own=name, overhead=["no logging"]
        )
