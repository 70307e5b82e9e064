"""Runs distlog, its peers and the floor in turns, and prints ratios with their spread."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from distlog.view.demo import torchrun

# Each part's number of ranks. With none, it runs as a plain process.
PARTS = {
    "recording": 2,
    "statistics": 2,
    "collectives": 2,
    "rollcall": 0,
    "replicas": 0,
    "reading": 0,
    "report": 0,
    "media": 0,
    "training": 2,
    "fabric": 0,
    "checkpoints": 2,
    "startup": 0,
    "scale": 0,
    "endurance": 2,
    "gpu": 0,
}


def run_part(name):
    torch.set_num_threads(1)
    if PARTS[name]:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        importlib.import_module(f"scripts.bench.{name}").main(Path(scratch))
        if PARTS[name]:
            dist.barrier()
            dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser("scripts/bench/run", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"from {', '.join(PARTS)}; default: all but gpu")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return run_part(args.worker)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    print(f"torch {torch.__version__}, {os.cpu_count()} cores; median (quartiles) over rounds")
    for name in args.parts or [part for part in PARTS if part != "gpu"]:
        print(f"\n{name}", flush=True)
        worker = ["-m", "scripts.bench", "--worker", name]
        command = torchrun(PARTS[name], *worker) if PARTS[name] else [sys.executable, *worker]
        if status := subprocess.call(command, env={**os.environ, "OMP_NUM_THREADS": "1"}):
            sys.exit(status)
    return None


if __name__ == "__main__":
    main()
