"""Noticing ranks that disagree about where they count from, or about their schedule."""

from collections.abc import Iterator, Mapping

from distlog.logger.send.partial import Heading, Origin, Start
from distlog.logger.write.rows import Finding
from distlog.primitives.collectives.rollcall import contrast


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


def different_schedules(every: Mapping[int, str], writer: int) -> Finding | None:
    if odd := [rank for rank, own in every.items() if own != every[writer]]:
        message = (
            f"every is {contrast(sorted(every.items()))}, so all ranks' windows follow the "
            f"writer's, {every[writer]}; give every rank the same"
        )
        return Finding("step_mismatch", message, odd, once="every")
    return None
