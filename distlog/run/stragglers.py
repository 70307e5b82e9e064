"""The rule for stragglers: the writer applies it live, and `show` and the report measure by it.

Collectives make step times equal, and the ranks that wait for a slow one look slow in their later
timers. So only the earliest part of the step that leaves some ranks behind is evidence.

>>> timers = {"time/data": {0: 0.0, 1: 0.5}, "time/backward": {0: 0.7, 1: 0.2}}
>>> slow_ranks({"time/step": {0: 1.0, 1: 1.0}, **timers})
[Slow(key='time/data', excess={1: 0.5}, usual=0.0)]
"""

import re
import statistics
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeAlias

from distlog.run.keys import STEP_TIME

WINDOWS = 3  # in a row, to begin an episode or to end one
_TIMES_USUAL = 1.5
_SHARE_OF_STEP = 0.1
_LEAST_EXCESS = 0.002  # seconds; less is the scheduler's noise
# Timers that tend to hold a collective, so that a long time in them may be a wait.
_MAY_WAIT = re.compile("backward|bwd|reduce|gather|sync|comm|barrier", re.IGNORECASE)

Times: TypeAlias = Mapping[int, float]  # seconds for each step, by rank


class Slow(NamedTuple):
    """Ranks that held the others up in one window."""

    key: str  # the timer, or STEP_TIME if they were slow outside the timers
    excess: dict[int, float]  # by rank, the seconds for each step beyond `usual`
    usual: float  # the other ranks' median


class Blame(NamedTuple):
    """The beginning of an episode. `slow` is its latest window, with the new culprits alone."""

    slow: Slow
    since: int


def slow_ranks(
    times: Mapping[str, Times], stages: Mapping[int, Hashable] | None = None, waited: float = 0
) -> list[Slow]:
    """At most one finding for each pipeline stage, since stages do different work.

    `times` has STEP_TIME, and the timers in the order of the step. `waited` is the time for each
    step that ranks stood still for another's phase.
    """
    if len(times) < 2 or not times.get(STEP_TIME):
        return []
    step = statistics.fmean(times[STEP_TIME].values())
    enough = max(_SHARE_OF_STEP * step, _LEAST_EXCESS) + waited
    timers = [own for key, own in times.items() if key != STEP_TIME]
    if not any(own and max(own.values()) - min(own.values()) > enough for own in timers):
        return []
    by_stage: dict[Hashable, dict[str, dict[int, float]]] = {}
    for key, own in times.items():
        for rank, seconds in own.items():
            stage = by_stage.setdefault(stages.get(rank) if stages else None, {})
            stage.setdefault(key, {})[rank] = seconds
    return [slow for stage in by_stage.values() if (slow := _slow_in_stage(stage, enough))]


def _slow_in_stage(times: dict[str, dict[int, float]], enough: float) -> Slow | None:
    steps = times.pop(STEP_TIME, {})
    elapsed: dict[int, float] = {}  # in the timers so far
    for key, own in times.items():
        for rank, seconds in own.items():
            elapsed[rank] = elapsed.get(rank, 0) + seconds
        if _MAY_WAIT.search(key) and (awaited := _awaited(own, elapsed, steps, enough)):
            return awaited
        usual = statistics.median_low(own.values())  # the low one, so that half can be slow
        usual_elapsed = statistics.median_low(elapsed[rank] for rank in own)
        slow = {
            rank
            for rank, seconds in own.items()
            if _is_longer(seconds, usual, enough) and elapsed[rank] - usual_elapsed > enough
        }
        if slow:
            return _finding(key, own, slow)
    return None


def _awaited(own: Times, elapsed: Times, steps: Times, enough: float) -> Slow | None:
    """The ranks that half or more wait for in this timer, having lost their time in no timer."""
    untimed = {rank: steps[rank] - elapsed[rank] for rank in own if rank in steps}
    if not untimed:
        return None
    usual_wait = statistics.median_high(own.values())
    usual = statistics.median_low(untimed.values())
    slow = {
        rank
        for rank, seconds in untimed.items()
        if _is_longer(usual_wait, own[rank], enough) and seconds - usual > enough
    }
    return _finding(STEP_TIME, untimed, slow) if slow else None


def _is_longer(seconds: float, other: float, enough: float) -> bool:
    return seconds > _TIMES_USUAL * other and seconds - other > enough


def _finding(key: str, own: Times, slow: set[int]) -> Slow:
    usual = statistics.median(seconds for rank, seconds in own.items() if rank not in slow)
    return Slow(key, {rank: own[rank] - usual for rank in sorted(slow)}, usual)


class Episodes:
    """Blames a rank once it has been slow for WINDOWS windows in a row, and then only once."""

    def __init__(self) -> None:
        # By timer and rank: the first steps of its latest slow windows in a row.
        self._streaks: dict[tuple[str, int], list[int]] = {}
        # By timer and rank, for those that were blamed: the calm windows in a row since.
        self._calm: dict[tuple[str, int], int] = {}

    def see(self, found: list[Slow], first_step: int) -> list[Blame]:
        """`found` is what `slow_ranks` said of the window that began with `first_step`."""
        now = [(slow.key, rank) for slow in found for rank in slow.excess]
        self._streaks = {who: [*self._streaks.get(who, ()), first_step][-WINDOWS:] for who in now}
        calm = {who: 0 if who in self._streaks else count + 1 for who, count in self._calm.items()}
        self._calm = {who: count for who, count in calm.items() if count < WINDOWS}
        blames = []
        for slow in found:
            new = {
                rank: excess
                for rank, excess in slow.excess.items()
                if len(self._streaks[slow.key, rank]) == WINDOWS
                and (slow.key, rank) not in self._calm
            }
            if new:
                self._calm |= {(slow.key, rank): 0 for rank in new}
                since = self._streaks[slow.key, min(new)][0]
                blames.append(Blame(slow._replace(excess=new), since))
        return blames
