"""One live job per run directory.

A POSIX record lock ends with its process, however that ends, and forked DataLoader workers do
not inherit it. But closing any descriptor of the file releases it, so this process's own locks
are looked up and never probed.
"""

import errno
import os
from pathlib import Path

_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)
_own: dict[Path, int] = {}


class DirectoryInUseError(RuntimeError):
    pass


def acquire(directory: Path) -> None:
    refusal = DirectoryInUseError(
        f"another live Logger is writing to {directory}; close it, or choose another directory"
    )
    if directory in _own:
        raise refusal
    descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in _HELD_ELSEWHERE:
            os.close(descriptor)
            raise refusal from None
        # Any other error means a file system without locks, which is no reason to stop a job.
    _own[directory] = descriptor


def release(directory: Path) -> None:
    if (descriptor := _own.pop(directory, None)) is not None:
        os.close(descriptor)


def is_held(directory: Path) -> bool:
    if directory.resolve() in _own:
        return True
    try:
        descriptor = os.open(directory / ".lock", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return error.errno in _HELD_ELSEWHERE
    finally:
        os.close(descriptor)
    return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_own.clear)
