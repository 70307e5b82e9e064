"""Timing contestants in turns, so that a busy moment hits all of them alike."""

import importlib.util
import io
import logging
import statistics
import time
from pathlib import Path

import torch.distributed as dist

import distlog
from distlog.job.threads import own_threads
from distlog.sinks.formatting import seconds


def repeated(function, times):
    """A contestant: something that returns its seconds per call."""

    def contestant():
        began = time.perf_counter()
        for _ in range(times):
            function()
        return (time.perf_counter() - began) / times

    return contestant


def take_turns(contestants, rounds=15):
    """Each contestant's result in each round, after one round of warming up."""
    names, results = list(contestants), {name: [] for name in contestants}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if dist.is_initialized():
                dist.barrier()
            results[name].append(contestants[name]())
    return {name: values[1:] for name, values in results.items()}


def compare(work, results, *, faster=(), within=(), overhead=(), own="distlog"):
    say(f"  {work}: {seconds(statistics.median(results[own]))}")
    for names, ratio, form, words in (
        (faster, lambda ours, theirs: theirs / ours, "{:.1f}x", "faster than"),
        (within, lambda ours, theirs: ours / theirs, "{:.2f}x", "the time of"),
        (overhead, lambda ours, theirs: ours / theirs - 1, "{:+.1%}", "over"),
    ):
        for name in names:
            ratios = map(ratio, results[own], results[name])
            low, middle, high = map(form.format, statistics.quantiles(ratios, n=4))
            peer = f"{name} ({seconds(statistics.median(results[name]))})"
            say(f"    {middle} ({low} to {high}) {words} {peer}")


def threads_cpu():
    """CPU seconds that distlog's live threads have used."""
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in own_threads())


def say(text):
    distlog.rank_zero_print(text, flush=True)


def has(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        say(f"  skipped a comparison that needs {' and '.join(missing)}")
    return not missing


def make_fabric(**options):
    from lightning_fabric import Fabric

    logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
    fabric = Fabric(accelerator="cpu", devices=distlog.world_size(), **options)
    fabric.launch()
    return fabric


class Discard(io.TextIOBase):
    def write(self, text):
        return len(text)


def default_sinks():
    return [distlog.sinks.Console(Discard()), "tensorboard"]


def resident_mib(pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024
