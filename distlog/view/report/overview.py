"""A run's findings and results, as the page words them."""

import math
from collections.abc import Sequence
from typing import Any

from distlog.sinks.ending import ENDINGS
from distlog.sinks.formatting import number, seconds
from distlog.view.findings import Findings, Noted
from distlog.view.headline import result
from distlog.view.outcome import Outcome
from distlog.view.sweep import RunGroup

_MOST_ALERTS = 200
_LONGEST_TEXT = 20_000
_MOST_HOSTS = 4

Cell = tuple[float | None, str, str]  # a number to sort by, the text, and a hint


def overview(found: Findings, main: Sequence[str]) -> dict[str, Any]:
    causes = [(_cut(cause.line), _cut(cause.detail)) for cause in found.outcome.causes]
    nan = found.first_nan
    warnings = [nan.line] if nan else []
    if divergence := found.divergence:
        line = divergence.line
        if nan and (nan.key, nan.step) == (divergence.key, divergence.step):
            line += f", first on {nan.who}"
            warnings = []
        causes.append((line, ""))
    warnings += [straggler.line for straggler in found.stragglers[:_MOST_ALERTS]]
    total = sum(found.spent.values())
    return {
        "directory": str(found.run.directory.absolute()),
        "status": found.trouble or found.outcome.status,
        "statusNote": found.outcome.status if found.trouble == "diverged" else found.note,
        "isBroken": found.trouble is not None,
        "step": found.step,
        "facts": found.facts(),
        "duration": [total, seconds(total)],
        "causes": causes,
        "warnings": warnings,
        "config": list(found.config.items()),
        "results": [_results(found, key) for key in main],
        "spent": [
            (part, spent, seconds(spent)) for part, spent in found.spent.items() if spent > 0
        ],
        "advice": found.advice,
        "attempts": [_attempt(found, outcome) for outcome in found.outcomes],
        "alerts": [_alert(noted) for noted in _both_ends(found.alerts)],
        "alertCount": len(found.alerts),
    }


def marks(found: Findings) -> list[tuple[str, int, str]]:
    """The kind, step and text of each mark above the curves. Hidden steps have no curve."""
    history = found.history
    drawn = []
    for outcome in found.outcomes:
        attempt = outcome.attempt
        if attempt in history.trained[1:] and (start := history.start(attempt)):
            if start <= history.limit(attempt.attempt):
                changed = _changes(found, attempt.attempt).replace("\n", "; ")
                text = f"attempt {attempt.attempt} began{f', with {changed}' if changed else ''}"
                drawn.append(("restart", start, text))
        if outcome.causes and attempt.status != "running" and not outcome.is_hidden:
            kind = "failure" if outcome.is_failure else "alert"
            drawn.append((kind, outcome.step, _cut(outcome.causes[0].line)))
    for noted in _both_ends(found.alerts):
        is_told = noted.alert.kind in ENDINGS and found.run.status != "running"
        if not (noted.is_hidden or noted.is_echo or is_told):
            drawn.append(("alert", noted.step, f"{noted.alert.kind}: {_cut(noted.alert.summary)}"))
    return drawn


def group_results(group: RunGroup, key: str) -> list[Cell]:
    spread = group.spread(key)
    if spread is None:
        return []
    values = spread.mean, spread.lowest, spread.highest
    texts = group.cells(key)
    hint = "of the runs' last values"
    return [(_finite(value), text, hint) for value, text in zip(values, texts, strict=True)]


def _results(found: Findings, key: str) -> list[Cell]:
    """The last, and where a row is whole the lowest and the highest."""
    ends = result(found.history, key)
    if ends is None:
        return []
    cells = [(_finite(ends.last), number(ends.last), f"at step {ends.last_step:,}")]
    if ends.last_lacks_ranks:
        cells = [(None, f"○ {cells[0][1]}", f"{cells[0][2]}, in a row that lacks ranks")]
    for value, step in ((ends.lowest, ends.lowest_step), (ends.highest, ends.highest_step)):
        if value is not None:
            cells.append((_finite(value), number(value), f"at step {step:,}"))
    return cells


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _attempt(found: Findings, outcome: Outcome) -> dict[str, Any]:
    attempt = outcome.attempt
    hosts = attempt.hosts or []
    more = f" and {len(hosts) - _MOST_HOSTS:,} more" * (len(hosts) > _MOST_HOSTS)
    return {
        "number": attempt.attempt,
        "status": outcome.status,
        "steps": found.history.steps_text(attempt),
        "ranks": attempt.world_size,
        "hosts": ", ".join(hosts[:_MOST_HOSTS]) + more,
        "started": attempt.started,
        "duration": seconds(found.history.end(attempt) - attempt.started),
        "changes": _changes(found, attempt.attempt),
        "cause": next((_cut(cause.line) for cause in outcome.causes), ""),
    }


def _changes(found: Findings, attempt: int) -> str:
    changed = dict(found.config_changes).get(attempt, {})
    lines = (f"{name}: {old or '-'} → {new or '-'}" for name, (old, new) in changed.items())
    return _cut("\n".join(lines))


def _alert(noted: Noted) -> dict[str, Any]:
    alert = noted.alert
    remark = ""
    if noted.is_hidden:
        remark = f"In attempt {alert.attempt}, at a step that a later attempt trained again."
    elif noted.is_echo:
        remark = "This only follows from the ending of another rank."
    return {
        "step": noted.step,
        "kind": alert.kind,
        "time": alert.time,
        "text": _cut(alert.message),
        "remark": remark,
    }


def _both_ends(alerts: list[Noted]) -> list[Noted]:
    """The first alert is often the cause, and the last the end."""
    half = _MOST_ALERTS // 2
    return alerts[:half] + alerts[half:][-half:]


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:half]}\n... (the rest is in the run directory)\n{text[-half:]}"
