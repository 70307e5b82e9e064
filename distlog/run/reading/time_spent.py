"""Where a run's time went."""

import numpy as np

from distlog.run.keys import DATA_TIME, STEP_TIME
from distlog.run.manifest import Attempt
from distlog.run.reading.columns import Floats, Series
from distlog.run.reading.history import History

LONGEST = 1e12  # seconds; a damaged line, or a caller's key named like a timing, may hold anything


def time_spent(history: History) -> dict[str, float]:
    phases = [f"phase/{name}" for name in _own_phases(history)]
    spent = dict.fromkeys(["training", "data", *phases, "repeated", "down", "other"], 0.0)
    for attempt in history.attempts:
        left = history.end(attempt) - attempt.started
        # Training first: a phase that ran beside it gets only the time that it added.
        for parts in (_training(history, attempt), _phases(history, attempt)):
            for name, seconds in _within(left, parts).items():
                spent[name] += seconds
                left -= seconds
        spent["other"] += max(left, 0)
    first_start = min(attempt.started for attempt in history.attempts)
    whole = max(map(history.end, history.attempts)) - first_start
    spent["down"] = max(whole - sum(spent.values()), 0.0) if len(history.attempts) > 1 else 0.0
    return _within(whole, spent)  # attempts overlap if their hosts' clocks disagree


def _own_phases(history: History) -> dict[str, int]:
    own = set(np.unique(history.heads.phases[history.own]).tolist())
    return {name: place for name, place in history.columns.phases.items() if name and place in own}


def _within(limit: float, parts: dict[str, float]) -> dict[str, float]:
    total = sum(parts.values())
    share = max(limit, 0) / total if total > max(limit, 0) else 1.0
    return {name: seconds * share for name, seconds in parts.items()}


def _series(history: History, attempt: Attempt, key: str, phase: int) -> Series:
    return history.series_in(key, history.lines_of(attempt) & (history.heads.phases == phase))


def _plausible(seconds: Floats) -> Floats:
    return np.where((seconds > 0) & (seconds < LONGEST), seconds, 0)


def _training(history: History, attempt: Attempt) -> dict[str, float]:
    # Points may lie between the windows' steps, and have no times.
    ends = _series(history, attempt, STEP_TIME, 0).steps
    ends = ends[ends > history.start(attempt)]

    def per_step(key: str) -> Floats:
        return _plausible(_series(history, attempt, key, 0).at(ends))

    counts = np.diff(ends, prepend=history.start(attempt))
    again = np.clip(ends - history.limit(attempt.attempt), 0, counts)
    step = per_step(STEP_TIME)
    data = np.minimum(per_step(DATA_TIME), step)
    return {
        "training": float((step - data) @ (counts - again)),
        "data": float(data @ (counts - again)),
        "repeated": float(step @ again),
    }


def _phases(history: History, attempt: Attempt) -> dict[str, float]:
    parts = {"repeated": 0.0}
    for name, phase in _own_phases(history).items():
        series = _series(history, attempt, f"{name}/time/total", phase)
        seconds = _plausible(series.floats())
        is_hidden = history.heads.counts[series.lines] > history.limit(attempt.attempt)
        parts[f"phase/{name}"] = float(seconds[~is_hidden].sum())
        parts["repeated"] += float(seconds[is_hidden].sum())
    return parts
