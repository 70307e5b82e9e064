"""Recorded samples on their way from the device to statistics."""

from collections.abc import Iterable
from typing import Any

import torch

from distlog.device.streams import Stream
from distlog.device.transfer import Download
from distlog.stats.stat import Stat, from_samples, merge_into


class Column:
    """Snapshots of one kind: numbers, or tensors of one dtype and rank, made on one stream.

    With a `source`, the items are positions in that column instead.
    """

    __slots__ = ("items", "source", "stream")

    def __init__(self, stream: Stream | None, source: "Column | None" = None) -> None:
        self.items: list[Any] = []
        self.stream = stream
        self.source = source

    def numbers(self) -> list[float]:
        """Empty if the items never left their device."""
        if self.source is not None:
            numbers = self.source.numbers()
            return numbers and [numbers[position] for position in self.items]
        items = self.items
        if items and isinstance(items[0], torch.Tensor):
            self.items = items = _joined(items).tolist()
        return items


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].dim() == 0:
        return torch.stack(tensors)
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


class Lane:
    """Every call that had the same keys, op and kind of arguments.

    `values` holds one sample per key for each weight. `scale` is as in `Samples`.
    """

    __slots__ = ("keys", "op", "scale", "values", "weights")

    def __init__(
        self,
        keys: tuple[str, ...],
        op: str,
        scale: int | None,
        values: Column,
        weights: Column | None,
    ) -> None:
        self.keys = keys
        self.op = op
        self.scale = scale
        self.values = values
        self.weights = weights

    def stats(self) -> Iterable[tuple[str, Stat]]:
        values = self.values.numbers()
        weights = self.weights.numbers() if self.weights else None
        if not values or weights == []:
            return ()
        if self.scale is not None:
            values = [total * self.scale for total in values]
        columns = (values[index :: len(self.keys)] for index in range(len(self.keys)))
        stats = from_samples(self.op, columns, weights, weighted=self.scale is not None)
        return zip(self.keys, stats, strict=False)


class Parcel:
    """Lanes that take no more samples. Making one queues one copy for each stream they used."""

    def __init__(self, lanes: list[Lane], on_devices: list[Column]) -> None:
        self._lanes = lanes
        self._downloads: list[tuple[Download, list[Column]]] = []
        by_stream: dict[Stream, list[Column]] = {}
        for column in on_devices:
            if column.stream is not None:
                by_stream.setdefault(column.stream, []).append(column)
        # Each snapshot leaves on the stream that made it, so no stream waits for another.
        for stream, columns in by_stream.items():
            with stream.entered():
                self._downloads.append(
                    (Download(stream, [_joined(c.items) for c in columns]), columns)
                )
            for column in columns:
                column.items = []

    def collect(self, *, wait: bool = False) -> bool:
        """Take in the copies that have arrived, and say whether that was all of them."""
        while self._downloads and (wait or self._downloads[-1][0].has_arrived()):
            download, columns = self._downloads[-1]
            for column, tensor in zip(columns, download.tensors(), strict=True):
                column.items = [tensor]
            self._downloads.pop()
        return not self._downloads

    def fold_into(self, stats: dict[str, Stat]) -> None:
        """Makes no device call, so any thread may do it. Lanes that never arrived are left out."""
        for lane in self._lanes:
            merge_into(stats, lane.stats())
