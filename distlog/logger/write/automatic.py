"""From what each rank reports of itself to a row's automatic keys, and its values by rank."""

import math
import operator
from collections.abc import Mapping

from distlog.logger.send.partial import Report, Watched
from distlog.logger.write.by_rank import ByRank, by_key
from distlog.logger.write.copies import Copies
from distlog.run.keys import PEAK_MEMORY, PEAK_MEMORY_RANK, STEP_TIME

_LOW_IS_BAD = {"system/gpu_mhz", "system/gpu_percent"}
_ONLY_BY_RANK = {"system/gpu_throttled"}


class Automatic:
    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self.by_rank: dict[str, ByRank[float]] = {}
        self.timings: list[str] = []  # the keys of `by_rank` that are times, in the step's order
        self.waited = 0.0  # the most seconds per step that a rank waited for another's phase
        self.watched: dict[str, ByRank[Watched]] = {}

    def add_mean(self, key: str, by_rank: ByRank[float], *, low_is_bad: bool = False) -> None:
        """The mean over ranks, and the worst rank."""
        ranks, values = self.by_rank[key] = by_rank
        worst = _highest(ranks, [-value for value in values] if low_is_bad else values)
        end = "min" if low_is_bad else "max"
        self.values[key] = math.fsum(values) / len(ranks)
        self.values[f"{key}_{end}"] = values[worst]
        self.values[f"{key}_{end}_rank"] = ranks[worst]


def summarise(reports: list[Report], phase: str, copies: Copies, *, is_whole: bool) -> Automatic:
    found, ranks = Automatic(), [report.rank for report in reports]
    if not reports:
        return found
    if phase:
        _add_phase_times(found, ranks, reports, phase)
    else:
        _add_step_times(found, ranks, reports, copies, is_whole)
    for key, watched in by_key(ranks, [report.watched for report in reports]).items():
        _add_watched(found, key, watched)
    for key, levels in by_key(ranks, [report.memory for report in reports]).items():
        found.by_rank[key], top = levels, _highest(*levels)
        found.values[key] = levels.values[top] if key.endswith("_mib") else int(levels.values[top])
        if key == PEAK_MEMORY:
            found.values[PEAK_MEMORY_RANK] = levels.ranks[top]
    for key, levels in by_key(ranks, [report.system for report in reports]).items():
        if key in _ONLY_BY_RANK:
            found.by_rank[key] = levels
        else:
            found.add_mean(key, levels, low_is_bad=key in _LOW_IS_BAD)
    return found


def _add_phase_times(found: Automatic, ranks: list[int], reports: list[Report], phase: str) -> None:
    for name, timers in by_key(ranks, [report.timers for report in reports]).items():
        calls = {report.rank: report.calls.get(name) or 1 for report in reports}
        found.add_mean(f"{phase}/time/{name}", _divided(timers, calls))
    if seconds := {report.rank: report.seconds for report in reports if report.seconds}:
        found.add_mean(f"{phase}/time/total", ByRank([*seconds], [*seconds.values()]))


def _add_step_times(
    found: Automatic, ranks: list[int], reports: list[Report], copies: Copies, is_whole: bool
) -> None:
    steps = {report.rank: report.timed_steps or 1 for report in reports}
    for name, timers in by_key(ranks, [report.timers for report in reports]).items():
        found.add_mean(f"time/{name}", _divided(timers, steps))
        found.timings.append(f"time/{name}")
    timed = [report for report in reports if report.timed_steps and report.seconds > 0]
    if not timed:
        return
    seconds = {report.rank: report.seconds for report in timed}
    for rank, wait in _waits(timed).items():
        seconds[rank] -= wait
        found.waited = max(found.waited, wait / steps[rank])
    found.add_mean(STEP_TIME, _divided(ByRank([*seconds], [*seconds.values()]), steps))
    found.timings.append(STEP_TIME)
    # A rank's times can arrive after its values, and a rate without them would be too low.
    if is_whole and seconds.keys() >= {report.rank for report in reports if report.steps}:
        _add_rates(found, timed, seconds, copies)


def _add_rates(
    found: Automatic, timed: list[Report], seconds: dict[int, float], copies: Copies
) -> None:
    given = by_key([*seconds], [report.amounts for report in timed])
    rates = {unit: copies.total(_divided(amounts, seconds)) for unit, amounts in given.items()}
    for unit in ("samples", "tokens"):
        if unit in rates:
            found.values[f"rate/{unit}"] = rates[unit]
    if "flops" in rates:
        # Copies give the whole model's FLOPs, and any one of them may, so all their devices count.
        peaks = [one.peak_flops or 0 for one in timed if copies.exist or "flops" in one.amounts]
        if all(peaks):
            found.values["rate/mfu"] = rates["flops"] / sum(peaks)


def _add_watched(found: Automatic, key: str, by_rank: ByRank[Watched]) -> None:
    ranks, each = found.watched[key] = by_rank
    highest = [one.highest for one in each]
    top = _highest(ranks, highest)
    found.by_rank[key] = ByRank(ranks, [one.total / one.weight for one in each])
    found.by_rank[f"{key}_max"] = ByRank(ranks, highest)
    found.values[f"{key}_max"] = highest[top]
    found.values[f"{key}_max_rank"] = ranks[top]
    found.values[f"{key}_max_step"] = each[top].highest_step


def _divided(by_rank: ByRank[float], divisors: Mapping[int, float]) -> ByRank[float]:
    ranks, values = by_rank
    return ByRank(ranks, list(map(operator.truediv, values, map(divisors.__getitem__, ranks))))


def _highest(ranks: list[int], values: list[float]) -> int:
    """The place of the highest value, or of a NaN. Of equals, the lowest rank's."""
    if (total := sum(values)) != total and (broken := [i for i, v in enumerate(values) if v != v]):
        return min(broken, key=ranks.__getitem__)
    top = max(values)
    if values.count(top) == 1:
        return values.index(top)
    return min((i for i, value in enumerate(values) if value == top), key=ranks.__getitem__)


def _waits(timed: list[Report]) -> dict[int, float]:
    """The seconds that ranks stood still for another's phase.

    While rank 0 alone evaluates, the others wait in their next collective, inside their step
    time. A rank has waited if its steps took longer than rank 0's by about the phase's length.
    """
    if not any(report.paused for report in timed):
        return {}
    longest = max(timed, key=lambda report: report.paused)
    waits = {}
    for report in timed:
        outside, longer = longest.paused - report.paused, report.seconds - longest.seconds
        if report.timed_steps == longest.timed_steps and longer > outside / 2 > 0:
            waits[report.rank] = min(longer, outside)
    return waits
