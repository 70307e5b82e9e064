"""Hearing SIGTERM and SIGINT while the main thread is stuck in C++.

Python runs a handler only when the main thread next runs Python, which a rank stuck in a
collective never does. But the C-level handler writes to the wake-up descriptor at once, and a
thread can wait on that.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from distlog.job.threads import start_thread

_TERM_SECONDS = 4.0
# KeyboardInterrupt is the script's to catch, so the main thread gets this long to raise it.
_INTERRUPT_GRACE, _INTERRUPT_SECONDS = 2.5, 2.0
_STOP = b"\0"
_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class SignalWatch:
    """Takes over only signals that still have Python's default handling, and gives them back."""

    def __init__(self, close_all: Callable[[int, float], None]) -> None:
        self._close_all = close_all
        self._handlers = {signal.SIGTERM: self._on_term, signal.SIGINT: self._on_interrupt}
        self._pipe: tuple[int, int] | None = None
        self._thread: threading.Thread | None = None
        self._last_interrupt = -math.inf  # when the main thread last raised KeyboardInterrupt
        self._is_dying = False

    def arm(self, *, interrupts: bool) -> None:
        if self._pipe or threading.current_thread() is not threading.main_thread():
            return
        self._pipe = reading, writing = os.pipe()
        os.set_blocking(writing, False)
        if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
        for number, handler in self._handlers.items():
            wanted = interrupts or number != signal.SIGINT
            if wanted and signal.getsignal(number) is _DEFAULTS[number]:
                signal.signal(number, handler)
        self._thread = start_thread("signals", self._watch, reading)

    def disarm(self) -> None:
        if not self._pipe or threading.current_thread() is not threading.main_thread():
            return
        assert self._thread is not None
        self._give_back()
        os.write(self._pipe[1], _STOP)
        self._thread.join()  # if SIGTERM came first, the process ends here
        self._close_pipe()

    def disown(self) -> None:
        """In a forked child, whose signals must not wake the parent's thread."""
        if self._pipe:
            self._give_back()
            self._close_pipe()
        self._is_dying = False

    def wait_if_dying(self) -> None:
        if self._is_dying:
            time.sleep(_TERM_SECONDS + 1)

    def _give_back(self) -> None:
        assert self._pipe is not None
        for number in self._handlers:
            if self._is_ours(number):
                signal.signal(number, _DEFAULTS[number])
        if (current := signal.set_wakeup_fd(-1)) != self._pipe[1]:
            signal.set_wakeup_fd(current)

    def _close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, None
        for descriptor in pipe or ():
            os.close(descriptor)

    def _is_ours(self, number: int) -> bool:
        return signal.getsignal(number) is self._handlers.get(signal.Signals(number), False)

    def _on_term(self, number: int, frame: FrameType | None) -> None:
        # For when the wake-up descriptor is someone else's. A later handler that chains to this
        # one owns the signal, and decides for itself whether the process ends.
        if not self._is_ours(number):
            return
        if self._pipe is None:  # someone put this handler back after the last Logger had closed
            self._die(number, 0)
            return
        self._is_dying = True
        with contextlib.suppress(OSError):
            os.write(self._pipe[1], bytes([number]))

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._last_interrupt = time.monotonic()
        raise KeyboardInterrupt

    def _watch(self, reading: int) -> None:
        stuck_at: float | None = None
        while True:
            wait = None if stuck_at is None else max(stuck_at - time.monotonic(), 0)
            if not select.select([reading], [], [], wait)[0]:
                assert stuck_at is not None
                # The main thread may well have raised before this one read the signal.
                heard, stuck_at = stuck_at - _INTERRUPT_GRACE, None
                if self._last_interrupt < heard - 1:
                    self._die(signal.SIGINT, _INTERRUPT_SECONDS)
                continue
            byte = os.read(reading, 1)
            if byte == _STOP:
                return
            if byte[0] == signal.SIGTERM and self._is_ours(signal.SIGTERM):
                self._die(signal.SIGTERM, _TERM_SECONDS)
            if byte[0] == signal.SIGINT and self._is_ours(signal.SIGINT) and stuck_at is None:
                stuck_at = time.monotonic() + _INTERRUPT_GRACE

    def _die(self, number: int, seconds: float) -> None:
        self._is_dying = True
        try:
            self._close_all(number, seconds)
        finally:
            # signal.signal() works only on the main thread.
            ctypes.pythonapi.PyOS_setsig(int(number), ctypes.c_void_p(0))
            os.kill(os.getpid(), number)
