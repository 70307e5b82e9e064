"""Rank identity, read anew at every call."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.utils.data import get_worker_info

from distlog.job import launchers
from distlog.job.internals import constant_when_compiled
from distlog.job.launchers import Identity as Identity
from distlog.job.launchers import launcher_identity as launcher_identity

P = ParamSpec("P")
R = TypeVar("R")


def has_process_group() -> bool:
    """False for a group that a forked child only inherited."""
    return launchers.own_group() is not None


def identity() -> Identity:
    """A rank's child is alone, unless it has joined a process group itself."""
    return _as_rank() or launchers.ALONE


def family_identity() -> Identity:
    """Like `identity`, but a rank's child gets that rank's. It decides who writes a job's files."""
    return _as_rank() or launchers.parent_identity() or launchers.ALONE


def _as_rank() -> Identity | None:
    if (joined := launchers.group_identity()) is None:
        return launcher_identity()
    if joined.world_size > 1:
        launchers.claim(joined, os.getpid())  # the variables may have been set since the import
    return joined


def _shown_identity() -> Identity:
    # A dataset shards itself by its rank, so a DataLoader's worker must see the parent's.
    return family_identity() if in_loader_worker() else identity()


@constant_when_compiled
def rank() -> int:
    """This process's global rank. Local; never waits for the device.

    It comes from the process group, else from torchrun's, Fabric's, mpirun's or srun's variables,
    else it is 0. A rank's child is rank 0 of 1, but a DataLoader's worker gets its parent's.
    """
    return _shown_identity().rank


@constant_when_compiled
def world_size() -> int:
    """The number of ranks in the job. Local; never waits for the device."""
    return _shown_identity().world_size


@constant_when_compiled
def local_rank() -> int:
    """This process's rank within its host. Local; never waits for the device."""
    return _shown_identity().local_rank


def in_loader_worker() -> bool:
    return get_worker_info() is not None


@constant_when_compiled
def is_rank_zero() -> bool:
    """True on rank 0. Local; never waits for the device.

    A child gets its parent's answer, so that guarded work still runs once. A DataLoader's worker
    always gets False.
    """
    return family_identity().rank == 0 and not in_loader_worker()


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
