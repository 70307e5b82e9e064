"""What happened in a run, worked out once, so that `show` and the report say the same.

Who was at fault is decided by the writer while the job runs, and is read here from the fields of
its alerts. This adds what only the whole run can tell: how long the trouble lasted, what it cost,
and whether a resume went back over it.
"""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distlog.job.naming import PIPELINE_DIMS, name_coordinates, name_culprits
from distlog.run.manifest import Attempt
from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of
from distlog.run.records import Alert
from distlog.run.stragglers import STEP_TIME, WINDOWS, slow_ranks
from distlog.sinks.formatting import number
from distlog.view.headline import flat_config, training_losses, whole
from distlog.view.outcome import ENDINGS, Outcome, is_withdrawn, outcome_of, summary_of

# Shares of the time that the job was up. Every run spends some on validation, and means to.
_LEAST_SHARE = 0.1
_LEAST_PHASE_SHARE = 0.2


@dataclass(frozen=True)
class Noted:
    """An alert, and what became of it.

    Attributes:
        step: Where to draw it.
        is_hidden: Whether a later attempt trained that step again.
        is_withdrawn: Whether the ranks that it gave up for lost came back.
        is_echo: Whether it only follows from the cause of its attempt's ending.
    """

    alert: Alert
    step: int
    line: str
    is_hidden: bool
    is_withdrawn: bool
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
        self._attempts = {attempt.attempt: attempt for attempt in self.history.attempts}

    def attempt(self, number: int) -> Attempt | None:
        return self._attempts.get(number)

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

    def progress(self) -> str:
        total = self.outcome.attempt.total_steps
        share = f" of {total:,} ({min(100 * self.step // total, 100)}%)" if total else ""
        return f"step {self.step:,}{share}"

    @functools.cached_property
    def seconds_left(self) -> float | None:
        attempt = self.outcome.attempt
        if attempt.status != "running" or not attempt.total_steps:
            return None
        heads = self.history.heads
        own = self.history.lines_of(attempt) & (heads.phases == 0)
        own &= (heads.steps >= attempt.start_step) & (heads.steps <= self.step)
        if not own.any() or not (steps := self.step - heads.steps[own.argmax()]):
            return None
        return max(attempt.total_steps - self.step, 0) * float(np.ptp(heads.times[own]) / steps)

    @functools.cached_property
    def mesh(self) -> dict[str, int]:
        """The size of each dimension. Empty for a job that gave no mesh."""
        sizes: dict[str, int] = {}
        for place in _places(self.outcome.attempt).values():
            sizes |= {dim: max(at + 1, sizes.get(dim, 0)) for dim, at in place.items()}
        return sizes

    @functools.cached_property
    def spent(self) -> dict[str, float]:
        return self.run.time_spent

    @functools.cached_property
    def config_changes(self) -> list[tuple[int, dict[str, tuple[str | None, str | None]]]]:
        """Each attempt that changed the config, with the old and the new value of each name."""
        configs = [flat_config(one.get("config", self.run.config)) for one in self.run.attempts]
        changes = []
        for attempt, old, new in zip(self.history.attempts[1:], configs, configs[1:], strict=False):
            pairs = {name: (old.get(name), new.get(name)) for name in old | new}
            if changed := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
                changes.append((attempt.attempt, changed))
        return changes

    @functools.cached_property
    def alerts(self) -> list[Noted]:
        outcomes = {one.attempt.attempt: one for one in self.outcomes}
        limit = functools.cache(self.history.limit)
        noted = []
        for alert in self.run.alerts:
            outcome = outcomes.get(alert.attempt)
            cause = outcome.causes[0].alert if outcome and outcome.causes else None
            withdrawn = is_withdrawn(alert, self.history)
            step = alert.step
            if outcome and alert.kind == "lost" and alert.since is None and not withdrawn:
                step = outcome.step  # 0.2 and earlier stored where the rank was last heard
            is_hidden = step > limit(alert.attempt)
            is_echo = alert.kind in ENDINGS[1:] and cause is not None and alert != cause
            noted.append(Noted(alert, step, summary_of(alert), is_hidden, withdrawn, is_echo))
        return noted

    @functools.cached_property
    def nans(self) -> list[Nan]:
        found = []
        for noted, attempt in self._alerts_of_kind("non_finite"):
            alert = noted.alert
            culprits = alert.ranks, hosts_of(attempt, alert.ranks), attempt.attempt
            named = who(attempt, alert.ranks)
            found.append(Nan(alert.key, alert.step, *culprits, noted.is_hidden, named))
        return sorted(found, key=lambda nan: (nan.attempt, nan.step))

    @functools.cached_property
    def stragglers(self) -> list[Straggler]:
        """The costliest first."""
        waits_in = functools.cache(lambda n: list(_waits(self.history, self._attempts[n])))
        episodes: list[_Episode] = []
        for noted, attempt in self._alerts_of_kind("straggler"):
            waits = waits_in(attempt.attempt) or _waits_from_rows(self.history, noted.alert)
            episode = _episode(noted.alert, attempt, waits)
            same = next((one for one in episodes if one.is_continued_by(episode)), None)
            if same:
                same.join(episode)
            else:
                episodes.append(episode)
        return sorted(map(self._straggler, episodes), key=lambda one: -one.seconds)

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
            if alert.kind == kind and alert.ranks and alert.attempt in self._attempts:
                yield noted, self._attempts[alert.attempt]

    def _straggler(self, episode: "_Episode") -> Straggler:
        attempt = episode.attempt
        ranks = tuple(sorted(episode.ranks))
        total = sum(self.spent.values())
        seconds = min(sum(episode.seconds.values()), total)
        share = seconds / total if total else 0.0
        named = who(attempt, ranks)
        line = f"{named} {'was' if len(ranks) == 1 else 'were'} slow {_part(episode.key)}"
        line += f" at steps {episode.first_step:,} to {episode.last_step:,}"
        if len(self._attempts) > 1:
            line += f" of attempt {attempt.attempt}"
        if seconds:
            line += f", and the wait took {share:.0%} of the run's time"
        return Straggler(
            key=episode.key,
            ranks=ranks,
            hosts=hosts_of(attempt, ranks),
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
        kept = is_finite & whole(self.history, series)
        steps_kept, values = series.steps[kept], series.floats()[kept]
        if len(values) < 2:
            return None
        now = float(np.min(values[-3:] if len(values) > 3 else values[-1:]))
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
            if len(self._attempts) > 1:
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
            steps = max(self.history.reached(attempt) - max(limit, attempt.start_step), 0)
            repeated += steps
            if outcome.status != "finished" and limit > 0 and attempt.attempt not in went_wrong:
                lost += steps
        return lost / repeated if repeated else 0.0


def hosts_of(attempt: Attempt, ranks: Sequence[int]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(attempt.host, ranks))))


def who(attempt: Attempt, ranks: Sequence[int]) -> str:
    """Such as "rank 2 on node1 (dp=1, tp=0)", as they were in that attempt."""
    return name_culprits(ranks, hosts_of(attempt, ranks), coordinates(attempt, *ranks))


def coordinates(attempt: Attempt, *ranks: int) -> str:
    """Those that the ranks share, such as "dp=1, tp=0". Empty without a mesh."""
    return name_coordinates([_place(attempt, rank) for rank in ranks])


def stage(attempt: Attempt, rank: int) -> tuple[int, ...]:
    """Equal for the ranks of one pipeline stage."""
    return tuple(at for dim, at in _place(attempt, rank).items() if dim.lower() in PIPELINE_DIMS)


def _place(attempt: Attempt, rank: int) -> dict[str, int]:
    mesh: Any = getattr(attempt, "mesh", None)
    if mesh is None or not 0 <= rank < len(mesh.coordinates):
        return {}
    return dict(zip(mesh.dims, mesh.coordinates[rank] or (), strict=False))


def _places(attempt: Attempt) -> dict[int, dict[str, int]]:
    mesh: Any = getattr(attempt, "mesh", None)
    return {rank: _place(attempt, rank) for rank in range(len(mesh.coordinates) if mesh else 0)}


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


class _Wait(NamedTuple):
    """One window. `excess` is the seconds for each step, by timer and slow rank."""

    first_step: int
    last_step: int
    excess: dict[tuple[str, int], float]


@dataclass
class _Episode:
    attempt: Attempt
    key: str
    ranks: set[int]
    first_step: int
    last_step: int
    seconds: dict[int, float]  # waited, by the last step of each window

    def is_continued_by(self, other: "_Episode") -> bool:
        """The ranks of one slow host are not always blamed in the same window."""
        hosts = hosts_of(self.attempt, [*self.ranks]), hosts_of(other.attempt, [*other.ranks])
        is_alike = self.attempt is other.attempt and self.key == other.key and hosts[0] == hosts[1]
        return is_alike and other.first_step <= self.last_step and other.is_as_early_as(self)

    def is_as_early_as(self, other: "_Episode") -> bool:
        return sum(step < self.first_step for step in other.seconds) <= WINDOWS

    def join(self, other: "_Episode") -> None:
        self.ranks |= other.ranks
        self.last_step = max(self.last_step, other.last_step)
        for step, seconds in other.seconds.items():
            self.seconds[step] = max(self.seconds.get(step, 0), seconds)


def _episode(alert: Alert, attempt: Attempt, waits: Sequence[_Wait]) -> _Episode:
    """From the alert's first slow window until its ranks have been calm for some windows."""
    key = alert.key or STEP_TIME
    earlier = [wait.first_step for wait in waits if wait.last_step <= alert.step]
    since = alert.since or min(earlier[-WINDOWS:], default=alert.step)
    episode = _Episode(attempt, key, set(alert.ranks), since, alert.step, {})
    calm = 0
    for wait in waits:
        if wait.last_step < since:
            continue
        excess = max(wait.excess.get((key, rank), 0) for rank in alert.ranks)
        calm = 0 if excess or wait.last_step <= alert.step else calm + 1
        if calm == WINDOWS:
            break
        if 0 < excess < math.inf:
            episode.seconds[wait.last_step] = excess * (wait.last_step - wait.first_step + 1)
            episode.last_step = max(episode.last_step, wait.last_step)
    return episode


def _waits(history: History, attempt: Attempt) -> Iterator[_Wait]:
    """What the writer's rule says of each of an attempt's windows in ranks.jsonl."""
    stages = {rank: stage(attempt, rank) for rank in _places(attempt)}
    found = {}  # of two lines for one step, the later counts
    for row in history.rank_rows(lambda key: key.startswith("time/")):
        if row.attempt == attempt.attempt and STEP_TIME in row.values:
            times = {
                key: {rank: v for rank, v in zip(row.ranks, values, strict=True) if v is not None}
                for key, values in row.values.items()
            }
            found[row.step] = slow_ranks(times, stages)
    before = attempt.start_step
    for step in sorted(found):
        excess = {(one.key, rank): s for one in found[step] for rank, s in one.excess.items()}
        yield _Wait(before + 1, step, excess)
        before = step


def _waits_from_rows(history: History, alert: Alert) -> list[_Wait]:
    """Version 0.1 kept no values by rank, but a row's mean and highest give the others' mean."""
    key = alert.key or STEP_TIME
    mean = history.series(key)
    ranks = history.heads.ranks[mean.lines]
    above = history.series(f"{key}_max").at(mean.steps) - mean.floats()
    excess = np.nan_to_num(above * ranks / np.maximum(ranks - len(alert.ranks), 1)).tolist()
    slowest = history.series(f"{key}_max_rank").at(mean.steps).tolist()
    steps = [history.attempts[0].start_step, *mean.steps.tolist()]
    windows = zip(steps, steps[1:], slowest, excess, strict=False)
    return [_Wait(before + 1, step, {(key, rank): s}) for before, step, rank, s in windows]
