"""From one rank's steps to its partial result. Plain data; nothing here calls a device."""

import itertools
import math
from collections.abc import Sequence

import msgspec

from distlog.logger.record.clock import DATA_WAIT, PAUSED, STEP, TOTAL, Laps
from distlog.logger.record.events import Amounts
from distlog.logger.send.partial import AMOUNT_KEYS, Partial, Report, Watched, is_higher
from distlog.primitives.stats import tables
from distlog.primitives.stats.batch import Entry, Lane, fold

WatchedMean = tuple[str, float, float]  # a key, a total and a weight


class ArrivedStep(msgspec.Struct, gc=False):
    """A `Step` whose values the device has delivered."""

    previous: int
    count: int
    entries: list[Entry]
    laps: Laps
    amounts: Amounts
    point_means: list[tuple[int, list[WatchedMean]]]  # of points logged meanwhile, by their steps


def values_of(rank: int, entries: Sequence[Entry]) -> Partial:
    folded = [table.of_ranks([rank]) for table in tables.merge(fold(entries))]
    broken = tables.non_finite(folded)
    return Partial(
        frozenset([rank]), folded, [Report(rank, broken=tuple(broken))] if broken else []
    )


def report_of(partial: Partial) -> Report:
    """The report in one rank's partial result, which is made if there is none."""
    if not partial.reports:
        partial.reports.append(Report(min(partial.senders)))
    return partial.reports[0]


def lone_keys(steps: Sequence[ArrivedStep]) -> dict[str, int]:
    """The keys that were recorded at one count only, and not through `names=`."""
    by_lane: dict[Lane, int | None] = {}
    for step in steps:
        count = max(step.previous, 0)
        for entry in step.entries:
            if by_lane.setdefault(entry[0], count) != count:
                by_lane[entry[0]] = None
    if not any(count is not None for count in by_lane.values()):
        return {}
    by_key: dict[str, int | None] = {}
    for lane, only in by_lane.items():
        for key in lane.keys:
            if lane.is_named or by_key.setdefault(key, only) != only:
                by_key[key] = None
    return {key: count for key, count in by_key.items() if count is not None}


def watch(means_by_step: Sequence[tuple[int, list[WatchedMean]]]) -> dict[str, Watched]:
    sums: dict[str, dict[int, tuple[float, float]]] = {}
    for step, means in means_by_step:
        for key, total, weight in means:
            if weight:
                by_step = sums.get(key) or sums.setdefault(key, {})
                before = by_step.get(step)
                by_step[step] = (
                    (before[0] + total, before[1] + weight) if before else (total, weight)
                )
    return {key: _watched(by_step) for key, by_step in sums.items()}


def _watched(by_step: dict[int, tuple[float, float]]) -> Watched:
    steps, (totals, weights) = list(by_step), zip(*by_step.values(), strict=True)
    means = [total / weight for total, weight in by_step.values()]
    top, broken_at = means.index(max(means)), None
    if not math.isfinite(sum(means)):
        broken = (step for step, mean in zip(steps, means, strict=True) if not math.isfinite(mean))
        top, broken_at = 0, next(broken, None)
        for place, mean in enumerate(means):
            top = place if is_higher(mean, means[top]) else top
    jitter = sum([abs(after - before) for before, after in itertools.pairwise(means)])
    return Watched(sum(totals), sum(weights), len(steps), means[top], steps[top], broken_at, jitter)


def add_times(report: Report, steps: Sequence[ArrivedStep]) -> None:
    """Of steps whose laps are whole. An attempt's first has none, and so does not count."""
    timed = [step for step in steps if step.laps.read]
    add_laps(report, [step.laps for step in timed])
    report.timed_steps = sum([step.count - step.previous for step in timed])
    amounts = zip(*[step.amounts for step in timed], strict=True)
    for unit, each in zip(AMOUNT_KEYS.values(), amounts, strict=False):
        if each.count(None) < len(each):
            report.amounts[unit] = float(sum(filter(None, each)))


def add_laps(report: Report, several: Sequence[Laps], *, of_a_phase: bool = False) -> None:
    read = [lap for laps in several for lap in list(laps.read.items())]
    timers: dict[str, float] = {}
    for name, (seconds, _) in read:
        timers[name] = timers.get(name, 0.0) + seconds
    report.paused = timers.pop(PAUSED, 0.0)
    report.seconds = max(timers.pop(TOTAL if of_a_phase else STEP, 0.0) - report.paused, 0.0)
    # The order of the step is how a straggler is told from the ranks that wait for it.
    report.timers = {DATA_WAIT: timers[DATA_WAIT], **timers} if DATA_WAIT in timers else timers
    for name, (_, calls) in read if of_a_phase else ():
        if name in timers:
            report.calls[name] = report.calls.get(name, 0) + calls


def with_tensor_amounts(amounts: Amounts, entries: list[Entry]) -> tuple[Amounts, list[Entry]]:
    """Move the amounts that were recorded as tensors from the entries to the numbers."""
    own = [entry for entry in entries if entry[0].keys[0] in AMOUNT_KEYS]
    if not own:
        return amounts, entries
    values = tables.finish(tables.merge(fold(own))).values
    samples, tokens, flops = map(values.get, AMOUNT_KEYS, amounts)
    return (samples, tokens, flops), [e for e in entries if e[0].keys[0] not in AMOUNT_KEYS]
