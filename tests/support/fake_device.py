"""An accelerator whose work finishes only when a test says so.

CPU tensors stand in for its memory. A copy to the host holds garbage until its stream has run, and
every call records the thread that made it.
"""

import contextlib
import threading

import torch

from distlog.device import streams


class FakeEvent:
    def __init__(self, stream):
        self.stream, self.time = stream, None

    def query(self):
        self.stream.owner.called()
        return self.time is not None

    def synchronize(self):
        self.stream.owner.waits += 1
        self.stream.run()

    def elapsed_time(self, end):
        self.stream.owner.called()
        assert self.time is not None and end.time is not None, "read before it was reached"
        return (end.time - self.time) * 1000

    def __del__(self):
        self.stream.owner.threads.add(threading.current_thread().name)


class FakeStream:
    device = torch.device("meta")

    def __init__(self, owner):
        self.owner, self.queue, self.now = owner, [], 0.0

    def kernel(self, seconds):
        self.queue.append(lambda: setattr(self, "now", self.now + seconds))

    def run(self):
        while self.queue:
            self.queue.pop(0)()

    @contextlib.contextmanager
    def entered(self):
        previous, self.owner.stream = self.owner.stream, self
        try:
            yield
        finally:
            self.owner.stream = previous

    def is_capturing(self):
        return self.owner.capturing

    def record(self, *, timed):
        self.owner.called()
        event = FakeEvent(self)
        self.queue.append(lambda: setattr(event, "time", self.now))
        return event

    def copy_to_host(self, tensor):
        self.owner.called()
        self.owner.copied.append(tensor.nbytes)
        pinned = torch.full_like(tensor, 0xAB)
        self.queue.append(lambda: pinned.copy_(tensor))
        return pinned


class FakeDevice:
    def __init__(self, monkeypatch):
        self.stream = FakeStream(self)
        self.threads, self.copied = set(), []
        self.waits = 0
        self.capturing = False
        monkeypatch.setattr(streams, "of", lambda tensor: self.stream)
        monkeypatch.setattr(streams, "active_accelerator", lambda: FakeStream.device)
        monkeypatch.setattr(streams, "current", lambda d: None if d.type == "cpu" else self.stream)

    def called(self):
        assert not self.capturing, "a device call during graph capture"
        self.threads.add(threading.current_thread().name)

    def side_stream(self):
        return FakeStream(self)
