"""Points and spans on a device's own time line."""

import time
from collections import deque
from typing import NamedTuple

import torch

from distlog.job.device import streams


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


class Stopwatch:
    """A running total of spans, some of which the device may not have reached yet."""

    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self.unread: deque[Span] = deque()

    def add_since(self, start: Mark | float, counted: bool) -> None:
        """A number is a `time.perf_counter()`."""
        self.count += counted
        if not isinstance(start, Mark):
            self.seconds += time.perf_counter() - start
        else:
            self.add(Span(start, mark(start.device)), counted=False)

    def add(self, span: Span, *, counted: bool = True) -> None:
        self.count += counted
        if not span.on_device:
            self.seconds += span.end.host - span.start.host
            return
        self.unread.append(span)
        if len(self.unread) % 256 == 0:
            self.collect()

    def collect(self) -> bool:
        """Add the spans that are over to `seconds`, and say whether that was all of them."""
        while self.unread and self.unread[0].is_over():
            self.seconds += self.unread.popleft().seconds()
        return not self.unread
