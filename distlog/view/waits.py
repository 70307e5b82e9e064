"""How long each straggler that the writer blamed went on, and how long the others waited."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from distlog.job.naming import PIPELINE_DIMS
from distlog.run.keys import STEP_TIME
from distlog.run.manifest import Attempt
from distlog.run.reading.files import Lines, parse_rank_row
from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of
from distlog.run.records import Alert
from distlog.run.stragglers import WINDOWS, slow_ranks

_LONGEST = 1e12  # seconds; a damaged line may hold anything
_Excess: TypeAlias = dict[tuple[str, float], float]  # seconds for each step, by timer and slow rank


class _Wait(NamedTuple):
    """One window."""

    first_step: int
    last_step: int
    excess: _Excess


@dataclass
class Episode:
    attempt: Attempt
    key: str
    ranks: set[int]
    first_step: int
    last_step: int
    seconds: dict[int, float]  # waited, by the last step of each window

    def is_continued_by(self, later: "Episode") -> bool:
        """The ranks of one slow host are not always blamed in the same window."""
        hosts = set(self.attempt.hosts_of(self.ranks))
        return (
            (self.attempt, self.key) == (later.attempt, later.key)
            and hosts == set(later.attempt.hosts_of(later.ranks))
            and later.first_step <= self.last_step
            and sum(step < later.first_step for step in self.seconds) <= WINDOWS
        )

    def join(self, later: "Episode") -> None:
        self.ranks |= later.ranks
        self.last_step = max(self.last_step, later.last_step)
        for step, seconds in later.seconds.items():
            self.seconds[step] = max(self.seconds.get(step, 0), seconds)


def episodes(run: Run, blamed: Sequence[tuple[Alert, Attempt]]) -> list[Episode]:
    """Of these `straggler` alerts. A run with none does not have its ranks.jsonl read."""
    history = history_of(run)
    verdicts = _verdicts(run) if blamed else {}
    found: list[Episode] = []
    for alert, attempt in blamed:
        by_step = verdicts.get(attempt.attempt) or _from_rows(history, alert, attempt)
        steps = sorted(by_step)
        starts = [history.start(attempt), *steps]
        waits = [_Wait(at + 1, end, by_step[end]) for at, end in zip(starts, steps, strict=False)]
        episode = _episode(alert, attempt, waits)
        if same := next((one for one in found if one.is_continued_by(episode)), None):
            same.join(episode)
        else:
            found.append(episode)
    return found


def stage(attempt: Attempt, rank: int) -> tuple[int, ...]:
    """Equal for the ranks of one pipeline stage."""
    place = attempt.coordinates(rank)
    return tuple(at for dim, at in place.items() if dim.lower() in PIPELINE_DIMS)


def _episode(alert: Alert, attempt: Attempt, waits: Sequence[_Wait]) -> Episode:
    """From the alert's first slow window until its ranks have been calm for some windows."""
    key = alert.key or STEP_TIME
    since = alert.step if alert.since is None else alert.since
    episode = Episode(attempt, key, set(alert.ranks), since, alert.step, {})
    calm = 0
    for wait in waits:
        if wait.last_step < since:
            continue
        excess = max(wait.excess.get((key, rank), 0) for rank in alert.ranks)
        calm = 0 if excess or wait.last_step <= alert.step else calm + 1
        if calm == WINDOWS:
            break
        if 0 < excess < math.inf:
            episode.seconds[wait.last_step] = excess * (wait.last_step - wait.first_step + 1)
            episode.last_step = max(episode.last_step, wait.last_step)
    return episode


# For each run that is being followed: how far its ranks.jsonl has been read, and what that gave.
_read: weakref.WeakKeyDictionary[Run, tuple[Lines, dict[int, dict[int, _Excess]]]]
_read = weakref.WeakKeyDictionary()


def _verdicts(run: Run) -> dict[int, dict[int, _Excess]]:
    """What the writer's rule says of each window, by attempt and last step."""
    if run not in _read or _read[run][0].has_shrunk():
        _read[run] = Lines(run.directory, "ranks.jsonl"), {}
    lines, verdicts = _read[run]
    stages = {
        attempt.attempt: {r: stage(attempt, r) for r in range(len(attempt.mesh.coordinates))}
        for attempt in history_of(run).attempts
        if attempt.mesh
    }
    for row in lines.read(lambda fields: parse_rank_row(fields, _is_time)):
        if STEP_TIME in row.values:
            times = {
                key: {
                    r: v
                    for r, v in zip(row.ranks, values, strict=True)
                    if v is not None and 0 <= v < _LONGEST
                }
                for key, values in row.values.items()
            }
            slow = slow_ranks(times, stages.get(row.attempt))
            excess: _Excess = {(one.key, r): s for one in slow for r, s in one.excess.items()}
            verdicts.setdefault(row.attempt, {})[row.step] = excess
    return verdicts


def _is_time(key: str) -> bool:
    return key.startswith("time/")


def _from_rows(history: History, alert: Alert, attempt: Attempt) -> dict[int, _Excess]:
    """Version 0.1 kept no values by rank, but a row's mean and highest give the others' mean."""
    key = alert.key or STEP_TIME
    lines = history.lines_of(attempt)
    mean = history.series_in(key, lines)
    ranks = history.heads.ranks[mean.lines]
    above = history.series_in(f"{key}_max", lines).at(mean.steps) - mean.floats()
    excess = np.nan_to_num(above * ranks / np.maximum(ranks - len(alert.ranks), 1)).tolist()
    slowest = history.series_in(f"{key}_max_rank", lines).at(mean.steps).tolist()
    windows = zip(mean.steps.tolist(), slowest, excess, strict=True)
    return {step: {(key, rank): seconds} for step, rank, seconds in windows}
