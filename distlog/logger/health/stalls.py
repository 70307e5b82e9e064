"""Noticing that the whole job has stopped, and saying where."""

import msgspec

from distlog.logger.health.hangs import explain_hang
from distlog.logger.health.probes.flight_recorder import Collective
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding

_MOST_GROUPS = 8
ANSWER_WITHIN = 2.0  # seconds that a rank may spend on its answer


class Whereabouts(msgspec.Struct, array_like=True, tag=True):
    """A rank's answer when the writer asks where it is: first its stack, then its collectives."""

    step: int
    stack: str = ""
    collectives: tuple[Collective, ...] | None = None


class StallWatch:
    """Stacks are asked for first, and put on disk: reading NCCL's record can freeze a rank."""

    def __init__(self, roster: Roster, stall_after: float, lag: float, now: float) -> None:
        """`lag` is the longest that news from a live rank takes to arrive."""
        self.question = 0  # every rank answers each new number once
        self._roster = roster
        self._stall_after = stall_after
        self._lag = lag
        self._calls = 0
        self._active = now  # when a rank last recorded anything
        self._asked: float | None = None  # None while no answers are awaited
        self._stacks: dict[int, Whereabouts] = {}
        self._collectives: dict[int, tuple[Collective, ...]] = {}
        self._has_stalled = False

    @property
    def has_only_stacks(self) -> bool:
        return self.question % 2 == 1

    def note_answer(self, rank: int, answer: Whereabouts) -> None:
        if answer.collectives is None:
            self._stacks[rank] = answer
        else:
            self._collectives[rank] = answer.collectives

    def ask_for_collectives(self, now: float) -> None:
        """Call once the report with stacks alone is on disk."""
        self._ask(self.question + 1, now)

    def report(self, now: float) -> Finding | None:
        """Twice for each stall: with stacks alone, and after `ask_for_collectives` in full."""
        if self._calls != self._roster.calls:
            self._calls, self._active, self._has_stalled = self._roster.calls, now, False
            self._asked = None if self.has_only_stacks else self._asked
        if not self._has_stalled and now - self._active >= self._stall_after + self._lag:
            self._has_stalled, self._stacks, self._collectives = True, {}, {}
            self._ask(self.question + 1 + self.question % 2, now)
        if self._asked is None:
            return None
        if self.has_only_stacks:
            awaited = self._roster.present - self._stacks.keys()
        else:
            awaited = self._stacks.keys() - self._collectives.keys()
        if awaited and now - self._asked < self._lag + ANSWER_WITHIN:
            return None
        self._asked = None
        return self._finding(now)

    def _ask(self, question: int, now: float) -> None:
        self.question, self._asked = question, now

    def _finding(self, now: float) -> Finding:
        """Its ranks are the odd ones, or all if none differs."""
        silent = sorted(self._roster.present - self._stacks.keys())
        blamed, lines = explain_hang(self._collectives, silent)
        lines.insert(0, f"no rank has recorded anything for {now - self._active:.0f} s")
        groups: dict[tuple[int, str], list[int]] = {}
        for rank, answer in sorted(self._stacks.items()):
            groups.setdefault((answer.step, answer.stack), []).append(rank)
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
