"""`distlog show`: one run or a table of several, as text or JSON, once or until they end."""

import dataclasses
import json
import math
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distlog.sinks.formatting import one_line
from distlog.view import several
from distlog.view.findings import Findings
from distlog.view.headline import better, matching, result
from distlog.view.summary import LACKS_RANKS, cells, media_of, summary
from distlog.view.sweep import RunGroup, Sweep, differing, suggestion
from distlog.view.text import Paragraph, fitted, joined, screen_width, short_names, table, width_of

_CLEAR = "\x1b[H\x1b[J"


class _ColumnGroup(NamedTuple):
    """Columns that stay side by side. Each begins with two lines of heading."""

    columns: list[list[str]]
    is_numeric: bool = False


def show(
    paths: Sequence[Path],
    *,
    follow: bool,
    group_by: Sequence[str],
    keys: Sequence[str],
    sort: str | None,
    as_json: bool,
) -> None:
    for count, runs in enumerate(several.follow(paths) if follow else [several.read_all(paths)]):
        sweep = Sweep(runs, keys, group_by)
        if sort:
            _sort(sweep, sort, may_grow=follow)
        if as_json:  # while following, one line for each change
            text = json.dumps(_strict(_as_json(sweep)), indent=None if follow else 2)
        elif follow and sys.stdout.isatty():
            text = _CLEAR + fitted(_as_text(sweep, is_brief=True), *shutil.get_terminal_size())
        else:
            text = "\n" * (count > 0) + joined(_as_text(sweep, is_brief=False))
        print(text, flush=True)


def _sort(sweep: Sweep, given: str, *, may_grow: bool) -> None:
    """The best first, or else the lowest. Groups that have no such value come last."""
    key = given.removeprefix("-")
    is_reversed = key != given
    keys = {key for found in sweep.runs.values() for key in found.history.keys}
    settings = {name for found in sweep.runs.values() for name in found.config}
    firsts = {group: group.runs[0] for group in sweep.groups}
    order: dict[RunGroup, Any]
    if key in keys:
        order = {group: spread.mean for group in sweep.groups if (spread := group.spread(key))}
        is_reversed ^= better(key) == "highest"
        sweep.keys = list(dict.fromkeys([key, *sweep.keys]))
    elif (setting := key.removeprefix("config.")) in settings:
        values = {group: found.config.get(setting) for group, found in firsts.items()}
        order = {group: _by_number(value) for group, value in values.items() if value}
    elif key in ("steps", "status"):
        order = {g: found.step if key == "steps" else _status(found) for g, found in firsts.items()}
    elif may_grow:  # the runs may not have logged it yet
        return
    else:
        hint = suggestion(key, sorted(keys | settings))
        raise ValueError(f"--sort: no run has a key or a config value named {key!r}{hint}")
    ordered = sorted(order, key=order.__getitem__, reverse=is_reversed)
    sweep.groups = ordered + [group for group in sweep.groups if group not in order]


def _by_number(value: str) -> tuple[float, list[str | float]]:
    """Numbers by their value, and then text."""
    try:
        return (float(value), []) if value.lower() != "nan" else (math.inf, [value])
    except ValueError:
        return math.inf, several.by_value(value)


def _as_text(sweep: Sweep, *, is_brief: bool) -> list[Paragraph]:
    if len(sweep.runs) == 1 and not sweep.is_grouped:
        [found] = sweep.runs.values()
        return summary(found, sweep.patterns, is_brief=is_brief)
    names = short_names([one_line(group.name) for group in sweep.groups], 48)
    title = "group" if sweep.is_grouped else "run"
    pages = _pages(_ColumnGroup([["", title, *names]]), list(_blocks(sweep)))
    parts = [Paragraph(page, urgency=2 if page is pages[0] else 0) for page in pages]
    return [*parts, Paragraph([one_line(note) for note in _notes(sweep)], urgency=1)]


def _blocks(sweep: Sweep) -> Iterator[_ColumnGroup]:
    groups = sweep.groups
    is_grouped = sweep.is_grouped
    statuses = [_statuses(group) if is_grouped else _status(group.runs[0]) for group in groups]
    yield _ColumnGroup([["", "runs" if is_grouped else "status", *statuses]])
    yield _ColumnGroup([["", "steps", *map(_steps, groups)]], is_numeric=True)
    if not is_grouped:
        for name, values in differing(group.runs[0] for group in groups).items():
            title = f"config.{name}" if name in ("run", "status", "steps") else name
            yield _ColumnGroup([["", one_line(title), *short_names([*map(one_line, values)])]])
    heading = "mean ± std" if is_grouped else "last", "lowest", "highest"
    for key in sweep.keys:
        lines = [(one_line(key), "", ""), heading]
        best = sweep.best(key)
        for group in groups:
            own = group.cells(key) if is_grouped else cells(result(group.runs[0].history, key))
            lines.append(("*" * (group is best) + own[0], *own[1:]))
        yield _ColumnGroup([list(column) for column in zip(*lines, strict=True)], is_numeric=True)


def _notes(sweep: Sweep) -> Iterator[str]:
    if sweep.patterns and not sweep.keys:
        yield f"no key matches {' or '.join(sweep.patterns)}"
    legend = []
    if any(map(sweep.best, sweep.keys)):
        has_diverged = any(group.has_diverged for group in sweep.groups)
        legend.append("* the best last value" + " where no run diverged" * has_diverged)
    if sweep.is_grouped:
        legend.insert(0, "each run counts with its last value")
        if names := dict.fromkeys(name for one in sweep.groups for name in differing(one.runs)):
            legend.append(f"within a group, runs differ in {', '.join(names)}")
    else:
        results = (result(one.history, key) for one in sweep.runs.values() for key in sweep.keys)
        legend += [LACKS_RANKS] * any(one and one.last_lacks_ranks for one in results)
    if legend:
        yield "; ".join(legend)
    for name, found in sweep.runs.items():
        said = [cause.line for cause in found.outcome.causes[:1]]
        if said or found.note:
            yield ": ".join([name, found.noted_status, *said])
        if found.divergence:
            yield f"{name}: diverged: {found.divergence.line}"
        if found.run.skipped:
            yield f"{name}: {found.run.skipped:,} damaged line(s) skipped"


def _status(found: Findings) -> str:
    return one_line(found.trouble or found.outcome.status)


def _statuses(group: RunGroup) -> str:
    counts = Counter(map(_status, group.runs))
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def _steps(group: RunGroup) -> str:
    steps = [found.step for found in group.runs]
    return " to ".join(f"{step:,}" for step in sorted({min(steps), max(steps)}))


def _pages(names: _ColumnGroup, blocks: Sequence[_ColumnGroup]) -> list[list[str]]:
    """Blocks that do not fit on the screen continue below, beside the names again."""

    def lines_of(page: list[_ColumnGroup]) -> list[tuple[str, ...]]:
        return list(zip(*(column for block in page for column in block.columns), strict=True))

    pages = [[names]]
    for block in blocks:
        if len(pages[-1]) > 1 and width_of(lines_of([*pages[-1], block])) > screen_width():
            pages.append([names])
        pages[-1].append(block)
    tables = []
    for page in pages:
        is_numeric = [block.is_numeric for block in page for _ in block.columns]
        right = [place for place, numeric in enumerate(is_numeric) if numeric]
        tables.append(table([line for line in lines_of(page) if any(line)], right))
    return tables


def _as_json(sweep: Sweep) -> dict[str, Any]:
    names = [name for group in sweep.groups for name in group.members]
    described: dict[str, Any] = {
        "runs": [_run_as_json(name, sweep.runs[name], sweep.patterns) for name in names],
        "best": {key: best.name for key in sweep.keys if (best := sweep.best(key))},
    }
    if sweep.is_grouped:
        described["groups"] = [_group_as_json(group, sweep.keys) for group in sweep.groups]
    return described


def _group_as_json(group: RunGroup, keys: Sequence[str]) -> dict[str, Any]:
    spreads = {key: spread._asdict() for key in keys if (spread := group.spread(key))}
    return {"name": group.name, "runs": list(group.members), "keys": spreads}


def _run_as_json(name: str, found: Findings, patterns: Sequence[str]) -> dict[str, Any]:
    run = found.run
    wanted = set(matching(run.keys, patterns or ["*"]))
    attempts = []
    for stored, outcome in zip(run.attempts, found.outcomes, strict=True):
        causes = [{"line": cause.line, "detail": cause.detail} for cause in outcome.causes]
        attempts.append(stored | {"status": outcome.status, "step": outcome.step, "causes": causes})
    alerts = [
        dataclasses.asdict(one.alert)
        | {"step": one.step, "is_hidden": one.is_hidden, "is_echo": one.is_echo}
        for one in found.alerts
    ]
    return {
        "name": name,
        "directory": str(run.directory.absolute()),
        "id": run.id,
        "status": found.outcome.status,
        "trouble": found.trouble,
        "step": found.step,
        "total_steps": found.outcome.attempt.total_steps,
        "seconds_left": found.seconds_left,
        "world_size": found.outcome.attempt.world_size,
        "mesh": found.mesh,
        "causes": attempts[found.outcomes.index(found.outcome)]["causes"],
        "divergence": found.divergence,
        "non_finite": found.nans,
        "stragglers": found.stragglers,
        "advice": found.advice,
        "config": run.config,
        "keys": {key: result(found.history, key) for key in found.history.keys if key in wanted},
        "media": {
            key: {"kind": kind, "items": items, "last_step": step}
            for key, (kind, items, step) in media_of(run).items()
            if key in wanted
        },
        "time_spent": found.spent,
        "attempts": attempts,
        "alerts": alerts,
        "skipped": run.skipped,
    }


def _strict(value: Any) -> Any:
    """As in the run directory, NaN and infinity become text, so that any parser takes it."""
    return json.loads(json.dumps(value, default=dataclasses.asdict), parse_constant=str)
