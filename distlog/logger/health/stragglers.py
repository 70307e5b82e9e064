"""Noticing a rank that holds the others up."""

import statistics
from collections.abc import Iterator

import numpy as np

from distlog.job.ranks import name_ranks
from distlog.logger.write.automatic import ByRank
from distlog.logger.write.rows import DraftRow, Finding
from distlog.run.keys import STEP_TIME
from distlog.sinks.formatting import seconds

WINDOWS = 3
TIMES_MEDIAN = 1.5
SHARE_OF_STEP = 0.1
LEAST_EXCESS = 0.002  # seconds; less is the scheduler's noise


class StragglerWatch:
    def __init__(self) -> None:
        self._streaks: dict[tuple[str, int], int] = {}
        self._blamed: dict[tuple[str, int], int] = {}  # windows of good behaviour since

    def __call__(self, draft: DraftRow) -> Iterator[Finding]:
        """A finding when, with this training row, ranks have become stragglers."""
        row = draft.automatic
        if not draft.is_first or STEP_TIME not in row.timings:
            return
        enough = max(SHARE_OF_STEP * row.values[STEP_TIME], LEAST_EXCESS)
        enough += row.waited  # which is inside one of the waiting ranks' timers
        # DDP makes step times equal, and a slow rank makes the others wait in their later timers.
        # So only the earliest part of the step in which ranks differ is evidence.
        parts = ((k, _slow(row.by_rank[k], enough)) for k in row.timings if k != STEP_TIME)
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
            return
        self._blamed |= {(key, rank): 0 for rank in new}
        times = dict(zip(*row.by_rank[key], strict=True))
        worst = max(new, key=times.__getitem__)
        message = (
            f"{key} has been high on {name_ranks(new)} for {WINDOWS} windows: "
            f"{seconds(times[worst])} per step, against a median of "
            f"{seconds(slow[worst])} on the other ranks"
        )
        yield Finding("straggler", message + _card(row.by_rank, worst), new)


def _card(by_rank: dict[str, ByRank], rank: int) -> str:
    """What `system=True` knows of this rank's card."""
    clocks, throttled = (
        dict(zip(*by_rank.get(f"system/gpu_{name}", ((), ())), strict=True))
        for name in ("mhz", "throttled")
    )
    said = []
    if rank in clocks:
        said.append(f"ran at {clocks.pop(rank):,.0f} MHz")
        if clocks:
            said[0] += f" (the others' median is {statistics.median(clocks.values()):,.0f})"
    if throttled.get(rank):
        said.append(f"was throttled {throttled[rank]:.0%} of the time")
    return f". Rank {rank}'s card {' and '.join(said)}" if said else ""


def _slow(by_rank: ByRank, enough: float) -> dict[int, float]:
    """The slow ranks, each with the median of the others."""
    ranks, values = by_rank
    if len(ranks) < 2 or max(values) - min(values) <= enough:
        return {}
    times = np.array(values)
    order = np.argsort(times)
    ordered, place, others = times[order], np.arange(len(times)), len(times) - 1
    # Leaving one rank out shifts the middle by one for the ranks at or below it.
    low, high = (ordered[middle + (place <= middle)] for middle in ((others - 1) // 2, others // 2))
    medians = (low + high) / 2
    slow = np.flatnonzero((ordered > TIMES_MEDIAN * medians) & (ordered - medians > enough))
    return {ranks[order[i]]: float(medians[i]) for i in slow}
