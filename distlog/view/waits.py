"""How long each straggler that the writer blamed went on, and how long the others waited."""

import itertools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from distlog.run.keys import STEP_TIME
from distlog.run.manifest import Attempt
from distlog.run.reading.history import History
from distlog.run.reading.ranks import RankRow
from distlog.run.reading.time_spent import LONGEST
from distlog.run.records import Alert
from distlog.run.stragglers import WINDOWS, slow_ranks

_Excess: TypeAlias = dict[tuple[str, float], float]  # seconds for each step, by timer and slow rank
# So that following a run judges only its new lines.
_judged: weakref.WeakKeyDictionary[RankRow, _Excess] = weakref.WeakKeyDictionary()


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


def episodes(history: History, blamed: Iterable[tuple[Alert, Attempt]]) -> list[Episode]:
    """Of these `straggler` alerts. A run with none does not have its ranks.jsonl read."""
    found: list[Episode] = []
    by_attempt: dict[int, dict[int, _Excess]] = {}
    for alert, attempt in blamed:
        if attempt.attempt not in by_attempt:
            by_attempt[attempt.attempt] = _from_ranks(history, attempt)
        windows = by_attempt[attempt.attempt] or _from_rows(history, alert, attempt)
        episode = _episode(alert, attempt, history.start(attempt), windows)
        if same := next((one for one in found if one.is_continued_by(episode)), None):
            same.join(episode)
        else:
            found.append(episode)
    return found


def _episode(alert: Alert, attempt: Attempt, start: int, windows: dict[int, _Excess]) -> Episode:
    """From the alert's first slow window until its ranks have been calm for some windows."""
    key = alert.key or STEP_TIME
    since = alert.step if alert.since is None else alert.since
    episode = Episode(attempt, key, set(alert.ranks), since, alert.step, {})
    calm = 0
    for before, step in itertools.pairwise([start, *sorted(windows)]):
        if step < since:
            continue
        excess = max(windows[step].get((key, rank), 0) for rank in alert.ranks)
        calm = 0 if excess or step <= alert.step else calm + 1
        if calm == WINDOWS:
            break
        if 0 < excess < math.inf:
            episode.seconds[step] = excess * (step - before)
            episode.last_step = max(episode.last_step, step)
    return episode


def _from_ranks(history: History, attempt: Attempt) -> dict[int, _Excess]:
    """What the writer's rule says of each window, by its last step."""
    stages = attempt.stages()
    own = (row for row in history.rank_file.rows() if row.attempt == attempt.attempt)
    windows = {row.step: row for row in own if STEP_TIME in row.keys}
    for row in windows.values():
        if row not in _judged:
            times = {key: _seconds(row, key) for key in row.keys if key.startswith("time/")}
            slow = slow_ranks(times, stages)
            _judged[row] = {(one.key, rank): s for one in slow for rank, s in one.excess.items()}
    return {step: _judged[row] for step, row in windows.items()}


def _seconds(row: RankRow, key: str) -> dict[int, float]:
    return {rank: value for rank, value in row.by_rank(key).items() if 0 <= value < LONGEST}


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
