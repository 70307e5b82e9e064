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

_SMALLEST_BLOCK = 2**14
_LAP = 2**16  # far more fences than a stream can have queued
_MOST_SLOTS = 4096


class _PinnedBlock:
    """Pinned bytes. They are never freed, since that would be a device call."""

    def __init__(self, stream: Stream, size: int) -> None:
        self.size = size
        self._slots: dict[tuple[torch.dtype, int, int], tuple[torch.Tensor, np.dtype[Any]]] = {}
        with torch.inference_mode(False):  # so that it can be written in any mode
            self._bytes, self.array = stream.host_memory(size)

    def slot(self, dtype: torch.dtype, start: int, size: int) -> tuple[torch.Tensor, np.dtype[Any]]:
        """Some of the bytes, and NumPy's dtype for them. Calls repeat, so views are kept."""
        if (found := self._slots.get((dtype, start, size))) is None:
            if len(self._slots) >= _MOST_SLOTS:
                self._slots.clear()
            name = "uint16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
            with torch.inference_mode(False):
                found = self._bytes[start : start + size].view(dtype), np.dtype(name)
            self._slots[dtype, start, size] = found
        return found


class Channel:
    """One stream's fences and spare blocks. Reusing a block on the same stream needs no wait."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.spare: dict[int, list[_PinnedBlock]] = {}
        self._lock = threading.RLock()  # fences must enter the stream in the order of their numbers
        self._issued = 0
        self._table = _PinnedBlock(stream, 4 * _LAP)
        self._table.array.view(np.int32)[:] = np.arange(_LAP)
        table, _ = self._table.slot(torch.int32, 0, 4 * _LAP)
        with torch.inference_mode(False):
            self._numbers = stream.upload(table)
        cell = _PinnedBlock(stream, 4)
        self._cell, _ = cell.slot(torch.int32, 0, 4)  # each fence copies its number here
        self._latest = cell.array.view(np.int32)

    def block(self, least: int) -> _PinnedBlock:
        size = max(_SMALLEST_BLOCK, 1 << (least - 1).bit_length())
        try:
            return self.spare.setdefault(size, []).pop()
        except IndexError:
            return _PinnedBlock(self.stream, size)

    def fence(self) -> int:
        with self._lock, self.stream.entered():
            self._issued = number = self._issued + 1
            self.stream.copy_into(self._cell, self._numbers[number % _LAP])
        return number

    def has_reached(self, number: int) -> bool:
        latest = int(self._latest.item())
        issued = self._issued
        return number <= issued - (issued - latest) % _LAP


Fence: TypeAlias = tuple[tuple[Channel, int], ...]
_channels: dict[Stream, Channel] = {}


class _Loan:
    """A block, until the last array that views it has gone."""

    def __init__(self, channel: Channel, block: _PinnedBlock) -> None:
        self._borrowed = channel, block
        self.__array_interface__ = block.array.__array_interface__

    def __del__(self) -> None:
        if hasattr(self, "_borrowed"):  # Ctrl-C may have cut __init__ short
            channel, block = self._borrowed
            channel.spare[block.size].append(block)


class Readback:
    """Queues copies to the host. Many share a block, which is used again once they have gone."""

    def __init__(self) -> None:
        self.channels: frozenset[Channel] = frozenset()  # that copies went to; the owner empties it
        # For each stream, the block that is being filled, its bytes, and how many are used.
        self._filling: dict[Stream, tuple[Channel, _PinnedBlock, Array, int]] = {}

    def copy(self, tensor: torch.Tensor, stream: Stream) -> Array:
        """The tensor's elements, flat. They are garbage until a later fence has passed."""
        size = tensor.nbytes
        filling = self._filling.get(stream)
        if filling is None or filling[3] + size > filling[1].size:
            channel = _channels.get(stream) or _channels.setdefault(stream, Channel(stream))
            block = channel.block(size)
            filling = channel, block, np.asarray(_Loan(channel, block)), 0
        channel, block, lent, used = filling
        self._filling[stream] = channel, block, lent, used + (size + 7) // 8 * 8
        if channel not in self.channels:
            self.channels |= {channel}
        slot, dtype = block.slot(tensor.dtype, used, size)
        stream.copy_into(slot, tensor if tensor.ndim < 2 else tensor.reshape(-1))
        return lent[used : used + size].view(dtype)

    def fence(self) -> Fence:
        return fence_behind(self.channels)


def fence_behind(channels: frozenset[Channel]) -> Fence:
    return tuple([(channel, channel.fence()) for channel in channels])


def has_passed(fence: Fence) -> bool:
    """Makes no device call."""
    return all(channel.has_reached(number) for channel, number in fence)


def wait_for(fence: Fence) -> None:
    for channel, number in fence:
        if not channel.has_reached(number) and (event := channel.stream.record(timed=False)):
            event.synchronize()


def host_array(tensor: torch.Tensor) -> Array:
    """A host tensor's own memory. NumPy has no bfloat16, so those bits appear as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def readable(array: Array) -> Array:
    """The numbers that an array from `host_array` or `Readback.copy` stands for."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array
