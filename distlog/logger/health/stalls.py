"""Noticing that the whole job has stopped, and saying where."""

import math
import sys
import threading
import traceback
from collections.abc import Collection, Mapping

from distlog.job.ranks import name_ranks
from distlog.logger.wire import Stack

_MOST_GROUPS = 8


class StackSampler:
    """Each rank volunteers its stack while it is idle, so the writer never has to ask."""

    def __init__(self, stall_after: float, now: float) -> None:
        self._stall_after = stall_after
        self._calls = 0
        self._next = now + stall_after / 2

    def is_due(self, calls: int, now: float) -> bool:
        if calls != self._calls:
            self._calls, self._next = calls, now + self._stall_after / 2
        if now < self._next:
            return False
        self._next = now + self._stall_after / 4
        return True


def main_thread_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return "".join(traceback.format_stack(frame, limit=30)) if frame else "  (no Python frame)\n"


class StallWatch:
    def __init__(self, stall_after: float, lag: float, now: float) -> None:
        """`lag` is the longest that news from a live rank takes to arrive."""
        self._stall_after, self._lag = stall_after, lag
        self._calls: dict[int, int] = {}
        self._stacks: dict[int, tuple[float, Stack]] = {}
        self._active = now
        self._reported = False

    def note_calls(self, rank: int, calls: int, now: float) -> None:
        if self._calls.get(rank, 0) != calls:
            self._calls[rank], self._active, self._reported = calls, now, False

    def note_stack(self, rank: int, stack: Stack, now: float) -> None:
        self._stacks[rank] = now, stack._replace(text=sys.intern(stack.text))

    def report(
        self, ranks: Collection[int], hosts: Mapping[int, str], now: float
    ) -> tuple[list[int], str] | None:
        """Once per stall: the odd ranks (all, if none differs) and a message."""
        if self._reported or now - self._active < self._stall_after + self._lag:
            return None
        self._reported = True
        fresh = max(self._active + self._stall_after / 4, now - self._stall_after / 2 - self._lag)
        groups: dict[Stack, list[int]] = {}
        silent = []
        for rank in sorted(ranks):
            when, stack = self._stacks.get(rank, (-math.inf, None))
            if stack is not None and when >= fresh:
                groups.setdefault(stack, []).append(rank)
            else:
                silent.append(rank)
        lines = [f"no rank has recorded anything for {now - self._active:.0f} s"]
        if silent:
            lines.append(f"{_where(silent, hosts)}: no answer")
        odd_first = sorted(groups.items(), key=lambda group: len(group[1]))
        listed = odd_first[: _MOST_GROUPS - 1] + odd_first[_MOST_GROUPS - 1 :][-1:]
        for stack, held_by in listed:
            lines.append(f"{_where(held_by, hosts)}, at step {stack.step}:\n{stack.text.rstrip()}")
        if others := [rank for _, some in odd_first[_MOST_GROUPS - 1 : -1] for rank in some]:
            lines.append(f"{_where(others, hosts)}: in other places")
        usual = max(map(len, groups.values()), default=0)
        odd = silent + [rank for some in groups.values() if len(some) < usual for rank in some]
        return sorted(odd or ranks), "\n".join(lines)


def _where(ranks: list[int], hosts: Mapping[int, str]) -> str:
    names = list(dict.fromkeys(hosts.get(rank, "an unknown host") for rank in ranks))
    more = f" and {len(names) - 4} more hosts" if len(names) > 4 else ""
    return f"{name_ranks(ranks)} on {', '.join(names[:4])}{more}"
