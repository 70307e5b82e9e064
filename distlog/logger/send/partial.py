"""Partial results. One rank's window is one, and merging any of them gives another."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, TypeAlias

import msgspec
from msgspec.structs import replace

from distlog.primitives.stats import tables
from distlog.primitives.stats.tables import StateTable

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
# By unit. An integer past 64 bits, as a run's FLOPs soon are, crosses the store as its digits.
ExactAmounts: TypeAlias = dict[str, int | float | Annotated[str, msgspec.Meta(pattern=r"^\d+$")]]
# The tensors that `step()` was given are summed under these reserved keys.
AMOUNT_KEYS = {"_samples": "samples", "_tokens": "tokens", "_flops": "flops"}


class Kind(enum.IntEnum):
    WINDOW = 0  # what steps recorded, up to the step
    AFTER = 1  # what was recorded at that count, after its step had ended
    POINT = 2  # what was given that step, or recorded in a phase


class Heading(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Which row a partial result belongs to."""

    step: Count
    kind: Kind = Kind.WINDOW
    count: Count = 0  # of its rank when it was recorded; for a window, when the last one closed
    phase: str = ""
    lap: Count = 0  # how often its keys have gone back over their own steps, under Fabric
    is_short: bool = False  # closed by a flush or a request, and not by the schedule
    is_pinned: bool = False  # a phase that was given its step


class Totals(msgspec.Struct, frozen=True, array_like=True):
    """What all ranks have given `step()` over the whole run, up to one step."""

    amounts: ExactAmounts = {}
    is_exact: bool = True


class Origin(enum.IntEnum):
    """How a rank knew the step that it counts from."""

    NONE = 0
    GIVEN = 1
    FIRST_STEP = 2  # from its first step(to=)
    FABRIC = 3  # from the first step given to fabric.log


class Start(msgspec.Struct, frozen=True, array_like=True, tag=True):
    step: Count = 0
    origin: Origin = Origin.NONE
    totals: Totals | None = None  # from a checkpoint


class Watched(msgspec.Struct, array_like=True, gc=False):
    """One rank's means of one key over single steps, where a window's mean would hide a spike."""

    total: float
    weight: float
    steps: int
    highest: float
    highest_step: int
    broken_at: int | None  # the first step whose mean was not finite
    jitter: float  # the sum of the distances from each mean to the next

    def then(self, later: "Watched") -> "Watched":
        top = later if is_higher(later.highest, self.highest) else self
        return Watched(
            total=self.total + later.total,
            weight=self.weight + later.weight,
            steps=self.steps + later.steps,
            highest=top.highest,
            highest_step=top.highest_step,
            broken_at=later.broken_at if self.broken_at is None else self.broken_at,
            jitter=self.jitter + later.jitter,
        )


class Report(msgspec.Struct, array_like=True, gc=False):
    """What one rank says of itself. Reports are never merged across ranks."""

    rank: int
    steps: int = 0
    totals: ExactAmounts = {}  # since the attempt began, so a lost window cannot falsify them
    # Times cover only the steps that have them: not an attempt's first, nor any still on a device.
    timed_steps: int = 0
    seconds: float = 0.0  # of those steps without phases, or of a phase
    paused: float = 0.0  # in phases
    amounts: dict[str, float] = {}  # given for those steps
    timers: dict[str, float] = {}  # seconds, in the order of the step
    calls: dict[str, float] = {}  # of each timer of a phase
    peak_flops: float | None = None
    memory: dict[str, float] = {}
    system: dict[str, float] = {}
    watched: dict[str, Watched] = {}
    broken: tuple[str, ...] = ()  # keys that are not finite on this rank
    span: tuple[float, float] | None = None  # when a phase began and ended, in Unix time

    def then(self, later: "Report") -> "Report":
        spans = [moment for one in (self, later) for moment in one.span or ()]
        watched = dict(self.watched)
        for key, one in later.watched.items():
            watched[key] = watched[key].then(one) if key in watched else one
        return Report(
            rank=self.rank,
            steps=self.steps + later.steps,
            totals=later.totals or self.totals,
            timed_steps=self.timed_steps + later.timed_steps,
            seconds=self.seconds + later.seconds,
            paused=self.paused + later.paused,
            amounts=add_amounts([self.amounts, later.amounts]),
            timers=add_amounts([self.timers, later.timers]),
            calls=add_amounts([self.calls, later.calls]),
            peak_flops=later.peak_flops or self.peak_flops,
            memory=self.memory | later.memory,
            system=self.system | later.system,
            watched=watched,
            broken=tuple({*self.broken, *later.broken}),
            span=(min(spans), max(spans)) if spans else None,
        )


class Partial(msgspec.Struct):
    senders: frozenset[int]
    tables: list[StateTable]
    reports: list[Report] = []
    # The keys that a window has from one count only: that count, and whether its last step began
    # there. Such a key may belong at its count, and not in the window's row.
    lone: dict[str, tuple[int, bool]] = {}
    # In a job with copies, tables stay apart until the row is finished, to be counted once then.
    keeps_ranks_apart: bool = False

    @property
    def size(self) -> int:
        """Bytes, roughly, with Python's own."""
        return 1500 + 60 * len(self.senders) + 1000 * len(self.reports) + tables.size(self.tables)

    def keys(self) -> set[str]:
        return {key for table in self.tables for key in table.keys}

    def split(self, keys: set[str]) -> tuple["Partial", "Partial"]:
        """The values of these keys, and all else."""
        chosen = tables.select(self.tables, keys.__contains__)
        reports = [
            Report(report.rank, broken=tuple(broken))
            for report in self.reports
            if (broken := keys.intersection(report.broken))
        ]
        others = tables.select(self.tables, lambda key: key not in keys)
        lone = {key: place for key, place in self.lone.items() if key not in keys}
        return (
            replace(self, tables=chosen, reports=reports, lone={}),
            replace(self, tables=others, lone=lone),
        )


def merge(parts: Sequence[Partial]) -> Partial:
    """One rank's parts must be in the order in which it recorded them."""
    if len(parts) == 1:
        return parts[0]
    senders = frozenset().union(*[part.senders for part in parts])
    shared = [table for part in parts for table in part.tables]
    reports = [report for part in parts for report in part.reports]
    if reports and len(senders) < sum([len(part.senders) for part in parts]):
        by_rank: dict[int, Report] = {}
        for report in reports:
            before = by_rank.get(report.rank)
            by_rank[report.rank] = before.then(report) if before else report
        reports = list(by_rank.values())
    are_apart = any(part.keeps_ranks_apart for part in parts)
    merged = shared if are_apart else tables.merge(shared)
    return Partial(senders, merged, reports, _lone_in_all(parts), are_apart)


def _lone_in_all(parts: Sequence[Partial]) -> dict[str, tuple[int, bool]]:
    lone = {key: place for part in parts for key, place in part.lone.items()}
    for part in parts if lone else ():
        for key in part.keys().intersection(lone):
            place = part.lone.get(key)
            if place is None or place[0] != lone[key][0]:
                del lone[key]
            else:
                lone[key] = min(place, lone[key])
    return lone


def is_higher(value: float, other: float) -> bool:
    """NaN is the highest of all, so that it is never hidden."""
    return value > other or (value != value and other == other)


def add_amounts(several: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for amounts in several:
        for unit, amount in amounts.items():
            totals[unit] = totals.get(unit, 0) + amount
    return totals


def for_the_store(amounts: Mapping[str, float]) -> ExactAmounts:
    return {u: str(a) if type(a) is int and a >= 2**63 else a for u, a in amounts.items()}


def as_numbers(amounts: ExactAmounts) -> dict[str, float]:
    return {unit: int(a) if isinstance(a, str) else a for unit, a in amounts.items()}
