"""Values that may be on a device: they travel with the item, and are read when it is encoded."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distlog.media.draft import Part
from distlog.media.encoders import Array
from distlog.media.values.chunks import copied, joined, storable
from distlog.media.values.inputs import is_on_device, view_of

_AWAITED = object()


class Deferred(NamedTuple):
    """Nested lists, with a mark where each device tensor was. `shapes` has one for each part."""

    marked: Any
    shapes: list[tuple[int, ...]]

    def read(self, parts: list[list[Array]]) -> Any:
        """The value as plain Python. Takes its own parts from the end of the item's."""
        own = [parts.pop() for _ in self.shapes][::-1]
        stacks = (joined(pieces, shape) for pieces, shape in zip(own, self.shapes, strict=True))
        return _filled(self.marked, (row for stack in stacks for row in stack.tolist()))


def defer(value: Any, what: str) -> tuple[Deferred, list[Part]]:
    """A snapshot of what is on the host, and parts for the rest, to be put last in the item."""
    tensors: list[torch.Tensor] = []

    def mark(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [mark(inner) for inner in item]
        if isinstance(item, torch.Tensor):
            item = view_of(item, what)
            if is_on_device(item):
                tensors.append(item)
                return _AWAITED
        return item.tolist() if isinstance(item, torch.Tensor | np.ndarray) else item

    marked, parts = mark(value), exact_parts(tensors)
    return Deferred(marked, [(len(p.tensors), *p.tensors[0].shape) for p in parts]), parts


def exact_parts(tensors: Sequence[torch.Tensor]) -> list[Part]:
    """Parts that keep every value: one for each run of tensors that can be stacked."""
    runs = [list(run) for _, run in itertools.groupby(tensors, _form)]
    return [
        Part(run, copied, len(run) * run[0].numel() * storable(run[0].dtype).itemsize)
        for run in runs
    ]


def _form(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape


def _filled(marked: Any, values: Iterator[Any]) -> Any:
    if isinstance(marked, list):
        return [_filled(item, values) for item in marked]
    return next(values) if marked is _AWAITED else marked
