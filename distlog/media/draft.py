"""A media item between the call that checked it and the thread that encodes it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from distlog.device.tensors import real_tensor

Array: TypeAlias = np.ndarray[Any, Any]
Warn: TypeAlias = Callable[[str], None]


class Encoded(NamedTuple):
    """Files by suffix: the item itself, then perhaps a preview that TensorBoard can show."""

    kind: str
    files: dict[str, bytes]
    captions: tuple[str, ...] = ()


class Files(NamedTuple):
    """An encoded item, on its way to the run directory."""

    step: int
    key: str
    encoded: Encoded


class Bins(NamedTuple):
    counts: tuple[int, ...]
    edges: tuple[float, ...]
    non_finite: int


class Part(NamedTuple):
    """A view of the caller's data, and how to make it small.

    `shrink` must return new tensors and read nothing back, so that it can run on an accelerator.
    """

    tensor: torch.Tensor
    shrink: Callable[[torch.Tensor], Sequence[torch.Tensor]]


class Draft(NamedTuple):
    """`load` runs at the call, on ranks that own the item. `encode` gets each part, shrunk."""

    load: Callable[[], list[Part]]
    encode: Callable[[list[list[Array]], Warn], Encoded | Bins]
    warning: str | None = None

    def encode_now(self, warn: Warn) -> Encoded | Bins:
        parts = [[t.cpu().numpy() for t in part.shrink(part.tensor)] for part in self.load()]
        return self.encode(parts, warn)


def shape_of(value: object, what: str) -> tuple[int, ...]:
    """Checks that `real_tensor` will accept the value, without copying an array."""
    if isinstance(value, np.ndarray):
        real_tensor(value.flat[:0] if value.ndim else value, what)
        return tuple(value.shape)
    return tuple(real_tensor(value, what).shape)


def as_numeric(values: Any, what: str) -> Any:
    """Lets a list of numbers, or of 0-d tensors, stand for an array."""
    if not isinstance(values, list | tuple):
        return values
    if values and all(isinstance(value, torch.Tensor) for value in values):
        return torch.stack([real_tensor(value, what) for value in values])
    try:
        return np.array(values, dtype=float)
    except (TypeError, ValueError):
        raise TypeError(f"{what}: the list is not a regular array of numbers") from None
