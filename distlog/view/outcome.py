"""How each attempt ended, where, and why. Readers get this through `findings.Findings`."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from distlog.run import codec
from distlog.run.manifest import Attempt
from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of
from distlog.run.records import Alert
from distlog.sinks.ending import ENDINGS

_LOG_BYTES = 2**22
_MOST_LOGS = 64
_NO_TRACE = "It left no stack, as after SIGKILL (out of memory?), os._exit, or a dead host or link."
_ATTEMPT_BEGINS = re.compile(r" DEBUG step \d+: rank \d+ of \d+ on .*, process \d+$", re.M)


@dataclass(frozen=True)
class Cause:
    """One line, then any stack. `alert` is the one that it repeats."""

    line: str
    detail: str = ""
    alert: Alert | None = None


@dataclass(frozen=True)
class Outcome:
    """How one attempt ended.

    Attributes:
        status: The attempt's, or "failed" where the writer only ended because of another rank.
        step: Where its ranks had got to.
        is_hidden: Whether a later attempt trained that step again.
        causes: First things first, without the other ranks' echoes.
    """

    attempt: Attempt
    status: str
    is_failure: bool
    step: int
    is_hidden: bool
    causes: list[Cause]


def outcome_of(run: Run, attempt: Attempt) -> Outcome:
    history = history_of(run)
    alerts = history.alerts_of(attempt)
    endings = [one for one in alerts if one.kind in ENDINGS]
    # A lost rank makes others crash, and either makes the launcher send signals.
    first = min(endings, key=lambda alert: list(ENDINGS).index(alert.kind), default=None)
    causes = []
    if first:
        causes.append(_lost(run, attempt, first) if first.kind == "lost" else _repeat(first))
    unwritten = next((alert for alert in alerts if alert.kind == "unwritten"), None)
    if unwritten:
        causes.append(_repeat(unwritten))
    if attempt.status == "killed":
        causes += _writer_death(
            run, attempt, is_explained=bool(unwritten) or any(one.kind != "lost" for one in endings)
        )
    if (causes or attempt.status == "running") and (stall := _last_stall(history, attempt)):
        causes.append(_repeat(stall))

    status = attempt.status
    if first and first.kind != "signal" and status in ("finished", "terminated", "interrupted"):
        status = "failed"
    is_failure = status in ("failed", "crashed", "killed")
    step = history.reached(attempt)
    stopped = max((alert.step for alert in endings), default=-math.inf)
    if stopped >= step - 1:  # the values of a step that never ended stand one step later
        step = int(stopped)
    return Outcome(attempt, status, is_failure, step, step > history.limit(attempt.attempt), causes)


def _repeat(alert: Alert) -> Cause:
    stacks = alert.message.rstrip().partition("\n")[2]
    return Cause(alert.summary, stacks, alert)


def _lost(run: Run, attempt: Attempt, alert: Alert) -> Cause:
    stacks = (_fatal_error(run, attempt, rank) for rank in alert.ranks[:_MOST_LOGS])
    if fatal := next(filter(None, stacks), None):
        return Cause(f"{alert.summary}: {fatal.line}", fatal.detail, alert)
    return Cause(alert.summary, _NO_TRACE, alert)


def _last_stall(history: History, attempt: Attempt) -> Alert | None:
    """A stall that training never got past. An ending still writes the window that was open."""
    stalls = [alert for alert in history.alerts_of(attempt) if alert.kind == "stall"]
    if not stalls:
        return None
    since = history.lines_of(attempt) & (history.heads.times > stalls[-1].time)
    got_past = (
        since if attempt.status == "running" else history.heads.counts[since] > stalls[-1].step
    )
    return None if got_past.any() else stalls[-1]


def _writer_death(run: Run, attempt: Attempt, *, is_explained: bool) -> list[Cause]:
    """Why an attempt left no status. SIGKILL is suggested only where nothing else explains it."""
    history = history_of(run)
    writer = attempt.writer
    who = f", rank {writer.rank} on {writer.host} (process {writer.pid})," if writer else ""
    line = f"the writer{who} died without closing, after step {history.reached(attempt):,}"
    if writer and (fatal := _fatal_error(run, attempt, writer.rank)):
        return [Cause(f"{line}: {fatal.line}", fatal.detail)]
    last_row = history.heads.times[history.lines_of(attempt)].max(initial=0)
    for alert in reversed(history.alerts_of(attempt)):
        if alert.kind == "disk" and alert.time >= last_row:
            return [_repeat(alert)]
    return [Cause(line, "" if is_explained else _NO_TRACE)]


def _fatal_error(run: Run, attempt: Attempt, rank: int) -> Cause | None:
    """What faulthandler wrote in that attempt's part of a rank's log, with one thread's stack."""
    name = f"logs/rank{rank}.log"
    later = [one for one in history_of(run).attempts if one.attempt > attempt.attempt]
    later_parts = sum(rank < one.world_size for one in later)
    parts = _ATTEMPT_BEGINS.split(_end_of(run.directory, name))
    part = parts[-1 - later_parts] if later_parts < len(parts) else ""
    _, words, text = part.rpartition("\nFatal Python error: ")
    if not words:
        return None
    error, *blocks = text.split("\n\n")
    # With no current thread, the signal came from native code. The main thread is listed last.
    stacks = [block for block in blocks if block.startswith("Current thread")]
    stacks = stacks or [block for block in blocks if block.startswith(("Thread", "Stack"))]
    error = error.partition("\n")[0]
    return Cause(error, "\n".join([f"{words.lstrip()}{error} (in {name})", *stacks[-1:]]).rstrip())


def _end_of(directory: Path, name: str) -> str:
    try:
        path = codec.inside(directory, name)
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            return "\n".join(file.read().decode(errors="replace").splitlines())
    except (OSError, ValueError):
        return ""
