"""Noticing a rank that holds the others up."""

import numpy as np

from distlog.job.ranks import name_ranks
from distlog.logger.automatic import Automatic
from distlog.logger.window import STEP_TIME
from distlog.sinks.formatting import seconds

WINDOWS = 3
TIMES_MEDIAN = 1.5
SHARE_OF_STEP = 0.1
LEAST_EXCESS = 0.002  # seconds; less is the scheduler's noise


class StragglerWatch:
    def __init__(self) -> None:
        self._streaks: dict[tuple[str, int], int] = {}
        self._blamed: dict[tuple[str, int], int] = {}  # windows of good behaviour since

    def see(self, row: Automatic) -> list[tuple[list[int], str]]:
        """The ranks and a message when, with this training row, ranks have become stragglers."""
        timings = row.timings
        step_times = timings.get(STEP_TIME)
        if not step_times:
            return []
        enough = max(SHARE_OF_STEP * sum(step_times.values()) / len(step_times), LEAST_EXCESS)
        enough += row.waited  # which is inside one of the waiting ranks' timers
        # DDP makes step times equal, and a slow rank makes the others wait in their later timers.
        # So only the earliest part of the step in which ranks differ is evidence.
        parts = ((k, _slow(by_rank, enough)) for k, by_rank in timings.items() if k != STEP_TIME)
        key, slow = next(((key, slow) for key, slow in parts if slow), ("", {}))
        self._streaks = {(key, rank): self._streaks.get((key, rank), 0) + 1 for rank in slow}
        self._blamed = {
            who: 0 if who in self._streaks else calm + 1
            for who, calm in self._blamed.items()
            if who in self._streaks or calm + 1 < WINDOWS
        }
        new = sorted(
            r for r in slow if self._streaks[key, r] >= WINDOWS and (key, r) not in self._blamed
        )
        if not new:
            return []
        self._blamed |= {(key, rank): 0 for rank in new}
        worst = max(new, key=timings[key].__getitem__)
        message = (
            f"{key} has been high on {name_ranks(new)} for {WINDOWS} windows: "
            f"{seconds(timings[key][worst])} per step, against a median of "
            f"{seconds(slow[worst])} on the other ranks"
        )
        return [(new, message)]


def _slow(by_rank: dict[int, float], enough: float) -> dict[int, float]:
    """The slow ranks, each with the median of the others."""
    if len(by_rank) < 2 or max(by_rank.values()) - min(by_rank.values()) <= enough:
        return {}
    times = np.fromiter(by_rank.values(), float)
    order = np.argsort(times)
    ordered, place, others = times[order], np.arange(len(times)), len(times) - 1
    # Leaving one rank out shifts the middle by one for the ranks at or below it.
    low, high = (ordered[middle + (place <= middle)] for middle in ((others - 1) // 2, others // 2))
    medians = (low + high) / 2
    ranks = list(by_rank)
    slow = np.flatnonzero((ordered > TIMES_MEDIAN * medians) & (ordered - medians > enough))
    return {ranks[order[i]]: float(medians[i]) for i in slow}
