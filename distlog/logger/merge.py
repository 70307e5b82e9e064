"""From every rank's window to one row. A function of plain data."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from distlog.collectives.rollcall import contrast
from distlog.logger.automatic import Automatic, Measure, summarise
from distlog.logger.wire import PackedWindow, Schema
from distlog.stats.stat import OPS, combine


class Windows:
    """The windows of one row, grouped by schema so that each group is one array."""

    def __init__(self) -> None:
        self.senders: set[int] = set()
        self.groups: dict[Schema, tuple[list[int], list[bytes]]] = {}
        self.size = 1000  # bytes, roughly, with Python's own

    def add(self, rank: int, window: PackedWindow) -> None:
        if rank in self.senders:
            return
        self.senders.add(rank)
        ranks, data = self.groups.get(window.schema) or self.groups.setdefault(
            window.schema, ([], [])
        )
        ranks.append(rank)
        data.append(window.data)
        self.size += len(window.data) + 200


class Merged(NamedTuple):
    values: dict[str, float]
    non_finite: dict[str, list[int]]  # the ranks that it came from
    conflicts: dict[str, tuple[list[int], str]]  # keys dropped for having several ops
    automatic: Automatic


class _Slice(NamedTuple):
    """One key's column within one group."""

    op: str
    kind: bool | int
    ranks: list[int]
    numbers: np.ndarray[tuple[int, ...], np.dtype[np.float64]]  # (ranks, total and weight)


def merge(
    windows: Windows, *, with_rates: bool, pause: Callable[[], None] = lambda: None
) -> Merged:
    """`pause` is called between keys, so that a large merge can let go of the GIL."""
    values: dict[str, float] = {}
    non_finite, conflicts, measures = {}, {}, {}
    for key, pieces in _by_key(windows, pause):
        pause()
        op = pieces[0].op
        ranks, totals, weights = _read(pieces)
        if any(piece.op != op for piece in pieces):
            held = sorted((rank, piece.op) for piece in pieces for rank in piece.ranks)
            conflicts[key] = sorted(ranks), str(contrast(held))
        elif op not in OPS:
            measures[key] = Measure(op, ranks, totals, weights)
        else:
            if op == "last":
                place = ranks.index(min(ranks))
                ranks, totals, weights = [ranks[place]], [totals[place]], [weights[place]]
            value = values[key] = combine(op, totals, weights).value
            if not math.isfinite(value):
                broken = [r for r, t in zip(ranks, totals, strict=True) if not math.isfinite(t)]
                non_finite[key] = sorted(broken or ranks)
    automatic = summarise(measures, with_rates=with_rates, pause=pause)
    for key, value in automatic.values.items():
        values.setdefault(key, value)  # the caller's own key of that name wins
    return Merged(values, non_finite, conflicts, automatic)


def _by_key(windows: Windows, pause: Callable[[], None]) -> Iterator[tuple[str, list[_Slice]]]:
    """One key at a time, so that many keys do not pile up objects for the garbage collector."""
    groups = []
    places: dict[tuple[bool, str], dict[int, int]] = {}
    for number, (schema, (ranks, data)) in enumerate(windows.groups.items()):
        table = np.frombuffer(b"".join(data)).reshape(len(ranks), 2, len(schema.columns))
        groups.append((schema.columns, ranks, table))
        for place, (key, op, _) in enumerate(schema.columns):
            places.setdefault((op in OPS, key), {})[number] = place
        pause()
    for (_, key), place_in_group in places.items():
        pieces = []
        for number, place in place_in_group.items():
            columns, ranks, table = groups[number]
            pieces.append(_Slice(*columns[place][1:], ranks, table[:, :, place]))
        yield key, pieces


def _read(pieces: list[_Slice]) -> tuple[list[int], list[float], list[float]]:
    ranks: list[int] = []
    totals: list[float] = []
    weights: list[float] = []
    for _, kind, own_ranks, numbers in pieces:
        own_totals, own_weights = numbers.T.tolist()
        if kind is True:
            own_totals = map(int, own_totals)
        elif kind is not False:
            own_totals = [kind] * len(own_ranks)
        ranks += own_ranks
        totals += own_totals
        weights += own_weights
    return ranks, totals, weights
