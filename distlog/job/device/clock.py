"""Points and spans on a device's own time line, and the `Timer` that is made of them."""

import time
from typing import Any, NamedTuple, Self

import torch

from distlog.job.device import streams
from distlog.job.eager import eager


class Mark(NamedTuple):
    host: float
    event: streams.Event | None = None
    device: torch.device | None = None


def mark(device: torch.device | None, replaced: Mark | None = None) -> Mark:
    """Now, as `device` will see it once its queued work is done. None means the host.

    A mark that this one replaces gives up its event.
    """
    stream = None if device is None else streams.current(device)
    # An event captured into a graph is never recorded, so it could not be read.
    if stream is None or stream.is_capturing():
        return Mark(time.perf_counter())
    spare = replaced.event if replaced and replaced.device is stream.device else None
    return Mark(time.perf_counter(), stream.record(timed=True, again=spare), stream.device)


class Span(NamedTuple):
    start: Mark
    end: Mark

    @property
    def on_device(self) -> bool:
        return self.start.event is not None and self.start.device == self.end.device

    def is_over(self) -> bool:
        if not self.on_device:
            return True
        assert self.start.event and self.end.event
        return self.end.event.query() and self.start.event.query()

    def seconds(self) -> float:
        """Waits for the device unless `is_over()`."""
        if not self.on_device:
            return self.end.host - self.start.host
        assert self.start.event and self.end.event
        for event in (self.start.event, self.end.event):
            if not event.query():
                event.synchronize()
        return self.start.event.elapsed_time(self.end.event) / 1000


class Timer:
    """Times a block, with device events on an accelerator.

    Local. Only reading `seconds` waits for the device. `device` defaults to the accelerator that
    this process uses, else the CPU.

    >>> with Timer() as timer:
    ...     _ = torch.ones(8).sum()
    >>> timer.seconds > 0
    True
    """

    def __init__(self, device: torch.device | str | int | None = None) -> None:
        self._device = None if device is None else torch.device(device)
        self._start: Mark | None = None
        self._end: Mark | None = None

    @eager
    def start(self) -> Self:
        """Start from zero. Local; never waits for the device."""
        self._start, self._end = mark(self._device or streams.active_device()), None
        return self

    @eager
    def stop(self) -> Self:
        """Stop. Local; never waits for the device."""
        if self._start is None or self._end is not None:
            raise RuntimeError("Timer.stop: the timer is not running; call start() first")
        self._end = mark(self._start.device)
        return self

    @property
    def seconds(self) -> float:
        """The time from start to stop, or to now while running. Local; waits for the device."""
        if self._start is None:
            raise RuntimeError("Timer.seconds: the timer never ran; call start() first")
        return Span(self._start, self._end or mark(self._start.device)).seconds()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        if self._end is None:
            self.stop()

    def __getstate__(self) -> dict[str, Any]:
        """A device's events cannot be stored, so a stopped timer keeps the time between them."""
        start = self._start and [self._start.host]
        end = self._end and [self.seconds]
        return {"_device": self._device, "_start": [0.0] if end else start, "_end": end}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._device = state["_device"]
        self._start = state["_start"] and Mark(state["_start"][0])
        self._end = state["_end"] and Mark(state["_end"][0])
