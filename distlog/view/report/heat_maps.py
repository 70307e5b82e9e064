"""Values by rank and step, pooled so that one slow rank in thousands still has a visible row."""

import contextlib
import math
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from distlog.run.keys import is_automatic, natural_key
from distlog.run.reading.columns import Floats, Ints, Mask
from distlog.run.reading.history import History
from distlog.sinks.formatting import is_timing
from distlog.view.report.blocks import Blocks
from distlog.view.report.thinning import edges, finite_median

_MOST_ROWS, _FEWEST_COLUMNS, _MOST_COLUMNS, _ALL_CELLS = 64, 40, 200, 1_000_000
_NOTABLE = 0.1  # of the step time, or of another key's own size; less stays pale


class _Values:
    """One key's lines, end to end in one array."""

    def __init__(self) -> None:
        self.flat = array("d")
        self.lines: dict[int, tuple[int, Ints]] = {}  # by step: its start in `flat`, and its ranks

    def add(self, step: int, ranks: Ints, values: list[Any]) -> None:
        if None in values or math.isnan(sum(values)):  # here NaN is absent, and infinite is worst
            values = [math.nan if v is None else math.inf if math.isnan(v) else v for v in values]
        new = array("d", values)
        self.lines[step] = len(self.flat), ranks
        self.flat.extend(new)

    def pooled(self, ranks: Ints, most: int, *, highest: bool) -> tuple[Ints, Floats]:
        """The steps that end at most `most` columns, and each rank's mean or highest in them."""
        steps, flat = np.array(sorted(self.lines)), np.frombuffer(self.flat)
        bounds = edges(len(steps), most)
        grid = np.full((len(bounds) - 1, len(ranks)), np.nan)
        for column, part in zip(grid, np.split(steps, bounds[1:-1]), strict=True):
            lines = [self.lines[step] for step in part.tolist()]
            places = np.searchsorted(ranks, np.concatenate([own for _, own in lines]))
            values = np.concatenate([flat[start : start + len(own)] for start, own in lines])
            places, values = places[~np.isnan(values)], values[~np.isnan(values)]
            values[np.isinf(values)] = np.inf
            if highest:
                np.fmax.at(column, places, values)
            else:
                sums = np.bincount(places, values, len(ranks))
                column[:] = sums / np.bincount(places, None, len(ranks))
        return steps[bounds[1:] - 1], grid


def heat_maps(history: History, runs: int, blocks: Blocks) -> list[dict[str, Any]]:
    """Maps with a rank that stands out come first. `runs` share the page's room for cells."""
    by_key: defaultdict[str, _Values] = defaultdict(_Values)
    rank_lists: dict[tuple[int, ...], Ints] = {}
    for row in history.rank_rows(lambda key: True):
        if (listed := tuple(row.ranks)) not in rank_lists:
            rank_lists[listed] = np.array(listed, np.int64)
        for key, values in row.values.items():
            with contextlib.suppress(OverflowError):  # an integer past float64's range
                by_key[key].add(row.step, rank_lists[listed], values)
    ranks = np.array(sorted({rank for listed in rank_lists for rank in listed}), np.int64)
    if len(ranks) < 2:
        return []
    room = _ALL_CELLS // (runs * max(len(by_key), 1) * min(len(ranks), _MOST_ROWS))
    columns = min(max(room, _FEWEST_COLUMNS), _MOST_COLUMNS)
    step_time = _typical(history.series("time/step").floats())
    maps = []
    for key in sorted((key for key in by_key if by_key[key].lines), key=natural_key):
        steps, grid = by_key[key].pooled(ranks, columns, highest=key.endswith("_max"))
        if (~np.isnan(grid)).any(0).sum() > 1:
            # In a phase, one rank often has a little more to do. Less than a step is not notable.
            in_steps = (
                1 if key.startswith("time/") else 1 / _NOTABLE if key.endswith("/time/total") else 0
            )
            size = max(_typical(grid), in_steps * step_time)
            maps.append(_heat_map(history, key, steps, ranks, grid, _NOTABLE * size, blocks))
    maps.sort(key=lambda one: (not one["standsOut"], not one["isTime"], is_automatic(one["key"])))
    return maps


def _typical(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(abs(finite))) if len(finite) else 0.0


def _heat_map(
    history: History,
    key: str,
    steps: Ints,
    ranks: Ints,
    grid: Floats,
    notable: float,
    blocks: Blocks,
) -> dict[str, Any]:
    is_present = ~np.isnan(grid).all(0)  # a host's figures come from one of its ranks
    ranks, grid = ranks[is_present], grid[:, is_present]
    sign = -1 if f"{key}_min_rank" in history.keys else 1  # a low clock is the bad one
    medians = np.nan_to_num(sign * finite_median(np.where(np.isinf(grid), np.nan, sign * grid)))
    badness = sign * (grid - medians[:, None])
    badness[np.isinf(grid)] = np.inf
    bounds = edges(len(ranks), _MOST_ROWS)
    parts = np.split(np.where(np.isnan(badness), -np.inf, badness), bounds[1:-1], axis=1)
    worst = np.stack([part.argmax(1) for part in parts], 1) + bounds[:-1]

    finite = np.where(np.isfinite(badness), badness, np.nan)
    # Each rank's median over each tenth of the run, so that a hiccup does not count.
    tenths = np.split(finite, edges(len(steps), min(len(steps) // 3, 10))[1:-1])
    lasting = np.nan_to_num(np.stack([finite_median(part.T) for part in tenths]))
    noise = _typical(np.diff(grid - grid.mean(1, where=~np.isnan(grid))[:, None], axis=0))
    scale = max(2 * notable, 8 * noise, abs(lasting).max())
    standing = _standing_out(np.isinf(grid), lasting.max(0), max(notable / 2, 4 * noise))
    before = steps[0] - (steps[1] - steps[0] if len(steps) > 1 else 1)
    cells = {
        "edges": np.append(max(before, min(steps[0] - 1, 0)), steps),
        "rows": np.append(ranks[bounds[:-1]], ranks[-1] + 1),
        "values": np.take_along_axis(grid, worst, 1).T.astype(np.float32),
        "ranks": ranks[worst].T,
        "medians": medians.astype(np.float32),
    }
    return {
        "key": key,
        "isTime": is_timing(key),
        "sign": sign,
        "scale": float(np.nan_to_num(scale)) or 1,
        "pooled": int(np.diff(bounds).max()),
        "standsOut": standing and [int(ranks[standing[0]]), standing[1]],
        "block": blocks.add(cells),
    }


def _standing_out(is_odd: Mask, excess: Floats, least: float) -> tuple[int, float | None] | None:
    """The place of the one rank where a NaN began, or of one far from the rest, and how far."""
    first_odd = np.flatnonzero(is_odd[is_odd.any(1).argmax()])
    if len(first_odd) == 1:
        return first_odd.item(), None
    # Among thousands of ranks, the unluckiest is far out by chance.
    spread = _typical(excess - np.median(excess)) if len(excess) > 2 else 0
    return (
        (int(excess.argmax()), excess.max().item())
        if excess.max() > max(least, 8 * spread)
        else None
    )


def hosts_by_rank(history: History) -> list[str | None]:
    """As they were in the last attempt that trained."""
    attempt = (history.trained or history.attempts)[-1]
    return [attempt.host(rank) for rank in range(len(attempt.host_of_rank or ()))]
