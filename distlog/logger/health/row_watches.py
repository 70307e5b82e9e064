"""The stages that look for trouble in a row: a NaN, a spike, or a rank that holds others up."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from distlog.job.naming import name_ranks
from distlog.logger.health.spikes import Spike, SpikeDetector, Window
from distlog.logger.write.by_rank import ByRank
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import DraftRow, Finding
from distlog.primitives.stats import tables
from distlog.run.keys import STEP_TIME
from distlog.run.stragglers import Blame, Episodes, slow_ranks
from distlog.sinks.formatting import number, seconds

_MOST_NAMED_KEYS = 20
_MOST_SPIKES = 10  # in one row
_MOST_WATCHED_KEYS = 100_000


class _FirstNan(NamedTuple):
    """The earliest step of a NaN and its ranks: DDP spreads it to all the others within a step."""

    step: int
    ranks: tuple[int, ...]
    is_exact: bool  # only a watched key is followed step by step


class NonFiniteWatch:
    """One alert for each episode, which lasts until its key is finite again."""

    def __init__(self) -> None:
        self._broken: set[str] = set()
        self._last_broken: dict[str, int] = {}  # so that a row written again is not news

    def __call__(self, row: DraftRow) -> Iterator[Finding]:
        found = tables.non_finite(row.tables)
        if self._broken and row.is_first:
            self._broken -= (row.own_keys | row.histograms.keys()) - found.keys()
        if not found:
            return
        begun: dict[_FirstNan, list[str]] = {}  # keys that break together share an alert
        for key in found:
            last = self._last_broken.get(key, -1)
            self._last_broken[key] = max(last, row.heading.step)
            is_news = row.is_first or row.heading.step > last
            if is_news and key not in self._broken and key[0] != "_":
                self._broken.add(key)
                begun.setdefault(_origin(row, key), []).append(key)

        def listed(keys: list[str]) -> str:
            text = ", ".join(f"{key!r} {found[key]}" for key in keys[:_MOST_NAMED_KEYS])
            more = len(keys) - _MOST_NAMED_KEYS
            return f"{text} and {more} more" if more > 0 else text

        origins = sorted(begun, key=lambda origin: (not origin.is_exact, origin))
        while origins:
            origin = origins.pop(0)
            step, ranks, _ = origin
            message = f"{listed(begun[origin])} at step {step}, from {name_ranks(ranks)}"
            # An alert of their own would blame every rank that the same NaN has reached since.
            reached = [o for o in origins if not o.is_exact and set(ranks) <= set(o.ranks)]
            if origin.is_exact and reached:
                origins = [other for other in origins if other not in reached]
                keys = [key for other in reached for key in begun[other]]
                message += f"; by step {row.heading.step}, {listed(keys)} too"
            yield Finding("non_finite", message, ranks, step, key=begun[origin][0])


def _origin(row: DraftRow, key: str) -> _FirstNan:
    broken = [report for report in row.reports if key in report.broken]
    began = {
        report.rank: watched.broken_at
        for report in broken
        if (watched := report.watched.get(key)) and watched.broken_at is not None
    }
    if began:
        first = min(began.values())
        ranks = sorted(rank for rank, step in began.items() if step == first)
        return _FirstNan(first, tuple(ranks), is_exact=True)
    # With no broken rank, the sum of finite values overflowed.
    ranks = sorted([report.rank for report in broken] or row.senders)
    return _FirstNan(row.heading.step, tuple(ranks), is_exact=False)


class SpikeWatch:
    def __init__(self) -> None:
        self._detectors: dict[str, SpikeDetector] = {}

    def __call__(self, row: DraftRow) -> list[Finding]:
        if not row.is_first:
            return []
        if len(self._detectors) > _MOST_WATCHED_KEYS:
            self._detectors.clear()
        found = []
        for key, (_, each) in row.automatic.watched.items():
            steps = [one.steps for one in each]
            moves = sum(steps) - len(steps)
            window = Window(
                step=row.heading.step,
                steps=max(steps),
                mean=sum([one.total for one in each]) / sum([one.weight for one in each]),
                highest=row.automatic.values[f"{key}_max"],
                highest_step=int(row.automatic.values[f"{key}_max_step"]),
                jitter=sum([one.jitter for one in each]) / max(moves, 1),
            )
            if key not in self._detectors:
                self._detectors[key] = SpikeDetector()
            if spike := self._detectors[key].see(window):
                found.append(_spike_finding(row, key, spike))
        return found[:_MOST_SPIKES]


def _spike_finding(row: DraftRow, key: str, spike: Spike) -> Finding:
    value = number(spike.value)
    usual = number(spike.usual)
    if spike.is_lasting:  # a mean over all ranks, so none is singled out
        message = f"{key!r} has risen to {value} since step {spike.since}, from about {usual}"
        ranks = sorted(row.automatic.watched[key].ranks)
        return Finding("spike", message, ranks, key=key, since=spike.since)
    rank = int(row.automatic.values[f"{key}_max_rank"])
    step = int(row.automatic.values[f"{key}_max_step"])
    message = f"{key!r} reached {value} on rank {rank} at step {step}"
    return Finding("spike", f"{message}; it has lately been about {usual}", [rank], step, key=key)


class StragglerWatch:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._episodes = Episodes()

    def __call__(self, row: DraftRow) -> list[Finding]:
        automatic = row.automatic
        if not row.is_first or STEP_TIME not in automatic.timings:
            return []
        slow = []
        if len(row.reports) > 1 and len(automatic.timings) > 1:
            times = {key: automatic.by_rank[key].as_dict() for key in automatic.timings}
            slow = slow_ranks(times, self._roster.stages, automatic.waited)
        blames = self._episodes.see(slow, first_step=row.heading.count + 1)
        return [self._finding(blame, automatic.by_rank) for blame in blames]

    def _finding(self, blame: Blame, by_rank: dict[str, ByRank[float]]) -> Finding:
        key, excess, usual = blame.slow
        ranks = list(excess)
        worst = max(ranks, key=excess.__getitem__)
        what = "the time outside the timers" if key == STEP_TIME else key
        summary = (
            f"{what} has been high on {self._roster.where(ranks)} since step {blame.since}: "
            f"{seconds(usual + excess[worst])} per step, against a median of {seconds(usual)} on "
            "the other ranks"
        )
        message = summary + _card(by_rank, worst)
        return Finding("straggler", message, ranks, key=key, since=blame.since, summary=summary)


def _card(by_rank: dict[str, ByRank[float]], rank: int) -> str:
    """What `system=True` knows of this rank's card."""
    clocks = by_rank.get("system/gpu_mhz", ByRank([], [])).as_dict()
    throttled = by_rank.get("system/gpu_throttled", ByRank([], [])).as_dict()
    said = []
    if rank in clocks:
        said.append(f"ran at {clocks.pop(rank):,.0f} MHz")
        if clocks:
            said[0] += f" (the others' median is {statistics.median(clocks.values()):,.0f})"
    if throttled.get(rank):
        said.append(f"was throttled {throttled[rank]:.0%} of the time")
    return f". Rank {rank}'s card {' and '.join(said)}" if said else ""
