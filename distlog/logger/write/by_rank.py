"""Values by rank, as lists: with thousands of ranks, dicts of them cost the writer dearly."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V")


class ByRank(NamedTuple, Generic[V]):
    ranks: list[int]
    values: list[V]

    def as_dict(self) -> dict[int, V]:
        return dict(zip(self.ranks, self.values, strict=True))


def by_key(ranks: list[int], of_each: Iterable[Mapping[str, V]]) -> dict[str, ByRank[V]]:
    """Each key's value on the ranks that have it, with keys in the order that they first come."""
    of_each, found = list(of_each), {}
    for key in dict.fromkeys(itertools.chain.from_iterable(of_each)):
        values = [own[key] for own in of_each if key in own]
        if len(values) == len(ranks):
            found[key] = ByRank(ranks, values)
        else:
            givers = [rank for rank, own in zip(ranks, of_each, strict=True) if key in own]
            found[key] = ByRank(givers, values)
    return found
