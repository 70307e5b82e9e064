"""Noticing that the whole job has stopped, and saying where."""

from typing import NamedTuple

from distlog.logger.health.hangs import explain_hang
from distlog.logger.health.probes.flight_recorder import Collective
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding

_MOST_GROUPS = 8
ANSWER_WITHIN = 2.0  # seconds that a rank may spend on its answer


class Whereabouts(NamedTuple):
    """A rank's answer, when the writer asks where it is."""

    step: int
    stack: str
    collectives: tuple[Collective, ...] = ()


class StallWatch:
    def __init__(self, roster: Roster, stall_after: float, lag: float, now: float) -> None:
        """`lag` is the longest that news from a live rank takes to arrive."""
        self.question = 0  # every rank answers each new number once
        self._roster, self._stall_after, self._lag = roster, stall_after, lag
        self._calls, self._active = 0, now
        self._asked: float | None = None
        self._answers: dict[int, Whereabouts] = {}
        self._reported = False

    def note_answer(self, rank: int, answer: Whereabouts) -> None:
        if self._asked is not None:
            self._answers[rank] = answer

    def report(self, now: float) -> Finding | None:
        """Once for each stall. Its ranks are the odd ones, or all if none differs."""
        if self._calls != self._roster.calls:
            self._calls, self._active = self._roster.calls, now
            self._asked, self._answers, self._reported = None, {}, False
        if self._reported or now - self._active < self._stall_after + self._lag:
            return None
        if self._asked is None:
            self._asked, self.question = now, self.question + 1
        silent = sorted(self._roster.present - self._answers.keys())
        if silent and now - self._asked < self._lag + ANSWER_WITHIN:
            return None
        answers, self._answers, self._reported = self._answers, {}, True
        blamed, lines = explain_hang({r: one.collectives for r, one in answers.items()}, silent)
        lines.insert(0, f"no rank has recorded anything for {now - self._active:.0f} s")
        groups: dict[tuple[int, str], list[int]] = {}
        for rank in sorted(answers):
            groups.setdefault(answers[rank][:2], []).append(rank)
        where = self._roster.where
        if silent:
            lines.append(f"{where(silent)}: no answer")
        odd_first = sorted(groups.items(), key=lambda group: len(group[1]))
        listed = odd_first[: _MOST_GROUPS - 1] + odd_first[_MOST_GROUPS - 1 :][-1:]
        for (step, stack), held_by in listed:
            lines.append(f"{where(held_by)}, at step {step}:\n{stack.rstrip()}")
        if others := [rank for _, some in odd_first[_MOST_GROUPS - 1 : -1] for rank in some]:
            lines.append(f"{where(others)}: in other places")
        usual = max(map(len, groups.values()), default=0)
        odd = blamed or [rank for some in groups.values() if len(some) < usual for rank in some]
        return Finding("stall", "\n".join(lines), sorted({*silent, *odd} or self._roster.present))
