"""From each rank's seconds, counts and memory to a row's automatic keys."""

from collections.abc import Callable
from typing import NamedTuple

from distlog.logger.window import PAUSED, PEAK, RATE, SHARE, STEP_TIME, TIME
from distlog.stats.stat import add_up


class Measure(NamedTuple):
    """One key on each rank that sent it: seconds over steps, or an amount over seconds."""

    op: str
    ranks: list[int]
    totals: list[float]
    weights: list[float]


class Automatic(NamedTuple):
    values: dict[str, float]
    timings: dict[str, dict[int, float]]  # seconds by rank, in the order of the step
    waited: float  # the most seconds per step that a rank waited for another's phase


def summarise(
    measures: dict[str, Measure], *, with_rates: bool, pause: Callable[[], None]
) -> Automatic:
    values: dict[str, float] = {}
    timings = {}
    waits, waited = _waits(measures.get(STEP_TIME), measures.get(PAUSED))
    for key, (op, ranks, totals, weights) in measures.items():
        pause()
        if op == PAUSED or (op in (RATE, SHARE) and not with_rates):
            continue
        if waits and key == STEP_TIME:
            totals = [t - waits.get(r, 0) for r, t in zip(ranks, totals, strict=True)]
        elif waits and op in (RATE, SHARE):
            weights = [w - waits.get(r, 0) for r, w in zip(ranks, weights, strict=True)]
        per_rank = [total / weight for total, weight in zip(totals, weights, strict=True)]
        values |= _keys(key, op, ranks, per_rank)
        if op == TIME:
            timings[key] = dict(zip(ranks, per_rank, strict=True))
    return Automatic(values, timings, waited)


def _waits(step: Measure | None, paused: Measure | None) -> tuple[dict[int, float], float]:
    """The seconds that ranks stood still for another's phase, and the most of that per step.

    While rank 0 alone evaluates, the others wait in their next collective, inside their step
    time. A rank has waited if its steps took longer than rank 0's by about the phase's length.
    """
    if step is None or paused is None:
        return {}, 0
    in_phases = dict(zip(paused.ranks, paused.totals, strict=True))
    longest = max(in_phases, key=in_phases.__getitem__)
    place = step.ranks.index(longest)
    usual, steps = step.totals[place], step.weights[place]
    waits = {}
    for rank, seconds, own_steps in zip(step.ranks, step.totals, step.weights, strict=True):
        outside = in_phases[longest] - in_phases.get(rank, 0)
        if own_steps == steps and seconds - usual > outside / 2 > 0:
            waits[rank] = min(seconds - usual, outside)
    return waits, max(waits.values(), default=0) / steps


def _keys(key: str, op: str, ranks: list[int], per_rank: list[float]) -> dict[str, float]:
    if op == RATE:
        return {key: add_up(per_rank)}
    mean = add_up(per_rank) / len(per_rank)
    if op == SHARE:
        return {key: mean}
    top = max(per_rank)
    top_rank = min(rank for rank, value in zip(ranks, per_rank, strict=True) if value == top)
    if op == PEAK:
        return {key: top, "memory/peak_rank": top_rank}
    return {key: mean, f"{key}_max": top, f"{key}_max_rank": top_rank}
