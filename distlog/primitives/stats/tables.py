"""States by key: merging, finishing and storing them. One merge serves calls, windows and ranks."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from distlog.job.device.readback import Array
from distlog.primitives.stats import sketch
from distlog.primitives.stats.kinds import KINDS
from distlog.primitives.stats.sketch import Bins

DISTRIBUTION = "distribution"
# Samples that had to be left out are counted under one of these and the caller's key.
OUTSIDE = "_outside/"
PAST_LIMIT = "_limit/"
NO_RANK = 2**31
_COPY = "_copy/"


class StateTable(NamedTuple):
    """The states of some keys of one op. Arrays have a line for each part, and a merged table one.

    A distribution's value is a `Sketch`. `kinds` explains the other ops' values and weights.
    """

    op: str
    keys: tuple[str, ...]
    values: Array
    weights: Array  # float64
    ranks: Array | None = None  # the lowest behind each state, or None within one rank
    # If not 0, it names a set of ranks that all held these same samples, so that one rank counts.
    copies: int = 0

    def of_ranks(self, ranks: Sequence[int]) -> "StateTable":
        """Say which rank made each part."""
        op, keys, values, weights, _, copies = self
        own = ranks[0] if len(ranks) == 1 else np.array(ranks)[:, None]
        return StateTable(op, keys, values, weights, np.where(weights, own, NO_RANK), copies)

    def counted_keys(self) -> dict[str, int]:
        """A merged table's keys that have samples, each with its lowest rank."""
        ranks = [0] * len(self.keys) if self.ranks is None else self.ranks[0].tolist()
        lines = zip(self.keys, ranks, self.weights[0].tolist(), strict=True)
        return {key: rank for key, rank, weight in lines if weight}

    def states(self) -> list[tuple[str, Any, float]]:
        """A merged table's keys that have samples, each with its value and weight."""
        lines = zip(self.keys, self.values.tolist()[0], self.weights.tolist()[0], strict=True)
        return [line for line in lines if line[2]]


class Finished(NamedTuple):
    values: dict[str, float]
    histograms: dict[str, Bins]


class Complaint(NamedTuple):
    """Samples were left out, and the call that gave them could not raise."""

    kind: str  # of alert
    key: str  # the same for as long as it is the same trouble
    rank: int
    message: str


def table_of(
    op: str, keys: tuple[str, ...], values: Sequence[Any], weights: Sequence[float], copies: int = 0
) -> StateTable:
    """One part."""
    are_floats = set(map(type, values)) == {float}
    cells = np.array([values], float if are_floats else object)
    return StateTable(op, keys, cells, np.array([weights], float), None, copies)


def table_of_states(op: str, copies: int, states: Mapping[str, tuple[Any, float]]) -> StateTable:
    """One part, from each key's value and weight."""
    values, weights = zip(*states.values(), strict=True)
    return table_of(op, tuple(states), values, weights, copies)


def sums(totals: Mapping[str, float]) -> list[StateTable]:
    return [table_of("sum", tuple(totals), [*totals.values()], [1] * len(totals))] if totals else []


# Merging


def merge(tables: Iterable[StateTable]) -> list[StateTable]:
    """One merged table for each op, and each set of copies. Later tables hold later samples."""
    alike = _by_op_and_copies(tables)
    return [_collapsed(own[0]) if len(own) == 1 else _merge_alike(own) for own in alike.values()]


def _by_op_and_copies(tables: Iterable[StateTable]) -> dict[tuple[str, int], list[StateTable]]:
    alike: dict[tuple[str, int], list[StateTable]] = {}
    for table in tables:
        alike.setdefault((table.op, table.copies), []).append(table)
    return alike


def _merge_alike(tables: list[StateTable]) -> StateTable:
    # Each is collapsed first, since joining thousands of ranks' lines would copy them all.
    runs = itertools.groupby(map(_collapsed, tables), lambda table: table.keys)
    tables = [_collapsed(_joined(list(run), 0)) for _, run in runs]
    if len(tables) == 1:
        return tables[0]
    whole = _joined(tables, 1)
    if len(set(whole.keys)) == len(whole.keys):
        return whole
    places: dict[str, list[int]] = {}
    for place, key in enumerate(whole.keys):
        places.setdefault(key, []).append(place)
    # Keys that appear equally often are merged together, as the parts of one table.
    by_count: dict[int, list[str]] = {}
    for key, own in places.items():
        by_count.setdefault(len(own), []).append(key)
    merged = []
    for keys in by_count.values():
        index = np.array([places[key] for key in keys]).T
        merged.append(_collapsed(_indexed(whole, tuple(keys), (0, index))))
    return _joined(merged, 1)


def _joined(tables: list[StateTable], axis: int) -> StateTable:
    """Along axis 0 they have the same keys, and along axis 1 one part each."""
    if len(tables) == 1:
        return tables[0]
    ops, keys, values, weights, ranks, copies = zip(*tables, strict=True)
    return StateTable(
        ops[0],
        tuple(itertools.chain.from_iterable(keys)) if axis else keys[0],
        np.concatenate(values, axis),
        np.concatenate(weights, axis),
        None if ranks[0] is None else np.concatenate(ranks, axis),
        copies[0],
    )


def _indexed(table: StateTable, keys: tuple[str, ...], index: Any) -> StateTable:
    op, _, values, weights, ranks, copies = table
    own_ranks = None if ranks is None else ranks[index]
    return StateTable(op, keys, values[index], weights[index], own_ranks, copies)


def _only(table: StateTable, is_kept: Array) -> StateTable:
    assert table.ranks is not None
    return table._replace(
        values=np.where(is_kept, table.values, 0),
        weights=np.where(is_kept, table.weights, 0),
        ranks=np.where(is_kept, table.ranks, NO_RANK),
    )


def _collapsed(table: StateTable) -> StateTable:
    if len(table.weights) == 1:
        return table
    lowest = None if table.ranks is None else np.minimum.reduce(table.ranks, keepdims=True)
    if table.copies and table.ranks is not None and lowest is not None:
        table = _only(table, np.equal(table.ranks, lowest))
    op, keys, values, weights, ranks, copies = table
    if op == DISTRIBUTION:
        sketches = [sketch.merge([one for one in column if one]) for column in values.T.tolist()]
        merged = np.array(sketches, object)
    else:
        merged = KINDS[op].merge(values, weights, ranks)
    return StateTable(op, keys, merged[None], np.add.reduce(weights, keepdims=True), lowest, copies)


def count_once(
    tables: Iterable[StateTable], replica_of: Array
) -> tuple[list[StateTable], dict[str, tuple[int, int]]]:
    """`merge`, where ranks with one number in `replica_of` reported the same samples.

    Each part must be one rank's. Also gives two ranks for each key whose copies' sums differ.
    """
    alike = _by_op_and_copies(tables)
    for op, copies in [name for name in alike if name[1]]:
        own, _ = _one_copy(alike.pop((op, copies)), np.zeros_like(replica_of))
        alike.setdefault((op, 0), []).extend(table._replace(copies=0) for table in own)
    differing: dict[str, tuple[int, int]] = {}
    if ("sum", 0) in alike:
        alike["sum", 0], differing = _one_copy(alike["sum", 0], replica_of)
    if (DISTRIBUTION, 0) in alike:
        alike[DISTRIBUTION, 0], _ = _one_copy(alike[DISTRIBUTION, 0], replica_of)
    if ("mean", 0) in alike:
        alike["mean", 0] = _evenly_weighted(alike["mean", 0], replica_of)
    return merge(itertools.chain.from_iterable(alike.values())), differing


class _Claims:
    """What each rank gave for each key, from tables of one op whose parts are one rank's each."""

    def __init__(self, tables: list[StateTable], replica_of: Array) -> None:
        self.keys = list(dict.fromkeys(key for table in tables for key in table.keys))
        self.cells: list[Array] = []  # for each table, its states' places in the flattened `gave`
        self.gave = np.zeros((len(replica_of), len(self.keys)), bool)
        self._order = replica_of.argsort(kind="stable")
        _, self._starts, self._groups = np.unique(
            replica_of[self._order], return_index=True, return_inverse=True
        )
        column_of = {key: column for column, key in enumerate(self.keys)}
        for table in tables:
            assert table.ranks is not None
            is_counted = table.weights != 0
            columns = np.array([column_of[key] for key in table.keys])
            self.cells.append(np.where(is_counted, table.ranks, 0) * len(self.keys) + columns)
            self.gave.ravel()[self.cells[-1][is_counted]] = True

    def over_copies(self, operation: np.ufunc, by_rank: Array) -> Array:
        """For each rank and key, the result over all ranks of its replica."""
        result = np.empty_like(by_rank)
        result[self._order] = operation.reduceat(by_rank[self._order], self._starts)[self._groups]
        return result


def _one_copy(
    tables: list[StateTable], replica_of: Array
) -> tuple[list[StateTable], dict[str, tuple[int, int]]]:
    """Of each replica and key, keep the lowest rank that gave a total, or else that gave a 0."""
    claims = _Claims(tables, replica_of)
    count = len(replica_of)
    ranks = np.arange(count)[:, None]
    totals = np.zeros(claims.gave.shape)
    with np.errstate(all="ignore"):
        for table, cells in zip(tables, claims.cells, strict=True):
            amounts = table.weights if table.op == DISTRIBUTION else table.values.astype(float)
            np.add.at(totals.ravel(), cells.ravel(), amounts.ravel())
        bids = ranks + count * (2 - claims.gave - (totals != 0))  # the lowest wins
        winners = claims.over_copies(np.minimum, bids) % count
        kept = np.take_along_axis(totals, winners, 0)
        differs = (np.abs(totals - kept) > 1e-4 * np.abs(kept)) & (totals != 0)
    differing = {}
    for column in np.flatnonzero(differs.any(0)).tolist():
        rank = int(differs[:, column].argmax())
        differing[claims.keys[column]] = int(winners[rank, column]), rank
    is_winner = (winners == ranks).ravel()
    own = [_only(t, is_winner[cells]) for t, cells in zip(tables, claims.cells, strict=True)]
    return own, differing


def _evenly_weighted(means: list[StateTable], replica_of: Array) -> list[StateTable]:
    """A replica's weight must not depend on how many of its copies gave the key."""
    if all(table.keys == means[0].keys and table.weights.all() for table in means):
        ranks = np.concatenate([table.ranks[:, 0] for table in means if table.ranks is not None])
        if len(set(np.unique(replica_of[np.unique(ranks)], return_counts=True)[1])) == 1:
            return means
    claims = _Claims(means, replica_of)
    givers = claims.over_copies(np.add, claims.gave.astype(float))
    factors = (givers.max(0) / np.maximum(givers, 1)).ravel()
    return [
        table._replace(values=table.values * factors[cells], weights=table.weights * factors[cells])
        for table, cells in zip(means, claims.cells, strict=True)
    ]


# Reading merged tables


def select(tables: Iterable[StateTable], wanted: Callable[[str], object]) -> list[StateTable]:
    chosen = []
    for table in tables:
        if places := [place for place, key in enumerate(table.keys) if wanted(key)]:
            keys = tuple([table.keys[place] for place in places])
            chosen.append(_indexed(table, keys, (slice(None), places)))
    return chosen


def _whole(merged: Iterable[StateTable]) -> list[StateTable]:
    """With what copies held added to the rest, once no more ranks will join."""
    merged = list(merged)
    for table in merged:
        if table.copies:
            return merge([table._replace(copies=0) for table in merged])
    return merged


def finish(merged: Iterable[StateTable]) -> Finished:
    """Keys with no samples are left out. A key of the caller's own wins over one made from it."""
    values: dict[str, float] = {}
    histograms = {}
    for table in _whole(merged):
        if table.op == "mean":
            values |= {key: total / weight for key, total, weight in table.states()}
        elif table.op != DISTRIBUTION:
            values |= {key: value for key, value, _ in table.states()}
        else:
            made: dict[str, float] = {}
            for key, summary, weight in table.states():
                figures, histograms[key] = sketch.finish(key, summary, int(weight))
                made |= figures
            values |= {**made, **values}
    return Finished(values, histograms)


def non_finite(merged: Iterable[StateTable]) -> dict[str, str]:
    """For each key that met a NaN or an infinity, a phrase such as "is nan"."""
    found = {}
    for table in _whole(merged):
        if table.op == DISTRIBUTION:
            for key, summary, weight in table.states():
                if weight > summary.count:
                    found[key] = f"has {int(weight) - summary.count:,} non-finite sample(s)"
        elif not math.isfinite(sum(table.values.tolist()[0])):
            found |= {
                k: f"is {value}" for k, value, _ in table.states() if not math.isfinite(value)
            }
    return found


def conflicts(merged: Sequence[StateTable]) -> dict[str, list[tuple[int, str]]]:
    """The keys that have samples under several ops, each with a rank for each op."""
    if len(merged) < 2:
        return {}
    if sum([len(table.keys) for table in merged]) == len(set().union(*[t.keys for t in merged])):
        return {}
    held: dict[str, list[tuple[int, str]]] = {}
    for table in _whole(merged):
        for key, rank in table.counted_keys().items():
            held.setdefault(key, []).append((rank, table.op))
    return {key: sorted(ops) for key, ops in held.items() if len(ops) > 1 and key[0] != "_"}


def complaints(merged: Iterable[StateTable]) -> list[Complaint]:
    """Only needed if `finish` gave a key that starts with an underscore."""
    found = []
    for table in select(merged, lambda key: key.startswith((OUTSIDE, PAST_LIMIT))):
        for key, rank in table.counted_keys().items():
            if key.startswith(OUTSIDE):
                message = (
                    f"{key.removeprefix(OUTSIDE)!r} had samples whose `by` is past the end of "
                    "`names`, and they are left out; name every position, or use a negative one "
                    "to skip"
                )
                found.append(Complaint("by", key, rank, message))
            else:
                _, limit, first = key.split("/", 2)
                message = (
                    f"{first!r} and later new keys are left out, past the limit of {limit} in one "
                    "row; keep steps and sample ids out of keys"
                )
                found.append(Complaint("limit", limit, rank, message))
    return found


def additive_keys(merged: Iterable[StateTable]) -> set[str]:
    """The finished keys that are too low if ranks are missing."""
    merged = list(merged)
    counts = {f"{key}/count" for t in merged if t.op == DISTRIBUTION for key in t.counted_keys()}
    for table in merged if counts else ():
        if table.op != DISTRIBUTION:
            counts -= table.counted_keys().keys()
    return counts.union(*[table.counted_keys() for table in merged if table.op == "sum"])


def weights(merged: Iterable[StateTable]) -> dict[str, float]:
    """Of the means."""
    return {key: weight for t in merged if t.op == "mean" for key, _, weight in t.states()}


def size(tables: Iterable[StateTable]) -> int:
    """In bytes, roughly."""
    total = 0
    for table in tables:
        total += 500 + 80 * len(table.keys) + 24 * table.weights.size
        if table.op == DISTRIBUTION:
            levels = [level for one in table.values.flat if one for level in one.levels]
            total += sum([500 + 2 * level.values.nbytes for level in levels])
    return total


# Storing merged tables


def to_plain(merged: Iterable[StateTable]) -> dict[str, list[Any]]:
    """`{key: [op, value, weight]}` as lists and numbers, for the keys that have samples."""
    plain = {}
    for table in merged:
        prefix = f"{_COPY}{table.copies}/" if table.copies else ""
        for key, value, weight in table.states():
            cell = sketch.to_plain(value) if table.op == DISTRIBUTION else value
            plain[prefix + key] = [table.op, cell, weight]
    return plain


def from_plain(plain: Mapping[str, Sequence[Any]]) -> list[StateTable]:
    alike: dict[tuple[str, int], dict[str, tuple[Any, float]]] = {}
    for key, line in plain.items():
        try:
            op, value, weight, *more = line
            if op == DISTRIBUTION:
                value = sketch.from_buckets(more) if more else sketch.from_plain(value)
            elif more or op not in KINDS or not isinstance(value, int | float):
                raise ValueError
            if not weight > 0:
                raise ValueError
        except (TypeError, ValueError):
            raise ValueError(f"the state of {key!r} is damaged: {line!r:.200}") from None
        _, copies, own_key = key.split("/", 2) if key.startswith(_COPY) else ("", "0", key)
        alike.setdefault((op, int(copies)), {})[own_key] = value, weight
    return [table_of_states(*name, states) for name, states in alike.items()]


# Between ranks, tables are a layout and a body. Ranks mostly have equal layouts, so the writer
# parses one, and reads all their bodies as one array. A body is float64 numbers, each table's
# weights and then its values, followed by the values of tables that float64 cannot hold.


class _Layout(NamedTuple):
    op: Literal["mean", "sum", "min", "max", "last", "distribution"]
    keys: tuple[str, ...]
    copies: int
    integers: list[int] | None  # their places, or None if the values follow the numbers


_encode = msgspec.msgpack.Encoder().encode
_decode_layouts = msgspec.msgpack.Decoder(list[_Layout]).decode
# An integer that follows the numbers is text, since msgpack has none past 64 bits.
_decode_rest = msgspec.msgpack.Decoder(list[list[float | str | sketch.Packed]]).decode


def pack(merged: Iterable[StateTable]) -> tuple[bytes, bytes]:
    layouts, numbers = [], []
    rest: list[list[Any]] = []
    for op, keys, values, weights, _, copies in merged:
        integers: list[int] | None = []
        if op == DISTRIBUTION:
            integers = None
            rest.append([sketch.pack(one or sketch.merge([])) for one in values[0]])
        elif values.dtype == object and op != "mean":
            cells = values.tolist()[0]
            integers = [place for place, cell in enumerate(cells) if type(cell) is int]
            if any(abs(cells[place]) > 2**53 for place in integers):
                integers = None
                rest.append([str(cell) if type(cell) is int else cell for cell in cells])
        layouts.append((op, keys, copies, integers))
        numbers.append(weights.tobytes())
        if integers is not None:
            numbers.append(values.astype(float, copy=False).tobytes())
    return _encode(layouts), b"".join(numbers) + (_encode(rest) if rest else b"")


def unpack(layout: bytes, ranks: Sequence[int], bodies: Sequence[bytes]) -> list[StateTable]:
    """Tables with a part for each body. Anything malformed raises ValueError or msgspec's error."""
    layouts, width, lengths = _parse_layout(layout)
    rests = [_decode_rest(body[8 * width :]) for body in bodies] if lengths else []
    bodies = [body[: 8 * width] for body in bodies] if lengths else bodies
    if set(map(len, bodies)) != {8 * width} or any([*map(len, own)] != lengths for own in rests):
        raise ValueError("the numbers do not match their keys")
    numbers = np.frombuffer(b"".join(bodies)).reshape(len(ranks), width)
    rest_of_each_table = zip(*rests, strict=True)
    tables, at = [], 0
    for op, keys, copies, integers in layouts:
        weights = numbers[:, at : at + len(keys)]
        at += len(keys)
        if integers is None:
            read = _read_sketch if op == DISTRIBUTION else _read_number
            values = np.array([[*map(read, own)] for own in next(rest_of_each_table)], object)
        else:
            values = numbers[:, at : at + len(keys)]
            at += len(keys)
        if integers:
            if not np.abs(whole := values[:, integers]).max() <= 2**53:
                raise ValueError("an integer is out of range")
            values = values.astype(object)
            values[:, integers] = whole.astype(np.int64)
        tables.append(StateTable(op, keys, values, weights, None, copies).of_ranks(ranks))
    return tables


@functools.lru_cache(maxsize=64)
def _parse_layout(layout: bytes) -> tuple[list[_Layout], int, list[int]]:
    """Also how many numbers a body must have, and the lengths of the lists that follow them."""
    layouts = _decode_layouts(layout)
    for op, keys, _, integers in layouts:
        is_sound = bool(keys) and all(keys) and len(set(keys)) == len(keys)
        is_sound &= all(0 <= place < len(keys) for place in integers or ())
        if not is_sound or (op == DISTRIBUTION and integers is not None):
            raise ValueError("a table's layout is damaged")
    lengths = [len(one.keys) for one in layouts if one.integers is None]
    return layouts, 2 * sum(len(one.keys) for one in layouts) - sum(lengths), lengths


def _read_sketch(cell: object) -> sketch.Sketch:
    if not isinstance(cell, sketch.Packed):
        raise ValueError("a number in place of a distribution")
    return sketch.unpack(cell)


def _read_number(cell: float | str | sketch.Packed) -> float:
    if isinstance(cell, sketch.Packed):
        raise ValueError("a distribution in place of a number")
    return int(cell) if isinstance(cell, str) else cell
