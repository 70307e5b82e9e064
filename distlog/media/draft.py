"""A media item between the call that checked it and the thread that encodes it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from distlog.media.encoders import Array

# Takes a topic and a text. Each topic is said once for each key, whatever its text.
Warn: TypeAlias = Callable[[str, str], None]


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


class Cells(NamedTuple):
    columns: dict[str, tuple[str | float | None, ...]]


Product: TypeAlias = Encoded | Bins | Cells


class Part(NamedTuple):
    """Views of the caller's data on one device, and how to make them `size` bytes.

    `shrink` yields new tensors of a bounded size and reads nothing back. Each can then leave an
    accelerator before the next is made, so the device never holds the whole result.
    """

    tensors: Sequence[torch.Tensor]
    shrink: Callable[[Sequence[torch.Tensor]], Iterable[torch.Tensor]]
    size: int


class Draft(NamedTuple):
    """`load` runs at the call, on ranks that own the item, and takes no device memory.

    `encode` gets what each part yielded. It runs on another thread, so it must not refer to the
    caller's tensors. `warning` is a doubt about the item's shape.
    """

    load: Callable[[], list[Part]]
    encode: Callable[[list[list[Array]], Warn], Sequence[Product]]
    warning: str | None = None

    def encode_now(self, warn: Warn) -> Sequence[Product]:
        parts = [[t.cpu().numpy() for t in part.shrink(part.tensors)] for part in self.load()]
        return self.encode(parts, warn)


def percent(share: float) -> str:
    """A share for a warning, which is never rounded to none or to all.

    >>> percent(0.494), percent(0.0123), percent(1e-6), percent(0.999), percent(1)
    ('49%', '1.2%', 'under 0.1%', 'over 99%', '100%')
    """
    if share < 0.001:
        return "under 0.1%"
    return "over 99%" if 0.99 < share < 1 - 1e-6 else f"{float(f'{100 * share:.2g}'):g}%"
