"""Groups, masked means and distributions, beside doing them by hand. Folding is included."""

import itertools
import time

import torch

import distlog
from scripts.bench.turns import compare, has, repeated, take_turns


def main(scratch):
    values, by, names = torch.rand(256), torch.randint(100, (256,)), [f"c{i}" for i in range(100)]
    totals, counts, ones = torch.zeros(100), torch.zeros(100), torch.ones(256)
    losses = torch.rand(8, 4096)
    mask, sums = losses > 0.2, [torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=int)]

    def index_add():
        totals.index_add_(0, by, values)
        counts.index_add_(0, by, ones)

    def sum_by_hand():
        sums[0] += (losses * mask).sum()
        sums[1] += mask.sum()

    # No window closes, and each turn overfills the accumulator, so all folding is on this thread.
    with distlog.Logger(scratch / "means", every=0, sinks=()) as log:
        own = repeated(lambda: log.scalar("accuracy", values, by=by, names=names), 1000)
        results = take_turns({"distlog": own, "two index_add_": repeated(index_add, 1000)}, 31)
        compare("256 samples into 100 groups", results, within=["two index_add_"])
        own = repeated(lambda: log.scalar("loss", losses, weight=mask), 4096)
        results = take_turns({"distlog": own, "summing it by hand": repeated(sum_by_hand, 1000)})
        compare("a masked (8, 4096) mean", results, within=["summing it by hand"])

    samples, quantiles = torch.randn(1_000_000), torch.tensor([0.5, 0.9, 0.99])
    with distlog.Logger(scratch / "distribution", every=1, sinks=()) as log:

        def until_merged():
            """CPU time, so that the background's work counts, and its pauses do not."""
            began = time.process_time()
            for _ in range(10):
                log.distribution("x", samples)
                log.step()
            time.sleep(0.8)
            return (time.process_time() - began) / 10

        peer = repeated(lambda: torch.quantile(distlog.gather(samples), quantiles), 1)
        results = take_turns({"distlog": until_merged, "gather and torch.quantile": peer}, 11)
    work = "a distribution of a million samples on each rank"
    compare(work, results, faster=["gather and torch.quantile"])
    if has("tensorboard"):
        rows_of_distributions(scratch)


def rows_of_distributions(scratch, rows=100, rounds=7):
    """CPU time on all threads, from opening to closing, so that nothing is left to write."""
    from torch.utils.tensorboard import SummaryWriter

    samples = {f"layer{number}": torch.randn(256) for number in range(20)}
    turns = itertools.count()

    def add_histograms():
        began = time.process_time()
        with SummaryWriter(scratch / f"histograms{next(turns)}") as peer:
            for step in range(rows):
                for key, values in samples.items():
                    peer.add_histogram(key, values, step)
        return (time.process_time() - began) / rows

    def log_rows():
        began = time.process_time()
        with distlog.Logger(scratch / f"rows{next(turns)}", every=1, sinks=["tensorboard"]) as log:
            for _ in range(rows):
                for key, values in samples.items():
                    log.distribution(key, values)
                log.step()
        return (time.process_time() - began) / rows

    results = take_turns({"distlog": log_rows, "add_histogram on each": add_histograms}, rounds)
    compare("a row of 20 distributions of 256 samples", results, within=["add_histogram on each"])
