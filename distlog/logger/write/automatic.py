"""From what was measured on each rank to a row's automatic keys, and its values by rank."""

from typing import NamedTuple

from distlog.logger.send.partial import STEP_TIME, Measure, Rule
from distlog.primitives.stats.kinds.scalars import add_up


class ByRank(NamedTuple):
    ranks: list[int]
    values: list[float]


class Automatic(NamedTuple):
    values: dict[str, float]
    by_rank: dict[str, ByRank]
    timings: list[str]  # the keys of `by_rank` that are times, in the order of the step
    waited: float  # the most seconds per step that a rank waited for another's phase


def summarise(measures: dict[tuple[Rule, str], Measure], *, is_complete: bool) -> Automatic:
    step_times = measures.get((Rule.TIME, STEP_TIME))
    waits, waited = _waits(step_times, measures.get((Rule.PAUSED, "")))
    found = Automatic({}, {}, [], waited)
    # A rank's times can arrive after its values, and a rate without them would be too low.
    has_rates = is_complete and not any((measures.get((Rule.STEPS, "untimed")) or ((), ()))[1])
    for (rule, key), measure in measures.items():
        ranks, first, second = measure
        if rule in (Rule.RATE, Rule.SHARE) and has_rates:
            rates = Measure(ranks, first, _less(waits, ranks, second)).ratios()
            found.values[key] = add_up(rates) / (len(ranks) if rule is Rule.SHARE else 1)
        elif rule in (Rule.TIME, Rule.TOTAL_TIME, Rule.HIGH, Rule.LOW):
            first = _less(waits, ranks, first) if key == STEP_TIME else first
            own = found.by_rank[key] = ByRank(ranks, Measure(ranks, first, second).ratios())
            end, place = ("min", _lowest(own)) if rule is Rule.LOW else ("max", _highest(own))
            found.values[key] = add_up(own.values) / len(ranks)
            found.values[f"{key}_{end}"] = own.values[place]
            found.values[f"{key}_{end}_rank"] = ranks[place]
            found.timings.extend([key] * (rule is Rule.TIME))
        elif rule is Rule.OWN:
            found.by_rank[key] = ByRank(ranks, measure.ratios())
        elif rule is Rule.PEAK:
            place = _highest(found.by_rank.setdefault(key, ByRank(ranks, first)))
            found.values[key] = first[place] if key.endswith("_mib") else int(first[place])
            if key == "memory/peak_mib":
                found.values["memory/peak_rank"] = ranks[place]
        elif rule is Rule.HIGHEST:
            place = _highest(found.by_rank.setdefault(f"{key}_max", ByRank(ranks, first)))
            found.values[f"{key}_max"] = first[place]
            found.values[f"{key}_max_rank"] = ranks[place]
            found.values[f"{key}_max_step"] = int(second[place])
    return found


def _highest(own: ByRank) -> int:
    """The place of the highest value, or of a NaN. Of equals, the lowest rank's."""
    ranks, values = own
    if (total := sum(values)) != total and (broken := [i for i, v in enumerate(values) if v != v]):
        return min(broken, key=ranks.__getitem__)
    top = max(values)
    if values.count(top) == 1:
        return values.index(top)
    return min((i for i, value in enumerate(values) if value == top), key=ranks.__getitem__)


def _lowest(own: ByRank) -> int:
    return _highest(ByRank(own.ranks, [-value for value in own.values]))


def _less(waits: dict[int, float], ranks: list[int], seconds: list[float]) -> list[float]:
    return [s - waits.get(r, 0) for r, s in zip(ranks, seconds, strict=True)] if waits else seconds


def _waits(step: Measure | None, paused: Measure | None) -> tuple[dict[int, float], float]:
    """The seconds that ranks stood still for another's phase, and the most of that per step.

    While rank 0 alone evaluates, the others wait in their next collective, inside their step
    time. A rank has waited if its steps took longer than rank 0's by about the phase's length.
    """
    if step is None or paused is None:
        return {}, 0
    in_phases = dict(zip(paused.ranks, paused.first, strict=True))
    longest = max(in_phases, key=in_phases.__getitem__)
    place = step.ranks.index(longest)
    usual, steps = step.first[place], step.second[place]
    waits = {}
    for rank, seconds, own_steps in zip(*step, strict=True):
        outside = in_phases[longest] - in_phases.get(rank, 0)
        if own_steps == steps and seconds - usual > outside / 2 > 0:
            waits[rank] = min(seconds - usual, outside)
    return waits, max(waits.values(), default=0) / steps
