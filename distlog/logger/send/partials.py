"""From a closed window to one rank's partial result. Nothing here calls a device."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from distlog.logger.record.recorder import UNTIMED
from distlog.logger.record.window import Phase, Window
from distlog.logger.send.partial import (
    AMOUNT_KEYS,
    DATA_WAIT,
    STEP_TIME,
    Heading,
    Measure,
    Partial,
    Rule,
    WindowId,
)
from distlog.primitives.stats import tables
from distlog.primitives.stats.tables import Table

Measures = dict[tuple[Rule, str], tuple[float, float]]
_SYSTEM_RULES = {
    "system/gpu_mhz": Rule.LOW,
    "system/gpu_percent": Rule.LOW,
    "system/gpu_throttled": Rule.OWN,
}


class Contents:
    """A window's values, folded. Whatever the device has not delivered is left out."""

    def __init__(self, window: Window) -> None:
        assert window.heading is not None and window.tally is not None
        self.window, self.heading = window, window.heading
        self._shared, self._peaks, _ = window.tally.folded(len(window.tally.batches))
        self._peaks.add([], self.heading.id.step)  # values that no step() came after
        self._amounts = dict(window.amounts)
        if not self._amounts.keys().isdisjoint(window.values.ops):  # some were on a device
            on_device = tables.select(self._shared, self._amounts.__contains__)
            for key, amount in tables.finish(on_device).values.items():
                self._amounts[key] += amount
            self._shared = tables.select(self._shared, lambda key: key not in self._amounts)

    def shared(self) -> list[Table]:
        totals = {
            key: self._amounts.get(key, 0) + self._amounts.get(UNTIMED + key, 0)
            for key in AMOUNT_KEYS
            if key in self._amounts or UNTIMED + key in self._amounts
        }
        if not totals:
            return self._shared
        states = np.array([[[total, 1] for total in totals.values()]], object)
        return tables.merge([*self._shared, Table("sum", tuple(totals), states)])

    def measures(self, memory: Mapping[str, float], system: Mapping[str, float]) -> Measures:
        """All but the times."""
        window, peaks = self.window, self._peaks.by_key
        found: Measures = {}
        for key, peak in peaks.items():
            found[Rule.OWN, key] = peak.total, peak.weight
            found[Rule.HIGHEST, key] = peak.highest, peak.step
        for key in tables.non_finite(self._shared):
            broken_at = peaks[key].broken_at if key in peaks else None
            found[Rule.BROKEN, key] = math.inf if broken_at is None else broken_at, 0
        if isinstance(window, Phase):
            found[Rule.SPAN, ""] = window.wall_times[0], window.wall_times[1]
        if window.steps:
            found[Rule.STEPS, ""] = window.steps, 0
            for key, value in memory.items():
                found[Rule.PEAK, key] = value, 0
            for key, value in system.items():
                found[_SYSTEM_RULES.get(key, Rule.HIGH), key] = value, 1
        return found

    def times(self, peak_flops: float | None) -> Measures:
        """Call once the window `is_timed`."""
        window = self.window
        found: Measures = {}
        # In the order of the step, which is how a straggler is told from those that wait for it.
        for name in sorted(window.timers, key=lambda name: name != DATA_WAIT):
            watch = window.timers[name]
            per = max(watch.count if window.phase else window.steps, 1)
            found[Rule.TIME, f"{window.prefix}time/{name}"] = watch.seconds, per
        paused = sum([pause.seconds for pause in window.pauses])
        seconds = window.whole.seconds - paused
        if window.phase and window.whole.count:
            found[Rule.TOTAL_TIME, f"{window.prefix}time/total"] = seconds, 1
        elif window.timed_steps and seconds > 0:
            found[Rule.TIME, STEP_TIME] = seconds, window.timed_steps
            if paused:
                found[Rule.PAUSED, ""] = paused, 0
            for unit in ("samples", "tokens"):
                if f"_{unit}" in self._amounts:
                    found[Rule.RATE, f"rate/{unit}"] = self._amounts[f"_{unit}"], seconds
            if peak_flops and "_flops" in self._amounts:
                found[Rule.SHARE, "rate/mfu"] = self._amounts["_flops"] / peak_flops, seconds
        return found

    def partials(
        self, rank: int, shared: list[Table], measures: Measures
    ) -> Iterator[tuple[Heading, Partial]]:
        """One, unless some keys must go to the next step so as not to overwrite this one's."""
        moved, heading = self.window.for_next_step, self.heading
        if not moved:
            yield heading, partial_of(rank, shared, measures)
            return
        next_step = heading._replace(
            id=WindowId(heading.id.step + 1), is_short=True, has_steps=True
        )
        for is_moved, own in ((False, heading), (True, next_step)):
            chosen = {
                name: pair for name, pair in measures.items() if (name[1] in moved) == is_moved
            }
            some = tables.select(shared, lambda key: (key in moved) == is_moved)  # noqa: B023
            if some or chosen:
                yield own, partial_of(rank, some, chosen)


def partial_of(rank: int, shared: list[Table], measures: Measures) -> Partial:
    ranks = [rank]
    by_rank = {
        name: Measure(ranks, [first], [second]) for name, (first, second) in measures.items()
    }
    return Partial(frozenset(ranks), [table.of_ranks(ranks) for table in shared], by_rank)
