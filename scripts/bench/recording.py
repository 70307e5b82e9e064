"""What the training thread pays to record, and to close a window."""

import time

import torch

import distlog
from distlog.primitives.stats.accumulator import CAPACITY
from scripts.bench.turns import compare, default_sinks, has, make_fabric, repeated, take_turns


def main(scratch):
    if not has("torchmetrics", "lightning_fabric"):
        return
    from torchmetrics import MeanMetric

    values = {f"key{i}": torch.rand(()) for i in range(20)}
    tensors, metrics = list(values.values()), {key: MeanMetric() for key in values}

    def update_metrics():
        for key, value in values.items():
            metrics[key].update(value, 32)

    # No window closes, and each turn overfills the accumulator, so all folding is on this thread.
    with distlog.Logger(scratch / "recording", every=0, sinks=()) as log:

        def one_by_one():
            for key, value in values.items():
                log.scalar(key, value, weight=32)

        results = take_turns(
            {
                "scalars": repeated(lambda: log.scalars(values, weight=32), CAPACITY),
                "scalar": repeated(one_by_one, CAPACITY // 5),
                "torchmetrics": repeated(update_metrics, 100),
                "torch.stack": repeated(lambda: torch.stack(tensors), CAPACITY),
            },
            rounds=31,
        )
    work = "scalars, 20 tensors and a weight"
    compare(work, results, own="scalars", faster=["torchmetrics"], within=["torch.stack"])
    compare("20 scalar calls", results, own="scalar", faster=["torchmetrics"])

    fabric = make_fabric()
    with distlog.Logger(scratch / "closing", every=1, sinks=default_sinks()) as log:

        def close_windows(count=50):
            spent = 0
            for _ in range(count):
                for _ in range(10):
                    log.scalars(values, weight=32)
                began = time.perf_counter()
                log.step()
                spent += time.perf_counter() - began
            time.sleep(0.5)  # so that its background work does not slow the peer's turn
            return spent / count

        peer = repeated(lambda: fabric.all_reduce(values), 20)
        results = take_turns({"distlog": close_windows, "fabric.all_reduce": peer})
    compare("closing a 20-key window", results, faster=["fabric.all_reduce"])

    for name, width in (("small", 16), ("larger", 256)):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(144)))
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        grad_stats(f"grad_stats, 288 {name} parameters (width {width})", model)
    model.zero_grad()
    model(torch.ones(width)).sum().backward()  # through 144 layers, most gradients vanish
    grad_stats("the same, with gradients that need float64", model)


def grad_stats(work, model):
    def both_norms():
        return [(p.grad.norm().item(), p.norm().item()) for p in model.parameters()]

    peers = {
        "an .item() loop over the same norms": repeated(both_norms, 10),
        "one over gradients alone": repeated(
            lambda: [p.grad.norm().item() for p in model.parameters()], 10
        ),
    }
    results = take_turns({"distlog": repeated(lambda: distlog.grad_stats(model), 10), **peers})
    compare(work, results, faster=peers)
