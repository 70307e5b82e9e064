"""What it would take to run an attempt again."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distlog.job.version import __version__
from distlog.run.secrets import mask_command


def launch_facts() -> dict[str, Any]:
    return {
        "command": mask_command(sys.argv),
        "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
        "versions": {
            "distlog": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "cuda": torch.version.cuda,
        },
    }


def git_facts() -> dict[str, Any] | None:
    """The checkout of the script, else of the working directory. Can take seconds."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    # An installed tool, such as a notebook's kernel, is not the user's code.
    own_script = script and not Path(script).is_relative_to(sys.prefix)
    for folder in [str(Path(str(script)).parent), "."] if own_script else ["."]:
        status = _git_status(folder)
        if status is None:
            continue
        header = dict(line[2:].split(" ", 1) for line in status if line.startswith("# branch."))
        commit, branch = header["branch.oid"], header["branch.head"]
        return {
            "commit": None if commit == "(initial)" else commit,
            "branch": None if branch == "(detached)" else branch,
            "dirty": any(not line.startswith("#") for line in status),
        }
    return None


def _git_status(folder: str) -> list[str] | None:
    command = ["git", "--no-optional-locks", "-C", folder, "status", "--porcelain=v2", "--branch"]
    try:
        done = subprocess.run(
            [*command, "--untracked-files=no"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=30,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").splitlines()
