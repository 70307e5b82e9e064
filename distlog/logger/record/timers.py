"""What `Logger.timer` and `Logger.iterate` return."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, Protocol, TypeVar

from distlog.job.checks import check_key
from distlog.job.device.clock import Mark
from distlog.job.eager import eager
from distlog.logger.record.recorder import Recorder
from distlog.logger.record.window import Window
from distlog.logger.send.partial import DATA_WAIT

T = TypeVar("T")

_MOST_LAPS = 256
_good_names: dict[str, str] = {}  # as plain strings


class Recording(Protocol):
    """What a timer needs of the Logger's runtime."""

    lock: Any
    recorder: Recorder
    needs_attention: bool

    @property
    def is_closed(self) -> bool: ...
    def window(self) -> Window: ...


def _checked_name(given: str) -> str:
    if (name := check_key(given)) in ("step", "total"):
        raise ValueError(
            f"timer {name!r} would replace the automatic time/{name}; give it another name, "
            "such as 'optimizer'"
        )
    if len(_good_names) < 256:
        _good_names[name] = name
    return name


class TimedBlock:
    """In a plain training step on the host it takes no lock and calls nothing, for speed."""

    __slots__ = ("_host", "_name", "_runtime", "_start")

    def __init__(self, runtime: Recording, name: str, host: bool) -> None:
        self._runtime, self._host = runtime, host
        self._name = _good_names.get(name) or _checked_name(name)
        self._start: Mark | float | None = None

    @eager
    def __enter__(self) -> None:
        runtime = self._runtime
        recorder = runtime.recorder
        if recorder.has_stepped and recorder.device is None and not runtime.needs_attention:
            recorder.calls += 1
            self._start = time.perf_counter()
            return
        with runtime.lock:
            window = runtime.window()
            self._start = runtime.recorder.begin_timing(window, self._host)

    @eager
    def __exit__(self, kind: object, error: object, trace: object) -> None:
        runtime, start, self._start = self._runtime, self._start, None
        recorder = runtime.recorder
        if kind is not None:
            recorder.raised_in[self._name] = recorder.count
        is_plain = not (recorder.device or recorder.entered or runtime.needs_attention)
        if is_plain and type(start) is float and len(recorder.laps) < _MOST_LAPS:
            recorder.laps.append((self._name, time.perf_counter() - start))
            recorder.calls += 1
            return
        with runtime.lock:
            if start is not None and not runtime.is_closed:
                runtime.recorder.end_timing(runtime.window(), self._name, start, True)


class TimedLoader(Generic[T]):
    """Works with `for` (again and again, if the loader does), with `next()` and with `len()`."""

    def __init__(self, runtime: Recording, loader: Iterable[T]) -> None:
        self._runtime = runtime
        self.iterable = loader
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
        runtime = self._runtime
        batches: Iterator[T] | None = None
        while True:
            with runtime.lock:
                window = runtime.window()
                start = runtime.recorder.begin_timing(window, True)
            if batches is None:
                batches = iter(self.iterable)  # starting the workers is part of the wait
            # In a list, so that this frame does not keep the batch alive while the next loads.
            held = list(itertools.islice(batches, 1))
            with runtime.lock:
                runtime.recorder.end_timing(runtime.window(), DATA_WAIT, start, bool(held))
            if not held:
                return
            yield held.pop()
