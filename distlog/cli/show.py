"""`distlog show`: a run on one screen."""

import fnmatch
import itertools
import math
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from distlog.reading.run import Run, read
from distlog.run.records import Media
from distlog.sinks.formatting import clock, is_timing, number, one_line, printable, seconds

_SPARK_WIDTH, _MOST_ALERTS, _MOST_ALERT_LINES = 20, 10, 40


def show(directory: Path, patterns: Sequence[str], *, follow: bool) -> None:
    shown = None
    while True:
        began = time.monotonic()
        run = read(directory)
        state = (run.status, run.rows[-1:], len(run.rows), len(run.events), len(run.alerts))
        if state != shown:
            clear = "\x1b[H\x1b[J" if follow and sys.stdout.isatty() else "\n" * (shown is not None)
            print(clear + "\n".join(summary(run, patterns)), flush=True)
            shown = state
        if not follow or run.status != "running":
            return
        time.sleep(max(1, 5 * (time.monotonic() - began)))  # a login node is shared


def summary(run: Run, patterns: Sequence[str]) -> Iterator[str]:
    def wanted(key: str) -> bool:
        return any(key == p or fnmatch.fnmatchcase(key, p) for p in patterns)

    yield from _heading(run)
    series = {key: points for key in run.keys if (points := run.series(key))}
    timings = [key for key in series if f"{key}_max_rank" in series and is_timing(key)]
    derived = {key + end for key in timings for end in ("", "_max", "_max_rank")}
    values = [
        _value_line(k, points) for k, points in series.items() if wanted(k) and k not in derived
    ]
    yield from _table(("key", "last", "lowest", "highest", ""), values)
    times = [_timing_line(key, series) for key in timings if wanted(key)]
    yield from _table(("timing", "last", "slowest", "on rank", ""), times)
    events = sorted((event for event in run.events if wanted(event.key)), key=lambda e: e.key)
    media = []
    for key, group in itertools.groupby(events, lambda event: event.key):
        *earlier, last = group
        kind = last.kind if isinstance(last, Media) else type(last).__name__.lower()
        media.append((key, kind, f"{len(earlier) + 1:,}", f"{last.step:,}", ""))
    yield from _table(("media", "kind", "items", "last step", ""), media)
    if run.keys and not (values or times or media):
        yield f"\nno key matches {one_line(' or '.join(patterns))}"
    yield from _alerts(run)


def _heading(run: Run) -> Iterator[str]:
    attempt = run.attempts[-1]
    own = [row for row in run.rows if row.attempt == attempt["attempt"] and row.phase is None]
    training = own or [row for row in run.rows if row.phase is None]
    step, total = training[-1].step if training else attempt["start_step"], attempt["total_steps"]
    yield f"{one_line(str(run.directory))}: {one_line(run.status)}"
    facts = [
        f"step {step:,}" + (f" of {total:,} ({min(100 * step // total, 100)}%)" if total else "")
    ]
    if run.status == "running" and total and len(own) > 1:
        pace = (own[-1].time - own[0].time) / (own[-1].step - own[0].step)
        facts.append(f"{clock(max(total - step, 0) * max(pace, 0))} left")
    facts.append(f"{attempt['world_size']} rank(s)")
    if len(run.attempts) > 1:
        facts.append(f"{len(run.attempts)} attempts")
    if run.rows:
        facts.append(f"last row {_when(max(row.time for row in run.rows))}")
    yield ", ".join(facts)
    if run.skipped:
        yield f"{run.skipped:,} damaged line(s) skipped"


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def _value_line(key: str, points: dict[int, float]) -> tuple[str, ...]:
    values = list(points.values())
    ordered = [value for value in values if not math.isnan(value)] or values
    return key, number(values[-1]), number(min(ordered)), number(max(ordered)), sparkline(values)


def _timing_line(key: str, series: dict[str, dict[int, float]]) -> tuple[str, ...]:
    step, mean = next(reversed(series[key].items()))
    slowest = series.get(f"{key}_max", {}).get(step, mean)
    rank = series[f"{key}_max_rank"].get(step, "")
    return key, seconds(mean), seconds(slowest), str(rank), sparkline(list(series[key].values()))


def sparkline(values: Sequence[float]) -> str:
    """Means of equal stretches of `values`, with `!` where one is not finite."""
    glyphs = "▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else "_.-:=+*#"
    count = min(len(values), _SPARK_WIDTH)
    edges = [len(values) * place // count for place in range(count + 1)]
    # Halved, so that the widest range does not overflow.
    means = [sum(v / 2 / (b - a) for v in values[a:b]) for a, b in itertools.pairwise(edges)]
    finite = [mean for mean in means if math.isfinite(mean)]
    low, high = min(finite, default=0), max(finite, default=0)
    span = high - low if high - low > 1e-12 * abs(high) else math.inf
    return "".join(glyphs[round((m - low) / span * 7)] if math.isfinite(m) else "!" for m in means)


def _table(header: tuple[str, ...], lines: Sequence[tuple[str, ...]]) -> Iterator[str]:
    from rich.cells import cell_len

    if not lines:
        return
    named = [(one_line(key), *rest) for key, *rest in (header, *lines)]
    width = min(max(20, *(cell_len(line[0]) for line in named)), 48)
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    yield ""
    for key, *numbers, spark in named:
        line = key + " " * (width - cell_len(key)) + "".join(f" {n:>10}" for n in numbers)
        yield (f"{line}  {spark}" if cell_len(line) + 2 + len(spark) <= columns else line).rstrip()


def _alerts(run: Run) -> Iterator[str]:
    if not run.alerts:
        return
    hidden = len(run.alerts) - _MOST_ALERTS
    yield "\nalerts" + (f" ({hidden:,} earlier ones are in events.jsonl)" if hidden > 0 else "")
    for alert in run.alerts[-_MOST_ALERTS:]:
        first, *rest = printable(alert.message).rstrip().split("\n")
        yield f"{_when(alert.time)}, step {alert.step:,}, {one_line(alert.kind)}: {first}"
        yield from (f"    {line}" for line in rest[:_MOST_ALERT_LINES])
        if len(rest) > _MOST_ALERT_LINES:
            yield "    ... (the rest is in events.jsonl)"
