"""Closing every live Logger, however the process ends."""

import atexit
import contextlib
import dataclasses
import multiprocessing.process
import multiprocessing.util
import os
import signal
import socket
import sys
import time
import traceback
from types import TracebackType
from typing import Protocol

from distlog.job.notice import describe, notice
from distlog.job.threads import start_thread
from distlog.logger.signals import SignalWatch

# Leaves a second of the promised five for Python itself to exit.
QUICKLY = 3.5
_MONITOR_ID = 4  # not one of those that Python reserves for debuggers, coverage and profilers


@dataclasses.dataclass
class Ending:
    """Why a Logger closes, and by when. A signal may bring the times forward while it does."""

    status: str
    deadline: float
    patience: float  # until when to wait for the device, encoders and other ranks
    cause: str | None = None  # completes "rank 3 on host ..."
    is_sealed: bool = False
    losses: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, error: BaseException | None, timeout: float) -> "Ending":
        if isinstance(error, SystemExit) and error.code not in (None, 0):
            # mp.spawn turns an exception into an exit, after noting it for the parent.
            error = error.__context__ or error
        elif error is None or isinstance(error, SystemExit | StopIteration | GeneratorExit):
            now = time.monotonic()
            return cls("finished", now + timeout, now + timeout - min(timeout / 3, 5))
        if isinstance(error, KeyboardInterrupt):
            return cls.by_signal(signal.SIGINT, min(timeout, QUICKLY))
        trace = "".join(traceback.format_exception(error))
        return cls._soon("crashed", min(timeout, QUICKLY), f"raised {describe(error)}\n{trace}")

    @classmethod
    def by_signal(cls, number: int, seconds: float) -> "Ending":
        status = "interrupted" if number == signal.SIGINT else "terminated"
        return cls._soon(status, seconds, f"got {signal.Signals(number).name}")

    @classmethod
    def _soon(cls, status: str, seconds: float, cause: str) -> "Ending":
        now = time.monotonic()
        return cls(status, now + seconds, now + seconds * 0.4, f"on {socket.gethostname()} {cause}")

    def time_left(self) -> float:
        return self.deadline - time.monotonic()

    def may_wait(self) -> bool:
        return time.monotonic() < self.patience


class Mortal(Protocol):
    def end_with_process(self, error: BaseException | None) -> None: ...
    def finish_closing(self) -> None: ...
    def end_by_signal(self, ending: Ending) -> None: ...
    def disown(self) -> None: ...


_live: list[Mortal] = []
_hooked_pid: int | None = None


def watch(mortal: Mortal) -> None:
    global _hooked_pid
    _live.append(mortal)
    if _hooked_pid == os.getpid():
        return
    _hooked_pid = os.getpid()
    previous = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not is_interactive():
            _end_all(error)
        previous(kind, error, trace)

    sys.excepthook = on_exception
    run_first_at_exit()
    # Forked children of multiprocessing skip atexit.
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    _watch_multiprocessing()


def _watch_multiprocessing() -> None:
    """Since Python 3.12, a child such as mp.spawn's drops its exception before exit hooks run.

    So watch the lines of the one function that catches it, which slows no other code.
    """
    if sys.version_info >= (3, 12):
        monitor, catcher = sys.monitoring, multiprocessing.process.BaseProcess._bootstrap.__code__

        def on_line(*where: object) -> None:
            if error := sys.exception():
                _end_all(error)

        with contextlib.suppress(ValueError):  # taken, perhaps by this process before it forked
            monitor.use_tool_id(_MONITOR_ID, "distlog")
            monitor.register_callback(_MONITOR_ID, monitor.events.LINE, on_line)
            monitor.set_local_events(_MONITOR_ID, catcher, monitor.events.LINE)


def forget(mortal: Mortal) -> None:
    if mortal in _live:
        _live.remove(mortal)
    if not _live:
        signals.disarm()


def run_first_at_exit() -> None:
    """Called again after a sink opens, since W&B's own exit hook would shut it down too early."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "ipykernel" in sys.modules


def _at_exit() -> None:
    # Another library's excepthook may not have called this one.
    uncaught = None if is_interactive() else getattr(sys, "last_value", None)
    _end_all(sys.exception() or uncaught)
    signals.wait_if_dying()


def _end_all(error: BaseException | None) -> None:
    # All begin before any is waited for, so that several Loggers share one deadline.
    mortals = list(_live)
    for mortal in mortals:
        try:
            mortal.end_with_process(error)
        except Exception as failure:
            notice(f"could not close a Logger: {describe(failure)}")
    for mortal in mortals:
        mortal.finish_closing()


def _on_signal(number: int, seconds: float) -> None:
    # A thread each, and none is waited for past the deadline: the device may be what is stuck.
    deadline = time.monotonic() + seconds + 0.2
    threads = [
        start_thread("ending", mortal.end_by_signal, Ending.by_signal(number, seconds))
        for mortal in list(_live)
    ]
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def _after_fork() -> None:
    signals.disown()
    for mortal in _live:
        mortal.disown()
    _live.clear()


signals = SignalWatch(_on_signal)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
