"""The table of kinds, and states by key. One merge serves calls, windows and ranks."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distlog.job.device.readback import Array
from distlog.primitives.stats.kinds.distribution import Distribution
from distlog.primitives.stats.kinds.kind import Finished, Kind
from distlog.primitives.stats.kinds.scalars import Extreme, Latest, Mean, Sum

KINDS: dict[str, Kind] = {
    "mean": Mean(),
    "sum": Sum(),
    "min": Extreme(highest=False),
    "max": Extreme(highest=True),
    "last": Latest(),
    "distribution": Distribution(),
}
OPS = ("mean", "sum", "min", "max", "last")  # the kinds that a caller names with `op=`
# Followed by a key, this holds the samples whose `by` was past the end of `names`.
OUTSIDE = "_outside/"
NO_RANK = 2**31


class Table(NamedTuple):
    """States of shape (parts, keys, fields), of one kind. A merged table has one part.

    `ranks` has the lowest rank behind each part's keys, or is None within one rank.
    """

    op: str
    keys: tuple[str, ...]
    states: Array
    ranks: Array | None = None

    def of_ranks(self, ranks: Sequence[int]) -> "Table":
        """Say which rank made each part."""
        op, keys, states, _ = self
        own = ranks[0] if len(ranks) == 1 else np.array(ranks)[:, None]
        return Table(op, keys, states, np.where(states[..., 1], own, NO_RANK))

    def counted_keys(self) -> dict[str, int]:
        """A merged table's keys that have samples, each with its lowest rank."""
        ranks = [0] * len(self.keys) if self.ranks is None else self.ranks[0].tolist()
        lines = zip(self.keys, ranks, self.states[0, :, 1].tolist(), strict=True)
        return {key: rank for key, rank, weight in lines if weight}


def merge(tables: Iterable[Table]) -> list[Table]:
    """One merged table for each op. Later tables hold later samples."""
    by_op: dict[str, list[Table]] = {}
    for table in tables:
        by_op.setdefault(table.op, []).append(table)
    return [
        alike[0] if len(alike) == len(alike[0].states) == 1 else _merge_one_op(alike)
        for alike in by_op.values()
    ]


def _merge_one_op(tables: list[Table]) -> Table:
    runs = itertools.groupby(tables, lambda table: table.keys)
    tables = [_collapsed(_joined(list(run), 0, keys)) for keys, run in runs]
    if len(tables) == 1:
        return tables[0]
    whole = _joined(tables, 1, tuple(key for table in tables for key in table.keys))
    places: dict[str, list[int]] = {}
    for place, key in enumerate(whole.keys):
        places.setdefault(key, []).append(place)
    if len(places) == len(whole.keys):
        return whole
    # Keys that appear equally often are merged together, as the parts of one table.
    by_count: dict[int, list[str]] = {}
    for key, own in places.items():
        by_count.setdefault(len(own), []).append(key)
    merged = []
    for keys in by_count.values():
        index = np.array([places[key] for key in keys]).T
        ranks = None if whole.ranks is None else whole.ranks[0][index]
        merged.append(_collapsed(Table(whole.op, tuple(keys), whole.states[0][index], ranks)))
    return _joined(merged, 1, tuple(key for table in merged for key in table.keys))


def _joined(tables: list[Table], axis: int, keys: tuple[str, ...]) -> Table:
    if len(tables) == 1:
        return tables[0]
    states = np.concatenate([table.states for table in tables], axis)
    ranks = [table.ranks for table in tables if table.ranks is not None]
    return Table(tables[0].op, keys, states, np.concatenate(ranks, axis) if ranks else None)


def _collapsed(table: Table) -> Table:
    op, keys, states, ranks = table
    if len(states) == 1:
        return table
    lowest = None if ranks is None else ranks.min(0, keepdims=True)
    with np.errstate(all="ignore"):
        return Table(op, keys, KINDS[op].merge(states, ranks)[None], lowest)


def select(tables: Iterable[Table], wanted: Callable[[str], bool]) -> list[Table]:
    chosen = []
    for op, keys, states, ranks in tables:
        if places := [place for place, key in enumerate(keys) if wanted(key)]:
            own_ranks = None if ranks is None else ranks[:, places]
            chosen.append(Table(op, tuple(keys[p] for p in places), states[:, places], own_ranks))
    return chosen


def conflicts(merged: Sequence[Table]) -> dict[str, list[tuple[int, str]]]:
    """The keys that have samples under several ops, each with a rank for each op."""
    if sum(len(table.keys) for table in merged) == len(set().union(*(t.keys for t in merged))):
        return {}
    held: dict[str, list[tuple[int, str]]] = {}
    for table in merged:
        for key, rank in table.counted_keys().items():
            held.setdefault(key, []).append((rank, table.op))
    return {key: sorted(ops) for key, ops in held.items() if len(ops) > 1 and key[0] != "_"}


def finish(merged: Iterable[Table]) -> Finished:
    """Keys with no samples are left out. A key of the caller's own wins over one made from it."""
    values: dict[str, float] = {}
    finished = Finished(values, {})
    for op, keys, states, _ in merged:
        own = KINDS[op].finish(keys, states[0])
        values.update({**own.values, **values} if own.histograms else own.values)
        finished.histograms.update(own.histograms)
    return finished


def non_finite(merged: Iterable[Table]) -> dict[str, str]:
    return {k: v for t in merged for k, v in KINDS[t.op].non_finite(t.keys, t.states[0]).items()}


def outside_message(reserved_key: str) -> str:
    return (
        f"{reserved_key.removeprefix(OUTSIDE)!r} had samples whose `by` is past the end of "
        "`names`, and they are left out; name every position, or use a negative one to skip"
    )


def results(merged: Iterable[Table]) -> tuple[dict[str, float], list[str]]:
    """The caller's keys, and a warning for each key that lost samples to a bad `by`."""
    values = finish(merged).values
    outside = [key for key in values if key.startswith(OUTSIDE)]
    return {k: v for k, v in values.items() if k[0] != "_"}, list(map(outside_message, outside))


def to_plain(merged: Iterable[Table]) -> dict[str, list[Any]]:
    """`{key: [op, *fields]}` as lists and numbers, for the keys that have samples."""
    return {
        key: [op, *(cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in line)]
        for op, keys, states, _ in merged
        for key, line in zip(keys, states[0].tolist(), strict=True)
        if line[1]
    }


def from_plain(plain: Mapping[str, Sequence[Any]]) -> list[Table]:
    by_op: dict[str, dict[str, Sequence[Any]]] = {}
    for key, (op, *line) in plain.items():
        if op not in KINDS or len(line) != KINDS[op].fields or not line[1] > 0:
            raise ValueError(f"the state of {key!r} is damaged: {[op, *line]}")
        by_op.setdefault(op, {})[key] = line
    return [Table(op, tuple(lines), _array_of(list(lines.values()))) for op, lines in by_op.items()]


def _array_of(lines: list[Sequence[Any]]) -> Array:
    cells = np.fromiter(itertools.chain.from_iterable(lines), object)
    return cells.reshape(1, len(lines), -1)
