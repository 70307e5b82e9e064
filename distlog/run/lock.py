"""One live job per run directory.

The lock belongs to an open file, so it ends with its process, however that ends, and nothing else
that opens `.lock`, such as a copy of the directory, can release it. A forked child closes its
share at once. Where there are no such locks (macOS), it is a POSIX record lock.
"""

import contextlib
import errno
import fcntl
import os
import socket
import struct
import threading
from pathlib import Path

_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_own: dict[Path, int] = {}
_forking = threading.RLock()  # held from opening a descriptor until it is in `_own`


class DirectoryInUseError(RuntimeError):
    is_on_another_host = False


def acquire(directory: Path) -> None:
    path = directory / ".lock"
    if directory in _own:
        raise _refusal(directory, "")
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))  # a hung disk stops here, not below
    with _forking:
        descriptor = _own[directory] = os.open(path, os.O_RDWR)
    try:
        if hasattr(fcntl, "F_OFD_SETLK"):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        else:
            os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in _HELD_ELSEWHERE:
            release(directory)
            raise _refusal(directory, path.read_text(errors="replace").strip()[:255]) from None
        # Any other error means a file system without locks, which is no reason to stop a job.
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, os.write(descriptor, f"{socket.gethostname()}\n".encode()))
        os.fsync(descriptor)


def _refusal(directory: Path, host: str) -> DirectoryInUseError:
    error = DirectoryInUseError(
        f"another live Logger is writing to {directory}: {host or 'this host'} holds its .lock. "
        "Close that Logger, or choose another directory"
    )
    error.is_on_another_host = host not in ("", socket.gethostname())
    return error


def release(directory: Path) -> None:
    with _forking:
        if (descriptor := _own.pop(directory, None)) is None:
            return
    with contextlib.suppress(OSError, AttributeError):  # a new child may still have its share
        unlock = struct.pack("hhqqi4x", fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, unlock)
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


def _in_child() -> None:
    while _own:
        os.close(_own.popitem()[1])
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_in_child
)
