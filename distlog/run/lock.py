"""One live job per run directory.

The lock belongs to an open file, so it ends with its process, however that ends, and nothing else
that opens `.lock`, such as a copy of the directory, can release it. A forked child closes its
share at once. Where there are no such locks (macOS), it is a POSIX record lock.

Some file systems keep locks to the host that took them. So whoever holds the lock also writes the
time into `.pulse` every two seconds, by which a reader elsewhere tells a live job from a dead one.
"""

import contextlib
import errno
import fcntl
import os
import socket
import struct
import threading
import time
from pathlib import Path

from distlog.job.threads import start_thread

_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
BEAT = 2.0  # seconds
_FRESH = 30.0  # seconds for which a beat shows life, so that a slow disk is not taken for a death
_MOST_SKEW = 900.0  # seconds by which two hosts' clocks are thought to differ at most
_own: dict[Path, int] = {}  # the descriptors of the locks that this process holds
_releases: dict[Path, threading.Event] = {}  # each stops a pulse
# The last beat that was read in a directory, and this host's monotonic time when it was new.
_beats_seen: dict[Path, tuple[float, float]] = {}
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
    _releases[directory] = threading.Event()
    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more threads
        start_thread("pulse", _beat, directory / ".pulse", _releases[directory])


def _beat(path: Path, released: threading.Event) -> None:
    while not released.wait(BEAT):
        with contextlib.suppress(OSError):
            # In place, so that it is never empty, and needs no room on a full disk.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                os.write(descriptor, b"%17.3f\n" % time.time())
            finally:
                os.close(descriptor)  # which sends it to an NFS server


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
    if released := _releases.pop(directory, None):
        released.set()
        with contextlib.suppress(OSError):
            (directory / ".pulse").unlink()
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


def has_pulse(directory: Path, last_line: float) -> bool:
    """Whether a writer on another host is alive. `last_line` is the time of its latest line.

    Its clock may differ from this host's. So a beat that seems some minutes old, or new, is
    watched for a moment to see whether another follows.
    """
    beat = _last_beat(directory)
    age = time.time() - max(beat, last_line)
    if abs(age) < _FRESH:
        return True
    if not beat or abs(age) > _MOST_SKEW:
        return False
    if directory not in _beats_seen:
        _beats_seen[directory] = beat, -_FRESH
        deadline = time.monotonic() + 1.5 * BEAT
        while _last_beat(directory) == beat and time.monotonic() < deadline:
            time.sleep(BEAT / 20)
        beat = _last_beat(directory)
    if beat and beat != _beats_seen[directory][0]:
        _beats_seen[directory] = beat, time.monotonic()
    return time.monotonic() - _beats_seen[directory][1] < _FRESH


def _last_beat(directory: Path) -> float:
    try:
        descriptor = os.open(directory / ".pulse", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            return float(file.read(32) or 0)
    except (OSError, ValueError):
        return 0.0


def _in_child() -> None:
    _releases.clear()
    while _own:
        os.close(_own.popitem()[1])
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_in_child
)
