"""Points and spans on a device's own time line."""

import time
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
