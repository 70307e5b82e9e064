"""How far a run got, how it ended, and why."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distlog.run import codec
from distlog.run.manifest import Attempt
from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of
from distlog.run.records import Alert

_LOG_BYTES, _MOST_LOGS = 2**22, 64
_NO_TRACE = "It left no stack, as after SIGKILL (out of memory?), os._exit or the loss of its host."
_ATTEMPT_BEGINS = re.compile(r" DEBUG step \d+: rank \d+ of \d+ on .*, process \d+$", re.M)


class Cause(NamedTuple):
    """One line, then any stack. `alert` is the one that it repeats."""

    line: str
    detail: str = ""
    alert: Alert | None = None


class Outcome(NamedTuple):
    """`attempt` is the last, leaving out any that finished without training, as evaluations do."""

    attempt: Attempt
    status: str
    step: int
    seconds_left: float | None
    causes: list[Cause]

    def progress(self) -> str:
        total = self.attempt.total_steps
        share = f" of {total:,} ({min(100 * self.step // total, 100)}%)" if total else ""
        return f"step {self.step:,}{share}"


def outcome(run: Run) -> Outcome:
    history = history_of(run)
    telling = [
        one for one in history.attempts if one in history.trained or one.status != "finished"
    ]
    attempt = (telling or history.attempts)[-1]
    status = attempt.status
    if status != run.status:
        status += "; a later attempt finished without training"
    heads = history.heads
    training = history.visible & (heads.phases == 0)
    own = np.flatnonzero(training & history.lines_of(attempt))
    steps = heads.steps[own] if len(own) else heads.steps[training]
    step = int(steps.max()) if len(steps) else attempt.start_step
    left = None
    if status == "running" and attempt.total_steps and len(own) and step > steps.min():
        pace = np.ptp(heads.times[own]) / np.ptp(steps)
        left = max(attempt.total_steps - step, 0) * float(pace)
    return Outcome(attempt, status, step, left, causes(run, attempt))


def causes(run: Run, attempt: Attempt) -> list[Cause]:
    """What ended an attempt, first things first. Other ranks' echoes of it are left out."""
    history = history_of(run)
    alerts = history.alerts_of(attempt)
    kinds = ("lost", "crash", "signal")
    first = next((alert for kind in kinds for alert in alerts if alert.kind == kind), None)
    found = (
        []
        if first is None
        else [_lost(run, attempt, first) if first.kind == "lost" else _repeat(first)]
    )
    if attempt.status == "killed":
        found.append(_writer_death(run, attempt))
    if stall := _last_stall(history, attempt) if found or attempt.status == "running" else None:
        found.append(_repeat(stall))
    return found


def _repeat(alert: Alert) -> Cause:
    line, _, detail = alert.message.rstrip().partition("\n")
    return Cause(line, detail, alert)


def _lost(run: Run, attempt: Attempt, alert: Alert) -> Cause:
    """The alert's first sentence says who. The rest says where to look, which a stack replaces."""
    line, _, advice = alert.message.partition(". ")
    stacks = (_fatal_error(run, attempt, rank) for rank in alert.ranks[:_MOST_LOGS])
    if fatal := next(filter(None, stacks), None):
        return Cause(f"{line}: {fatal.line}", fatal.detail, alert)
    return Cause(line, advice, alert)


def _last_stall(history: History, attempt: Attempt) -> Alert | None:
    """A stall that training never got past. An ending still writes the window that was open."""
    stalls = [alert for alert in history.alerts_of(attempt) if alert.kind == "stall"]
    if not stalls:
        return None
    since = history.lines_of(attempt) & (history.heads.times > stalls[-1].time)
    got_past = (
        since if attempt.status == "running" else history.heads.steps[since] > stalls[-1].step
    )
    return None if got_past.any() else stalls[-1]


def _writer_death(run: Run, attempt: Attempt) -> Cause:
    writer = attempt.writer
    who = f", rank {writer.rank} on {writer.host} (process {writer.pid})," if writer else ""
    line = f"the writer{who} died without closing, after step {history_of(run).reached(attempt):,}"
    if writer and (fatal := _fatal_error(run, attempt, writer.rank)):
        return Cause(f"{line}: {fatal.line}", fatal.detail)
    return Cause(line, _NO_TRACE)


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
