"""Under model parallelism several ranks report the same samples, which must count once."""

from collections.abc import Iterable, Mapping

import numpy as np

from distlog.job.mesh import Place
from distlog.logger.send.partial import add_amounts


class Copies:
    """Which ranks are copies of each other. With no mesh, none are."""

    def __init__(self, highest_rank: int, own_place: Place | None) -> None:
        self.exist = bool(own_place and own_place.same_data)
        self.replica_of = np.arange(highest_rank + 1)  # the first rank heard of among its copies
        self._firsts: dict[tuple[int, ...], int] = {}

    def note(self, rank: int, place: Place) -> None:
        self.replica_of[rank] = self._firsts.setdefault(place.replica, rank)

    def once_each(
        self, by_rank: Mapping[int, Mapping[str, float]]
    ) -> Iterable[Mapping[str, float]]:
        """Each replica's amounts, from whichever copy gave any."""
        if not self.exist:
            return by_rank.values()
        replica_of = self.replica_of.tolist()
        by_replica: dict[int, Mapping[str, float]] = {}
        for rank, own in by_rank.items():
            other = by_replica.setdefault(replica_of[rank], own)
            if other != own:
                larger = {u: max(own.get(u, 0), other.get(u, 0)) for u in {**other, **own}}
                by_replica[replica_of[rank]] = larger
        return by_replica.values()

    def total(self, by_rank: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
        return add_amounts(self.once_each(by_rank))

    def differing(self, by_rank: Mapping[int, Mapping[str, float]]) -> dict[str, tuple[int, int]]:
        """The units for which two copies gave different amounts, each with two such ranks."""
        found: dict[str, tuple[int, int]] = {}
        replica_of = self.replica_of.tolist() if self.exist else None
        givers: dict[tuple[int, str], int] = {}
        for rank, own in by_rank.items() if replica_of else ():
            for unit, amount in own.items():
                if amount and replica_of:
                    other = givers.setdefault((replica_of[rank], unit), rank)
                    if abs(by_rank[other][unit] - amount) > 1e-6 * amount:
                        found.setdefault(unit, (other, rank))
        return found
