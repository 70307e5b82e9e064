"""`distlog show`: one run or a table of several, as text or JSON, once or until they end."""

import dataclasses
import json
import math
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distlog.run import codec
from distlog.run.reading.run import Run
from distlog.sinks.formatting import one_line
from distlog.view import several
from distlog.view.findings import Findings
from distlog.view.headline import better, flat_config, main_keys, matching, result
from distlog.view.summary import LACKS_RANKS, MAIN_KEYS, cells, media_of, summary
from distlog.view.text import Paragraph, fitted, joined, screen_width, table, width_of

_CLEAR = "\x1b[H\x1b[J"


class ShowOptions(NamedTuple):
    keys: Sequence[str] = ()
    group_by: Sequence[str] = ()
    sort: str | None = None
    is_json: bool = False
    follows: bool = False


def show(paths: Sequence[Path], options: ShowOptions) -> None:
    redraws = options.follows and sys.stdout.isatty() and not options.is_json
    snapshots = several.follow(paths) if options.follows else [several.read_all(paths)]
    for count, runs in enumerate(snapshots):
        sweep = _Sweep(runs, options)
        if options.is_json:  # while following, one line for each change
            text = json.dumps(_strict(sweep.as_json()), indent=None if options.follows else 2)
        elif redraws:
            text = _CLEAR + fitted(sweep.as_text(is_brief=True), *shutil.get_terminal_size())
        else:
            text = "\n" * (count > 0) + joined(sweep.as_text(is_brief=False))
        print(text, flush=True)


class _ColumnGroup(NamedTuple):
    """Columns that stay side by side. Each begins with two lines of heading."""

    columns: list[list[str]]
    is_numeric: bool = False


class _Sweep:
    """The runs as entries of a table. An entry is one run, or with `--group-by` several."""

    def __init__(self, runs: Mapping[str, Run], options: ShowOptions) -> None:
        self._options = options
        self._found = {name: Findings(run) for name, run in runs.items()}
        self._configs = {name: flat_config(run.config) for name, run in runs.items()}
        histories = [found.history for found in self._found.values()]
        self._keys = main_keys(histories, MAIN_KEYS, options.keys)
        self._entries = {name: [name] for name in runs}  # the names of each entry's runs
        if options.group_by:
            self._entries = several.groups(runs, options.group_by)
        if options.sort:
            self._sort(options.sort)

    def as_text(self, *, is_brief: bool) -> list[Paragraph]:
        if len(self._found) == 1 and not self._options.group_by:
            [found] = self._found.values()
            return summary(found, self._options.keys, is_brief=is_brief)
        names = several.short_names([one_line(name) for name in self._entries], 48)
        title = "group" if self._options.group_by else "run"
        pages = _pages(_ColumnGroup([["", title, *names]]), list(self._blocks()))
        parts = [Paragraph(page, urgency=2 if page is pages[0] else 0) for page in pages]
        return [*parts, Paragraph([one_line(note) for note in self._notes()], urgency=1)]

    def as_json(self) -> dict[str, Any]:
        names = [name for members in self._entries.values() for name in members]
        described: dict[str, Any] = {
            "runs": [_as_json(name, self._found[name], self._options.keys) for name in names],
            "best": {key: best for key in self._keys if (best := self._best(key))},
        }
        if self._options.group_by:
            described["groups"] = []
            for label, members in self._entries.items():
                spreads = {key: self._spread(label, key) for key in self._keys}
                keys = {key: spread._asdict() for key, spread in spreads.items() if spread}
                described["groups"].append({"name": label, "runs": members, "keys": keys})
        return described

    def _group(self, entry: str) -> list[Findings]:
        return [self._found[name] for name in self._entries[entry]]

    def _spread(self, entry: str, key: str) -> several.SeedSummary | None:
        return several.spread_of(self._group(entry), key)

    def _best(self, key: str) -> str | None:
        return several.best({entry: self._group(entry) for entry in self._entries}, key)

    def _sort(self, given: str) -> None:
        """The best first, or else the lowest. Entries that have no such value come last."""
        key = given.removeprefix("-")
        is_reversed = key != given
        keys = {key for found in self._found.values() for key in found.history.keys}
        settings = {name for config in self._configs.values() for name in config}
        order: dict[str, Any]
        if key in keys:
            spreads = {entry: self._spread(entry, key) for entry in self._entries}
            order = {entry: spread.mean for entry, spread in spreads.items() if spread}
            is_reversed ^= better(key) == "highest"
            self._keys = list(dict.fromkeys([key, *self._keys]))
        elif (setting := key.removeprefix("config.")) in settings:
            firsts = {entry: self._configs[members[0]] for entry, members in self._entries.items()}
            order = {e: _by_number(one[setting]) for e, one in firsts.items() if setting in one}
        elif key in ("steps", "status"):
            found = {entry: self._found[members[0]] for entry, members in self._entries.items()}
            order = {e: one.step if key == "steps" else _status(one) for e, one in found.items()}
        elif self._options.follows:  # the runs may not have logged it yet
            return
        else:
            hint = several.suggestion(key, sorted(keys | settings))
            raise ValueError(f"--sort: no run has a key or a config value named {key!r}{hint}")
        ordered = sorted(order, key=order.__getitem__, reverse=is_reversed)
        self._entries = {entry: self._entries[entry] for entry in [*ordered, *self._entries]}

    def _blocks(self) -> Iterator[_ColumnGroup]:
        groups = [self._group(entry) for entry in self._entries]
        is_grouped = bool(self._options.group_by)
        statuses = [_statuses(group) if is_grouped else _status(group[0]) for group in groups]
        yield _ColumnGroup([["", "runs" if is_grouped else "status", *statuses]])
        yield _ColumnGroup([["", "steps", *map(_steps, groups)]], is_numeric=True)
        configs = [self._configs[members[0]] for members in self._entries.values()]
        for name in [] if is_grouped else several.differing(configs):
            title = f"config.{name}" if name in ("run", "status", "steps") else name
            values = several.short_names([one_line(config.get(name, "-")) for config in configs])
            yield _ColumnGroup([["", one_line(title), *values]])
        for key in self._keys:
            lines = [(one_line(key), "", ""), ("last", "lowest", "highest")]
            if is_grouped:
                lines[1] = ("mean ± std", "lowest", "highest")
            best = self._best(key)
            for entry, group in zip(self._entries, groups, strict=True):
                if is_grouped:
                    first, *ends = several.spread_cells(self._spread(entry, key), len(group))
                else:
                    first, *ends = cells(result(group[0].history, key))
                lines.append(("*" * (entry == best) + first, ends[0], ends[1]))
            yield _ColumnGroup(
                [list(column) for column in zip(*lines, strict=True)], is_numeric=True
            )

    def _notes(self) -> Iterator[str]:
        if self._options.keys and not self._keys:
            yield f"no key matches {' or '.join(self._options.keys)}"
        legend = []
        if any(map(self._best, self._keys)):
            has_diverged = any(found.divergence for found in self._found.values())
            legend.append("* the best last value" + " where no run diverged" * has_diverged)
        if self._options.group_by:
            legend.insert(0, "each run counts with its last value")
            within = ([self._configs[name] for name in names] for names in self._entries.values())
            if names := dict.fromkeys(n for configs in within for n in several.differing(configs)):
                legend.append(f"within a group, runs differ in {', '.join(names)}")
        else:
            results = (result(f.history, key) for f in self._found.values() for key in self._keys)
            legend += [LACKS_RANKS] * any(one and one.last_lacks_ranks for one in results)
        if legend:
            yield "; ".join(legend)
        for name, found in self._found.items():
            said = [cause.line for cause in found.outcome.causes[:1]]
            if said or found.note:
                status = "; ".join(filter(None, [found.outcome.status, found.note]))
                yield ": ".join([name, status, *said])
            if found.divergence:
                yield f"{name}: diverged: {found.divergence.line}"
            if found.run.skipped:
                yield f"{name}: {found.run.skipped:,} damaged line(s) skipped"


def _by_number(value: str) -> tuple[float, list[str | float]]:
    """Numbers by their value, and then text."""
    try:
        return (float(value), []) if value.lower() != "nan" else (math.inf, [value])
    except ValueError:
        return math.inf, several.by_value(value)


def _status(found: Findings) -> str:
    return one_line(found.trouble or found.outcome.status)


def _statuses(group: Sequence[Findings]) -> str:
    counts = Counter(map(_status, group))
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def _steps(group: Sequence[Findings]) -> str:
    steps = [found.step for found in group]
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


def _as_json(name: str, found: Findings, patterns: Sequence[str]) -> dict[str, Any]:
    run = found.run
    wanted = set(matching(run.keys, patterns or ["*"]))
    attempts = []
    for stored, outcome in zip(run.attempts, found.outcomes, strict=True):
        causes = [{"line": cause.line, "detail": cause.detail} for cause in outcome.causes]
        attempts.append(stored | {"status": outcome.status, "step": outcome.step, "causes": causes})
    alerts = [
        dataclasses.asdict(noted.alert)
        | {flag: getattr(noted, flag) for flag in ("step", "is_hidden", "is_echo")}
        for noted in found.alerts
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
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return codec.strict(value) if isinstance(value, float) else value
