"""Under model parallelism several ranks report the same samples, which must count once."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from distlog.job.mesh import Place
from distlog.job.naming import name_ranks
from distlog.logger.write.by_rank import ByRank
from distlog.primitives.stats import tables
from distlog.primitives.stats.tables import StateTable

Visible: TypeAlias = tuple[str, int]  # a model-parallel dimension, and the first rank along it


class Doubt(NamedTuple):
    """What a `mesh` alert says."""

    message: str
    ranks: list[int]


class Copies:
    """Which ranks are copies of each other. With no mesh none are, but some may look like it."""

    def __init__(
        self, highest_rank: int, own_place: Place | None, own_visible: Visible | None = None
    ) -> None:
        self.exist = bool(own_place and own_place.same_data)
        self.keeps_ranks_apart = self.exist or own_visible is not None  # in a row's tables
        self._own_place = own_place
        self._suspect_dim = own_visible and own_visible[0]  # until an alert has named it
        self._replica_of = np.arange(highest_rank + 1)  # a rank that stands for its copies
        self._firsts: dict[tuple[int, ...], int] = {}  # those ranks, by replica
        self._rank_at: dict[Place, int] = {}

    def note(self, rank: int, place: Place | None, visible: Visible | None) -> Doubt | None:
        """From a rank's first message. No rank can see by itself that its mesh fits the others'."""
        own = self._own_place
        if place is None:
            if visible and self._suspect_dim:
                self._replica_of[rank] = visible[1]
            return None
        if own is None or (own.dims, own.same_data) != (place.dims, place.same_data):
            message = (
                f"rank {rank} has {_shape(place)}, but the writer has {_shape(own)}, so counts may "
                "be wrong; pass the same mesh= and same_data= on every rank"
            )
            return Doubt(message, [rank])
        self._replica_of[rank] = self._firsts.setdefault(place.replica, rank)
        if (other := self._rank_at.setdefault(place, rank)) == rank:
            return None
        ranks = sorted([other, rank])
        message = (
            f"{name_ranks(ranks)} have the same place in the mesh ({place.text}), so "
            "counts may be wrong; give mesh= this rank's coordinate along every dimension"
        )
        return Doubt(message, ranks)

    def merge(self, parts: list[StateTable]) -> tuple[list[StateTable], Doubt | None]:
        """A row's tables, with each replica's samples once."""
        if self.exist:
            merged, differing = tables.count_once(parts, self._replica_of)
            return merged, next((_differ(repr(k), two) for k, two in differing.items()), None)
        if not self.keeps_ranks_apart:
            return parts, None
        merged = tables.merge(parts)
        if self._suspect_dim and (counts := _counts(merged)):
            once, differing = tables.count_once(parts, self._replica_of)
            for key, count in _counts(once).items():
                if key not in differing and abs(counts[key]) > 1.25 * abs(count):
                    return merged, self._multiplied(f"counts for {key!r}", [])
        return merged, None

    def total(self, by_rank: ByRank[float]) -> float:
        """Of one of `step()`'s amounts: each replica's, from whichever copy gave the most."""
        if not self.exist:
            return sum(by_rank.values)
        by_replica: dict[int, float] = {}
        for replica, amount in zip(self._replicas(by_rank), by_rank.values, strict=True):
            if amount > by_replica.get(replica, 0):
                by_replica[replica] = amount
        return sum(by_replica.values())

    def check_amounts(self, by_unit: Mapping[str, ByRank[float]]) -> Doubt | None:
        """Copies should give equal amounts, and ranks that are not said to be copies should not."""
        if not (self.exist or self._suspect_dim):
            return None
        for unit, by_rank in by_unit.items():
            firsts: dict[int, tuple[int, float]] = {}  # of each replica, to give an amount
            for replica, rank, amount in zip(self._replicas(by_rank), *by_rank, strict=True):
                if not amount:
                    continue
                other, theirs = firsts.setdefault(replica, (rank, amount))
                if other == rank:
                    continue
                are_equal = theirs == amount or math.isclose(theirs, amount, rel_tol=1e-6)
                if self.exist and not are_equal:
                    return _differ(unit, (other, rank))
                # Ranks that take care to count each token once may give equal shares of FLOPs.
                if not self.exist and are_equal and (unit != "flops" or len(by_unit) == 1):
                    return self._multiplied(unit, (other, rank))
        return None

    def _replicas(self, by_rank: ByRank[float]) -> Iterator[int]:
        return map(self._replica_of.tolist().__getitem__, by_rank.ranks)

    def _multiplied(self, what: str, ranks: Iterable[int]) -> Doubt:
        message = (
            f"ranks that differ only along {self._suspect_dim!r} give the same {what}, which are "
            "added up as if from different samples; pass mesh= to the Logger to count them once"
        )
        self._suspect_dim = None
        return Doubt(message, sorted(ranks))


def _counts(merged: list[StateTable]) -> dict[str, float]:
    """Each sum, and the number of samples in each distribution."""
    counts: dict[str, float] = {}
    for table in merged:
        for key, value, weight in (
            table.states() if table.op in ("sum", tables.DISTRIBUTION) else ()
        ):
            if key[0] != "_":
                counts[key] = counts.get(key, 0) + (value if table.op == "sum" else weight)
    return counts


def _differ(what: str, ranks: tuple[int, int]) -> Doubt:
    message = (
        f"{name_ranks(ranks)} are copies in the mesh, but their sums of {what} "
        "differ, and only one counts; if each counts its own share, leave that dimension out of "
        "same_data="
    )
    return Doubt(message, sorted(ranks))


def _shape(place: Place | None) -> str:
    return f"the mesh {place.dims} with same_data={list(place.same_data)}" if place else "no mesh"
