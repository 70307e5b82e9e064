"""Hearing SIGTERM and SIGINT while the main thread is stuck in native code.

Python runs a handler only when the main thread next runs Python, which a rank stuck in a collective
never does. But two things write to a pipe from inside the signal itself, and a thread can wait on
that: the wake-up descriptor, which asyncio may take over, and `faulthandler`, which writes the
interrupted stack, but only if the signal lands on a thread that Python knows.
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
from types import FrameType

from distlog.job.threads import start_thread

_TERM_SECONDS = 4.0
_INTERRUPT_GRACE = 1.5  # for the main thread to raise KeyboardInterrupt
_STOP, _PUT_BACK = b"\0", b"\xff"  # in the wake-up pipe, among the numbers of signals
_TERM, _INT = int(signal.SIGTERM), int(signal.SIGINT)
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _StackPipe:
    """Has `faulthandler` write a stack to a pipe at a signal, and then call the handler below."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        file = io.FileIO(self._writing, "w", closefd=False)
        faulthandler.register(number, file, all_threads=False, chain=True)
        # faulthandler lets go of the file if the script registers its own.
        self._file, self._address = weakref.ref(file), _native_handler(number)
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


class _Handler:
    """A signal handler that knows when it is installed, since `signal.signal` tries `int` on it."""

    def __init__(self, on_signal: Callable[[], None], on_install: Callable[[], None]) -> None:
        self._on_signal, self._on_install = on_signal, on_install

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._on_signal()

    def __int__(self) -> int:
        self._on_install()
        raise TypeError("a signal handler is not a number")


class SignalWatch:
    """Takes SIGTERM only if it still has the default handling, and only listens to SIGINT."""

    def __init__(
        self, on_term: Callable[[float], None], on_unanswered_interrupt: Callable[[str], None]
    ) -> None:
        self._close_all, self._on_unanswered_interrupt = on_term, on_unanswered_interrupt
        self._handler = _Handler(self._on_term, self._on_install)
        self._installs = 0
        self._pythons_own: int | None = None  # the native handler behind every one in Python
        self._users: set[object] = set()
        self._pipe: tuple[int, int] | None = None
        self._stacks: dict[int, _StackPipe] = {}
        self._thread: threading.Thread | None = None
        self._is_dying = self._was_waking = False
        self._masks = threading.local()
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child
        )

    def arm(self, user: object, *, interrupts: bool) -> None:
        self._users.add(user)
        if self._pipe or threading.current_thread() is not threading.main_thread():
            return
        self._installs = 0
        self._pipe = reading, writing = os.pipe()
        os.set_blocking(writing, False)
        # The first process of a container ignores a SIGTERM that it has no handler for.
        if signal.getsignal(_TERM) is signal.SIG_DFL and not _native_handler(_TERM):
            if os.getpid() != 1:
                self._take_term(writing)
        self._stacks = {_TERM: _StackPipe(_TERM)} if self._is_ours() else {}
        if interrupts and _has_default_interrupt():
            self._stacks[_INT] = _StackPipe(_INT)
        self._thread = start_thread("signals", self._watch, reading, dict(self._stacks))

    def release(self, user: object) -> None:
        self._users.discard(user)
        is_main = threading.current_thread() is threading.main_thread()
        if self._pipe and self._thread and is_main and not self._users:
            may_be_put_back = self._give_back()
            os.write(self._pipe[1], _STOP)
            self._thread.join()  # if SIGTERM came first, the process ends here
            self._close_pipes(keep_wake_up=may_be_put_back)

    @contextlib.contextmanager
    def interrupts_deferred(self) -> Iterator[None]:
        """Raise KeyboardInterrupt after a short block, and not inside it."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(_INT) is not signal.default_int_handler:
            yield
            return
        heard, native = [], _native_handler(_INT)
        signal.signal(_INT, lambda *where: heard.append(where))
        try:
            yield
        finally:
            signal.signal(_INT, signal.default_int_handler)
            _set_native_handler(_INT, native)
        if heard:
            raise KeyboardInterrupt

    def wait_if_dying(self) -> None:
        deadline = time.monotonic() + _TERM_SECONDS + 1
        while self._is_dying and time.monotonic() < deadline:
            # Other handlers may raise meanwhile, as a DataLoader's does when its workers end.
            with contextlib.suppress(BaseException):
                time.sleep(0.1)

    def _take_term(self, writing: int) -> None:
        if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
        self._was_waking = theirs == -1
        signal.signal(_TERM, self._handler)
        self._pythons_own = _native_handler(_TERM)

    def _block(self) -> None:
        # Until a child has given up the pipes, a signal to it would look like one to its parent.
        numbers = {_TERM, _INT} if self._pipe else set()
        self._masks.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def _unblock(self) -> None:
        if blocked := getattr(self._masks, "blocked", None):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def _in_child(self) -> None:
        try:
            self._is_dying, self._users = False, set()
            if self._pipe:
                self._give_back()
                self._close_pipes(keep_wake_up=False)
        finally:
            self._unblock()

    def _give_back(self) -> bool:
        """Says whether the script has replaced the wake-up descriptor, and so may put it back."""
        assert self._pipe is not None
        for stack in self._stacks.values():
            stack.remove()
        # A native handler that came later stays, and so does this one, which it may chain to.
        if self._is_ours() and _native_handler(_TERM) == self._pythons_own:
            signal.signal(_TERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) != self._pipe[1]:
            signal.set_wakeup_fd(current)
        return self._was_waking and current not in (-1, self._pipe[1])

    def _close_pipes(self, *, keep_wake_up: bool) -> None:
        pipe, self._pipe, self._thread, self._was_waking = self._pipe, None, None, False
        for descriptor in () if keep_wake_up else pipe or ():
            os.close(descriptor)
        while self._stacks:
            self._stacks.popitem()[1].close()

    def _is_ours(self) -> bool:
        return signal.getsignal(_TERM) is self._handler

    def _on_install(self) -> None:
        """A script's handler may put this one back while it handles a signal, which is not ours."""
        if self._pipe:
            self._installs += 1
            os.write(self._pipe[1], _PUT_BACK)

    def _on_term(self) -> None:
        # A later handler that chains to this one owns the signal, and decides for itself whether
        # the process ends.
        if not self._is_ours():
            return
        if self._pipe and self._thread:  # else someone put this handler back after the last close
            self._is_dying = True
            with contextlib.suppress(OSError):
                os.write(self._pipe[1], bytes([_TERM]))
            self.wait_if_dying()  # with no Logger, the script would not have run another line
        _terminate()

    def _watch(self, reading: int, stacks: dict[int, _StackPipe]) -> None:
        poll = select.poll()  # select() fails past descriptor 1,023
        numbers = {stack.reading: number for number, stack in stacks.items()}
        for descriptor in (reading, *numbers):
            poll.register(descriptor, select.POLLIN)
        interrupted, check_at, installs = b"", None, 0
        while True:
            events = poll.poll(None if check_at is None else 20)
            ready = {descriptor: os.read(descriptor, 2**16) for descriptor, _ in events}
            *earlier, woken = ready.get(reading, b"").split(_PUT_BACK)
            installs += len(earlier)
            heard = {*woken, *(numbers[d] for d in ready if d in numbers)}
            if _TERM in heard and self._is_ours() and installs == self._installs:
                self._die()
            if _STOP in ready.get(reading, b"") or not all(ready.values()):
                return
            if check_at is not None and not ready:  # so faulthandler's handler has returned
                stacks[_INT].interrupt_system_calls()
            if stack := ready.get(stacks[_INT].reading if _INT in stacks else -1):
                interrupted = (interrupted + stack)[: 2**12]
                check_at = check_at or time.monotonic() + _INTERRUPT_GRACE
            if check_at is not None and time.monotonic() >= check_at:
                self._check_interrupt(interrupted.decode(errors="replace"))
                interrupted, check_at = b"", None

    def _check_interrupt(self, stack: str) -> None:
        """Is the main thread still on the line where the signal found it?"""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        top = [*stack.splitlines(), "", ""][1]
        if frame is not None and f", line {frame.f_lineno} in " in top:
            self._on_unanswered_interrupt(f"{frame.f_code.co_filename}, line {frame.f_lineno}")

    def _die(self) -> None:
        self._is_dying = True
        try:
            self._close_all(_TERM_SECONDS)
        finally:
            _terminate()


def _has_default_interrupt() -> bool:
    """Also false under a native handler, such as the script's own `faulthandler.register`."""
    if signal.getsignal(_INT) is not signal.default_int_handler:
        return False
    native = _native_handler(_INT)
    signal.signal(_INT, signal.default_int_handler)
    return bool(_set_native_handler(_INT, native) == native)


def _terminate() -> None:
    _set_native_handler(_TERM, None)  # signal.signal() works only on the main thread
    os.kill(os.getpid(), _TERM)
