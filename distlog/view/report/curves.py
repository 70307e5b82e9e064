"""Each key's curves, and what turns a step into a time or a total."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distlog.run.keys import is_automatic, is_companion, natural_key
from distlog.run.reading.columns import Floats, Ints
from distlog.run.reading.history import History
from distlog.sinks.formatting import is_timing
from distlog.view.report.blocks import Blocks, compact
from distlog.view.report.thinning import evenly, means, thin

# All curves share the first number, which bounds the page's size. Those of one chart share the
# second, which bounds the time to draw it.
_ALL_STRETCHES, _CHART_STRETCHES = 400_000, 5_000
_FEWEST_STRETCHES, _MOST_STRETCHES = 100, 1_000
_ANCHORS = 1_000


def curves(histories: Sequence[History], main: Sequence[str], blocks: Blocks) -> list[Any]:
    """One chart for each key, with the caller's keys first. A key's worst rank joins its chart."""
    count = sum(len(history.keys) for history in histories)
    most = min(_CHART_STRETCHES // len(histories), _MOST_STRETCHES)
    shared = min(_ALL_STRETCHES // max(count, 1), most)
    keys = {key for one in histories for key in one.keys if not is_companion(key, one.keys)}
    if all("memory/peak_mib" in one.keys for one in histories if "memory/peak_rank" in one.keys):
        keys.discard("memory/peak_rank")

    def group(key: str) -> str:
        return key.partition("/")[0] if "/" in key else ""

    def place(key: str) -> tuple[object, ...]:
        name = group(key)
        return is_automatic(f"{name}/"), natural_key(name), is_automatic(key), natural_key(key)

    charts = []
    for key in sorted(keys, key=place):
        stretches = max(most if key in main else shared, _FEWEST_STRETCHES)
        lines = [_line(one, key, stretches) if key in one.keys else None for one in histories]
        chart = {"key": key, "group": group(key), "isTime": is_timing(key)}
        charts.append(chart | {"block": blocks.add(lines)})
    return charts


def _line(history: History, key: str, stretches: int) -> dict[str, Any]:
    line = _points(history, key, stretches, "memory/peak_rank" if key == "memory/peak_mib" else "")
    for end in ("max", "min"):
        worst = f"{key}_{end}"
        has_others = history.heads.ranks.max() > 1 or f"{worst}_step" in history.keys
        if worst in history.keys and is_companion(worst, history.keys) and has_others:
            line["worst"] = _points(history, worst, stretches, f"{worst}_rank") | {"end": end}
    return line


def _points(history: History, key: str, stretches: int, rank_key: str) -> dict[str, Any]:
    series = history.series(key)
    values = series.floats()
    kept = thin(values, stretches)
    steps = series.steps[kept]
    points: dict[str, Any] = {"steps": steps, "values": values}
    if len(kept) < len(values):
        points["values"] = compact(values[kept])
        # Smoothing the extremes that were kept would give the middle of the range, not the mean.
        middles = means(series.steps.astype(float), stretches)
        points["means"] = {"steps": compact(middles), "values": compact(means(values, stretches))}
    for name, other in (("ranks", rank_key), ("at", f"{key}_step")):
        if rank_key and other in history.keys:
            points[name] = np.nan_to_num(history.series(other).at(steps), nan=-1).astype(np.int64)
    return points


def axes(history: History) -> dict[str, Any]:
    """For `time` and each total, its value at enough steps for the page to interpolate."""
    heads, first = history.heads, history.attempts[0]
    lines = history.visible & (heads.phases == 0)
    lines = lines if lines.any() else history.visible
    order = np.flatnonzero(lines)[np.argsort(heads.steps[lines], kind="stable")]
    # An attempt's clock goes on from the last row that it kept, so waits in a queue do not count.
    times, attempts = heads.times[order], heads.attempts[order]
    before = np.roll(times, 1)
    started = {attempt.attempt: attempt.started for attempt in history.attempts}
    for place in np.flatnonzero(np.diff(attempts, prepend=-1)):
        before[place] = started.get(attempts.item(place), times[place])
    elapsed = np.maximum.accumulate(np.maximum((times - before).cumsum(), 0))
    found = {"time": _anchors(heads.steps[order], elapsed, first.start_step)}
    for key in history.keys:
        if key.startswith("total/"):
            series = history.series(key)
            found[key] = _anchors(series.steps, series.floats(), 0)
    return found


def _anchors(steps: Ints, amounts: Floats, zero_step: int) -> dict[str, Any]:
    steps, amounts = steps[np.isfinite(amounts)], amounts[np.isfinite(amounts)]
    if not len(steps) or zero_step < steps[0]:
        steps, amounts = np.append(zero_step, steps), np.append(0, amounts)
    jumps = np.argsort(np.diff(amounts))[-_ANCHORS // 4 :]  # such as a long checkpoint
    kept = np.unique(np.concatenate([evenly(len(steps), _ANCHORS), jumps, jumps + 1]))
    return {"steps": steps[kept], "values": amounts[kept]}
