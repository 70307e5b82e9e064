"""Partial results. A window is one rank's, and merging any of them gives another."""

import enum
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import msgspec

from distlog.primitives.stats import tables
from distlog.primitives.stats.peaks import is_higher
from distlog.primitives.stats.tables import Table

UNITS = ("samples", "tokens", "flops")
# What `step()` was given is summed under these reserved keys.
AMOUNT_KEYS = {f"_{unit}": unit for unit in UNITS}
DATA_WAIT, STEP_TIME = "data", "time/step"


class WindowId(NamedTuple):
    """All windows with one id make one row, however many each rank sends. Training is ''."""

    step: int
    phase: str = ""


class Start(NamedTuple):
    """The step that a rank counts from, and how it knew."""

    step: int = 0
    is_given: bool = False
    is_inferred: bool = False  # from its first step(to=)


class Heading(NamedTuple):
    """What the writer needs in order to place a window."""

    id: WindowId
    start: Start = Start()
    is_short: bool = False  # closed by flush() or close(), and not by the schedule
    has_steps: bool = True
    entered_at: int | None = None  # the rank's own count, for a phase that was given its step


class Position(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How far a rank has got. The writer holds thousands, so the garbage collector skips them."""

    step: int = 0  # its count
    floor: int = 0  # no row of an earlier step need wait for it; past `step` after a flush()
    coming: tuple[WindowId, ...] = ()  # phases that it is inside, and windows still on its device
    calls: int = 0


class Rule(enum.StrEnum):
    """What the two numbers of a measure are."""

    TIME = enum.auto()  # seconds, and the steps or calls that they cover
    TOTAL_TIME = enum.auto()  # seconds in all
    RATE = enum.auto()  # an amount, and seconds; summed over ranks
    SHARE = enum.auto()  # the same, but averaged over ranks
    PAUSED = enum.auto()  # seconds inside phases
    STEPS = enum.auto()  # how many
    PEAK = enum.auto()  # a level, of which the highest counts
    OWN = enum.auto()  # a total and a weight, kept by rank alone
    HIGH = enum.auto()  # the same, and a high value is bad
    LOW = enum.auto()  # the same, and a low value is bad
    HIGHEST = enum.auto()  # a watched key's highest mean over one step, and that step
    BROKEN = enum.auto()  # the step at which a key stopped being finite, or infinity if unknown
    SPAN = enum.auto()  # when a phase began and ended, in Unix time


Pair: TypeAlias = tuple[float, float]
# How two windows of one rank combine. The other rules add.
_COMBINE: dict[Rule, Callable[[Pair, Pair], Pair]] = {
    Rule.TOTAL_TIME: lambda a, b: (a[0] + b[0], 1),
    Rule.PEAK: max,
    Rule.BROKEN: min,
    Rule.HIGHEST: lambda a, b: b if is_higher(b[0], a[0]) else a,
    Rule.SPAN: lambda a, b: (min(a[0], b[0]), max(a[1], b[1])),
}


class Measure(NamedTuple):
    """Two numbers from each rank that has them."""

    ranks: list[int]
    first: list[float]
    second: list[float]

    def ratios(self) -> list[float]:
        return list(map(operator.truediv, self.first, self.second))


class Partial(NamedTuple):
    senders: frozenset[int]
    shared: list[Table]
    by_rank: dict[tuple[Rule, str], Measure]

    @property
    def size(self) -> int:
        """Bytes, roughly, with Python's own."""
        cells = sum(table.states.size for table in self.shared)
        sketches = sum(len(table.keys) for table in self.shared if table.states.shape[2] > 2)
        measures = sum(300 + 80 * len(measure.ranks) for measure in self.by_rank.values())
        return 2000 + 60 * (cells + len(self.senders)) + 30_000 * sketches + measures

    def has_amounts(self) -> bool:
        return any(not AMOUNT_KEYS.keys().isdisjoint(table.keys) for table in self.shared)


def merge(parts: Sequence[Partial]) -> Partial:
    """One rank's parts must be in the order in which it recorded them."""
    if len(parts) == 1:
        return parts[0]
    senders = frozenset().union(*(part.senders for part in parts))
    by_rank: dict[tuple[Rule, str], Measure] = {}
    for part in parts:
        for name, measure in part.by_rank.items():
            whole = by_rank.get(name) or by_rank.setdefault(name, Measure([], [], []))
            for column, more in zip(whole, measure, strict=True):
                column += more  # type: ignore[operator]
    if len(senders) < sum(len(part.senders) for part in parts):
        by_rank = {name: _once_for_each_rank(name[0], one) for name, one in by_rank.items()}
    return Partial(senders, tables.merge(t for part in parts for t in part.shared), by_rank)


def _once_for_each_rank(rule: Rule, measure: Measure) -> Measure:
    combine = _COMBINE.get(rule, lambda a, b: (a[0] + b[0], a[1] + b[1]))
    pairs: dict[int, Pair] = {}
    for rank, first, second in zip(*measure, strict=True):
        pairs[rank] = combine(pairs[rank], (first, second)) if rank in pairs else (first, second)
    return Measure(list(pairs), *map(list, zip(*pairs.values(), strict=True)))
