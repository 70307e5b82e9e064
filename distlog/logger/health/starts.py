"""Noticing a resume that only some ranks, or only some rows, knew of."""

from distlog.logger.send.partial import Heading, Partial
from distlog.logger.write.rows import Finding


class StartWatch:
    def __init__(self, resumes: bool) -> None:
        """`resumes` says that earlier attempts have left rows."""
        self._resumes = resumes
        self._first: tuple[int, int] | None = None
        self._resumed_from = 0
        self._has_logged_at_zero = self._reported = False

    def see(self, heading: Heading, window: Partial) -> Finding | None:
        """At most one finding in a job."""
        start, step, rank = heading.start, heading.id.step, min(window.senders)
        if self._reported or heading.entered_at is not None:
            return None
        self._has_logged_at_zero |= step == 0
        found = None
        if step > start.step:
            self._resumed_from = max(self._resumed_from, start.step)
        # Ranks may well give their first step(to=) different counts.
        if step > start.step and not start.is_inferred:
            other, theirs = self._first = self._first or (rank, start.step)
            if theirs != start.step:
                message = (
                    f"rank {other} counts from step {theirs} but rank {rank} from step "
                    f"{start.step}, so rows mix different steps; call load_state_dict(), or pass "
                    "start_step=, on every rank"
                )
                found = Finding("step_mismatch", message, sorted([other, rank]))
        if not found and self._resumes and self._has_logged_at_zero and self._resumed_from:
            message = (
                f"values were logged at step 0 before this attempt knew that it resumes from step "
                f"{self._resumed_from}; pass start_step=, or call load_state_dict(), before "
                "recording"
            )
            found = Finding("step_mismatch", message, [rank])
        self._reported = found is not None
        return found
