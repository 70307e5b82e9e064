"""Noticing ranks that vanish, and telling the cause of an ending from its echoes.

When one rank dies, the others crash in their next collective, or the launcher sends them SIGTERM.
Those alerts are held for a moment, so that the death can be named first.
"""

import math
from collections.abc import Callable

from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding
from distlog.run.records import Alert

LONGEST_HOLD = 1.7  # seconds; under the writer's patience when it is ending too


class DeathWatch:
    def __init__(
        self, roster: Roster, heartbeat: float, is_running: Callable[[int], bool | None]
    ) -> None:
        """`is_running` knows of the ranks on this host, and gives None for the others."""
        self.lost: dict[int, float] = {}  # when each was last heard; if heard again, it is back
        self._roster = roster
        self._heartbeat = heartbeat
        self._is_running = is_running
        self._held: list[Alert] = []
        self._held_since = math.inf
        self._gone_since: dict[int, float] = {}
        self._checked = -math.inf

    def hold(self, alert: Alert, now: float) -> None:
        self._held.append(alert)
        self._held_since = min(self._held_since, now)

    def check(
        self, own_rank: int, polled: float, now: float, *, final: bool = False
    ) -> tuple[list[Finding], list[Alert]]:
        """The `lost` and `returned` alerts that are due, and the alerts that may follow them.

        The latest complete reading of all ranks' boxes began at `polled`.
        """
        roster = self._roster
        found = []
        if back := sorted(rank for rank, heard in self.lost.items() if heard != roster.heard[rank]):
            away = max(roster.heard[rank] - self.lost.pop(rank) for rank in back)
            message = f"{roster.where(back)} answered again after {away:.0f} s, and was not lost"
            found.append(Finding("returned", message, back))
        if not (final or self._held or polled - self._checked >= self._heartbeat):
            return found, []
        self._checked = polled
        others = roster.present - self.lost.keys() - {own_rank}
        is_over = final or now - self._held_since >= LONGEST_HOLD
        quiet = roster.silence
        if is_over and self._held:
            # Reports are rare in a large job, but there most ranks' closing shows who had time.
            most_closed = 2 * len(others) <= len(roster.heard)
            quiet = 1.25 * (min(self._heartbeat, 1) if most_closed else self._heartbeat)
        least = 0 if self._held else min(1.25 * self._heartbeat, quiet)
        suspects = [r for r in others if least <= polled - roster.heard[r] < math.inf]
        if final and now - polled < self._heartbeat:  # no later reading will come
            self._gone_since = dict.fromkeys(suspects, -math.inf)
        if any(self._is_lost(rank, polled, now, quiet) for rank in suspects):
            # Ranks that fell silent together were last heard a report apart, and share one alert.
            quiet = max(quiet - 2 * self._heartbeat, min(quiet, 2 * self._heartbeat))
        lost = sorted(rank for rank in suspects if self._is_lost(rank, polled, now, quiet))
        self.lost.update({rank: roster.heard[rank] for rank in lost})
        roster.give_up_on(lost)
        released: list[Alert] = []
        if is_over or self.lost or not others:
            released = sorted(self._held, key=lambda alert: (alert.kind != "crash", alert.time))
            self._held, self._held_since = [], math.inf
        return [*found, self._finding(lost)] if lost else found, released

    def _is_lost(self, rank: int, polled: float, now: float, quiet: float) -> bool:
        is_running = self._is_running(rank)
        if is_running is None:
            return polled - self._roster.heard[rank] > quiet
        # Its last box, which may say that it closed, must have been read since it ended.
        return not is_running and polled > self._gone_since.setdefault(rank, now)

    def _finding(self, lost: list[int]) -> Finding:
        """It stands where the other ranks have got to: with fast steps, news is many steps old."""
        counts = self._roster.counts
        since = max(counts[rank] for rank in lost)
        summary = f"{self._roster.where(lost)} vanished without closing, last heard at step {since}"
        message = (
            f"{summary}. A segfault or an abort leaves its stack in logs/rank{lost[0]}.log; with "
            "none there, suspect SIGKILL (as when the host runs out of memory), os._exit or a "
            "dead host. Later rows hold only the other ranks' values"
        )
        return Finding("lost", message, lost, max(counts.values()), since=since, summary=summary)
