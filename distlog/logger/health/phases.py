"""Noticing ranks that enter one phase at different counts, and so split its row.

Neighbouring rows of a phase with no rank in common are only suspect, since ranks may take turns on
purpose. It takes more: the ranks were inside at the same time, or their counts stay apart.
"""

import dataclasses
import math
from collections.abc import Iterator

from distlog.logger.send.partial import Heading, Partial
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding
from distlog.primitives.collectives.rollcall import contrast

_MOST_ROWS, _MOST_PHASES = 32, 1_000


@dataclasses.dataclass
class _Entries:
    ranks: set[int] = dataclasses.field(default_factory=set)
    began: float = math.inf
    ended: float = -math.inf


class PhaseWatch:
    def __init__(self, roster: Roster, lag: float) -> None:
        """`lag` is the longest that news from a live rank takes to arrive."""
        self._roster = roster
        self._lag = lag
        self._rows: dict[str, dict[int, _Entries]] = {}
        self._unchecked: dict[str, float] = {}
        self._reported: set[str] = set()

    def see(self, heading: Heading, window: Partial, now: float) -> None:
        step, phase = heading.step, heading.phase
        spans = [report.span for report in window.reports if report.span]
        if not spans or heading.is_pinned or phase in self._reported:
            return
        if len(self._rows) >= _MOST_PHASES and phase not in self._rows:
            self._unchecked.pop(oldest := next(iter(self._rows)), None)
            del self._rows[oldest]
        rows = self._rows.setdefault(phase, {})
        row = rows.setdefault(step, _Entries())
        row.ranks |= window.senders
        row.began = min(row.began, *[began for began, _ in spans])
        row.ended = max(row.ended, *[ended for _, ended in spans])
        if len(rows) > _MOST_ROWS:
            del rows[min(rows)]
        self._unchecked[phase] = now

    def check(self, now: float, *, final: bool = False) -> Iterator[Finding]:
        due = [phase for phase, seen in self._unchecked.items() if now - seen > self._lag]
        for phase in list(self._rows) if final else due:
            self._unchecked.pop(phase, None)
            for rows in _disjoint_runs(self._rows[phase]):
                if len(rows) > 1 and self._are_one_pass(rows, final):
                    self._reported.add(phase)
                    del self._rows[phase]
                    counts = sorted((r, step) for step, row in rows.items() for r in row.ranks)
                    message = (
                        f"phase {phase!r} was entered at {contrast(counts, 'step {}'.format)}, so "
                        "its rows each lack some ranks; give all ranks the same "
                        f"phase({phase!r}, step=...)"
                    )
                    yield Finding("step_mismatch", message, [r for r, _ in counts], max(rows))
                    break

    def _are_one_pass(self, rows: dict[int, _Entries], final: bool) -> bool:
        first, second, *_ = rows.values()
        if max(first.began, second.began) < min(first.ended, second.ended):
            return True
        counts = self._roster.counts
        if final and not self._roster.present:
            return len({counts[rank] for row in rows.values() for rank in row.ranks}) > 1
        return all(counts[rank] == min(rows) for rank in first.ranks)


def _disjoint_runs(rows: dict[int, _Entries]) -> Iterator[dict[int, _Entries]]:
    run: dict[int, _Entries] = {}
    for step in sorted(rows):
        if any(not row.ranks.isdisjoint(rows[step].ranks) for row in run.values()):
            yield run
            run = {}
        run[step] = rows[step]
    yield run
