"""Noticing ranks that disagree about steps: where they start, their schedule, a phase's count."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from distlog.logger.send.partial import Heading, Origin, Partial, Start
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding
from distlog.primitives.collectives.rollcall import contrast

_MOST_ROWS, _MOST_PHASES = 32, 1_000


class StartWatch:
    def __init__(self, resumes: bool) -> None:
        """`resumes` says that earlier attempts have left rows."""
        self._resumes = resumes
        self._first: tuple[int, int] | None = None  # a rank, and its start
        self._has_logged_at_zero = False

    def note_partial(self, heading: Heading) -> None:
        self._has_logged_at_zero |= heading.step == 0 and not heading.is_pinned

    def see(self, rank: int, start: Start) -> Iterator[Finding]:
        # Ranks may well give their first step different counts.
        if start.origin in (Origin.NONE, Origin.GIVEN):
            other, theirs = self._first = self._first or (rank, start.step)
            if theirs != start.step:
                message = (
                    f"rank {other} counts from step {theirs} but rank {rank} from step "
                    f"{start.step}, so rows mix different steps; call load_state_dict(), or pass "
                    "start_step=, on every rank"
                )
                yield Finding("step_mismatch", message, sorted([other, rank]), once="start")
        is_resumed = self._resumes and start.step and start.origin is not Origin.FABRIC
        if is_resumed and self._has_logged_at_zero:
            message = (
                f"values were logged at step 0 before this attempt knew that it resumes from step "
                f"{start.step}; pass start_step=, or call load_state_dict(), before recording"
            )
            yield Finding("step_mismatch", message, [rank], once="start")


def different_schedules(every: Mapping[int, str], writer: int) -> Iterator[Finding]:
    if odd := [rank for rank, own in every.items() if own != every[writer]]:
        message = (
            f"every is {contrast(sorted(every.items()))}, so all ranks' windows follow the "
            f"writer's, {every[writer]}; give every rank the same"
        )
        yield Finding("step_mismatch", message, odd, once="every")


@dataclasses.dataclass
class _Entries:
    ranks: set[int] = dataclasses.field(default_factory=set)
    began: float = math.inf
    ended: float = -math.inf


class PhaseWatch:
    """Neighbouring rows of a phase with no rank in common are only suspect: ranks may take turns.

    It takes more: the ranks were inside at the same time, or their counts stay apart.
    """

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
