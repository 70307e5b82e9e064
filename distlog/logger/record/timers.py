"""What `Logger.timer` and `Logger.iterate` return."""

import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Generic, Protocol, TypeVar

import msgspec

from distlog.job.checks import check_key
from distlog.job.eager import eager
from distlog.job.recompute import is_recomputing
from distlog.logger.record.clock import DATA_WAIT, STEP, TOTAL, Moment
from distlog.logger.record.recorder import Recorder

T = TypeVar("T")


class Recording(Protocol):
    """What a timer needs of the Logger's runtime."""

    recorder: Recorder

    def attend(self, *, keeps_values: bool = True) -> None: ...


class _Names(dict[str, str]):
    """Timers' names that have been checked, as plain strings."""

    def __missing__(self, given: str) -> str:
        if (name := check_key(given)) in (STEP, TOTAL):
            raise ValueError(
                f"timer {name!r} would replace the automatic time/{name}; give it another name, "
                "such as 'optimizer'"
            )
        return self.setdefault(name, name) if len(self) < 256 else name


TIMER_NAMES = _Names()


class TimedBlock(msgspec.Struct, eq=False, gc=False):
    """Each function that it calls costs a step dearly, since training has emptied the caches."""

    _runtime: Recording
    _name: str
    _host: bool
    _start: Moment | None = None

    @eager
    def __enter__(self) -> None:
        recorder = self._runtime.recorder
        if recorder.needs_attention or not recorder.steps:
            with recorder.lock:
                self._runtime.attend(keeps_values=False)
                if not recorder.steps:  # from then on, steps look
                    recorder.clock.look_for_device()
        recorder.calls += 1
        is_on_host = self._host or recorder.clock.device is None
        self._start = time.perf_counter() if is_on_host else recorder.clock.now()

    @eager
    def __exit__(self, kind: object, error: object, trace: object) -> None:
        recorder, name, start = self._runtime.recorder, self._name, self._start
        self._start = None
        recorder.calls += 1
        # Only the thread that steps takes the laps away, so it needs no lock for a new name. And a
        # block that activation checkpointing runs again is never new in its step.
        is_plain = not recorder.entered and recorder.stepping_thread == threading.get_ident()
        if is_plain and type(start) is float:
            lap = time.perf_counter() - start, 1
            if recorder.clock.laps.read.setdefault(name, lap) is lap:
                return
        if start is not None and not is_recomputing():
            with recorder.lock:
                recorder.end_lap(name, start)


class TimedLoader(Generic[T]):
    """Works with `for` (again and again, if the loader does), with `next()` and with `len()`."""

    def __init__(self, runtime: Recording, loader: Iterable[T]) -> None:
        self.iterable = loader
        self._runtime = runtime
        self._running: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        running, self._running = self._running, None
        return running or self._batches()

    def __next__(self) -> T:
        self._running = self._running or self._batches()
        return next(self._running)

    def __len__(self) -> int:
        if not isinstance(self.iterable, Sized):
            raise TypeError(f"a {type(self.iterable).__name__} has no len()")
        return len(self.iterable)

    def __bool__(self) -> bool:
        return True

    def _batches(self) -> Iterator[T]:
        batches: Iterator[T] | None = None
        while True:
            self._attend()
            start = time.perf_counter()
            if batches is None:
                batches = iter(self.iterable)  # starting the workers is part of the wait
            # In a list, so that this frame does not keep the batch alive while the next loads.
            held = list(itertools.islice(batches, 1))
            recorder = self._runtime.recorder
            with recorder.lock:
                recorder.end_lap(DATA_WAIT, start, len(held))
            self._attend()
            if not held:
                return
            yield held.pop()

    def _attend(self) -> None:
        recorder = self._runtime.recorder
        recorder.calls += 1
        if recorder.needs_attention:
            with recorder.lock:
                self._runtime.attend(keeps_values=False)
