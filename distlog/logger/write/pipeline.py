"""From a row that is ready to the records that outputs get. New stages go in the list here."""

import functools
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from distlog.job.notice import describe
from distlog.logger.health.row_watches import NonFiniteWatch, SpikeWatch, StragglerWatch
from distlog.logger.send.partial import Kind
from distlog.logger.write import rows
from distlog.logger.write.copies import Copies
from distlog.logger.write.pending import PendingRow, Ready
from distlog.logger.write.rank_values import RankValueLog
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import DraftRow, Finding, Stage
from distlog.logger.write.totals import RunningTotals
from distlog.run.records import Histogram, Record, Row
from distlog.run.writing.directory import ForDisk

Formula: TypeAlias = Callable[[Mapping[str, float]], Any]


class Outputs(Protocol):
    def to_disk(self, record: ForDisk) -> None: ...
    def to_sinks(self, record: Record) -> None: ...


class Pipeline:
    def __init__(
        self,
        roster: Roster,
        copies: Copies,
        totals: RunningTotals,
        formulas: Mapping[str, Formula],
        attempt: int,
        outputs: Outputs,
    ) -> None:
        self._copies = copies
        self._attempt = attempt
        self._outputs = outputs
        self._by_rank = RankValueLog(len(roster.heard), max(roster.heard), 0)
        self._stages: list[Stage] = [
            totals,
            functools.partial(_add_derived, formulas),
            NonFiniteWatch(),
            SpikeWatch(),
            StragglerWatch(roster),
        ]

    def publish(self, ready: Ready) -> list[Finding]:
        """Hand the row to the outputs, and return the alerts that it gives."""
        pending, outputs = ready.row, self._outputs
        assert pending.written is not None
        heading = pending.heading
        row = rows.finish(heading, pending.written, self._copies, pending.missing, ready.is_first)
        findings = row.mistakes
        for stage in self._stages:
            try:
                findings.extend(stage(row))
            except Exception as error:  # the row itself is still right
                findings.append(Finding.of_a_fault(error))
        records = self._records(row, row.values)
        if ready.for_disk:
            by_rank = self._by_rank.add(heading, row.automatic.by_rank, ready.is_first)
            for record in (*records, *by_rank):
                outputs.to_disk(record)
        if ready.for_sinks:
            news = _news(pending, row.values)
            for record in records if news is row.values else self._records(row, news):
                outputs.to_sinks(record)
        return [one._replace(step=heading.step) if one.step is None else one for one in findings]

    def write_values_by_rank(self, now: float, *, final: bool) -> None:
        for values in self._by_rank.due(now, final=final):
            self._outputs.to_disk(values)

    def _records(self, row: DraftRow, values: dict[str, float]) -> list[Row | Histogram]:
        if not values:
            return []
        heading, now, step = row.heading, time.time(), row.heading.step
        logged_at = heading.count if heading.kind is Kind.POINT and heading.count < step else None
        ranks, missing = len(row.senders), tuple(sorted(row.missing))
        found: list[Row | Histogram] = [
            Row(step, values, heading.phase or None, now, self._attempt, ranks, missing, logged_at)
        ]
        for key, bins in row.histograms.items():
            if f"{key}/count" in values:  # so not where ranks are missing, or it is unchanged
                found.append(Histogram(step, key, *bins, now))
        return found


def _news(row: PendingRow, values: dict[str, float]) -> dict[str, float]:
    """What sinks have not had of these values."""
    shown, row.shown = row.shown, values
    was_missing, row.shown_missing = row.shown_missing, row.missing
    if not shown or was_missing != row.missing:
        return values
    # Compared as text, so that a NaN equals itself.
    return {key: value for key, value in values.items() if str(shown.get(key)) != str(value)}


def _add_derived(formulas: Mapping[str, Formula], row: DraftRow) -> Iterator[Finding]:
    for key, formula in list(formulas.items()):  # another thread may add one meanwhile
        if key in row.own_keys:
            continue
        try:
            result = formula(dict(row.values))
            if result is not None:
                row.values[key] = _number(result)
        except KeyError:
            pass
        except OverflowError:  # where torch and NumPy give infinity, `math` raises
            row.values[key] = math.inf
        except (Exception, SystemExit) as error:
            message = f"the function for {key!r} raised {describe(error)}, so that key is left out"
            yield Finding("derive", message, once=key, key=key)


def _number(result: Any) -> float:
    result = result.item() if hasattr(result, "item") else result
    if not isinstance(result, numbers.Real):
        raise TypeError(f"it gave a {type(result).__name__}, where a number is needed")
    if not isinstance(result, numbers.Integral):
        return float(result)
    whole = int(result)
    return whole if whole.bit_length() < 1024 else math.inf if whole > 0 else -math.inf
