"""How many of a sampler's rows are real, for each sampler whose rule is known.

Other packages' classes are recognised by where their `__iter__` is defined. So none is imported,
and a subclass that iterates in its own way is refused.
"""

from typing import Any, NamedTuple

from torch.utils import data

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


class Rows(NamedTuple):
    """Every batch but the last has `batch_size` rows, and the first `real` rows are real."""

    batch_size: int
    real: int
    is_one_ranks_share: bool = False


def iterates_as(thing: object) -> str:
    """The package and class that define the thing's `__iter__`.

    >>> iterates_as(data.BatchSampler([], 1, False))
    'torch.BatchSampler'
    """
    owner = next((kind for kind in type(thing).__mro__ if "__iter__" in vars(kind)), object)
    return f"{owner.__module__.partition('.')[0]}.{owner.__name__}"


def rows_of_batches(batches: Any) -> Rows:
    kind = iterates_as(batches)
    if kind == "accelerate.SkipBatchSampler":
        rows = rows_of_batches(batches.batch_sampler)
        return rows._replace(real=max(rows.real - batches.skip_batches * rows.batch_size, 0))
    if kind == "accelerate.BatchSamplerShard":
        return _rows_of_shard(batches)
    if kind not in ("torch.BatchSampler", "torchdata.BatchSampler"):
        raise cannot_know(f"the batch sampler {type(batches).__name__}")
    rows = rows_of_samples(batches.sampler)
    kept = len(batches) * batches.batch_size  # fewer than all, under drop_last
    return rows._replace(batch_size=batches.batch_size, real=min(rows.real, kept))


def rows_of_samples(sampler: Any) -> Rows:
    kind = iterates_as(sampler)
    if kind in _OTHERS_THAT_STRIDE or _behaves_as(sampler, data.DistributedSampler):
        strided = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        return Rows(1, min(strided, len(sampler)), sampler.num_replicas > 1)
    if (
        isinstance(sampler, list | tuple | range)
        or kind in _OTHERS_THAT_NEVER_PAD
        or any(_behaves_as(sampler, known) for known in _NEVER_PAD)
    ):
        return Rows(1, len(sampler))
    raise cannot_know(f"the sampler {type(sampler).__name__}")


def check_can_be_dealt(rows: Rows) -> None:
    if rows.is_one_ranks_share:
        raise TypeError(
            "unpadded: cannot tell which rows are padding: accelerate divides this loader among "
            "the ranks, but its sampler has already done so, and most rows reach no rank. "
            "Give accelerate a loader with no DistributedSampler, and prepare it once"
        )


def cannot_know(what: str) -> TypeError:
    return TypeError(
        f"unpadded: cannot tell which rows are padding with {what}; use a DataLoader with "
        "DistributedSampler, or have the dataset return indices and pass them to gather(index=)"
    )


def _rows_of_shard(shard: Any) -> Rows:
    """In each round, every rank takes one batch, or with `split_batches` one part of a batch."""
    rows, ranks = rows_of_batches(shard.batch_sampler), shard.num_processes
    if ranks > 1:
        check_can_be_dealt(rows)
    size = rows.batch_size // ranks if shard.split_batches else rows.batch_size
    rounds, rest = divmod(rows.real, size * ranks)
    real = rounds * size + min(max(rest - shard.process_index * size, 0), size)
    return Rows(size, real, rows.is_one_ranks_share or ranks > 1)


def _behaves_as(sampler: Any, known: Any) -> bool:
    return isinstance(sampler, known) and type(sampler).__iter__ is known.__iter__
