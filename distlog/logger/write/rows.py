"""Finishing a merged partial result as a row, which then passes through the stages."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from distlog.logger.send.partial import Heading, Partial
from distlog.logger.write.automatic import Automatic, summarise
from distlog.primitives.collectives.rollcall import contrast
from distlog.primitives.stats import tables
from distlog.primitives.stats.kinds.kind import Bins


class Finding(NamedTuple):
    """An alert to be. With `once`, it is not repeated while that trouble lasts."""

    kind: str
    message: str
    ranks: Sequence[int] | None = None
    step: int | None = None
    once: Hashable = None


class Draft(NamedTuple):
    """A row on its way through the stages, which may add to `values`."""

    heading: Heading
    partial: Partial
    is_first: bool  # False when it is written again, with more windows
    values: dict[str, float]
    own_keys: frozenset[str]  # the caller's, which win over automatic ones
    reserved: dict[str, float]
    histograms: dict[str, Bins]
    automatic: Automatic
    conflicts: dict[str, list[tuple[int, str]]]


Stage: TypeAlias = Callable[[Draft], Iterable[Finding]]


def finish(heading: Heading, partial: Partial, *, is_complete: bool, is_first: bool) -> Draft:
    conflicts = tables.conflicts(partial.shared)
    if conflicts:
        shared = tables.select(partial.shared, lambda key: key not in conflicts)
        by_rank = {name: one for name, one in partial.by_rank.items() if name[1] not in conflicts}
        partial = Partial(partial.senders, shared, by_rank)
    values, histograms = tables.finish(partial.shared)
    reserved = {key: values.pop(key) for key in [key for key in values if key[0] == "_"]}
    automatic, own = summarise(partial.by_rank, is_complete=is_complete), frozenset(values)
    for key, value in automatic.values.items():
        values.setdefault(key, value)
    return Draft(
        heading, partial, is_first, values, own, reserved, histograms, automatic, conflicts
    )


def name_mistakes(row: Draft) -> Iterator[Finding]:
    """The caller's mistakes that no single call could see."""
    for key, ops in row.conflicts.items():
        message = f"key {key!r} has op {contrast(ops)}, so it is dropped; use one op per key"
        yield Finding("op_mismatch", message, [rank for rank, _ in ops], once=key)
    if any(key.startswith(tables.OUTSIDE) for key in row.reserved):
        for table in tables.select(row.partial.shared, lambda key: key.startswith(tables.OUTSIDE)):
            for key, rank in table.counted_keys().items():
                message = f"on rank {rank}, {tables.outside_message(key)}"
                yield Finding("by", message, [rank], once=key)
