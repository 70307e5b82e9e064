"""Telling real rows from the repeats that make every rank's share equally long."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch.utils import data

from distlog.primitives.samplers import (
    Rows,
    cannot_know,
    check_can_be_dealt,
    iterates_as,
    rows_of_batches,
    rows_of_samples,
)

T = TypeVar("T")

# Takes how many batches came before the one that the loader has just given; returns its real rows.
Counter = Callable[[int], int]

_PASS_THROUGH = ("tqdm.", "distlog.")  # a progress bar, and Logger.iterate
_FABRIC_LOADERS = ("lightning._FabricDataLoader", "lightning_fabric._FabricDataLoader")


class Unpadded(Generic[T]):
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        _counter(loader)  # so that an unknown sampler raises here, and not at the first batch

    def __reduce__(self) -> tuple[Any, ...]:
        return unpadded, (self._loader,)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[T, int]]:
        count = _counter(self._loader)
        for place, batch in enumerate(self._loader):
            yield batch, count(place)


def unpadded(loader: Iterable[T]) -> Unpadded[T]:
    """Yield `(batch, n)`: the first `n` rows, maybe none, are real; the rest are sampler padding.

    Local; never waits for the device. Every rank still runs every batch, so a model that
    communicates does not hang. The result has a `len()` and can be iterated again. It knows the
    loaders of torch, Fabric, accelerate, transformers and torchdata, and raises on an unknown
    sampler.

    >>> sampler = data.DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False)
    >>> list(unpadded(data.DataLoader(range(5), batch_size=2, sampler=sampler)))
    [(tensor([1, 3]), 2), (tensor([0]), 0)]
    """
    return Unpadded(loader)


def _counter(loader: Any) -> Counter:
    loader = _unwrapped(loader)
    kind, name = iterates_as(loader), type(loader).__name__
    if not (hasattr(loader, "batch_sampler") and hasattr(loader, "dataset")):
        raise cannot_know(f"a {name}, which is not a DataLoader")
    if not getattr(loader, "in_order", True):
        raise cannot_know("a DataLoader with in_order=False")
    if kind == "accelerate.DataLoaderDispatcher":
        return _dispatched(loader)
    if isinstance(loader.dataset, data.IterableDataset):
        raise cannot_know("an IterableDataset")
    is_shard = kind == "accelerate.DataLoaderShard"
    if hasattr(loader, "skip_batches") and (loader.skip_batches or not is_shard):
        raise cannot_know(f"a {name}, which changes the batches of accelerate's loader")
    rows = _rows(loader)
    if hasattr(loader, "next_iter_state"):
        base = loader.base_dataloader if is_shard else loader
        if iterates_as(base) != "torchdata.StatefulDataLoader":
            raise cannot_know(f"a {name}, which changes the batches of a StatefulDataLoader")
        return lambda place: _real(rows, _resumed_place(base, loader) * rows.batch_size)
    # torchdata's sampler can also be resumed by itself, under any loader.
    skipped = getattr(_sampler(loader), "next_yielded", None) or 0
    return lambda place: _real(rows, skipped + place * rows.batch_size)


def _unwrapped(loader: Any) -> Any:
    if type(loader).__module__.startswith(_PASS_THROUGH) and hasattr(loader, "iterable"):
        return _unwrapped(loader.iterable)
    return _unwrapped(loader._dataloader) if iterates_as(loader) in _FABRIC_LOADERS else loader


def _sampler(loader: Any) -> Any:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(sampler, "sampler", sampler)


def _rows(loader: Any) -> Rows:
    if loader.batch_sampler is not None:
        return rows_of_batches(loader.batch_sampler)
    if isinstance(loader.sampler, data.BatchSampler):  # the dataset fetches whole batches
        return rows_of_batches(loader.sampler)
    return rows_of_samples(loader.sampler)


def _real(rows: Rows, before: int) -> int:
    return min(max(rows.real - before, 0), rows.batch_size)


def _resumed_place(base: Any, loader: Any) -> int:
    """The latest batch's place in the epoch, which a StatefulDataLoader may have begun anywhere."""
    iterator, sampler = base._iterator, _sampler(base)
    drawn = getattr(sampler, "yielded", getattr(iterator._sampler_iter, "samples_yielded", None))
    if drawn is not None and (batches := base.batch_sampler) is not None:
        expected = min(iterator._sampler_iter_yielded * batches.batch_size, len(sampler))
        if drawn != expected and not (batches.drop_last and drawn == len(sampler)):
            raise cannot_know("a state that was saved with another batch size or sampler")
    reads_ahead = loader is not base and not loader.end_of_dataloader  # accelerate does, by one
    return int(iterator._num_yielded - 1 - reads_ahead)


def _dispatched(loader: Any) -> Counter:
    """Rank 0 reads for all, and each rank takes an equal slice. Only the last read is padded."""
    ranks, own = loader.state.num_processes, loader.state.process_index
    if not getattr(loader.slice_fn, "__module__", "").startswith("accelerate."):
        raise cannot_know("dispatch_batches and a slice_fn of your own")
    if getattr(loader, "submesh_tp", None) is not None:
        raise cannot_know("dispatch_batches under tensor parallelism")
    if loader.batch_sampler is None:
        raise cannot_know("dispatch_batches and batch_size=None")
    if not isinstance(loader.dataset, data.IterableDataset):
        rows = rows_of_batches(loader.batch_sampler)
        check_can_be_dealt(rows)
        size = rows.batch_size
    elif loader.num_workers > 1:  # each worker ends with a short batch, of which rows are dropped
        raise cannot_know("an IterableDataset and several workers")
    else:
        size = loader.batch_size
    if loader.split_batches:
        if size % ranks:
            raise cannot_know(f"batches of {size} split among {ranks} ranks")
        size //= ranks

    def count(place: int) -> int:
        if not loader.end_of_dataloader:
            return size
        last_size = -(-loader.remainder // ranks)  # `remainder` is the last read's rows
        return _real(Rows(last_size, loader.remainder), own * last_size)

    return count
