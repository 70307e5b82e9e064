"""Having every rank close its window at one step, for `state_dict()` and the writer's endings.

The writer posts a request, and each rank's dispatcher cuts its window there and answers with its
totals. Plain data and a clock; no threads and no store.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

from distlog.logger.send.mailbox import Request
from distlog.logger.send.messages import Answer
from distlog.logger.send.partial import Totals
from distlog.logger.write import windows
from distlog.logger.write.roster import Roster

PATIENCE = 4.0  # seconds, which leaves `state_dict()` time for the disk and the way back


@dataclasses.dataclass
class Checkpoint:
    request: Request
    began: float
    replies: dict[int, Callable[[Totals], None]]  # for each rank that has asked
    answers: dict[int, Answer] = dataclasses.field(default_factory=dict)
    reached: set[int] = dataclasses.field(default_factory=set)  # have answered from the step itself


class Checkpoints:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._serials = itertools.count(1)
        self._open: dict[int, Checkpoint] = {}
        self._last: Request | None = None

    @property
    def requests(self) -> tuple[Request, ...]:
        asked = [checkpoint.request for checkpoint in self._open.values()]
        return (*asked, self._last) if self._last else tuple(asked)

    def ask(self, rank: int, step: int, reply: Callable[[Totals], None], now: float) -> None:
        for checkpoint in self._open.values():
            if checkpoint.request.step == step:
                checkpoint.replies[rank] = reply
                return
        request = Request(next(self._serials), step)
        self._open[request.serial] = Checkpoint(request, now, {rank: reply})

    def ask_for_everything(self, step: int) -> None:
        """The writer is about to close, at this count."""
        self._last = self._last or Request(next(self._serials), step, is_last=True)

    def note_answer(self, rank: int, answer: Answer) -> None:
        roster = self._roster
        roster.counts[rank] = max(roster.counts[rank], answer.step)
        if self._last and answer.serial == self._last.serial:
            roster.active.discard(rank)
            roster.cut_short.add(rank)
        elif checkpoint := self._open.get(answer.serial):
            checkpoint.answers[rank] = answer
            if answer.step == checkpoint.request.step:
                checkpoint.reached.add(rank)

    def absent(self, checkpoint: Checkpoint, now: float) -> set[int]:
        """The ranks whose totals at the step are not known."""
        roster, askers = self._roster, checkpoint.replies.keys()
        absent = roster.active - checkpoint.reached
        if now - checkpoint.began > windows.RESTING:
            behind = absent & checkpoint.answers.keys()
            absent -= {rank for rank in behind if roster.rests_apart(rank, askers)}
        return absent

    def take_due(self, now: float, is_busy: Callable[[Checkpoint], bool]) -> list[Checkpoint]:
        """Those for which nothing more is to be waited."""
        due = [
            checkpoint
            for checkpoint in self._open.values()
            if now - checkpoint.began >= PATIENCE
            or not (self._awaits_a_rank(checkpoint, now) or is_busy(checkpoint))
        ]
        for checkpoint in due:
            del self._open[checkpoint.request.serial]
        return due

    def _awaits_a_rank(self, checkpoint: Checkpoint, now: float) -> bool:
        """One that has yet to start its Logger has had its time since the writer's started."""
        roster, step = self._roster, checkpoint.request.step
        given_up = {rank for rank in roster.late if not roster.will_send(rank, step, now)}
        awaited = self.absent(checkpoint, now) - given_up
        return any(now < PATIENCE or roster.heard[rank] > -math.inf for rank in awaited)
