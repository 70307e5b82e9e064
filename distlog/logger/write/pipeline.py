"""From the rows that are ready to the records that outputs get."""

import functools
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from distlog.job.notice import internal_error
from distlog.logger.health.non_finite import NonFiniteWatch
from distlog.logger.health.stragglers import StragglerWatch
from distlog.logger.health.watched import SpikeWatch
from distlog.logger.write import rows
from distlog.logger.write.collator import Ready
from distlog.logger.write.derived import Formula, add_derived
from distlog.logger.write.rank_values import RankValueLog
from distlog.logger.write.rows import Finding, Stage
from distlog.logger.write.totals import Totals
from distlog.run.records import Histogram, Row
from distlog.run.writing.directory import RankValues


class Records(NamedTuple):
    for_disk: list[Row | Histogram | RankValues]
    for_sinks: list[Row | Histogram]
    findings: list[Finding]


class Pipeline:
    def __init__(
        self, totals: Totals, formulas: Mapping[str, Formula], by_rank: RankValueLog, attempt: int
    ) -> None:
        self._by_rank, self._attempt = by_rank, attempt
        self._stages: list[Stage] = [
            totals,
            functools.partial(add_derived, formulas),
            rows.name_mistakes,
            NonFiniteWatch(),
            SpikeWatch(),
            StragglerWatch(),
        ]

    def records(self, ready: Ready) -> Records:
        row = rows.finish(
            ready.heading, ready.partial, is_complete=ready.is_complete, is_first=ready.is_first
        )
        (step, phase), now = ready.heading.id, time.time()
        findings = [f._replace(step=step) if f.step is None else f for f in self._run_stages(row)]
        found = Records([], [], findings)

        def records_of(values: dict[str, float]) -> Iterator[Row | Histogram]:
            if values:
                yield Row(step, values, phase or None, now, self._attempt, len(row.partial.senders))
            for key, bins in row.histograms.items():
                if f"{key}/count" in values:
                    yield Histogram(step, key, *bins, now)

        if ready.for_disk:
            found.for_disk.extend(records_of(row.values))
            by_rank = row.automatic.by_rank
            found.for_disk.extend(self._by_rank.add(ready.heading.id, by_rank, ready.is_first))
        if ready.for_sinks:
            news, sent = row.values, ready.sent
            if sent:  # compared as text, so that a NaN equals itself
                news = {key: v for key, v in news.items() if str(sent.get(key)) != str(v)}
            sent.update(news)
            found.for_sinks.extend(records_of(news))
        return found

    def _run_stages(self, row: rows.Draft) -> Iterator[Finding]:
        for stage in self._stages:
            try:
                yield from stage(row)
            except Exception as error:  # the row itself is still right
                yield Finding("internal", internal_error(error), once=repr(type(error)))
