"""What `Logger.timer` and `Logger.iterate` return."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Generic, TypeVar

from distlog.device.clock import Mark
from distlog.job.eager import eager
from distlog.logger.session import Session
from distlog.logger.window import DATA_WAIT

T = TypeVar("T")


class TimedBlock:
    def __init__(self, session: Session, name: str, host: bool) -> None:
        self._session, self._name, self._host = session, name, host
        self._start: Mark | None = None

    @eager
    def __enter__(self) -> None:
        with self._session.lock:
            self._start = self._session.recording().begin_timing(host=self._host)

    @eager
    def __exit__(self, *exc_info: object) -> None:
        start, self._start = self._start, None
        with self._session.lock:
            if start is not None and not self._session.is_closed:
                self._session.recording().end_timing(self._name, start)


class TimedLoader(Generic[T]):
    """Works with `for` (again and again, if the loader does), with `next()` and with `len()`."""

    def __init__(self, session: Session, loader: Iterable[T]) -> None:
        self._session = session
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
        session = self._session
        batches: Iterator[T] | None = None
        while True:
            with session.lock:
                start = session.recording().begin_timing(host=True)
            if batches is None:
                batches = iter(self.iterable)  # starting the workers is part of the wait
            # In a list, so that this frame does not keep the batch alive while the next loads.
            held = list(itertools.islice(batches, 1))
            with session.lock:
                session.recording().end_timing(DATA_WAIT, start, counted=bool(held))
            if not held:
                return
            yield held.pop()
