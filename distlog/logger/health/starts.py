"""Noticing a resume that only some ranks, or only some rows, knew of."""

from distlog.logger.wire import PackedWindow


class StartWatch:
    def __init__(self, resumes: bool) -> None:
        """`resumes` says that earlier attempts have left rows."""
        self._resumes = resumes
        self._first: tuple[int, int] | None = None
        self._has_logged_at_zero = self._reported = False

    def see(self, rank: int, window: PackedWindow) -> tuple[list[int], str] | None:
        """The ranks and a message, once."""
        start = window.start
        self._has_logged_at_zero |= window.name.step == 0 and bool(window.schema.columns)
        if self._reported or window.name.step <= start.step:
            return None
        if not start.is_inferred:  # ranks may well give their first step(to=) different counts
            other, theirs = self._first = self._first or (rank, start.step)
            if theirs != start.step:
                self._reported = True
                return sorted([other, rank]), (
                    f"rank {other} counts from step {theirs} but rank {rank} from step "
                    f"{start.step}, so rows mix different steps; call load_state_dict(), or pass "
                    "start_step=, on every rank"
                )
        if self._resumes and self._has_logged_at_zero and start.step > 0:
            self._reported = True
            return [rank], (
                f"values were logged at step 0 before this attempt knew that it resumes from step "
                f"{start.step}; pass start_step=, or call load_state_dict(), before recording"
            )
        return None
