"""The stage that keeps running totals, and says what a resume has missed or hidden."""

import bisect
from collections.abc import Iterator
from fractions import Fraction

from distlog.logger.send.partial import AMOUNT_KEYS, Start
from distlog.logger.write.rows import Draft, Finding
from distlog.run.writing.history import Earlier

_MOST_ROWS = 20_000  # more than the collator can keep for correction


class Totals:
    """Rows come in step order, and after a correction every later row comes again."""

    def __init__(self, *, may_hide_rows: bool) -> None:
        self.earlier = Earlier()  # to be set before the first row
        self._warns_of_hiding = not may_hide_rows
        self._base: dict[str, float] | None = None
        self._steps: list[int] = []
        self._totals: list[dict[str, float]] = []

    def __call__(self, row: Draft) -> Iterator[Finding]:
        (step, phase), start = row.heading.id, row.heading.start
        if phase or not row.heading.has_steps:
            return
        amounts = {
            f"total/{u}": row.reserved[k] for k, u in AMOUNT_KEYS.items() if k in row.reserved
        }
        if self._warns_of_hiding and step > start.step:  # a row at step 0 hides nothing yet
            self._warns_of_hiding = False
            if self.earlier.has_rows and not (start.step or start.is_given):
                yield Finding("resume", _HIDDEN)
        if self._base is None:
            self._base = dict(self.earlier.totals)
            if start.step:
                yield from self._resume(start, amounts, max(step - start.step, 1))
        place = bisect.bisect_left(self._steps, step)
        totals = dict(self._totals[place - 1] if place else self._base)
        for key, amount in amounts.items():
            totals[key] = totals.get(key, 0) + amount
        end = place + (self._steps[place : place + 1] == [step])
        self._steps[place:end], self._totals[place:end] = [step], [totals]
        if len(self._steps) > 2 * _MOST_ROWS:
            self._base = self._totals[_MOST_ROWS - 1]
            del self._steps[:_MOST_ROWS], self._totals[:_MOST_ROWS]
        for key, total in totals.items():
            row.values.setdefault(key, total)

    def _resume(self, start: Start, amounts: dict[str, float], steps: int) -> Iterator[Finding]:
        assert self._base is not None
        earlier, gap = self.earlier, start.step - self.earlier.step
        # A new run may well begin with step(to=50), whose amounts then cover all fifty steps.
        is_new = start.is_inferred and not earlier.has_rows
        guessed = [key for key in amounts if key not in earlier.totals and not is_new]
        for key in guessed:
            self._base[key] = _scaled(amounts[key], start.step, steps)
        for key, amount in earlier.last_amounts.items() if gap else ():
            self._base[key] += _scaled(amount, gap, earlier.last_steps)
        said = []
        if gap and earlier.has_attempts:
            said.append(
                f"this attempt resumes from step {start.step}, but no row covers "
                f"{_span(earlier.step, start.step)}: that window was open when the checkpoint was "
                "saved. Call flush() on every rank before saving a checkpoint"
            )
            if self._base:
                said.append("Totals count those steps at the nearest row's amount per step")
        elif guessed:
            said.append(
                f"no earlier row has {' or '.join(guessed)}, so {_span(0, start.step)} count at "
                "the nearest row's amount per step"
            )
        if said:
            yield Finding("resume", ". ".join(said), step=start.step)


_HIDDEN = (
    "this attempt was given no start step, so it counts from 0 and hides the earlier attempts' "
    "rows. Nothing is deleted. To resume, call load_state_dict() or pass start_step=; to start "
    "again on purpose, pass start_step=0"
)


def _span(after: int, last: int) -> str:
    return f"step {last}" if last == after + 1 else f"steps {after + 1}-{last}"


def _scaled(amount: float, steps: int, per: int) -> float:
    return round(Fraction(amount) * steps / per) if type(amount) is int else amount * steps / per
