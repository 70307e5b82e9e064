"""Reading small results from a device with no wait, and with no device call by the reader.

Each result is copied to pinned host memory in the stream's own order. A fence is one more copy, of
a counter, so any thread can tell what has arrived just by reading host memory. What the device
finished is therefore safe even if the next kernel never ends.
"""

import threading
from typing import Any, TypeAlias

import numpy as np
import torch

from distlog.job.device.streams import Stream

Array: TypeAlias = np.ndarray[Any, Any]

_SMALLEST_BLOCK = 2**16
_LAP = 2**16  # far more fences than a stream can have queued
_AT_ONCE, _MOST_SLOTS = 64, 2048


class _Block:
    """Pinned bytes. They are never freed, since that would be a device call."""

    def __init__(self, stream: Stream, size: int) -> None:
        self.size = size
        self._slots: dict[tuple[torch.dtype, int, int], tuple[torch.Tensor, Array]] = {}
        with torch.inference_mode(False):  # so that it can be written in any mode
            self._bytes, self._array = stream.host_memory(size)

    def slot(self, dtype: torch.dtype, start: int, size: int) -> tuple[torch.Tensor, Array]:
        """Some of the bytes, twice. Windows mostly repeat their calls, so the views are kept."""
        if (found := self._slots.get((dtype, start, size))) is None:
            if len(self._slots) >= _MOST_SLOTS:
                self._slots.clear()
            name = "uint16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
            with torch.inference_mode(False):
                tensor = self._bytes[start : start + size].view(dtype)
            found = tensor, self._array[start : start + size].view(name)
            self._slots[dtype, start, size] = found
        return found


class _Channel:
    """One stream's fences and spare blocks. Reusing a block on the same stream needs no wait."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.spare: dict[int, list[_Block]] = {}
        self._lock = threading.RLock()  # fences must enter the stream in the order of their numbers
        self._issued = 0
        self._table = _Block(stream, 4 * _LAP)
        table, numbers = self._table.slot(torch.int32, 0, 4 * _LAP)
        numbers[:] = np.arange(_LAP)
        with torch.inference_mode(False):
            self._numbers = stream.upload(table)
        self._next: tuple[int, tuple[torch.Tensor, ...]] = -1, ()  # views, cheaper made together
        self._cell, self._latest = _Block(stream, 4).slot(torch.int32, 0, 4)

    def block(self, least: int) -> _Block:
        size = max(_SMALLEST_BLOCK, 1 << (least - 1).bit_length())
        try:
            return self.spare.setdefault(size, []).pop()
        except IndexError:
            return _Block(self.stream, size)

    def fence(self) -> int:
        with self._lock, self.stream.entered():
            self._issued = number = self._issued + 1
            first = number - number % _AT_ONCE
            if self._next[0] != first:
                self._next = first, self._numbers.narrow(0, first % _LAP, _AT_ONCE).unbind()
            self.stream.copy_into(self._cell, self._next[1][number - first])
        return number

    def has_reached(self, number: int) -> bool:
        latest = int(self._latest[0])
        issued = self._issued
        return number <= issued - (issued - latest) % _LAP


Fence: TypeAlias = tuple[tuple[_Channel, int], ...]
_channels: dict[Stream, _Channel] = {}


class Readback:
    """Host memory for a batch of results, which is used again once this object has gone."""

    def __init__(self) -> None:
        self.unfenced: set[_Channel] = set()
        self._blocks: list[tuple[_Channel, _Block]] = []
        self._filling: dict[Stream, tuple[_Channel, _Block, int]] = {}

    def copy(self, tensor: torch.Tensor, stream: Stream) -> Array:
        """The tensor's elements, flat. They are garbage until the next fence has passed."""
        size = tensor.nbytes
        filling = self._filling.get(stream)
        if filling is None or filling[2] + size > filling[1].size:
            channel = _channels.get(stream) or _channels.setdefault(stream, _Channel(stream))
            filling = channel, channel.block(size), 0
            self._blocks.append(filling[:2])
        channel, block, used = filling
        self._filling[stream] = channel, block, used + (size + 7) // 8 * 8
        self.unfenced.add(channel)
        slot, array = block.slot(tensor.dtype, used, size)
        stream.copy_into(slot, tensor if tensor.ndim < 2 else tensor.reshape(-1))
        return array

    def fence(self) -> Fence:
        """Behind every copy since the last `unfenced.clear()`."""
        return tuple([(channel, channel.fence()) for channel in self.unfenced])

    def __del__(self) -> None:
        for channel, block in getattr(self, "_blocks", ()):  # Ctrl-C may have cut __init__ short
            channel.spare[block.size].append(block)


def has_passed(fence: Fence) -> bool:
    """Makes no device call."""
    return all(channel.has_reached(number) for channel, number in fence)


def wait_for(fence: Fence) -> None:
    for channel, number in fence:
        if not channel.has_reached(number) and (event := channel.stream.record(timed=False)):
            event.synchronize()


def host_array(tensor: torch.Tensor) -> Array:
    """A host tensor's own memory. NumPy has no bfloat16, so those bits appear as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def readable(array: Array) -> Array:
    """The numbers that an array from `host_array` or `Readback.copy` stands for."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array
