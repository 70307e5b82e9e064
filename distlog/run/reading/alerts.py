"""The alerts that stand, and the one migration of what versions up to 0.2.0 wrote.

Their alerts have a message and no `summary` or other fields, and their rows do not say which ranks
they lack. Nothing else in distlog reads a message's wording.
"""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from distlog.run.manifest import MOST_RANKS, Attempt
from distlog.run.reading.columns import ATTACHED, Columns, Mask
from distlog.run.reading.files import Logged
from distlog.run.records import Alert

_QUOTED = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_OLD_QUOTED_KEYS = {
    "non_finite": _QUOTED,
    "spike": _QUOTED,
    "op_mismatch": f"key {_QUOTED}",
    "derive": f"the function for {_QUOTED}",
}
_OLD_STRAGGLER = re.compile(r"(.+?) has been high on .+? for (\d+) windows")
_OLD_SIGNAL = re.compile(r" got (SIG[A-Z0-9]+)")


def standing_alerts(
    events: Sequence[Logged], attempts: Sequence[Attempt], columns: Columns
) -> list[Alert]:
    """A `returned` alert takes its ranks out of the earlier `lost` alerts of its attempt."""
    by_number = {attempt.attempt: attempt for attempt in attempts}
    alerts: list[Alert] = []
    attached: list[Alert] = []
    for number, _, alert in events:
        if not isinstance(alert, Alert):
            continue
        if number == ATTACHED:
            begun = [one for one in attempts if one.started <= alert.time] or attempts[:1]
            attached.append(dataclasses.replace(alert, attempt=begun[-1].attempt))
            continue
        attempt = by_number.get(number) or Attempt(number, "killed", 0, None, 1)
        if not alert.summary:
            alert = _from_wording(alert, attempt, columns)
            if alert.kind == "lost" and _came_back(alert, attempt, columns):
                continue
        if alert.kind == "returned":
            alerts = [kept for one in alerts if (kept := _withdrawn(one, alert, attempt))]
        elif alert.kind == "stall":  # it is written with the stacks, and again with the collectives
            alerts = [one for one in alerts if (one.kind, one.time) != ("stall", alert.time)]
        alerts.append(alert)
    told = {alert.attempt for alert in alerts if alert.kind == "unwritten"}
    untold = (one for one in attempts if one.unwritten and one.attempt not in told)
    for alert in *attached, *(_unwritten(attempt, columns) for attempt in untold):
        later = (place for place, other in enumerate(alerts) if other.time > alert.time)
        alerts.insert(next(later, len(alerts)), alert)
    return alerts


def _unwritten(attempt: Attempt, columns: Columns) -> Alert:
    """A full disk has no room for the alert itself, but run.json can be changed in place."""
    counts = columns.heads.counts[columns.heads.attempts == attempt.attempt]
    step = int(counts.max(initial=attempt.start_step))
    message = f"{attempt.unwritten:,} records could not be written: the disk was full or failing"
    ranks = (attempt.writer.rank,) if attempt.writer else ()
    time = attempt.ended or attempt.started
    hosts = attempt.hosts_of(ranks)
    return Alert("unwritten", step, ranks, message, time, attempt.attempt, hosts, summary=message)


def _withdrawn(alert: Alert, returned: Alert, attempt: Attempt) -> Alert | None:
    """What is left of an alert, once some ranks have returned."""
    if alert.kind != "lost" or alert.attempt != returned.attempt:
        return alert
    ranks = tuple(rank for rank in alert.ranks if rank not in returned.ranks)
    if ranks == alert.ranks or not ranks:
        return alert if ranks else None
    hosts = attempt.hosts_of(ranks)
    summary = f"{attempt.who(ranks)} vanished without closing"
    message = f"{summary}. The others that were lost at the same time came back"
    return dataclasses.replace(alert, ranks=ranks, hosts=hosts, message=message, summary=summary)


def _from_wording(alert: Alert, attempt: Attempt, columns: Columns) -> Alert:
    summary = alert.message.strip().partition("\n")[0]
    key = alert.key
    since = alert.since
    signal = alert.signal
    if alert.kind in _OLD_QUOTED_KEYS:
        found = re.match(_OLD_QUOTED_KEYS[alert.kind], summary)
        with contextlib.suppress(SyntaxError, ValueError):
            key = ast.literal_eval(found[1]) if found else key
    elif alert.kind == "straggler" and (found := _OLD_STRAGGLER.match(summary)):
        key = found[1]
        lines = columns.lines_with(key)
        steps = np.unique(
            columns.heads.steps[lines[columns.heads.attempts[lines] == attempt.attempt]]
        )
        ends = [attempt.start_step, *steps[steps < alert.step].tolist()]
        since = ends[-int(found[2][:3]) :][0]
    elif alert.kind == "signal" and (found := _OLD_SIGNAL.search(summary)):
        signal = found[1]
    elif alert.kind in ("lost", "late", "resume", "store", "disk"):  # advice follows
        summary = re.split(r"\. (?=[A-Z])", summary)[0]
        if alert.kind == "lost" and since is None:
            since = alert.step
    return dataclasses.replace(
        alert,
        attempt=attempt.attempt,
        hosts=alert.hosts or attempt.hosts_of(alert.ranks),
        key=key,
        since=since,
        signal=signal,
        summary=summary,
    )


def _came_back(lost: Alert, attempt: Attempt, columns: Columns) -> bool:
    """Whether every rank sent a later row. There was no `returned` alert to say so."""
    heads = columns.heads
    is_later = (heads.attempts == lost.attempt) & (heads.times > lost.time)
    is_whole = (heads.ranks >= max(attempt.world_size, 2)) & (heads.phases == 0)
    return bool((is_later & is_whole & (heads.steps > lost.step)).any())


def mark_old_rows(events: Sequence[Logged], attempts: Sequence[Attempt], columns: Columns) -> None:
    """Mark the rows that have fewer ranks than usual, after an old alert that says why."""
    heads = columns.heads
    by_number = {attempt.attempt: attempt for attempt in attempts}
    gone: dict[int, set[int]] = {}
    for number, _, alert in events:
        if not isinstance(alert, Alert) or alert.summary or number not in by_number:
            continue
        attempt = by_number[number]
        is_after = heads.steps >= alert.step
        training = (heads.attempts == number) & (heads.phases == 0)
        if alert.kind in ("lost", "late") and alert.ranks:
            gone.setdefault(number, set()).update(alert.ranks)
            is_short = _is_short(columns, number)
            # If no row has more ranks than another, these may never have sent one.
            most = heads.ranks[training].max(initial=0)
            if not is_short[training].any() and most + len(gone[number]) <= attempt.world_size:
                is_short |= training
            columns.mark(is_after & is_short, tuple(sorted(gone[number])))
        elif alert.kind in ("crash", "signal", "store") and attempt.writer:
            # The writer's last row was its own alone, unless the others ended with it.
            if 1 < heads.ranks[training].max(initial=0) == attempt.world_size <= MOST_RANKS:
                others = tuple(r for r in range(attempt.world_size) if r != attempt.writer.rank)
                columns.mark(is_after & training & (heads.ranks == 1), others)


def _is_short(columns: Columns, attempt: int) -> Mask:
    """Which lines have fewer ranks than others of their attempt and phase."""
    heads = columns.heads
    lines = heads.attempts == attempt
    most = np.zeros(len(columns.phases), int)
    np.maximum.at(most, heads.phases[lines], heads.ranks[lines])
    is_short: Mask = lines & (heads.ranks < most[heads.phases])
    return is_short
