"""Keeping a fork from catching one of distlog's threads where the child could not go on.

A child gets a copy of every lock, but only of the thread that forked. If another thread was inside
an import, the child waits forever when it imports that module. Sinks and encoders import lazily in
places that distlog cannot know, so a fork waits until none of distlog's threads is inside one.
"""

import _imp
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from distlog.job.threads import own_threads, start_thread

# An import that hangs, as on a dead network disk, must not hang the fork too.
_LONGEST_WAIT = 30.0
_blocks: set[int] = set()  # the threads that are inside `no_fork`


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """Make forks wait for a short block in which a library holds a lock of its own."""
    _imp.acquire_lock()  # a fork that is under way holds it
    _blocks.add(threading.get_ident())
    _imp.release_lock()
    try:
        yield
    finally:
        _blocks.discard(threading.get_ident())


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


def _is_safe() -> bool:
    forking = threading.get_ident()
    others = {thread.ident or 0 for thread in own_threads()} - {forking}
    frames = sys._current_frames() if others else {}
    return _blocks <= {forking} and not any(_is_importing(frames.get(one)) for one in others)


def _before_fork() -> None:
    """Returns holding Python's import lock, so that no import can begin until the fork is over."""
    deadline = time.monotonic() + _LONGEST_WAIT
    _imp.acquire_lock()
    try:
        _wait_until_safe(deadline)
    except KeyboardInterrupt:  # Python drops what a fork's hooks raise
        try:
            _wait_until_safe(deadline)
        finally:
            start_thread("interrupt", _interrupt_after_fork)


def _interrupt_after_fork() -> None:
    _imp.acquire_lock()
    _imp.release_lock()
    time.sleep(0.1)  # for the other hooks
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _wait_until_safe(deadline: float) -> None:
    while not _is_safe() and time.monotonic() < deadline:
        _imp.release_lock()
        try:
            time.sleep(0.005)
        finally:
            _imp.acquire_lock()


def _in_child() -> None:
    _blocks.clear()
    _imp.release_lock()


os.register_at_fork(
    before=_before_fork, after_in_parent=_imp.release_lock, after_in_child=_in_child
)
