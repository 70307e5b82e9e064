"""Rank identity, read anew at every call."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from distlog.job.naming import name_ranks as name_ranks

P = ParamSpec("P")
R = TypeVar("R")


class Identity(NamedTuple):
    rank: int
    world_size: int
    local_rank: int


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def identity() -> Identity:
    launched = launcher_identity()
    if not has_process_group():
        return launched or Identity(0, 1, 0)
    own, size = dist.get_rank(), dist.get_world_size()
    if launched and launched[:2] == (own, size):
        return launched
    # The launcher's variables describe a parent of this process, as with mp.spawn under srun.
    return Identity(own, size, _variable("LOCAL_RANK", own % (torch.cuda.device_count() or size)))


def launcher_identity() -> Identity | None:
    """What the launcher's variables say, or None when no launcher set any."""
    if (own := _variable("RANK", -1)) >= 0:
        size, local = _variable("WORLD_SIZE", 1), _variable("LOCAL_RANK", 0)
    elif _variable("LOCAL_RANK", -1) >= 0 or _variable("NODE_RANK", 0) > 0:
        # fabric.launch() sets no RANK, and starts one process per device.
        size, local = _variable("WORLD_SIZE", 1), _variable("LOCAL_RANK", 0)
        node = _variable("NODE_RANK", 0)
        own = local + (
            node and node * _variable("LOCAL_WORLD_SIZE", torch.cuda.device_count() or 1)
        )
    elif _variable("SLURM_PROCID", 0) > 0 or (
        "SLURM_STEP_NUM_TASKS" in os.environ and not _in_slurm_shell()
    ):
        # sbatch without srun shows the whole job's variables to a single process.
        own, local = _variable("SLURM_PROCID", 0), _variable("SLURM_LOCALID", 0)
        size = _variable("SLURM_STEP_NUM_TASKS", _variable("SLURM_NTASKS", 1))
    elif (own := _variable("OMPI_COMM_WORLD_RANK", -1)) >= 0:
        size = _variable("OMPI_COMM_WORLD_SIZE", 1)
        local = _variable("OMPI_COMM_WORLD_LOCAL_RANK", 0)
    else:
        return None
    return Identity(own, max(size, own + 1), local)


def _in_slurm_shell() -> bool:
    """Whether this process was typed into the shell of `srun --pty bash`, and so runs only once."""
    is_named_so = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if not (is_named_so or "SLURM_PTY_PORT" in os.environ):
        return False
    # An srun typed into that shell passes those variables on to real ranks. Their task is this
    # process itself, or a script that has no terminal.
    if (task := _variable("SLURM_TASK_PID", 0)) == os.getpid():
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:  # the task is out of sight, as from inside a container
        return True


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else default


def rank() -> int:
    """This process's global rank. Local; never waits for the device.

    It comes from the process group, else from torchrun's, Fabric's, srun's or Open MPI's
    variables, else it is 0.
    """
    return identity().rank


def world_size() -> int:
    """The number of ranks in the job. Local; never waits for the device."""
    return identity().world_size


def local_rank() -> int:
    """This process's rank within its host. Local; never waits for the device."""
    return identity().local_rank


def in_loader_worker() -> bool:
    return get_worker_info() is not None


def is_rank_zero() -> bool:
    """True on rank 0, but not in its DataLoader workers. Local; never waits for the device."""
    return rank() == 0 and not in_loader_worker()


def rank_zero_only(function: Callable[P, R]) -> Callable[P, R | None]:
    """Decorate a function to run on rank zero, and return None elsewhere.

    Local; never waits for the device. The rank is read at each call, not at decoration.
    """

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> R | None:
        return function(*args, **kwargs) if is_rank_zero() else None

    return on_rank_zero


def rank_zero_print(*args: Any, **kwargs: Any) -> None:
    """`print`, on rank zero alone. Local; waits for the device only to print a tensor."""
    if is_rank_zero():
        print(*args, **kwargs)
