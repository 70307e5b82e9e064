"""Hearing the signals that end a job, even while the main thread is stuck in native code.

Python runs a handler only when the main thread next runs Python, which a rank stuck in a collective
never does. But two things write to a pipe from inside the signal itself, and a thread can wait on
that: the wake-up descriptor, which asyncio may take over, and `faulthandler`, which writes the
interrupted stack, but only if the signal lands on a thread that Python knows. So both are used.
"""

import contextlib
import ctypes
import faulthandler
import io
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from types import FrameType

from distlog.job.threads import start_thread

# Schedulers send these before a time limit, and by default each ends the process at once.
_DEADLY = (SIGTERM, SIGHUP, SIGUSR1, SIGUSR2)
_SECONDS_TO_CLOSE = 4.0
_INTERRUPT_GRACE = 1.5  # for the main thread to raise KeyboardInterrupt
# These go through the wake-up pipe, among the numbers of signals.
_STOP = b"\0"
_INSTALLED = b"\xff"

# Unlike the `signal` module, these work on any thread, and see handlers that are written in C.
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class SignalWatch:
    """Takes each deadly signal that still has its default action, and only listens to SIGINT."""

    def __init__(
        self,
        close_all: Callable[[int, float], None],
        on_unanswered_interrupt: Callable[[str], None],
    ) -> None:
        """`close_all` gets the signal and the seconds that it has. The other gets a line's name."""
        self._close_all = close_all
        self._on_unanswered_interrupt = on_unanswered_interrupt
        self._handler = _SignalHandler(self._on_signal, self._on_install)
        self._pythons_own: int | None = None  # the native handler behind every one in Python
        self._users: set[object] = set()
        self._pipes: _Pipes | None = None  # while armed
        self._thread: threading.Thread | None = None
        self._is_dying = False
        self._forking = threading.local()
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child
        )

    def arm(self, user: object, *, interrupts: bool) -> None:
        self._users.add(user)
        if self._pipes or not _on_main_thread():
            return
        self._pipes = pipes = _Pipes()
        # The first process of a container ignores a signal that it has no handler for.
        for number in _DEADLY if os.getpid() != 1 else ():
            if signal.getsignal(number) is signal.SIG_DFL and not _native_handler(number):
                pipes.take_wake_up()
                signal.signal(number, self._handler)
                self._pythons_own = _native_handler(number)
            if self._is_ours(number):
                pipes.stacks[number] = _StackPipe(number)
        if interrupts and _has_default_interrupt():
            pipes.stacks[SIGINT] = _StackPipe(SIGINT)
        self._thread = start_thread("signals", self._watch, pipes)

    def release(self, user: object) -> None:
        self._users.discard(user)
        if self._pipes and self._thread and _on_main_thread() and not self._users:
            may_be_put_back = self._give_back(self._pipes)
            self._pipes.send(_STOP)
            self._thread.join()  # if a signal came first, the process ends here
            self._close_pipes(keeps_wake_up=may_be_put_back)

    @contextlib.contextmanager
    def interrupts_deferred(self) -> Iterator[None]:
        """Raise KeyboardInterrupt after a short block, and not inside it."""
        if not _on_main_thread() or signal.getsignal(SIGINT) is not signal.default_int_handler:
            yield
            return
        heard = []
        native = _native_handler(SIGINT)
        signal.signal(SIGINT, lambda *where: heard.append(where))
        try:
            yield
        finally:
            signal.signal(SIGINT, signal.default_int_handler)
            _set_native_handler(SIGINT, native)
        if heard:
            raise KeyboardInterrupt

    def wait_if_dying(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CLOSE + 1
        while self._is_dying and time.monotonic() < deadline:
            # Other handlers may raise meanwhile, as a DataLoader's does when its workers end.
            with contextlib.suppress(BaseException):
                time.sleep(0.1)

    def _is_ours(self, number: int) -> bool:
        return signal.getsignal(number) is self._handler

    def _give_back(self, pipes: "_Pipes") -> bool:
        """Says whether the script has replaced the wake-up descriptor, and so may put it back."""
        for stack in pipes.stacks.values():
            stack.remove()
        for number in _DEADLY:
            # A native handler that came later stays, and so does this one, which it may chain to.
            if self._is_ours(number) and _native_handler(number) == self._pythons_own:
                signal.signal(number, signal.SIG_DFL)
        return pipes.give_back_wake_up()

    def _close_pipes(self, *, keeps_wake_up: bool) -> None:
        pipes = self._pipes
        self._pipes = self._thread = None
        if pipes:
            pipes.close(keeps_wake_up=keeps_wake_up)

    # Forks

    def _block(self) -> None:
        # Until a child has given up the pipes, a signal to it would look like one to its parent.
        numbers = {*_DEADLY, SIGINT} if self._pipes else set()
        self._forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def _unblock(self) -> None:
        if blocked := getattr(self._forking, "blocked", None):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def _in_child(self) -> None:
        self._is_dying = False
        self._users.clear()
        try:
            if self._pipes:
                self._give_back(self._pipes)
                self._close_pipes(keeps_wake_up=False)
        finally:
            self._unblock()

    # On the main thread, when it runs Python

    def _on_install(self) -> None:
        """A script's handler may put this one back while it handles a signal, which is not ours."""
        if self._pipes:
            self._pipes.installs += 1
            self._pipes.send(_INSTALLED)

    def _on_signal(self, number: int) -> None:
        # A later handler that chains to this one owns the signal, and decides for itself whether
        # the process ends.
        if not self._is_ours(number):
            return
        if self._pipes and self._thread:  # else someone put this handler back after the last close
            self._is_dying = True
            self._pipes.send(bytes([number]))
            self.wait_if_dying()  # with no Logger, the script would not have run another line
        _die_of(number)

    # On the watching thread

    def _watch(self, pipes: "_Pipes") -> None:
        installs = 0  # of those that `pipes` counts, how many have come through
        stack = b""  # where Ctrl-C found the main thread
        check_at: float | None = None
        while True:
            woken, stacks = pipes.read(wait_ms=None if check_at is None else 20)
            *before_installs, latest = woken.split(_INSTALLED)
            installs += len(before_installs)
            for number in (*latest, *stacks):
                if number in _DEADLY and self._is_ours(number) and installs == pipes.installs:
                    self._close_and_die(number)
            if _STOP in woken:
                return
            if SIGINT in stacks:
                stack = (stack + stacks[SIGINT])[: 2**12]
                check_at = check_at or time.monotonic() + _INTERRUPT_GRACE
            elif check_at is not None and not woken:  # so faulthandler's handler has returned
                pipes.stacks[SIGINT].interrupt_system_calls()
            if check_at is not None and time.monotonic() >= check_at:
                self._check_interrupt(stack.decode(errors="replace"))
                stack = b""
                check_at = None

    def _check_interrupt(self, stack: str) -> None:
        """Is the main thread still on the line where the signal found it?"""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        top = [*stack.splitlines(), "", ""][1]
        if frame is not None and f", line {frame.f_lineno} in " in top:
            self._on_unanswered_interrupt(f"{frame.f_code.co_filename}, line {frame.f_lineno}")

    def _close_and_die(self, number: int) -> None:
        self._is_dying = True
        try:
            self._close_all(number, _SECONDS_TO_CLOSE)
        finally:
            _die_of(number)


class _SignalHandler:
    """Stands in for the default action, and knows when it is installed."""

    def __init__(self, on_signal: Callable[[int], None], on_install: Callable[[], None]) -> None:
        self._on_signal = on_signal
        self._on_install = on_install

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._on_signal(number)

    def __int__(self) -> int:
        """`signal.signal` tries this on every handler."""
        self._on_install()
        raise TypeError("a signal handler is not a number")

    def __eq__(self, other: object) -> bool:
        """Lightning requeues a job at SIGUSR1 only if it finds the default action there."""
        return other is self or other is signal.SIG_DFL

    def __hash__(self) -> int:
        return id(self)


class _Pipes:
    """All that the watching thread waits on."""

    def __init__(self) -> None:
        self.stacks: dict[int, _StackPipe] = {}
        self.installs = 0  # how often the handler has been installed since these were opened
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self._has_wake_up = False

    def take_wake_up(self) -> None:
        """Unless the script has a wake-up descriptor of its own."""
        if (theirs := signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)) == -1:
            self._has_wake_up = True
        elif theirs != self._writing:
            signal.set_wakeup_fd(theirs)

    def give_back_wake_up(self) -> bool:
        if (current := signal.set_wakeup_fd(-1)) != self._writing:
            signal.set_wakeup_fd(current)
        return self._has_wake_up and current not in (-1, self._writing)

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._writing, data)

    def read(self, wait_ms: int | None) -> tuple[bytes, dict[int, bytes]]:
        """What came through the wake-up pipe, and the stacks that were written, by signal."""
        numbers = {stack.reading: number for number, stack in self.stacks.items()}
        poll = select.poll()  # select() fails past descriptor 1,023
        for descriptor in (self._reading, *numbers):
            poll.register(descriptor, select.POLLIN)
        ready = {descriptor: os.read(descriptor, 2**16) for descriptor, _ in poll.poll(wait_ms)}
        if not all(ready.values()):  # the script has closed a pipe
            return _STOP, {}
        woken = ready.pop(self._reading, b"")
        return woken, {numbers[descriptor]: stack for descriptor, stack in ready.items()}

    def close(self, *, keeps_wake_up: bool) -> None:
        if not keeps_wake_up:
            os.close(self._reading)
            os.close(self._writing)
        for stack in self.stacks.values():
            stack.close()


class _StackPipe:
    """Has `faulthandler` write a stack to a pipe at a signal, and then call the handler below."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        file = io.FileIO(self._writing, "w", closefd=False)
        faulthandler.register(number, file, all_threads=False, chain=True)
        self._file = weakref.ref(file)  # faulthandler lets go of it if the script registers its own
        self._address = _native_handler(number)
        self.interrupt_system_calls()

    def interrupt_system_calls(self) -> None:
        """After each signal, faulthandler has them restart: Ctrl-C would not end a `wait()`."""
        if self._file() is not None and _native_handler(self._number) == self._address:
            signal.siginterrupt(self._number, True)

    def remove(self) -> None:
        if self._file() is not None:
            current = _native_handler(self._number)
            faulthandler.unregister(self._number)
            if current != self._address:  # the script has put its own handler there since
                _set_native_handler(self._number, current)

    def close(self) -> None:
        os.close(self.reading)
        os.close(self._writing)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _has_default_interrupt() -> bool:
    """Also false under a native handler, such as the script's own `faulthandler.register`."""
    if signal.getsignal(SIGINT) is not signal.default_int_handler:
        return False
    native = _native_handler(SIGINT)
    signal.signal(SIGINT, signal.default_int_handler)
    return bool(_set_native_handler(SIGINT, native) == native)


def _die_of(number: int) -> None:
    _set_native_handler(number, None)
    os.kill(os.getpid(), number)
