"""Which rank a launcher made this process, and telling a rank from its children. No torch.

A launcher names each rank's *seat* in variables, and a child inherits them. So a process that
imports distlog claims the seats that it finds free, in one more variable. A later process that
finds its seat claimed is a child. A wrapper script claims nothing, so the seat goes to the program
that it starts. A process group that a process joined itself outweighs all of this.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_OWNERS = "DISTLOG_SEATS"  # "seat:pid seat:pid ..."
_NEAREST_RANK = "DISTLOG_RANK"  # "rank world_size local_rank" of this process, or of its ancestor
# These differ between two launches that give out the same ranks.
_TORCHRUN = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
_SRUN = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_MPIRUN = ("PMIX_NAMESPACE", "PMI_KVSNAME")
_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Identity(NamedTuple):
    rank: int
    world_size: int
    local_rank: int


ALONE = Identity(0, 1, 0)
_inherited_group: object = None  # came with a fork, so its sockets are the parent's
_inherited_seats: set[str] = set()  # those that belong to an ancestor


def own_group() -> Any:
    """The default process group, unless there is none or this process only inherited it."""
    group = _default_group()
    return None if group is _inherited_group else group


def launcher_identity() -> Identity | None:
    """What a launcher's variables say, or None when no launcher set any for this process."""
    return next((launched for seat, launched in _seats() if seat not in _inherited_seats), None)


def group_identity() -> Identity | None:
    """What this process's own group says, or None without one."""
    if (group := own_group()) is None:
        return None
    rank, size = group.rank(), group.size()
    for _, launched in _seats():
        if launched[:2] == (rank, size):
            return launched
    # The variables describe a parent, as with mp.spawn under srun, or the script set only some.
    local = rank % (_device_count() or size)
    if _seat("LOCAL_RANK", _TORCHRUN) not in _inherited_seats:
        local = _variable("LOCAL_RANK", local)
    return Identity(rank, size, local)


def parent_identity() -> Identity | None:
    """For a process that is no rank itself, the rank that it descends from, if any."""
    numbers = os.environ.get(_NEAREST_RANK, "").split()
    is_valid = len(numbers) == len(Identity._fields) and all(map(str.isdecimal, numbers))
    return Identity(*map(int, numbers)) if is_valid else None


def claim(identity: Identity, pid: int) -> None:
    """Have the children that start from now on know that process `pid` is this rank."""
    seats = _present_seats()
    for _, launched in _seats():  # scripts copy srun's or mpirun's ranks to torch's variables
        seats |= {f"RANK={launched.rank}", f"LOCAL_RANK={launched.local_rank}"}
    owners = dict.fromkeys(sorted(seats), str(pid)) | _owners()
    claims = {
        _OWNERS: " ".join(f"{seat}:{owner}" for seat, owner in owners.items()),
        _NEAREST_RANK: " ".join(map(str, identity)),
    }
    os.environ.update({name: text for name, text in claims.items() if os.getenv(name) != text})


def _present_seats() -> set[str]:
    seats = {seat for seat, _ in _seats()}
    if "LOCAL_RANK" in os.environ:  # it would be taken for Fabric's if RANK were removed
        seats.add(_seat("LOCAL_RANK", _TORCHRUN))
    return seats


def _owners() -> dict[str, str]:
    claims = (word.partition(":") for word in os.environ.get(_OWNERS, "").split())
    return {seat: pid for seat, _, pid in claims}


def _seats() -> Iterator[tuple[str, Identity]]:
    """Each launcher's seat and what it says. One that runs inside another comes before it."""
    if (rank := _variable("RANK", -1)) >= 0:
        yield _seat("RANK", _TORCHRUN), _identity(rank, "WORLD_SIZE", "LOCAL_RANK")
    elif _variable("LOCAL_RANK", -1) >= 0 or _variable("NODE_RANK", 0) > 0:
        # fabric.launch() sets no RANK, and starts one process for each device.
        rank = _variable("LOCAL_RANK", 0)
        if node := _variable("NODE_RANK", 0):
            rank += node * (_variable("LOCAL_WORLD_SIZE", 0) or _device_count() or 1)
        yield _seat("LOCAL_RANK", _TORCHRUN), _identity(rank, "WORLD_SIZE", "LOCAL_RANK")
    # Under SLURM, mpirun's ranks inherit the variables of the one daemon that srun started.
    if (rank := _variable("OMPI_COMM_WORLD_RANK", -1)) >= 0:
        launched = _identity(rank, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        yield _seat("OMPI_COMM_WORLD_RANK", _MPIRUN), launched
    elif (rank := _variable("PMI_RANK", -1)) >= 0 and "MPI_LOCALRANKID" in os.environ:
        yield _seat("PMI_RANK", _MPIRUN), _identity(rank, "PMI_SIZE", "MPI_LOCALRANKID")
    # sbatch without srun shows the whole job's variables to a single process.
    rank, is_step = _variable("SLURM_PROCID", 0), "SLURM_STEP_NUM_TASKS" in os.environ
    if rank > 0 or (is_step and not _in_slurm_shell()):
        size = "SLURM_STEP_NUM_TASKS" if is_step else "SLURM_NTASKS"
        yield _seat("SLURM_PROCID", _SRUN), _identity(rank, size, "SLURM_LOCALID")


def _seat(rank_name: str, launch_names: tuple[str, ...]) -> str:
    seat = f"{rank_name}={_variable(rank_name, 0)}"
    launch = "".join(os.environ.get(name, "") for name in launch_names)
    return f"{seat}@{zlib.crc32(os.fsencode(launch)):x}" if launch else seat


def _identity(rank: int, size_name: str, local_name: str) -> Identity:
    return Identity(rank, max(_variable(size_name, 1), rank + 1), _variable(local_name, 0))


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else default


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


def _default_group() -> Any:
    groups = getattr(sys.modules.get("torch.distributed"), "group", None)
    return None if groups is None else groups.WORLD


def _device_count() -> int:
    cuda = sys.modules.get("torch.cuda")
    return int(cuda.device_count()) if hasattr(cuda, "device_count") and cuda else 0


def _rank_among_ancestors() -> int | None:
    """The id of a rank that passed its variables on to this process before it could claim them.

    It may have set them itself, as Fabric and mp.spawn's workers do, or not have imported distlog.
    """
    own = [os.environ.get(name) for name in (*_RANKS, *_TORCHRUN)]
    pid = os.getppid()
    with contextlib.suppress(OSError):  # not Linux, or another user's process
        while not _has_group_threads(pid):
            if b"--multiprocessing-fork" in _read(pid, "cmdline"):
                break
            pairs = (pair.partition("=") for pair in os.fsdecode(_read(pid, "environ")).split("\0"))
            began_with = {name: value for name, _, value in pairs}
            if own != [began_with.get(name) for name in (*_RANKS, *_TORCHRUN)]:
                return None  # the launcher
            pid = int(_read(pid, "stat").rpartition(b")")[2].split()[1])
        return pid
    return None


def _has_group_threads(pid: int) -> bool:
    """Before torch 2.11, only NCCL's have names."""
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has just ended
            if name.read_bytes().startswith((b"pt_gloo", b"gloo_tcp", b"pt_nccl")):
                return True
    return False


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()


def _on_import() -> None:
    global _inherited_group
    pid = os.getpid()
    # A process that has replaced itself with exec() finds its own claims.
    others = {seat for seat, owner in _owners().items() if owner != str(pid)}
    _inherited_seats.update(others & _present_seats())
    if (identity := group_identity() or launcher_identity()) is None:
        return
    ancestor = None if _has_group_threads(pid) else _rank_among_ancestors()
    claim(identity, ancestor or pid)
    if ancestor:
        _inherited_seats.update(_present_seats())
        if _has_group_threads(ancestor):  # then a group without threads came with a fork
            _inherited_group = _default_group()


def _in_forked_child() -> None:
    global _inherited_group
    if parent := group_identity() or launcher_identity():
        claim(parent, os.getppid())
    _inherited_seats.update(_present_seats())
    _inherited_group = _default_group()


_on_import()
os.register_at_fork(after_in_child=_in_forked_child)
