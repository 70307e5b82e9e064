"""One run as text."""

import time
from collections.abc import Iterator, Sequence

import numpy as np
from rich.cells import cell_len

from distlog.run.keys import is_automatic, is_companion, is_position, is_timing
from distlog.run.reading.history import History
from distlog.run.reading.run import Run
from distlog.run.records import Media
from distlog.sinks.formatting import number, one_line, printable, seconds
from distlog.view.findings import Findings
from distlog.view.headline import MAIN_KEYS, Result, main_keys, matching, result
from distlog.view.text import Paragraph, plural, screen_width, shortened, sparkline, table, width_of

LACKS_RANKS = "~ from a row that lacks ranks"
_MOST_ALERTS = 10
_MOST_ATTEMPTS = 10
_MOST_EXTREMES = 6
_MOST_FINDINGS = 3  # of each kind
_MOST_DETAIL_LINES = 40
_MOST_CONFIG_LINES = 12


def summary(found: Findings, patterns: Sequence[str], *, is_brief: bool = False) -> list[Paragraph]:
    """With no `patterns`, every key is shown. `is_brief` keeps a line of the last alerts."""
    history = found.history
    wanted = set(matching(found.run.keys, patterns or ["*"]))
    every = history.keys
    timings = [key for key in every if f"{key}_max_rank" in every and is_timing(key, every)]
    apart = {key + end for key in timings for end in ("", "_max", "_max_rank")}
    if not patterns:  # an alert says where a key was at its worst, when that matters
        apart |= {key for key in every if is_position(key, every) and is_companion(key, every)}
    first = main_keys([history], MAIN_KEYS)
    ordered = dict.fromkeys([*first, *sorted(every, key=lambda key: is_automatic(key, every))])
    keys = [key for key in ordered if key in wanted and key not in apart]
    values = _values(history, keys)
    times = _timings(found, [key for key in timings if key in wanted])
    media = _media(found.run, wanted)
    if found.run.keys and not (values or times or media):
        values = [f"no key matches {one_line(' or '.join(patterns))}"]
    return [
        Paragraph(list(_heading(found)), urgency=9),
        Paragraph(list(_findings(found)), urgency=8),
        Paragraph(_config(found), urgency=1),
        Paragraph(values, urgency=7),
        Paragraph(times, urgency=5),
        Paragraph(media),
        Paragraph(_extremes(history, patterns), urgency=3),
        Paragraph(_time_spent(found), urgency=4),
        Paragraph([] if found.run.status == "waiting" else list(_attempts(found)), urgency=2),
        Paragraph(list(_alerts(found, is_brief)), urgency=6),
    ]


def cells(found: Result | None) -> tuple[str, str, str]:
    """The last, lowest and highest."""
    if found is None:
        return "-", "-", "-"
    last = "~" * found.last_lacks_ranks + number(found.last)
    if found.lowest is None or found.highest is None:
        return last, "-", "-"
    return last, number(found.lowest), number(found.highest)


def _heading(found: Findings) -> Iterator[str]:
    yield one_line(f"{found.run.directory}: {found.noted_status}")
    if found.run.status == "waiting":
        yield "only attached processes have written so far"
        return
    facts = found.facts()
    history = found.history
    if history.visible.any():
        facts.append(f"last row {_when(history.heads.times[history.visible].max())}")
    yield one_line(", ".join(facts))


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def _findings(found: Findings) -> Iterator[str]:
    causes = found.outcome.causes
    for place, cause in enumerate(causes):
        yield f"{'also' if place else 'cause'}: {one_line(cause.line)}"
        yield from _indented(cause.detail, "events.jsonl or logs/")
    if found.divergence:
        yield f"diverged: {one_line(found.divergence.line)}"
    if found.first_nan:
        yield one_line(found.first_nan.line)
    for straggler in found.stragglers[:_MOST_FINDINGS]:
        yield f"straggler: {one_line(straggler.line)}"


def _indented(text: str, where: str) -> Iterator[str]:
    lines = printable(text).split("\n") if text else []
    half = _MOST_DETAIL_LINES // 2
    if len(lines) > _MOST_DETAIL_LINES:  # a traceback's last lines matter as much as its first
        lines[half:-half] = [f"... (the rest is in {where})"]
    return (f"    {line}" for line in lines)


def _config(found: Findings) -> list[str]:
    lines: list[str] = []
    width = min(screen_width(), 100)
    for name, value in found.config.items():
        item = f"  {one_line(name)}={_brief(value)}"
        if lines and cell_len(lines[-1] + item) <= width:
            lines[-1] += item
        else:
            lines.append(item)
    for attempt, changes in found.config_changes:
        for name, (old, new) in changes.items():
            change = f"{one_line(name)} from {_brief(old or '-')} to {_brief(new or '-')}"
            lines.insert(
                _MOST_CONFIG_LINES - _MOST_FINDINGS, f"  attempt {attempt} changed {change}"
            )
    title = "config" + " (the rest is in run.json)" * (len(lines) > _MOST_CONFIG_LINES)
    return [title, *lines[:_MOST_CONFIG_LINES]] if lines else []


def _brief(value: str) -> str:
    return shortened(one_line(value), 60)


def _values(history: History, keys: Sequence[str]) -> list[str]:
    lines = []
    for key in keys:
        last, *ends = cells(result(history, key))
        rest = ["", "", ""] if is_position(key, history.keys) else [*ends, _curve(history, key)]
        lines.append([one_line(key), last, *rest])
    return _with_curves(["key", "last", "lowest", "highest"], lines)


def _timings(found: Findings, keys: Sequence[str]) -> list[str]:
    history = found.history
    lines = []
    for key in keys:
        series = history.series(key)
        mean = series.floats()[-1]
        slowest = history.series(f"{key}_max").at(series.steps[-1:]).item()
        rank = history.series(f"{key}_max_rank").at(series.steps[-1:]).item()
        known = [seconds(mean), ""]
        if 0 <= rank < np.inf:
            attempt = found.attempts.get(history.heads.attempts.item(series.lines[-1]))
            place = one_line(attempt.coordinates_text(int(rank))) if attempt else ""
            known = [seconds(slowest), f"{rank:.0f} ({place})" if place else f"{rank:.0f}"]
        last = "~" * series.lacking.item(-1) + seconds(mean)
        lines.append([one_line(key), last, *known, _curve(history, key)])
    return _with_curves(["timing", "last", "slowest", "on rank"], lines)


def _curve(history: History, key: str) -> str:
    series = history.series(key)
    return sparkline(series.floats()[~series.lacking])


def _with_curves(header: list[str], lines: list[list[str]]) -> list[str]:
    """The last cell of each line is a sparkline. They are left out where they do not fit."""
    if not lines:
        return []
    legend = [LACKS_RANKS] * any(line[1].startswith("~") for line in lines)
    lines = [[*header, ""], *lines]
    if width_of(lines) > screen_width():
        lines = [line[:-1] for line in lines]
    return table(lines, right=(1, 2, 3)) + legend


def media_of(run: Run) -> dict[str, tuple[str, int, int]]:
    """For each key of an event: its kind, the number of items, and the last step."""
    found: dict[str, tuple[str, int, int]] = {}
    for event in run.events:
        kind = event.kind if isinstance(event, Media) else type(event).__name__.lower()
        earlier = found[event.key][1] if event.key in found else 0
        found[event.key] = kind, earlier + 1, event.step
    return {key: found[key] for key in run.keys if key in found}


def _media(run: Run, wanted: set[str]) -> list[str]:
    lines = [
        (one_line(key), kind, f"{items:,}", f"{step:,}")
        for key, (kind, items, step) in media_of(run).items()
        if key in wanted
    ]
    return table([("media", "kind", "items", "last step"), *lines], right=(2, 3)) if lines else []


def _extremes(history: History, patterns: Sequence[str]) -> list[str]:
    """Both ends, since only the reader knows for sure which of them is best."""
    lines = []
    for key in main_keys([history], _MOST_EXTREMES, patterns):
        ends = result(history, key)
        if not ends or ends.lowest is None or ends.highest is None:
            continue
        if ends.lowest < ends.highest and not is_position(key, history.keys):
            lowest = f"lowest {number(ends.lowest)} at step {ends.lowest_step:,}"
            highest = f"highest {number(ends.highest)} at step {ends.highest_step:,}"
            lines.append((f"  {one_line(key)}:", f"{lowest}, {highest}"))
    return ["steps of the extremes", *table(lines)] if lines else []


def _time_spent(found: Findings) -> list[str]:
    total = sum(found.spent.values())
    lines = [
        (one_line(name), seconds(value), f"{value / total:.1%}")
        for name, value in found.spent.items()
        if value > total / 1000
    ]
    if not lines:
        return []
    advice = [f"most worth fixing: {one_line(found.advice)}"] if found.advice else []
    return table([("where the time went", seconds(total), ""), *lines], right=(1, 2)) + advice


def _attempts(found: Findings) -> Iterator[str]:
    history = found.history
    left_out = len(history.attempts) - _MOST_ATTEMPTS
    yield "attempts" + (f" ({left_out:,} more in run.json)" if left_out > 0 else "")
    for outcome in found.outcomes[-_MOST_ATTEMPTS:]:
        attempt = outcome.attempt
        length = seconds(history.end(attempt) - attempt.started)
        yield (
            f"  {attempt.attempt}: {one_line(outcome.status)}, {history.steps_text(attempt)}, "
            f"{plural(attempt.world_size, 'rank')}, {length} from {_when(attempt.started)}"
        )
        if outcome.causes and outcome is not found.outcome:
            yield f"     {one_line(outcome.causes[0].line)}"


def _alerts(found: Findings, is_brief: bool) -> Iterator[str]:
    if not found.alerts:
        return
    most = _MOST_FINDINGS if is_brief else _MOST_ALERTS
    left_out = len(found.alerts) - most
    yield "alerts" + (f" ({left_out:,} more in events.jsonl)" if left_out > 0 else "")
    causes = [cause.alert for cause in found.outcome.causes]
    for noted in found.alerts[-most:]:
        alert = noted.alert
        first, _, rest = alert.message.rstrip().partition("\n")
        when = (
            time.strftime("%H:%M:%S", time.localtime(alert.time)) if is_brief else _when(alert.time)
        )
        # The advice that goes with a lost rank is a guess, which the cause above replaces.
        text = alert.summary if is_brief or alert.kind == "lost" else first
        fate = f" (attempt {alert.attempt}, since trained again)" * noted.is_hidden
        yield one_line(f"  {when}, step {noted.step:,}, {alert.kind}{fate}: {text}")
        if not (is_brief or noted.is_echo or alert in causes):
            yield from _indented(rest, "events.jsonl")
