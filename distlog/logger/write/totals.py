"""The stage that gives a row its totals, and says what a resume has missed or hidden.

Each window carries its rank's totals since the attempt began. So a row's totals depend on no other
row, and are right again as soon as every rank is there.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import msgspec

from distlog.logger.send.partial import (
    ExactAmounts,
    Kind,
    Origin,
    Report,
    Start,
    Totals,
    add_amounts,
    as_numbers,
    for_the_store,
)
from distlog.logger.write.by_rank import ByRank, by_key
from distlog.logger.write.copies import Copies
from distlog.logger.write.rows import DraftRow, Finding, mesh_findings
from distlog.run.writing.history import Earlier

_MOST_REMEMBERED = 50_000  # windows, over all ranks
_HIDDEN = (
    "this attempt was given no start step, so it counts from 0 and hides the earlier attempts' "
    "rows. Nothing is deleted. To resume, call load_state_dict() or pass start_step=; to start "
    "again on purpose, pass start_step=0"
)


class _Reached(msgspec.Struct, gc=False):
    """One rank's totals at a window. As tuples, thousands would bring on full collections."""

    step: int
    totals: ExactAmounts


class RunningTotals:
    def __init__(self, ranks: Sequence[int], copies: Copies, *, may_hide_rows: bool) -> None:
        self.start = Start()  # these two are set before the first window's row
        self.earlier = Earlier()
        self.latest: tuple[int, Totals] | None = None  # of the highest whole row
        self._copies = copies
        self._may_hide_rows = may_hide_rows
        self._depth = max(_MOST_REMEMBERED // len(ranks), 4)
        self._by_rank: dict[int, deque[_Reached]] = {}
        self._base: dict[str, float] | None = None  # the totals at the start
        self._to_say: list[Finding] = []

    def note(self, step: int, reports: list[Report]) -> None:
        for report in reports:
            if report.totals:
                if report.rank not in self._by_rank:
                    self._by_rank[report.rank] = deque(maxlen=self._depth)
                self._by_rank[report.rank].append(_Reached(step, report.totals))

    def had_window_at(self, rank: int, step: int) -> bool:
        """Or gives no amounts at all."""
        windows = self._by_rank.get(rank)
        return windows is None or any(one.step == step for one in windows)

    def at(self, step: int, known: Mapping[int, ExactAmounts], is_exact: bool = True) -> Totals:
        """A rank that is not in `known` counts with its last window up to that step."""
        by_rank = self._of_each_rank(step, known)
        own = {unit: self._copies.total(each) for unit, each in _by_unit(by_rank or {}).items()}
        if self._base is None and is_exact:
            self._base = self._resume(own, max(step - self.start.step, 1))
        base = self._saved_totals() if self._base is None else self._base
        return Totals(for_the_store(add_amounts([base, own])), is_exact and by_rank is not None)

    def __call__(self, row: DraftRow) -> Iterator[Finding]:
        step, start = row.heading.step, self.start
        if row.heading.kind is not Kind.WINDOW:
            return
        if step > start.step and not self._may_hide_rows:  # a row at step 0 hides nothing yet
            self._may_hide_rows = True
            if self.earlier.has_rows and not start.step and start.origin is not Origin.GIVEN:
                yield Finding("resume", _HIDDEN)
        known = {report.rank: report.totals for report in row.reports if report.totals}
        if row.missing or not (known or any(report.steps for report in row.reports)):
            return
        totals = self.at(step, known)
        if totals.is_exact:
            for unit, total in as_numbers(totals.amounts).items():
                row.values.setdefault(f"total/{unit}", total)
            if self.latest is None or self.latest[0] <= step:
                self.latest = step, totals
        while self._to_say:
            yield self._to_say.pop(0)
        if self._copies.keeps_ranks_apart:
            yield from mesh_findings(self._copies.check_amounts(_by_unit(known)))

    def _of_each_rank(
        self, step: int, known: Mapping[int, ExactAmounts]
    ) -> dict[int, ExactAmounts] | None:
        """None if some rank's window at that step is no longer remembered."""
        found = dict(known)
        for rank in self._by_rank.keys() - known.keys():
            windows = self._by_rank[rank]
            own = next((one.totals for one in reversed(windows) if one.step <= step), None)
            if own is None and len(windows) == self._depth:
                return None
            found[rank] = own or {}
        return found

    def _saved_totals(self) -> dict[str, float]:
        """From the checkpoint, unless it had to guess and the directory knows better."""
        saved = self.start.totals
        if saved is not None and (saved.is_exact or self.earlier.step != self.start.step):
            return as_numbers(saved.amounts)
        return dict(self.earlier.totals)

    def _resume(self, amounts: dict[str, float], steps: int) -> dict[str, float]:
        """The totals at the start. This attempt has given `amounts` over its first `steps`."""
        start, earlier, base = self.start, self.earlier, self._saved_totals()
        if not start.step:
            return {}
        gap = start.step - earlier.step
        is_inferred = start.origin in (Origin.FIRST_STEP, Origin.FABRIC)
        # A job that names only some of its steps goes on one stride after its last row.
        if is_inferred and (not earlier.has_rows or gap + 1 == earlier.last_steps):
            return base
        said = []
        if gap and earlier.has_attempts and (base or start.origin is not Origin.FABRIC):
            said.append(
                f"this attempt resumes from step {start.step}, but no whole row covers "
                f"{_span(earlier.step, start.step)}"
            )
        if start.totals is None:
            if guessed := self._guess(base, gap, amounts, steps):
                said.append(f"totals count {guessed} at the nearest row's amount per step")
            if said and not is_inferred:
                said.append("save state_dict() with each checkpoint, and load it to resume")
        elif gap and not start.totals.is_exact:
            said.append(
                "some ranks did not answer when the checkpoint was saved, so totals are low"
            )
        if said:
            self._to_say.append(Finding("resume", "; ".join(said), step=start.step))
        return base

    def _guess(
        self, base: dict[str, float], gap: int, amounts: dict[str, float], steps: int
    ) -> str:
        """Add to `base` for the steps that no row has totals for, and name those steps."""
        start, earlier, guessed = self.start.step, self.earlier, ""
        for unit, amount in earlier.last_amounts.items() if gap else ():
            base[unit] += _scaled(amount, gap, earlier.last_steps)
            guessed = _span(earlier.step, start)
        for unit in [unit for unit in amounts if unit not in base]:
            base[unit] = _scaled(amounts[unit], start, steps)
            guessed = _span(0, start)
        return guessed


def _by_unit(by_rank: Mapping[int, ExactAmounts]) -> dict[str, ByRank[float]]:
    return {
        unit: ByRank(ranks, [int(one) if isinstance(one, str) else one for one in amounts])
        for unit, (ranks, amounts) in by_key([*by_rank], by_rank.values()).items()
    }


def _span(after: int, last: int) -> str:
    return f"step {last}" if last == after + 1 else f"steps {after + 1}-{last}"


def _scaled(amount: float, steps: int, per: int) -> float:
    return round(Fraction(amount) * steps / per) if type(amount) is int else amount * steps / per
