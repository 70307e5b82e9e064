"""What the page says about a run in words."""

import math
from collections.abc import Sequence
from typing import Any

from distlog.run.manifest import Attempt
from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of
from distlog.sinks.formatting import clock, number, seconds
from distlog.view.findings import Findings
from distlog.view.outcome import outcome_of
from distlog.view.several import flat_config

_MOST_ALERTS, _LONGEST_TEXT = 200, 20_000


def overview(name: str, run: Run, main: Sequence[str]) -> dict[str, Any]:
    found = Findings(run)
    history, ending, spent = found.history, found.outcome, found.spent
    ranks = ending.attempt.world_size
    facts = [found.progress(), f"{ranks:,} rank{'s' * (ranks != 1)}"]
    if found.seconds_left is not None:
        facts.append(f"{clock(found.seconds_left)} left")
    if len(run.attempts) > 1:
        facts.append(f"{len(run.attempts)} attempts")
    if run.skipped:
        facts.append(f"{run.skipped:,} damaged line(s) skipped")
    # Both ends: the first alert is often the cause, and the last the end.
    half = _MOST_ALERTS // 2
    alerts = run.alerts[:half] + run.alerts[half:][-half:]
    return {
        "name": name,
        "directory": str(run.directory.absolute()),
        "status": ending.attempt.status,
        "statusNote": found.note,
        "step": found.step,
        "facts": facts,
        "duration": [sum(spent.values()), seconds(sum(spent.values()))],
        "causes": [(_cut(cause.line), _cut(cause.detail)) for cause in ending.causes],
        "config": list(flat_config(run.config).items()),
        "results": [_result(history, key) if key in history.keys else None for key in main],
        "spent": [(part, value, seconds(value)) for part, value in spent.items() if value > 0],
        "advice": found.advice,
        "attempts": [_attempt(run, attempt) for attempt in history.attempts],
        "restarts": [one.start_step for one in history.trained if one != history.attempts[0]],
        "alerts": [(one.step, one.kind, _cut(one.message), one.time) for one in alerts],
        "alertCount": len(run.alerts),
    }


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:half]}\n... (the rest is in events.jsonl)\n{text[-half:]}"


def _result(history: History, key: str) -> list[tuple[float | None, str, int]]:
    """The last, lowest and highest: each as a number to sort by, as text, and its step."""
    series = history.series(key)
    ends = series.extremes()
    steps = series.steps.item(-1), ends.lowest_step, ends.highest_step
    pairs = zip(ends[:3], steps, strict=True)
    return [(value if math.isfinite(value) else None, number(value), step) for value, step in pairs]


def _attempt(run: Run, attempt: Attempt) -> dict[str, Any]:
    history = history_of(run)
    return {
        "number": attempt.attempt,
        "status": attempt.status,
        "steps": history.steps_text(attempt),
        "ranks": attempt.world_size,
        "started": attempt.started,
        "duration": seconds(history.end(attempt) - attempt.started),
        "cause": next((_cut(cause.line) for cause in outcome_of(run, attempt).causes), ""),
    }
