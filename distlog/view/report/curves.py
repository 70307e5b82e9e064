"""Each key's curves, and what turns a step into a time or a total."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from distlog.job.naming import name_ranks
from distlog.run import keys as names
from distlog.run.reading.columns import Floats, Ints
from distlog.run.reading.history import History
from distlog.sinks.formatting import number
from distlog.view.report.blocks import Blocks, compact
from distlog.view.report.thinning import evenly, means, thin

Group = Sequence[History]

# All curves share the first number, which bounds the page's size. Those of one chart share the
# second, which bounds the time to draw it.
_ALL_STRETCHES = 400_000
_CHART_STRETCHES = 5_000
_FEWEST_STRETCHES = 100
_MOST_STRETCHES = 1_000
_MOST_MARKS = 50  # of one kind on one curve
_ANCHORS = 1_000
_CLOSE_UP_ROOM = 4e6  # bytes, with the data that is there already
_BYTES_PER_POINT = 11


def curves(groups: Sequence[Group], main: Sequence[str], blocks: Blocks) -> list[dict[str, Any]]:
    """One chart for each key, with the caller's keys first. A key's worst rank joins its chart."""
    histories = [history for group in groups for history in group]
    every = {key for history in histories for key in history.keys}
    joined = {
        key for key in every if names.is_companion(key, every) or names.is_position(key, every)
    }
    most = min(_CHART_STRETCHES // len(groups), _MOST_STRETCHES)
    shared = min(_ALL_STRETCHES // max(sum(len(one.keys) for one in histories), 1), most)
    own_prefixes = {_prefix(key) for key in every if not names.is_automatic(key, every)}

    def place(key: str) -> tuple[object, ...]:
        prefix = _prefix(key)
        within = names.is_automatic(key, every), names.natural_key(key)
        return prefix not in own_prefixes, names.natural_key(prefix), within

    with_attached = [history for history in histories if not history.own.all()]
    charts = []
    for key in sorted((every - joined) | set(main), key=place):
        stretches = max(most if key in main else shared, _FEWEST_STRETCHES)
        sources = {name for history in with_attached for name in history.sources(key)}
        chart = {
            "key": key,
            "prefix": _prefix(key),
            "isTime": names.is_timing(key, every),
            "sources": sorted(sources),
            "block": blocks.add([_curve(group, key, stretches) for group in groups]),
        }
        charts.append(chart)
    by_key = {chart["key"]: chart for chart in charts}
    for key in main:
        by_key[key]["closeUps"] = [_close_up(group, key, most, blocks) for group in groups]
    return charts


def kin(charts: Sequence[dict[str, Any]]) -> list[list[int]]:
    """The places of charts that have the same last name. Each gets the number of its list.

    >>> kin([{"key": key} for key in ("loss", "lr", "val/loss", "test_loss")])
    [[0, 2, 3]]
    """
    by_name = defaultdict(list)
    for place, chart in enumerate(charts):
        if not names.is_automatic(chart["key"]):  # rate/tokens is no kin of total/tokens
            last_name = chart["key"].rpartition("/")[2]
            by_name[re.sub("^(train|val|valid|eval|test)_", "", last_name)].append(place)
    families = [places for places in by_name.values() if len(places) > 1]
    for family, places in enumerate(families):
        for place in places:
            charts[place]["kin"] = family
    return families


def _prefix(key: str) -> str:
    return key.partition("/")[0] if "/" in key else ""


def _curve(group: Group, key: str, stretches: int) -> dict[str, Any] | None:
    having = [history for history in group if key in history.keys]
    if not having:
        return None
    return _mean_curve(having, key, stretches) if len(group) > 1 else _own(group[0], key, stretches)


def _close_up(group: Group, key: str, stretches: int, blocks: Blocks) -> tuple[int, int] | None:
    """The blocks with every step and value of a thinned curve, if the page has room for them."""
    if len(group) > 1 or key not in group[0].keys:
        return None
    series = group[0].series(key)
    size = _BYTES_PER_POINT * len(series.steps)
    if len(series.steps) <= 2 * stretches or blocks.size + size > _CLOSE_UP_ROOM:
        return None
    return blocks.add(series.steps), blocks.add(compact(series.floats()))


def _own(history: History, key: str, stretches: int) -> dict[str, Any]:
    series = history.series(key)
    lacking = _some(np.flatnonzero(series.lacking))
    curve = _points(series.steps, series.floats(), stretches, also=lacking)
    curve["odd"] = _not_finite(series.steps, series.floats())
    if len(lacking):
        curve["lacking"] = [
            (series.steps.item(place), f"lacks {name_ranks(history.missing(series.lines[place]))}")
            for place in lacking
        ]
    if key.endswith(names.PEAK_MEMORY):
        rank_key = key.removesuffix(names.PEAK_MEMORY) + names.PEAK_MEMORY_RANK
        curve["ranks"] = _positions(history, rank_key, curve["steps"])
    for worst in (f"{key}_max", f"{key}_min"):
        if worst in history.keys and names.is_companion(worst, history.keys):
            other = history.series(worst)
            if np.allclose(series.at(other.steps), other.floats(), 1e-9, 0):
                continue  # as with one rank
            points = _points(other.steps, other.floats(), stretches)
            points.pop("means", None)  # it is never smoothed
            points["ranks"] = _positions(history, f"{worst}_rank", points["steps"])
            points["at"] = _positions(history, f"{worst}_step", points["steps"])
            curve["worst"] = points
    return curve


def _mean_curve(group: Group, key: str, stretches: int) -> dict[str, Any] | None:
    """At each step, of the runs that are finite there. One between its own rows is interpolated."""
    each = [series.where(~series.lacking) for series in (one.series(key) for one in group)]
    each = [series for series in each if len(series.steps)]
    if not each:
        return None
    steps = np.unique(np.concatenate([series.steps for series in each]))
    grid = np.array([np.interp(steps, one.steps, one.floats(), np.nan, np.nan) for one in each])
    is_finite = np.isfinite(grid)
    counts = is_finite.sum(0)
    mean = (grid / counts).sum(0, where=is_finite)
    mean[counts == 0] = np.nan
    spreads = np.sqrt(np.square(grid - mean).sum(0, where=is_finite) / (counts - 1))
    spreads[counts < 2] = np.nan
    curve = _points(steps, mean, stretches)
    kept = np.searchsorted(steps, curve["steps"])
    curve["spreads"] = spreads[kept].astype(np.float32)
    curve["counts"] = counts[kept]
    curve["odd"] = [mark for one in each for mark in _not_finite(one.steps, one.floats())]
    if "means" in curve:
        curve["means"]["spreads"] = means(spreads, stretches).astype(np.float32)
    return curve


def _points(
    steps: Ints, values: Floats, stretches: int, also: Ints | None = None
) -> dict[str, Any]:
    kept = thin(values, stretches)
    if len(kept) == len(values):
        return {"steps": steps, "values": values}
    if also is not None:
        kept = np.union1d(kept, also)
    # Smoothing the extremes that were kept would give the middle of the range, not the mean.
    middles = means(steps.astype(float), stretches).round().astype(np.int64)
    return {
        "steps": steps[kept],
        "values": compact(values[kept]),
        "logged": len(values),
        "means": {"steps": middles, "values": compact(means(values, stretches))},
    }


def _positions(history: History, key: str, steps: Ints) -> Ints | None:
    """The ranks or steps that a key holds, with -1 for none."""
    if key not in history.keys:
        return None
    return np.nan_to_num(history.series(key).at(steps), nan=-1).astype(np.int64)


def _some(places: Ints) -> Ints:
    return places[evenly(len(places), _MOST_MARKS)]


def _not_finite(steps: Ints, values: Floats) -> list[tuple[int, str]]:
    """Marks where a stretch of such values begins, and along it."""
    is_odd = ~np.isfinite(values)
    starts = np.flatnonzero(is_odd & ~np.append(False, is_odd[:-1]))
    places = np.union1d(_some(starts), _some(np.flatnonzero(is_odd)))
    return [(steps.item(place), number(values.item(place))) for place in places]


def axes(history: History) -> dict[str, Any]:
    """For `time` and each total, its value at enough steps for the page to interpolate."""
    heads = history.heads
    # A point for another step, or from another process, says nothing of when training got there.
    lines = history.visible & history.own
    training = lines & (heads.phases == 0)
    order = np.flatnonzero(training if training.any() else lines)
    counts = heads.counts[order]
    order = order[counts > np.append(-1, np.maximum.accumulate(counts)[:-1])]
    # An attempt's clock goes on from the last row that it kept, so waits in a queue do not count.
    times = heads.times[order]
    attempts = heads.attempts[order]
    before = np.roll(times, 1)
    started = {attempt.attempt: attempt.started for attempt in history.attempts}
    for place in np.flatnonzero(np.diff(attempts, prepend=-1)):
        before[place] = started.get(attempts.item(place), times[place])
    elapsed = np.maximum.accumulate(np.maximum((times - before).cumsum(), 0))
    found = {"time": _anchors(heads.counts[order], elapsed, history.attempts[0].start_step)}
    for key in history.keys:
        if key in names.TOTALS:
            series = history.series(key)
            found[key] = _anchors(series.steps, series.floats(), 0)
    return found


def mean_axes(each: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The axes that all of a group's runs have. A stretch takes the mean of those that ran it."""
    found = {}
    for name in (name for name in each[0] if all(name in one for one in each)):
        anchors = [one[name] for one in each]
        steps = np.unique(np.concatenate([one["steps"] for one in anchors]))
        steps = steps[evenly(len(steps), _ANCHORS)]
        grid = np.array(
            [np.interp(steps, a["steps"], a["values"], np.nan, np.nan) for a in anchors]
        )
        gains = np.append(grid[:, :1], np.diff(grid), 1)
        mean_gains = np.nansum(gains, 0) / np.maximum(np.isfinite(gains).sum(0), 1)
        found[name] = {"steps": steps, "values": mean_gains.cumsum()}
    return found


def _anchors(steps: Ints, amounts: Floats, zero_step: int) -> dict[str, Any]:
    steps = steps[np.isfinite(amounts)]
    amounts = amounts[np.isfinite(amounts)]
    if not len(steps) or zero_step < steps[0]:
        steps = np.append(zero_step, steps)
        amounts = np.append(0, amounts)
    jumps = np.argsort(np.diff(amounts))[-_ANCHORS // 4 :]  # such as a long checkpoint
    kept = np.unique(np.concatenate([evenly(len(steps), _ANCHORS), jumps, jumps + 1]))
    return {"steps": steps[kept], "values": amounts[kept]}
