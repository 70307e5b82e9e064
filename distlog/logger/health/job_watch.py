"""The writer's checks of the job as a whole, and the way out for every alert.

A check that needs only a finished row is a stage in write/pipeline.py. One that needs to hear from
ranks, or to notice that it does not, is here.
"""

import dataclasses
import math
import queue
from collections.abc import Iterable

from distlog.job.naming import name_ranks
from distlog.job.notice import describe
from distlog.logger.health.deaths import DeathWatch
from distlog.logger.health.drift import Drift, DriftDetector
from distlog.logger.health.fingerprints import Fingerprints
from distlog.logger.health.probes.processes import is_running, machine_id
from distlog.logger.health.stalls import StallWatch, Whereabouts
from distlog.logger.health.steps import PhaseWatch, StartWatch, different_schedules
from distlog.logger.record.intake import Intake
from distlog.logger.send import mailbox, messages
from distlog.logger.send.messages import Hello
from distlog.logger.send.partial import Heading, Partial, Start
from distlog.logger.write.attempt import OwnAttempt
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding
from distlog.run.records import Alert


class JobWatch:
    """Runs on the dispatcher's thread. Its only I/O is a look at /proc when a rank falls silent."""

    def __init__(
        self, roster: Roster, attempt: OwnAttempt, intake: Intake, stall_after: float
    ) -> None:
        size = len(roster.heard)
        self.deaths = DeathWatch(roster, mailbox.heartbeat_interval(size), self._is_running)
        self.stalls = StallWatch(roster, stall_after, mailbox.lag(size), 0)
        self._starts = StartWatch(attempt.info.last_step > 0)
        self._phases = PhaseWatch(roster, mailbox.lag(size))
        self._drifts = DriftDetector(size)
        self._roster = roster
        self._attempt = attempt
        self._intake = intake
        self._machine = machine_id()
        self._hellos: dict[int, Hello] = {}
        self._echoes: list[Alert] = []  # of endings, to follow any `lost` alert
        self._stall_time = 0.0  # that both lines of the latest stall alert carry
        self._stacks_on_disk: queue.SimpleQueue[None] = queue.SimpleQueue()

    def see_partial(self, heading: Heading, partial: Partial, now: float) -> None:
        self._starts.note_partial(heading)
        if heading.phase:
            self._phases.see(heading, partial, now)

    def see(
        self, rank: int, item: Hello | Start | Whereabouts | Fingerprints | Alert, now: float
    ) -> None:
        if isinstance(item, Hello):
            self._hellos[rank] = item
            if len(self._hellos) == len(self._roster.heard):
                self._compare_schedules()
        elif isinstance(item, Start):
            self.alert(self._starts.see(rank, item))
        elif isinstance(item, Whereabouts):
            self.stalls.note_answer(rank, item)
        elif isinstance(item, Fingerprints):
            try:
                self._name_drifts(self._drifts.add(rank, item, now))
            except messages.MALFORMED as error:
                self.malformed(rank, error)
        elif item.kind in ("crash", "signal"):
            self._roster.cut_short.add(rank)
            self.deaths.hold(item, now)
        else:
            self._attempt.outputs.publish(self.with_facts(item))

    def check(self, polled: float, now: float, *, final: bool) -> None:
        """The latest complete reading of all ranks' boxes began at `polled`."""
        lost, echoes = self.deaths.check(self._intake.rank, polled, now, final=final)
        self.alert(lost)
        self._echoes += echoes
        self.alert(self._phases.check(now, final=final))
        self._name_drifts(self._drifts.overdue(math.inf if final else now))
        if final:
            self._compare_schedules()
        else:
            self._check_stall(now)

    def release_echoes(self) -> None:
        while self._echoes:
            self._attempt.outputs.publish(self.with_facts(self._echoes.pop(0)))

    def alert(self, findings: Iterable[Finding]) -> None:
        for one in findings:
            self._intake.alert(*one[:5], key=one.key, since=one.since, summary=one.summary)

    def malformed(self, rank: int, error: Exception) -> None:
        message = f"skipped a malformed message from rank {rank} ({describe(error)})"
        self.alert([Finding("malformed", message, [rank], once=rank // 64)])

    def with_facts(self, alert: Alert) -> Alert:
        """With what only the writer knows: the attempt, and the ranks' hosts and coordinates."""
        roster = self._roster
        first, newline, rest = alert.message.partition("\n")
        summary = alert.summary or first
        coordinates = roster.coordinates(alert.ranks)
        if coordinates and coordinates not in alert.message and name_ranks(alert.ranks) in first:
            first, summary = f"{first} ({coordinates})", f"{summary} ({coordinates})"
        hosts = dict.fromkeys(roster.hosts[rank] for rank in alert.ranks if rank in roster.hosts)
        return dataclasses.replace(
            alert,
            message=first + newline + rest,
            summary=summary,
            attempt=self._attempt.directory.attempt,
            hosts=tuple(hosts),
        )

    def _compare_schedules(self) -> None:
        schedules = {rank: hello.every for rank, hello in self._hellos.items()}
        self.alert(different_schedules(schedules, self._intake.rank))

    def _name_drifts(self, drifts: list[Drift]) -> None:
        for drift in drifts:
            message = drift.message(self._roster.where)
            self.alert([Finding("drift", message, drift.ranks, drift.step, key=drift.names[0])])

    def _check_stall(self, now: float) -> None:
        if not self._stacks_on_disk.empty():
            self._stacks_on_disk.get()
            self.stalls.ask_for_collectives(now)
        if (finding := self.stalls.report(now)) is None:
            return
        alert = self._intake.alert_of(*finding[:4])
        if self.stalls.has_only_stacks:
            self._stall_time = alert.time
            self._attempt.outputs.to_disk(self.with_facts(alert))
            self._attempt.outputs.after_disk(self._note_stacks_on_disk)
        else:
            self._intake.put(dataclasses.replace(alert, time=self._stall_time))

    def _note_stacks_on_disk(self) -> None:
        self._stacks_on_disk.put(None)
        self._intake.wake()

    def _is_running(self, rank: int) -> bool | None:
        hello = self._hellos.get(rank)
        is_here = hello is not None and hello.machine and hello.machine == self._machine
        return is_running(hello.pid) if hello and is_here else None
