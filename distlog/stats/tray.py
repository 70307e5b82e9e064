"""Device memory that takes one number at a time, and is used again for every window."""

import contextlib

import torch

from distlog.device.streams import Stream
from distlog.stats.parcel import Column


class Tray:
    """Copying into a ready slot costs half of what a new tensor does, and leaves no garbage."""

    __slots__ = ("_blocks", "_device", "column", "dtype", "slots", "stream", "used")

    def __init__(self, like: torch.Tensor, stream: Stream | None) -> None:
        self.dtype, self._device, self.stream = like.dtype, like.device, stream
        self.slots: list[torch.Tensor] = []
        self.used = 0
        self.column = Column(stream)  # where the slots' contents will be, once taken
        self._blocks: list[torch.Tensor] = []

    def grow(self) -> None:
        with torch.inference_mode(False):  # so that it can be written in any mode
            block = torch.empty(len(self.slots) + 16, dtype=self.dtype, device=self._device)
            self.slots += block.unbind()
        self._blocks.append(block)

    def take(self) -> Column:
        with self.stream.entered() if self.stream else contextlib.nullcontext():
            self.column.items = [torch.cat(self._blocks)[: self.used]]
        taken, self.column, self.used = self.column, Column(self.stream), 0
        return taken
