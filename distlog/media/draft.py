"""A media item between the call that checked it and the thread that encodes it.

A call makes a draft. Its portions are made small where their data is, and brought to the host.
There the draft encodes them into products. Captions, ranges and cells may be on a device too:
`with_options` sends those along as portions of their own.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from distlog.media.formats import Array
from distlog.media.tensors import copied, is_on_device, joined, storable, view_of

MOST_CHARACTERS = 2**20  # in one text, one table, or one item's captions
SHORTEST_CUT = 256  # no cell or caption is cut to fewer characters
SHORTENED = "shortened"  # the one topic that is an alert, since some of the data is lost

Labels: TypeAlias = Collection[Any] | torch.Tensor | None
# Takes a topic and a text. Each topic is said once for each key, whatever its text.
Warn: TypeAlias = Callable[[str, str], None]

_AWAITED = object()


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


class BinCounts(NamedTuple):
    counts: tuple[int, ...]
    edges: tuple[float, ...]
    non_finite: int


Cells: TypeAlias = dict[str, tuple[str | float | None, ...]]  # a table's, by column
Product: TypeAlias = Encoded | BinCounts | Cells | str


class Portion(NamedTuple):
    """Views of the caller's data on one device, and how to make them `size` bytes.

    `shrink` yields new tensors of a bounded size and reads nothing back. Each can then leave an
    accelerator before the next is made, so the device never holds the whole result.
    """

    tensors: Sequence[torch.Tensor]
    shrink: Callable[[Sequence[torch.Tensor]], Iterable[torch.Tensor]]
    size: int


class Draft(NamedTuple):
    """`load` runs at the call, on ranks that own the item, and takes no device memory.

    `encode` gets what each portion yielded. It runs on another thread, so it must not refer to the
    caller's tensors.
    """

    load: Callable[[], list[Portion]]
    encode: Callable[[list[list[Array]], Warn], Sequence[Product]]


def cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def percent(share: float) -> str:
    """A share for a warning, which is never rounded to none or to all.

    >>> percent(0.494), percent(0.0123), percent(1e-6), percent(0.999), percent(1)
    ('49%', '1.2%', 'under 0.1%', 'over 99%', '100%')
    """
    if share < 0.001:
        return "under 0.1%"
    return "over 99%" if 0.99 < share < 1 - 1e-6 else f"{float(f'{100 * share:.2g}'):g}%"


def with_options(
    what: str,
    options: Any,
    load: Callable[[], list[Portion]],
    encode: Callable[[list[list[Array]], Any, Warn], Sequence[Product]],
) -> Draft:
    """A draft whose `encode` also gets `options` as plain Python, with their values of now.

    They are nested lists and dicts, in which any tensor may be on a device.
    """
    tensors: list[torch.Tensor] = []
    marked = _marked(options, tensors, what)
    own = exact_portions(tensors)
    shapes = [(len(portion.tensors), *portion.tensors[0].shape) for portion in own]

    def fill_in_and_encode(portions: list[list[Array]], warn: Warn) -> Sequence[Product]:
        first = len(portions) - len(shapes)
        stacks = map(joined, portions[first:], shapes)
        arrived = (row for stack in stacks for row in stack.tolist())
        return encode(portions[:first], _filled(marked, arrived), warn)

    return Draft(lambda: load() + own, fill_in_and_encode)


def _marked(item: Any, awaited: list[torch.Tensor], what: str) -> Any:
    """A snapshot of what is on the host. Other tensors leave a mark, and go in `awaited`."""
    if isinstance(item, list | tuple):
        return [_marked(inner, awaited, what) for inner in item]
    if isinstance(item, dict):
        return {key: _marked(inner, awaited, what) for key, inner in item.items()}
    if isinstance(item, torch.Tensor):
        item = view_of(item, what)
        if is_on_device(item):
            awaited.append(item)
            return _AWAITED
    return item.tolist() if isinstance(item, torch.Tensor | np.ndarray) else item


def _filled(marked: Any, arrived: Iterator[Any]) -> Any:
    if isinstance(marked, list):
        return [_filled(item, arrived) for item in marked]
    if isinstance(marked, dict):
        return {key: _filled(item, arrived) for key, item in marked.items()}
    return next(arrived) if marked is _AWAITED else marked


def exact_portions(tensors: Sequence[torch.Tensor]) -> list[Portion]:
    """Portions that keep every value: one for each run of tensors that can be stacked."""
    alike = itertools.groupby(tensors, lambda tensor: (tensor.device, tensor.dtype, tensor.shape))
    runs = [list(run) for _, run in alike]
    return [
        Portion(run, copied, len(run) * run[0].numel() * storable(run[0].dtype).itemsize)
        for run in runs
    ]


def checked_labels(given: Any, name: str, what: str, total: int, shown: int, of: str) -> Any:
    """The first `shown` labels, as options. Any number from `shown` to `total` may be given."""
    if given is None:
        return []
    is_single = isinstance(given, str) or getattr(given, "ndim", None) == 0
    labels = [given] if is_single else given
    if not hasattr(labels, "__len__") or not shown <= len(labels) <= total:
        raise ValueError(f"{what}: {name} must be a list with one for each of {total} {of}")
    if isinstance(labels, torch.Tensor | np.ndarray):
        return labels[:shown]
    first = itertools.islice(labels, shown)
    return [label if _has_tensor(label) else str(label) for label in first]


def _has_tensor(label: object) -> bool:
    items = label if isinstance(label, list | tuple) else [label]
    return any(isinstance(item, torch.Tensor) for item in items)


def caption_texts(labels: Sequence[object], what: str, warn: Warn) -> tuple[str, ...]:
    texts = list(map(as_text, labels))
    longest = max(MOST_CHARACTERS // max(len(texts), 1), SHORTEST_CUT)
    if any(len(text) > longest for text in texts):
        warn(SHORTENED, f"{what}: captions were shortened to {longest:,} characters")
    return tuple(cut(text, longest) for text in texts)


def as_text(label: object) -> str:
    """Text that any file can hold."""
    return str(label).encode(errors="replace").decode()
