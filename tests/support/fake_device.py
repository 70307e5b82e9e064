"""An accelerator whose work finishes only when a test says so, and as strict as a real one.

CPU tensors stand in for its memory. A copy to the host holds garbage until its stream has run.
Every call notes its thread, fails during a graph capture, and opens a context on that thread's
current device, which on a new thread is device 0, another rank's. A wait fails unless allowed.
"""

import contextlib
import math
import threading
import weakref

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distlog.job.device import streams

OWN_DEVICE = 1


class FakeEvent:
    def __init__(self, stream):
        self.stream, self.time = stream, None

    def query(self):
        self.stream.owner.called()
        return self.time is not None

    def synchronize(self):
        assert self.stream.owner.allows_waits, "a hidden wait for the device"
        self.stream.owner.waits += 1
        self.stream.run()
        assert self.time is not None, "a wait behind a kernel that never ends"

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
        """One of infinite length never ends, and nothing behind it runs."""
        ends = math.isfinite(seconds)
        self.queue.append((lambda: setattr(self, "now", self.now + seconds)) if ends else None)

    def run(self):
        while self.queue and self.queue[0]:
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

    def record(self, *, timed, again=None):
        self.owner.called()
        event = again or FakeEvent(self)
        event.time, event.place = None, (place := object())
        self.queue.append(lambda: event.place is place and setattr(event, "time", self.now))
        return event

    def copy_to_host(self, tensor):
        pinned = torch.full_like(tensor, 0xAB)
        self.copy_into(pinned, tensor)
        return pinned

    def host_memory(self, size):
        self.owner.called()
        self.owner.pinned += size
        memory = np.zeros(size, np.uint8)
        return torch.from_numpy(memory), memory

    def copy_into(self, host_memory, tensor):
        self.owner.called()
        self.owner.copied.append(tensor.nbytes)
        as_it_was = tensor.clone()  # later writes to it come later in the stream too
        self.queue.append(torch.inference_mode()(lambda: host_memory.copy_(as_it_was)))

    def upload(self, host_memory):
        return host_memory.clone()


class FakeDevice:
    def __init__(self, monkeypatch):
        self.stream = FakeStream(self)
        self.threads, self.contexts, self.copied = set(), set(), []
        self.waits = self.pinned = 0
        self.capturing = self.allows_waits = False
        self._current = threading.local()
        self.select(FakeStream.device)
        monkeypatch.setattr(streams, "of", lambda tensor: self.stream)
        monkeypatch.setattr(streams, "active_accelerator", lambda: FakeStream.device)
        monkeypatch.setattr(streams, "current", lambda d: None if d.type == "cpu" else self.stream)
        monkeypatch.setattr(streams, "select", self.select)

    def select(self, device):
        if device is not None:
            self._current.index = OWN_DEVICE

    def called(self):
        assert not self.capturing, "a device call during graph capture"
        self.threads.add(threading.current_thread().name)
        self.contexts.add(getattr(self._current, "index", 0))

    def side_stream(self):
        return FakeStream(self)


class MemoryLimit(TorchDispatchMode):
    """Counts the tensors that ops make inside it, and runs out of memory as a device does."""

    def __init__(self, most=math.inf):
        super().__init__()
        self.most, self.used, self.peak, self.ops = most, 0, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops += 1
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given:
                self.used += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.used)
        if self.used > self.most:
            raise torch.OutOfMemoryError(f"{self.used:,} bytes are past the limit")
        return result

    def _free(self, size):
        self.used -= size


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
