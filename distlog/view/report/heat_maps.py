"""Values by rank and step, pooled so that one slow rank in thousands still has a visible row.

A map only shows. The ranks that it names are those of the run's findings.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distlog.run.keys import STEP_TIME, is_automatic, is_timing, leader, natural_key
from distlog.run.manifest import MOST_RANKS, Attempt
from distlog.run.reading.columns import Floats, Ints
from distlog.run.reading.ranks import RankRow
from distlog.view.findings import Findings
from distlog.view.report.blocks import Blocks
from distlog.view.report.thinning import edges, finite_median
from distlog.view.text import short_names

_MOST_ROWS = 64
_FEWEST_COLUMNS = 40
_MOST_COLUMNS = 200
_ALL_CELLS = 1_000_000
_NOTABLE = 0.1  # of the step time, or of another key's own size; less stays pale


class _Grid(NamedTuple):
    """Each rank's value in each column, with the last step and the attempt of each column.

    A value is NaN where its rank has none, and infinite where one was not finite.
    """

    steps: Ints
    attempts: Ints
    ranks: Ints
    values: Floats


def heat_maps(found: Findings, runs: int, blocks: Blocks) -> list[dict[str, Any]]:
    """Maps with a finding come first. `runs` share the page's room for cells."""
    history = found.history
    keys = {key for row in history.rank_file.rows() for key in row.keys}
    size = max(attempt.world_size for attempt in history.attempts)
    room = _ALL_CELLS // max(runs * len(keys) * min(size, _MOST_ROWS), 1)
    columns = min(max(room, _FEWEST_COLUMNS), _MOST_COLUMNS)
    maps = []
    for key in sorted(keys, key=natural_key):
        rows = history.rank_rows(key)
        if any(len(row.ranks) > 1 for row in rows):
            grid = _pooled(rows, key, columns)
            if len(grid.ranks) > 1:
                maps.append(_heat_map(found, key, grid, blocks))

    def importance(one: dict[str, Any]) -> tuple[bool, ...]:
        is_nan = any(finding["isNan"] for finding in one["findings"])
        is_own = not is_automatic(one["key"], history.keys)
        return not is_nan, not one["findings"], not one["isTime"], not is_own

    return sorted(maps, key=importance)


def _pooled(rows: Sequence[RankRow], key: str, most: int) -> _Grid:
    """About `most` columns of each rank's mean or highest. None holds two attempts."""
    attempts = np.array([row.attempt for row in rows])
    bounds = np.union1d(edges(len(rows), most), np.flatnonzero(np.diff(attempts)) + 1)
    listed, logged = zip(*(row.of(key) for row in rows), strict=True)
    ranks = np.unique(np.concatenate(listed))  # a host's figures come from only one of its ranks
    grid = np.full((len(bounds) - 1, len(ranks)), np.nan)
    for column, start, end in zip(grid, bounds[:-1], bounds[1:], strict=True):
        places = np.searchsorted(ranks, np.concatenate(listed[start:end]))
        values = np.concatenate(logged[start:end])
        values[~np.isfinite(values)] = np.inf
        if key.endswith("_max"):
            np.fmax.at(column, places, values)
        else:
            sums = np.bincount(places, values, len(ranks))
            column[:] = sums / np.bincount(places, None, len(ranks))
    steps = np.array([rows[end - 1].step for end in bounds[1:]])
    return _Grid(steps, attempts[bounds[:-1]], ranks, grid)


def _heat_map(found: Findings, key: str, grid: _Grid, blocks: Blocks) -> dict[str, Any]:
    keys = found.history.keys
    sign = -1 if f"{key}_min_rank" in keys else 1  # a low clock is the bad one
    medians = _medians(found.history.attempts, grid, sign)
    badness = np.where(np.isinf(grid.values), np.inf, sign * (grid.values - medians))
    bounds = edges(len(grid.ranks), _MOST_ROWS)
    parts = np.split(np.where(np.isnan(badness), -np.inf, badness), bounds[1:-1], axis=1)
    worst = np.stack([part.argmax(1) for part in parts], 1) + bounds[:-1]
    has_stages = not np.array_equal(medians, medians[:, [0] * len(grid.ranks)], equal_nan=True)
    shown_medians = np.take_along_axis(medians, worst, 1).T if has_stages else medians[:, 0]
    steps = grid.steps
    before = steps[0] - (steps[1] - steps[0] if len(steps) > 1 else 1)
    cells = {
        "edges": np.append(max(before, min(steps[0] - 1, 0)), steps),
        "attempts": grid.attempts,
        "rows": grid.ranks[bounds[:-1]],
        "values": np.take_along_axis(grid.values, worst, 1).T.astype(np.float32),
        "ranks": grid.ranks[worst].T,
        "medians": shown_medians.astype(np.float32),
    }
    return {
        "key": key,
        "isTime": is_timing(key, keys),
        "sign": sign,
        "scale": _scale(found, key, grid, badness),
        "pooled": int(np.diff(bounds).max()),
        "hasStages": has_stages,
        "findings": _findings(found, key),
        "block": blocks.add(cells),
    }


def _medians(attempts: Sequence[Attempt], grid: _Grid, sign: int) -> Floats:
    """For each cell, the median of the finite values in its column and its pipeline stage."""
    signed = np.where(np.isinf(grid.values), np.nan, sign * grid.values)
    medians = finite_median(signed)[:, None].repeat(len(grid.ranks), 1)
    for attempt in (attempt for attempt in attempts if attempt.mesh):
        stage_of = attempt.stages()
        stages = defaultdict(list)
        for place, rank in enumerate(grid.ranks.tolist()):
            stages[stage_of.get(rank, ())].append(place)
        for places in stages.values():
            cells = np.ix_(grid.attempts == attempt.attempt, places)
            medians[cells] = finite_median(signed[cells])[:, None]
    return sign * medians


def _scale(found: Findings, key: str, grid: _Grid, badness: Floats) -> float:
    """The difference that gets the full colour. Noise stays pale, and one hiccup pales no rank."""
    size = _typical(grid.values)
    if is_timing(key, found.history.keys):
        # In a phase, one rank often has a little more to do. Less than a step is not notable.
        steps = 1 / _NOTABLE if key.endswith("/time/total") else key.startswith("time/")
        size = max(size, steps * _typical(found.history.series(STEP_TIME).floats()))
    centred = grid.values - grid.values.mean(1, where=~np.isnan(grid.values))[:, None]
    noise = _typical(np.diff(centred, axis=0))
    finite = np.where(np.isfinite(badness), badness, np.nan)
    tenths = np.split(finite, edges(len(finite), min(len(finite) // 3, 10))[1:-1])
    lasting = np.nan_to_num([finite_median(part.T) for part in tenths])
    return float(np.nan_to_num(max(2 * _NOTABLE * size, 8 * noise, abs(lasting).max()))) or 1


def _typical(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(abs(finite))) if len(finite) else 0.0


def _findings(found: Findings, key: str) -> list[dict[str, Any]]:
    nans = [
        {
            "isNan": True,
            "line": nan.line,
            "ranks": nan.ranks,
            "steps": [nan.step, nan.step],
            "isHidden": False,
        }
        for nan in found.nans
        if nan.key == leader(key, found.history.keys) and not nan.is_hidden
    ]
    stragglers = [
        {
            "isNan": False,
            "line": one.line,
            "ranks": one.ranks,
            "steps": [one.first_step, min(one.last_step, found.history.limit(one.attempt))],
            "isHidden": one.is_hidden,
        }
        for one in found.stragglers
        if one.key == key
    ]
    return nans + stragglers


def places(attempt: Attempt) -> dict[str, Any]:
    """Each rank's host and coordinates."""
    ranks = range(min(attempt.world_size, MOST_RANKS))
    hosts = attempt.hosts_of(ranks)
    numbers = {host: number for number, host in enumerate(hosts)}
    return {
        "hosts": hosts,
        "shortHosts": short_names(hosts, 20),
        "hostOfRank": np.array([numbers.get(attempt.host(rank) or "", -1) for rank in ranks]),
        "coordinates": [*map(attempt.coordinates_text, ranks)] if attempt.mesh else [],
    }
