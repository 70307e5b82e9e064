"""Telling real rows from the repeats that make every rank's share equally long.

Other packages' classes are recognised by where their `__iter__` is defined. So none is imported,
and a subclass that iterates in its own way is refused.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from torch.utils import data

from distlog.job.internals import loader_progress

T = TypeVar("T")

# Takes how many batches came before the one that the loader has just given; returns its real rows.
_Counter = Callable[[int], int]

_PASS_THROUGH = ("tqdm.", "distlog.")  # a progress bar, and Logger.iterate
_FABRIC_LOADERS = ("lightning._FabricDataLoader", "lightning_fabric._FabricDataLoader")
_NEVER_PAD = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_OTHERS_THAT_NEVER_PAD = (
    "accelerate.SeedableRandomSampler",
    "torchdata.RandomSampler",
    "transformers.LengthGroupedSampler",
)
_OTHERS_THAT_STRIDE = (
    "lightning.DistributedSamplerWrapper",
    "lightning_fabric.DistributedSamplerWrapper",
    "torchdata.StatefulDistributedSampler",
)


class _Rows(NamedTuple):
    """Every batch but the last has `batch_size` rows, and the first `real` rows are real."""

    batch_size: int
    real: int
    is_one_ranks_share: bool = False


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


def _counter(loader: Any) -> _Counter:
    loader = _unwrapped(loader)
    kind = _iterates_as(loader)
    name = type(loader).__name__
    if not (hasattr(loader, "batch_sampler") and hasattr(loader, "dataset")):
        raise _cannot_know(f"a {name}, which is not a DataLoader")
    if not getattr(loader, "in_order", True):
        raise _cannot_know("a DataLoader with in_order=False")
    if kind == "accelerate.DataLoaderDispatcher":
        return _dispatched(loader)
    if isinstance(loader.dataset, data.IterableDataset):
        raise _cannot_know("an IterableDataset")
    is_shard = kind == "accelerate.DataLoaderShard"
    if hasattr(loader, "skip_batches") and (loader.skip_batches or not is_shard):
        raise _cannot_know(f"a {name}, which changes the batches of accelerate's loader")
    rows = _rows(loader)
    if hasattr(loader, "next_iter_state"):
        base = loader.base_dataloader if is_shard else loader
        if _iterates_as(base) != "torchdata.StatefulDataLoader":
            raise _cannot_know(f"a {name}, which changes the batches of a StatefulDataLoader")
        return lambda place: _real(rows, _resumed_place(base, loader) * rows.batch_size)
    # torchdata's sampler can also be resumed by itself, under any loader.
    skipped = getattr(_sampler(loader), "next_yielded", None) or 0
    return lambda place: _real(rows, skipped + place * rows.batch_size)


def _unwrapped(loader: Any) -> Any:
    if type(loader).__module__.startswith(_PASS_THROUGH) and hasattr(loader, "iterable"):
        return _unwrapped(loader.iterable)
    return _unwrapped(loader._dataloader) if _iterates_as(loader) in _FABRIC_LOADERS else loader


def _sampler(loader: Any) -> Any:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(sampler, "sampler", sampler)


def _rows(loader: Any) -> _Rows:
    if loader.batch_sampler is not None:
        return _rows_of_batches(loader.batch_sampler)
    if isinstance(loader.sampler, data.BatchSampler):  # the dataset fetches whole batches
        return _rows_of_batches(loader.sampler)
    return _rows_of_samples(loader.sampler)


def _real(rows: _Rows, before: int) -> int:
    return min(max(rows.real - before, 0), rows.batch_size)


def _resumed_place(base: Any, loader: Any) -> int:
    """The latest batch's place in the epoch, which a StatefulDataLoader may have begun anywhere."""
    if (progress := loader_progress(base)) is None:
        raise _cannot_know("the StatefulDataLoader of this version of torchdata")
    sampler = _sampler(base)
    drawn = getattr(sampler, "yielded", progress.samples_drawn)
    if drawn is not None and (batches := base.batch_sampler) is not None:
        expected = min(progress.batches_drawn * batches.batch_size, len(sampler))
        if drawn != expected and not (batches.drop_last and drawn == len(sampler)):
            raise _cannot_know("a state that was saved with another batch size or sampler")
    reads_ahead = loader is not base and not loader.end_of_dataloader  # accelerate does, by one
    return int(progress.batches_given - 1 - reads_ahead)


def _dispatched(loader: Any) -> _Counter:
    """Rank 0 reads for all, and each rank takes an equal slice. Only the last read is padded."""
    ranks = loader.state.num_processes
    own = loader.state.process_index
    if not getattr(loader.slice_fn, "__module__", "").startswith("accelerate."):
        raise _cannot_know("dispatch_batches and a slice_fn of your own")
    if getattr(loader, "submesh_tp", None) is not None:
        raise _cannot_know("dispatch_batches under tensor parallelism")
    if loader.batch_sampler is None:
        raise _cannot_know("dispatch_batches and batch_size=None")
    if not isinstance(loader.dataset, data.IterableDataset):
        rows = _rows_of_batches(loader.batch_sampler, is_dealt=True)
        _check_can_be_dealt(rows)
        size = rows.batch_size
    elif loader.num_workers > 1:  # each worker ends with a short batch, of which rows are dropped
        raise _cannot_know("an IterableDataset and several workers")
    else:
        size = loader.batch_size
    if loader.split_batches:
        if size % ranks:
            raise _cannot_know(f"batches of {size} split among {ranks} ranks")
        size //= ranks

    def count(place: int) -> int:
        if not loader.end_of_dataloader:
            return size
        last_size = -(-loader.remainder // ranks)  # `remainder` is the last read's rows
        return _real(_Rows(last_size, loader.remainder), own * last_size)

    return count


def _rows_of_batches(batches: Any, *, is_dealt: bool = False) -> _Rows:
    """`is_dealt` says that accelerate deals these batches to the ranks, and does the padding."""
    kind = _iterates_as(batches)
    if kind == "accelerate.SkipBatchSampler":
        rows = _rows_of_batches(batches.batch_sampler, is_dealt=is_dealt)
        return rows._replace(real=max(rows.real - batches.skip_batches * rows.batch_size, 0))
    if kind == "accelerate.BatchSamplerShard":
        return _rows_of_shard(batches)
    if kind not in ("torch.BatchSampler", "torchdata.BatchSampler"):
        raise _cannot_know(f"the batch sampler {type(batches).__name__}")
    rows = _rows_of_samples(batches.sampler, is_dealt=is_dealt)
    kept = len(batches) * batches.batch_size  # fewer than all, under drop_last
    return rows._replace(batch_size=batches.batch_size, real=min(rows.real, kept))


def _rows_of_samples(sampler: Any, *, is_dealt: bool = False) -> _Rows:
    kind = _iterates_as(sampler)
    if kind in _OTHERS_THAT_STRIDE or _behaves_as(sampler, data.DistributedSampler):
        strided = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        return _Rows(1, min(strided, len(sampler)), sampler.num_replicas > 1)
    if (
        isinstance(sampler, list | tuple | range)
        or kind in _OTHERS_THAT_NEVER_PAD
        or (is_dealt and getattr(sampler, "num_replicas", 1) == 1)
        or any(_behaves_as(sampler, known) for known in _NEVER_PAD)
    ):
        return _Rows(1, len(sampler))
    raise _cannot_know(f"the sampler {type(sampler).__name__}")


def _rows_of_shard(shard: Any) -> _Rows:
    """In each round, every rank takes one batch, or with `split_batches` one part of a batch."""
    rows = _rows_of_batches(shard.batch_sampler, is_dealt=True)
    ranks = shard.num_processes
    if ranks > 1:
        _check_can_be_dealt(rows)
    size = rows.batch_size // ranks if shard.split_batches else rows.batch_size
    rounds, rest = divmod(rows.real, size * ranks)
    real = rounds * size + min(max(rest - shard.process_index * size, 0), size)
    return _Rows(size, real, rows.is_one_ranks_share or ranks > 1)


def _check_can_be_dealt(rows: _Rows) -> None:
    if rows.is_one_ranks_share:
        raise TypeError(
            "unpadded: cannot tell which rows are padding: accelerate divides this loader among "
            "the ranks, but its sampler has already done so, and most rows reach no rank. "
            "Give accelerate a loader with no DistributedSampler, and prepare it once"
        )


def _iterates_as(thing: object) -> str:
    """The package and class that define the thing's `__iter__`.

    >>> _iterates_as(data.BatchSampler([], 1, False))
    'torch.BatchSampler'
    """
    owner = next((kind for kind in type(thing).__mro__ if "__iter__" in vars(kind)), object)
    return f"{owner.__module__.partition('.')[0]}.{owner.__name__}"


def _behaves_as(sampler: Any, known: Any) -> bool:
    return isinstance(sampler, known) and type(sampler).__iter__ is known.__iter__


def _cannot_know(what: str) -> TypeError:
    return TypeError(
        f"unpadded: cannot tell which rows are padding with {what}. If the loader never repeats "
        "samples to even out the ranks, every row is real: leave unpadded out. Otherwise have the "
        "dataset return its indices, and pass them to gather(index=)"
    )
