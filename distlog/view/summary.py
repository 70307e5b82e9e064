"""One run as text."""

import itertools
import time
from collections.abc import Iterator, Sequence

from distlog.run.keys import is_companion
from distlog.run.reading.columns import Heads, Series
from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of
from distlog.run.records import Media
from distlog.sinks.formatting import clock, is_timing, number, one_line, printable, seconds
from distlog.view.advice import most_worth_fixing
from distlog.view.headline import main_keys
from distlog.view.outcome import Outcome, outcome
from distlog.view.several import flat_config
from distlog.view.text import matching, padded, screen_width, shortened, sparkline, table

_MOST_ALERTS, _MOST_DETAIL_LINES, _MOST_CONFIG_LINES, _MOST_ATTEMPTS, _MOST_BEST = 10, 40, 12, 10, 6


def summary(run: Run, patterns: Sequence[str]) -> Iterator[str]:
    """With no `patterns`, every key is shown."""
    history, ending = history_of(run), outcome(run)
    yield from _heading(run, ending)
    for place, cause in enumerate(ending.causes):
        yield f"\n{'also' if place else 'cause'}: {one_line(cause.line)}"
        yield from _indented(cause.detail, "events.jsonl or logs/")
    yield from _config(run)
    yield from _keys(run, patterns)
    yield from _best_steps(history, patterns)
    yield from _time_spent(run)
    yield from _attempts(history)
    yield from _alerts(run, ending)


def _heading(run: Run, ending: Outcome) -> Iterator[str]:
    yield f"{one_line(str(run.directory))}: {one_line(ending.status)}"
    facts = [ending.progress()]
    if ending.seconds_left is not None:
        facts.append(f"{clock(ending.seconds_left)} left")
    facts.append(f"{ending.attempt.world_size} rank(s)")
    if len(run.attempts) > 1:
        facts.append(f"{len(run.attempts)} attempts")
    history = history_of(run)
    if history.visible.any():
        facts.append(f"last row {_when(history.heads.times[history.visible].max())}")
    yield ", ".join(facts)
    if run.skipped:
        yield f"{run.skipped:,} damaged line(s) skipped"


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def _indented(text: str, where: str) -> Iterator[str]:
    lines = printable(text).split("\n") if text else []
    half = _MOST_DETAIL_LINES // 2
    if len(lines) > _MOST_DETAIL_LINES:  # a traceback's last lines matter as much as its first
        lines[half:-half] = [f"... (the rest is in {where})"]
    return (f"    {line}" for line in lines)


def _config(run: Run) -> Iterator[str]:
    lines: list[str] = []
    for name, value in flat_config(run.config).items():
        item = f"  {one_line(name)}={shortened(value, 60)}"
        if lines and len(lines[-1]) + len(item) <= min(screen_width(), 100):
            lines[-1] += item
        else:
            lines.append(item)
    if lines:
        yield "\nconfig" + " (the rest is in run.json)" * (len(lines) > _MOST_CONFIG_LINES)
        yield from lines[:_MOST_CONFIG_LINES]


def _keys(run: Run, patterns: Sequence[str]) -> Iterator[str]:
    history = history_of(run)
    wanted = set(matching(run.keys, patterns or ["*"]))
    timings = [key for key in history.keys if f"{key}_max_rank" in history.keys and is_timing(key)]
    apart = {key + end for key in timings for end in ("", "_max", "_max_rank")}
    if not patterns:  # the lowest and highest of a rank's number mean nothing
        places = (key for key in history.keys if key.endswith(("_rank", "_step")))
        apart |= {key for key in places if is_companion(key, history.keys)}
    values = [_value_line(history, k) for k in history.keys if k in wanted and k not in apart]
    yield from table(("key", "last", "lowest", "highest", ""), values)
    times = [_timing_line(history, key) for key in timings if key in wanted]
    yield from table(("timing", "last", "slowest", "on rank", ""), times)
    events = (event for event in run.events if event.key in wanted)
    order = {key: place for place, key in enumerate(run.keys)}
    media = []
    for key, group in itertools.groupby(
        sorted(events, key=lambda e: order[e.key]), lambda e: e.key
    ):
        *earlier, last = group
        kind = last.kind if isinstance(last, Media) else type(last).__name__.lower()
        media.append((key, kind, f"{len(earlier) + 1:,}", f"{last.step:,}", ""))
    yield from table(("media", "kind", "items", "last step", ""), media)
    if run.keys and not (values or times or media):
        yield f"\nno key matches {one_line(' or '.join(patterns))}"


def _value_line(history: History, key: str) -> tuple[str, ...]:
    series = history.series(key)
    return key, *map(number, series.extremes()[:3]), sparkline(series.floats())


def _timing_line(history: History, key: str) -> tuple[str, ...]:
    series = history.series(key)
    slowest, rank = (
        history.series(key + end).at(series.steps[-1:]).item() for end in ("_max", "_max_rank")
    )
    mean = series.floats()[-1]
    known = (seconds(slowest), f"{rank:.0f}") if rank >= 0 else (seconds(mean), "")
    return key, seconds(mean), *known, sparkline(series.floats())


def _best_steps(history: History, patterns: Sequence[str]) -> Iterator[str]:
    """Both ends, since only the reader knows which of them is best."""
    keys = matching(history.keys, patterns) if patterns else main_keys([history], _MOST_BEST)
    heads, lines = history.heads, []
    for key in keys:
        series = history.series(key)
        ends = series.extremes()
        if ends.lowest < ends.highest:
            lowest = f"{number(ends.lowest)} at {_step_of(series, ends.lowest_step, heads)}"
            highest = f"{number(ends.highest)} at {_step_of(series, ends.highest_step, heads)}"
            lines.append((f"{one_line(key)}:", f"lowest {lowest}, highest {highest}"))
    if lines:
        yield "\nbest steps"
        width = max(len(label) for label, _ in lines)
        yield from (f"  {padded(label, width)} {text}" for label, text in lines)


def _step_of(series: Series, step: int, heads: Heads) -> str:
    """A row that lacks ranks, as after one is lost, may be best only because it is noisier."""
    line = series.lines[series.steps.searchsorted(step)]
    # A resumed job may have fewer ranks, so only rows of the same attempt are compared.
    alike = series.lines[heads.attempts[series.lines] == heads.attempts[line]]
    ranks, most = heads.ranks[line], heads.ranks[alike].max()
    return f"step {step:,}" + (f" (only {ranks:,} of {most:,} ranks)" if ranks < most else "")


def _time_spent(run: Run) -> Iterator[str]:
    spent = run.time_spent
    whole = sum(spent.values())
    parts = [(name, value) for name, value in spent.items() if value > whole / 1000]
    lines = [(name, seconds(value), f"{value / whole:.1%}", "") for name, value in parts]
    yield from table(("where the time went", seconds(whole), "", ""), lines)
    if advice := most_worth_fixing(run, spent):
        yield f"most worth fixing: {one_line(advice)}"


def _attempts(history: History) -> Iterator[str]:
    hidden = len(history.attempts) - _MOST_ATTEMPTS
    yield "\nattempts" + (f" ({hidden:,} earlier ones are in run.json)" if hidden > 0 else "")
    for attempt in history.attempts[-_MOST_ATTEMPTS:]:
        length = seconds(history.end(attempt) - attempt.started)
        yield (
            f"  {attempt.attempt}: {one_line(attempt.status)}, {history.steps_text(attempt)}, "
            f"{attempt.world_size} rank(s), {length} from {_when(attempt.started)}"
        )


def _alerts(run: Run, ending: Outcome) -> Iterator[str]:
    if not run.alerts:
        return
    hidden = len(run.alerts) - _MOST_ALERTS
    yield "\nalerts" + (f" ({hidden:,} earlier ones are in events.jsonl)" if hidden > 0 else "")
    shown = [cause.alert for cause in ending.causes if cause.alert]
    if shown and shown[0].kind == "lost":  # then the other ranks' tracebacks are only its echo
        shown += [one for one in history_of(run).alerts_of(ending.attempt) if one.kind == "crash"]
    for alert in run.alerts[-_MOST_ALERTS:]:
        first, _, rest = alert.message.rstrip().partition("\n")
        yield printable(
            f"{_when(alert.time)}, step {alert.step:,}, {one_line(alert.kind)}: {first}"
        )
        if alert not in shown:
            yield from _indented(rest, "events.jsonl")
