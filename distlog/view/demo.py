"""`distlog demo`: launching the job."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from distlog.run import lock, manifest


def torchrun(ranks: int, *arguments: str) -> list[str]:
    """The command for a job on this machine alone, on any free port."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*launcher, *loopback, *arguments]


def demo(out: Path, ranks: int) -> int:
    if not 1 <= ranks <= 64:
        raise ValueError(f"--ranks is {ranks}; use 1 to 64")
    out.mkdir(parents=True, exist_ok=True)
    if (out / "run.json").exists() and manifest.load(out)["name"] != "demo":
        raise ValueError(f"{out} holds a run that the demo would hide; choose another --out")
    if lock.is_held(out):
        raise ValueError(f"a live job is writing to {out}; choose another --out")
    job = torchrun(ranks, "-m", "distlog.view.demo_job", str(out.absolute()))
    status = subprocess.call(job, env={"OMP_NUM_THREADS": "1", **os.environ})
    if status == 0:
        path = shlex.quote(str(out))
        commands = ("distlog show", "distlog report", "tensorboard --logdir")
        print("\nSee the run with:", *(f"  {command} {path}" for command in commands), sep="\n")
    return status
