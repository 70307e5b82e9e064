"""The hooks that close every live Logger, however the process ends."""

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import Protocol

from distlog.job.notice import describe, notice
from distlog.job.threads import start_thread
from distlog.logger.ending.ending import Ending
from distlog.logger.ending.signals import SignalWatch

_MONITOR_ID = 4  # not one of those that Python reserves for debuggers, coverage and profilers


class Closable(Protocol):
    """What the process's ending needs of a Logger's runtime."""

    def end_with_process(self, error: BaseException | None) -> None: ...
    def finish_closing(self) -> None: ...
    def end_by_signal(self, ending: Ending) -> None: ...
    def flush_for_interrupt(self, where: str) -> None: ...
    def after_fork(self, in_child: bool) -> None: ...


_live: list[Closable] = []
_hooked_pid: int | None = None
_finalizer: "multiprocessing.util.Finalize[None] | None" = None
# By the error's id, because the error itself would keep the script's frames and tensors alive.
_if_uncaught: list[tuple[int, Callable[[BaseException], None]]] = []


def watch(runtime: Closable) -> None:
    """Have `runtime` closed when the process ends, until `forget`."""
    global _hooked_pid, _finalizer
    if runtime not in _live:
        _live.append(runtime)
    # Forked children of multiprocessing skip atexit, and drop the finalizers that were made before
    # their target began, as when a Logger was unpickled.
    if not (_hooked_pid == os.getpid() and _finalizer and _finalizer.still_active()):
        _finalizer = multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        _watch_exceptions()
        _watch_multiprocessing()
        run_first_at_exit()


def _watch_exceptions() -> None:
    previous = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            # Python sets `last_value` first. A script may call the hook just to print an error.
            if not is_interactive() and getattr(sys, "last_value", None) is error:
                _end_all(error)
        finally:
            previous(kind, error, trace)

    sys.excepthook = on_exception


def _watch_multiprocessing() -> None:
    """Since Python 3.12, a child such as mp.spawn's drops its exception before exit hooks run.

    So watch the lines of the one function that catches it, which slows no other code.
    """
    if sys.version_info >= (3, 12):
        monitor = sys.monitoring
        catcher = multiprocessing.process.BaseProcess._bootstrap.__code__

        def on_line(*where: object) -> None:
            if error := sys.exception():
                _end_all(error)

        with contextlib.suppress(ValueError):  # taken, perhaps by this process before it forked
            monitor.use_tool_id(_MONITOR_ID, "distlog")
            monitor.register_callback(_MONITOR_ID, monitor.events.LINE, on_line)
            monitor.set_local_events(_MONITOR_ID, catcher, monitor.events.LINE)


def forget(runtime: Closable) -> None:
    with contextlib.suppress(ValueError):
        _live.remove(runtime)
    signals.release(runtime)


def if_uncaught(error: StopIteration, react: Callable[[BaseException], None]) -> None:
    """Call `react` if this error, which the script may yet catch, ends the process."""
    _if_uncaught[:] = [*(one for one in _if_uncaught if one[0] == id(error)), (id(error), react)]


def run_first_at_exit() -> None:
    """Called again after a sink opens, since W&B's own exit hook would shut it down too early."""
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
    runtimes = list(_live)
    for runtime in runtimes:
        try:
            runtime.end_with_process(error)
        except Exception as failure:
            notice(f"could not close a Logger: {describe(failure)}")
    for runtime in runtimes:
        runtime.finish_closing()
    if isinstance(error, SystemExit) and error.code not in (None, 0):
        error = error.__context__  # as mp.spawn ends a child that raised
    while _if_uncaught and isinstance(error, StopIteration):
        awaited, react = _if_uncaught.pop()
        if awaited == id(error):
            react(error)


def _on_deadly_signal(number: int, seconds: float) -> None:
    # A thread each, and none is waited for past the deadline: the device may be what is stuck.
    deadline = time.monotonic() + seconds + 0.2
    threads = [
        start_thread("ending", runtime.end_by_signal, Ending.by_signal(number, seconds))
        for runtime in list(_live)
    ]
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def _on_unanswered_interrupt(where: str) -> None:
    for runtime in list(_live):
        start_thread("ending", runtime.flush_for_interrupt, where)


def _after_fork_in_parent() -> None:
    for runtime in list(_live):
        runtime.after_fork(False)


def _after_fork_in_child() -> None:
    _if_uncaught.clear()
    while _live:
        _live.pop().after_fork(True)


signals = SignalWatch(_on_deadly_signal, _on_unanswered_interrupt)
os.register_at_fork(after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
