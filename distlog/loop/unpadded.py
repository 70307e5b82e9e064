"""Telling real rows from the repeats that `DistributedSampler` adds."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch.utils import data

T = TypeVar("T")

_NEVER_PAD = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_FABRIC_WRAPPERS = ("lightning_fabric.", "lightning.fabric.")
_PASS_THROUGH = ("tqdm.", "distlog.logger.timing")  # a progress bar, and Logger.iterate


class Unpadded(Generic[T]):
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._sampling()  # so that an unknown sampler raises here, and not at the first batch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[T, int]]:
        batch_size, left = self._sampling()
        for batch in self._loader:
            real = min(left, batch_size)
            left -= real
            yield batch, real

    def _sampling(self) -> tuple[int, int]:
        """The batch size, and how many of this rank's rows are real. Padding comes last."""
        loader = self._loader
        while type(loader).__module__.startswith(_PASS_THROUGH):
            loader = loader.iterable
        if not hasattr(loader, "batch_sampler"):
            raise _cannot_know(f"a {type(loader).__name__}, which is not a DataLoader")
        if isinstance(loader.dataset, data.IterableDataset):
            raise _cannot_know("an IterableDataset")
        if not getattr(loader, "in_order", True):
            raise _cannot_know("a DataLoader with in_order=False")
        batches = loader.batch_sampler
        if batches is None:
            return 1, _real_rows(loader.sampler)
        if not _behaves_as(batches, data.BatchSampler):
            raise _cannot_know(f"the batch sampler {type(batches).__name__}")
        return batches.batch_size, _real_rows(batches.sampler)


def unpadded(loader: Iterable[T]) -> Unpadded[T]:
    """Yield `(batch, n)`: the first `n` rows, maybe none, are real; the rest are sampler padding.

    Local; never waits for the device. Every rank still runs every batch, so a model that
    communicates does not hang. The result has a `len()` and can be iterated again.

    >>> sampler = data.DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False)
    >>> list(unpadded(data.DataLoader(range(5), batch_size=2, sampler=sampler)))
    [(tensor([1, 3]), 2), (tensor([0]), 0)]
    """
    return Unpadded(loader)


def _real_rows(sampler: Any) -> int:
    kind = type(sampler)
    wraps = kind.__name__ == "DistributedSamplerWrapper" and kind.__module__.startswith(
        _FABRIC_WRAPPERS
    )
    if wraps or _behaves_as(sampler, data.DistributedSampler):
        strided = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        return min(strided, len(sampler))
    if isinstance(sampler, list | tuple | range) or any(
        _behaves_as(sampler, known) for known in _NEVER_PAD
    ):
        return len(sampler)
    raise _cannot_know(f"the sampler {kind.__name__}")


def _behaves_as(sampler: Any, known: Any) -> bool:
    return isinstance(sampler, known) and type(sampler).__iter__ is known.__iter__


def _cannot_know(what: str) -> TypeError:
    return TypeError(
        f"unpadded: cannot tell which rows are padding with {what}; use a DataLoader with "
        "DistributedSampler, or have the dataset return indices and pass them to gather(index=)"
    )
