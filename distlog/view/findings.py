"""What happened in a run, worked out once, so that `show` and the report say the same.

Who was at fault is decided by the writer while the job runs, and is read here from the fields of
its alerts. This adds what only the whole run can tell: how long the trouble lasted, what it cost,
and whether a resume went back over it.
"""

import functools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distlog.job.naming import name_coordinates
from distlog.run.keys import STEP_TIME
from distlog.run.manifest import Attempt
from distlog.run.reading.run import Run, history_of
from distlog.run.records import Alert
from distlog.sinks.formatting import clock, number
from distlog.view.headline import flat_config, training_losses
from distlog.view.outcome import Outcome, outcome_of
from distlog.view.text import plural
from distlog.view.waits import Episode, episodes

# Shares of the time that the job was up. Every run spends some on validation, and means to.
_LEAST_SHARE = 0.1
_LEAST_PHASE_SHARE = 0.2
_LAST_VALUES = 3  # all of which are high, in a loss that has not come back


@dataclass(frozen=True)
class Noted:
    """An alert, and what became of it.

    Attributes:
        step: Where to draw it.
        is_hidden: Whether a later attempt trained that step again.
        is_echo: Whether it only follows from the cause of its attempt's ending.
    """

    alert: Alert
    step: int
    is_hidden: bool
    is_echo: bool


@dataclass(frozen=True)
class Nan:
    """Where a NaN or an infinity began."""

    key: str | None
    step: int
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    attempt: int
    is_hidden: bool
    who: str

    @property
    def line(self) -> str:
        key = f"{self.key!r}, " if self.key else ""
        return f"first not finite: {key}at step {self.step:,}, from {self.who}"


@dataclass(frozen=True)
class Straggler:
    """Ranks that held the others up, from `first_step` to `last_step` of one attempt.

    Attributes:
        key: The timer in which they were slow, or "time/step" for none.
        seconds: About how long the others waited.
        share: Of all the run's time.
        is_sure: False where only the others' wait shows it.
    """

    key: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    attempt: int
    first_step: int
    last_step: int
    is_hidden: bool
    seconds: float
    share: float
    is_sure: bool
    who: str
    line: str


@dataclass(frozen=True)
class Divergence:
    """A training loss that broke or rose at `step`, and has not come back."""

    key: str
    step: int
    line: str


class Findings:
    """Of one snapshot of a run. Each part is worked out when it is first asked for."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.history = history_of(run)
        self.config = flat_config(run.config)
        self.attempts = {attempt.attempt: attempt for attempt in self.history.attempts}

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        return [outcome_of(self.run, attempt) for attempt in self.history.attempts]

    @functools.cached_property
    def outcome(self) -> Outcome:
        """The last attempt's, leaving out any that finished without training, as evaluations do."""
        trained = self.history.trained
        telling = [o for o in self.outcomes if o.attempt in trained or o.status != "finished"]
        return (telling or self.outcomes)[-1]

    @property
    def note(self) -> str:
        is_last = self.outcome is self.outcomes[-1]
        return "" if is_last else "a later attempt finished without training"

    @property
    def noted_status(self) -> str:
        return "; ".join(filter(None, [self.outcome.status, self.note]))

    @property
    def trouble(self) -> str | None:
        """One word for a broken run: "diverged", "failed", "crashed" or "killed"."""
        if self.outcome.is_failure:
            return self.outcome.status
        return "diverged" if self.divergence else None

    @property
    def step(self) -> int:
        """How far training has got."""
        if self.outcome.attempt in self.history.trained or not self.history.trained:
            return self.outcome.step
        return self.history.reached(self.history.trained[-1])

    def facts(self) -> list[str]:
        """Such as "step 50 of 200 (25%)", "0:12:00 left", "4 ranks" and "2 attempts"."""
        attempt = self.outcome.attempt
        facts = [f"step {self.step:,}"]
        if total := attempt.total_steps:
            facts[-1] += f" of {total:,} ({min(100 * self.step // total, 100)}%)"
        if self.seconds_left is not None:
            facts.append(f"{clock(self.seconds_left)} left")
        facts.append(plural(attempt.world_size, "rank"))
        if self.mesh:
            facts[-1] += f" (mesh {name_coordinates([self.mesh])})"
        if len(self.outcomes) > 1:
            facts.append(plural(len(self.outcomes), "attempt"))
        if self.run.skipped:
            facts.append(f"{plural(self.run.skipped, 'damaged line')} skipped")
        return facts

    @functools.cached_property
    def seconds_left(self) -> float | None:
        attempt = self.outcome.attempt
        if attempt.status != "running" or not attempt.total_steps:
            return None
        heads = self.history.heads
        own = self.history.lines_of(attempt) & (heads.phases == 0)
        own &= heads.counts > self.history.start(attempt)
        if not own.any() or not (steps := self.step - heads.counts[own].min()):
            return None
        return max(attempt.total_steps - self.step, 0) * float(np.ptp(heads.times[own]) / steps)

    @functools.cached_property
    def mesh(self) -> dict[str, int]:
        """The size of each dimension. Empty for a job that gave no mesh."""
        sizes: dict[str, int] = {}
        for place in self.outcome.attempt.places():
            sizes |= {dim: max(at + 1, sizes.get(dim, 0)) for dim, at in place.items()}
        return sizes

    @functools.cached_property
    def spent(self) -> dict[str, float]:
        return self.run.time_spent

    @functools.cached_property
    def config_changes(self) -> list[tuple[int, dict[str, tuple[str | None, str | None]]]]:
        """Each attempt that changed the config, with the old and the new value of each name."""
        own = (attempt.config for attempt in self.history.attempts)
        configs = [self.config if config is None else flat_config(config) for config in own]
        changes = []
        for attempt, old, new in zip(self.history.attempts[1:], configs, configs[1:], strict=False):
            pairs = {name: (old.get(name), new.get(name)) for name in old | new}
            if changed := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
                changes.append((attempt.attempt, changed))
        return changes

    @functools.cached_property
    def alerts(self) -> list[Noted]:
        outcomes = {one.attempt.attempt: one for one in self.outcomes}
        noted = []
        for alert in self.run.alerts:
            outcome = outcomes.get(alert.attempt)
            cause = outcome.causes[0].alert if outcome and outcome.causes else None
            is_echo = alert.kind in ("crash", "signal") and cause is not None and alert != cause
            ended_by_it = outcome and outcome.attempt.status not in ("finished", "running")
            if outcome and ended_by_it and alert.kind == "lost" and alert.since == alert.step:
                # Versions up to 0.2 stored only where the rank was last heard.
                noted.append(Noted(alert, outcome.step, outcome.is_hidden, is_echo))
            else:
                noted.append(Noted(alert, alert.step, self.history.hides(alert), is_echo))
        return noted

    @functools.cached_property
    def nans(self) -> list[Nan]:
        found = []
        for noted, attempt in self._alerts_of_kind("non_finite"):
            alert = noted.alert
            culprits = alert.ranks, attempt.hosts_of(alert.ranks), attempt.attempt
            named = attempt.who(alert.ranks)
            found.append(Nan(alert.key, alert.step, *culprits, noted.is_hidden, named))
        return sorted(found, key=lambda nan: (nan.attempt, nan.step))

    @property
    def first_nan(self) -> Nan | None:
        """Of those that no resume went back over. The others follow from it."""
        return next((nan for nan in self.nans if not nan.is_hidden), None)

    @functools.cached_property
    def stragglers(self) -> list[Straggler]:
        """The costliest first."""
        blamed = [(noted.alert, attempt) for noted, attempt in self._alerts_of_kind("straggler")]
        found = map(self._straggler, episodes(self.history, blamed))
        return sorted(found, key=lambda one: -one.seconds)

    @functools.cached_property
    def divergence(self) -> Divergence | None:
        found = (self._divergence(key) for key in training_losses(self.history))
        return next(filter(None, found), None)

    @functools.cached_property
    def advice(self) -> str | None:
        """The one thing that would most shorten the run, if any took enough of its time."""
        spent = self.spent
        if not spent["training"] + spent["data"] + spent["repeated"]:
            return None
        total = sum(spent.values())
        up = total - spent["down"]
        costs = [cost for cost in self._costs() if cost.seconds >= cost.least_share * up]
        if not costs:
            return None
        worst = max(costs)
        return f"{worst.what} took {min(worst.seconds / total, 1):.0%} of the time. {worst.remedy}"

    def _alerts_of_kind(self, kind: str) -> Iterator[tuple[Noted, Attempt]]:
        for noted in self.alerts:
            alert = noted.alert
            if alert.kind == kind and alert.ranks and alert.attempt in self.attempts:
                yield noted, self.attempts[alert.attempt]

    def _straggler(self, episode: Episode) -> Straggler:
        attempt = episode.attempt
        ranks = tuple(sorted(episode.ranks))
        total = sum(self.spent.values())
        seconds = min(sum(episode.seconds.values()), total)
        share = seconds / total if total else 0.0
        named = attempt.who(ranks)
        line = f"{named} {'was' if len(ranks) == 1 else 'were'} slow {_part(episode.key)}"
        line += f" at steps {episode.first_step:,} to {episode.last_step:,}"
        if len(self.attempts) > 1:
            line += f" of attempt {attempt.attempt}"
        if seconds:
            line += f", and the wait took {share:.0%} of the run's time"
        return Straggler(
            key=episode.key,
            ranks=ranks,
            hosts=attempt.hosts_of(ranks),
            attempt=attempt.attempt,
            first_step=episode.first_step,
            last_step=episode.last_step,
            is_hidden=episode.first_step > self.history.limit(attempt.attempt),
            seconds=seconds,
            share=share,
            is_sure=episode.key != STEP_TIME,
            who=named,
            line=line,
        )

    def _divergence(self, key: str) -> Divergence | None:
        series = self.history.series(key)
        is_finite = np.isfinite(series.floats())
        if not is_finite[-1]:
            last_finite = series.steps[is_finite].max(initial=-1)
            began = [nan.step for nan in self.nans if nan.key == key and not nan.is_hidden]
            steps = [*began, *series.steps[series.steps > last_finite][:1].tolist()]
            step = min(step for step in steps if step > last_finite)
            value = number(series.floats()[-1])
            return Divergence(key, step, f"{key!r} has been {value} since step {step:,}")
        kept = is_finite & ~series.lacking
        steps_kept, values = series.steps[kept], series.floats()[kept]
        if len(values) <= _LAST_VALUES:
            return None
        now = float(values[-_LAST_VALUES:].min())
        for noted, _ in self._alerts_of_kind("spike"):
            since = noted.alert.since or noted.step
            before = values[steps_kept < since][-20:]
            if noted.alert.key == key and not noted.is_hidden and len(before):
                usual = statistics.median_low(before.tolist())
                if now - usual > max(abs(usual) / 4, 2 * (float(before.max()) - usual)):
                    return _rise(key, since, usual, values[-1])
        # A loss that blows up at once is never calm for long enough to give an alert.
        if values.min() > 0 and now / 10 > values[0]:
            return _rise(key, steps_kept.item(values.argmin()), values.min(), values[-1])
        return None

    def _costs(self) -> Iterator["_Cost"]:
        spent = self.spent
        yield _Cost(spent["data"], "waiting for data", "Give the loader more workers, or prefetch.")
        repeated = spent["repeated"] * self._share_lost_to_endings()
        yield _Cost(repeated, "repeating steps after a restart", "Save checkpoints more often.")
        for name, seconds in spent.items():
            if name.startswith("phase/"):
                what = f"the phase {name.removeprefix('phase/')!r}"
                remedy = "Run it less often, or on more ranks."
                yield _Cost(seconds, what, remedy, _LEAST_PHASE_SHARE)
        waited: dict[str, float] = {}
        for one in self.stragglers:
            what = f"waiting for {one.who}"
            if len(self.attempts) > 1:
                what += f" in attempt {one.attempt}"
            what += f", {'a straggler' if len(one.ranks) == 1 else 'stragglers'} {_part(one.key)},"
            waited[what] = waited.get(what, 0) + one.seconds
            whose = "its" if len(one.ranks) == 1 else "their"
            yield _Cost(waited[what], what, f"Look at {whose} data, card and host.")

    def _share_lost_to_endings(self) -> float:
        """Of the repeated steps, those that a later checkpoint would have saved.

        A new start, or a return to before a NaN or a spike, repeats steps on purpose.
        """
        went_wrong = {
            noted.alert.attempt
            for noted in self.alerts
            if noted.is_hidden and noted.alert.kind in ("non_finite", "spike", "drift")
        }
        repeated = lost = 0.0
        for outcome in self.outcomes:
            attempt = outcome.attempt
            limit = self.history.limit(attempt.attempt)
            steps = max(self.history.reached(attempt) - max(limit, self.history.start(attempt)), 0)
            repeated += steps
            if outcome.status != "finished" and limit > 0 and attempt.attempt not in went_wrong:
                lost += steps
        return lost / repeated if repeated else 0.0


def _part(key: str) -> str:
    return "outside the timers" if key == STEP_TIME else f"in {key}"


def _rise(key: str, step: int, usual: float, last: float) -> Divergence:
    line = f"{key!r} rose from about {number(usual)} at step {step:,}, and is still {number(last)}"
    return Divergence(key, step, line)


class _Cost(NamedTuple):
    seconds: float
    what: str
    remedy: str
    least_share: float = _LEAST_SHARE
