"""The writer's role: from its own and all other ranks' messages to rows and alerts."""

import math
import time
from collections.abc import Callable, Hashable, Sequence

from distlog.job.notice import describe, internal_error
from distlog.job.ranks import has_process_group, name_ranks, world_size
from distlog.logger.ending.ending import Ending
from distlog.logger.ending.endings import is_interactive
from distlog.logger.health.deaths import DeathWatch
from distlog.logger.health.phases import PhaseWatch
from distlog.logger.health.probes.processes import is_running, machine_id
from distlog.logger.health.stalls import StallWatch, Whereabouts
from distlog.logger.health.starts import StartWatch
from distlog.logger.options import Options
from distlog.logger.record.intake import Intake
from distlog.logger.send import mailbox, messages
from distlog.logger.send.inbox import Delivery, Inbox
from distlog.logger.send.messages import Hello, Item
from distlog.logger.send.partial import Heading, Partial, Position
from distlog.logger.send.sender import undelivered
from distlog.logger.write.attempt import Attempt
from distlog.logger.write.collator import Collator, Ready
from distlog.logger.write.pipeline import Pipeline
from distlog.logger.write.rank_values import RankValueLog
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding
from distlog.logger.write.totals import Totals
from distlog.media.draft import Files
from distlog.run.records import Alert

# A rank with nothing to say starts its Logger only when it closes it.
_GRACE_FOR_SILENT_RANKS = 2.0


class Writer:
    """Runs on the dispatcher's thread. Its only I/O is a look at /proc when a rank falls silent."""

    def __init__(
        self,
        options: Options,
        ranks: Sequence[int],
        intake: Intake,
        attempt: Attempt,
        inbox: Inbox | None,
        on_files: Callable[[Files], None],
    ) -> None:
        self._intake, self._attempt, self._inbox, self._on_files = intake, attempt, inbox, on_files
        self._ranks, self._timeout, self._outputs = ranks, options.timeout, attempt.outputs
        heartbeat, info = mailbox.heartbeat_interval(len(ranks)), attempt.info
        lag = heartbeat + 2.5 * mailbox.poll_interval(len(ranks))  # a dispatcher, then a poll
        self._roster = roster = Roster(ranks, max(options.timeout, 2 * lag))
        self._collator = Collator(roster, options.timeout)
        self._totals = Totals(may_hide_rows=is_interactive())
        self._by_rank = RankValueLog(len(ranks), ranks[-1], 0)
        self._pipeline = Pipeline(self._totals, options.formulas, self._by_rank, info.attempt)
        self._starts, self._phases = StartWatch(info.last_step > 0), PhaseWatch(roster, lag)
        # One process at a prompt is waiting for its user.
        stall_after = None if info.world_size == 1 and is_interactive() else options.stall_after
        self._stalls = StallWatch(roster, stall_after or math.inf, lag, 0)
        self._deaths = DeathWatch(roster, heartbeat, self._is_running)
        self._machine, self._pids = machine_id(), dict[int, int]()
        self._released: list[Alert] = []
        self._store_is_lost = self._has_new_hosts = False
        self._now, self._closing_since, self._paused = 0.0, math.inf, 0.0
        if inbox:
            inbox.link.start()

    def send_window(self, heading: Heading, window: Partial) -> None:
        self._alert(self._starts.see(heading, window))
        self._phases.see(heading, window, self._now)
        self._attempt.note_window(heading, self._now)
        if not self._collator.add(heading, window, self._now):
            self._intake.say("debug", undelivered(heading, window))
            message = f"windows from {name_ranks(window.senders)} come too late to correct their "
            message += "rows; they go to the writer's log"
            self._alert(Finding("late", message, sorted(window.senders), once="old"))

    def send(self, item: Item, rank: int | None = None) -> None:
        rank = self._ranks[0] if rank is None else rank
        if isinstance(item, Hello):
            self._roster.hosts[rank], self._has_new_hosts = item.host, True
            if item.machine and item.machine == self._machine:
                self._pids[rank] = item.pid
        elif isinstance(item, Whereabouts):
            self._stalls.note_answer(rank, item)
        elif isinstance(item, Files):
            self._on_files(item)
        elif isinstance(item, Alert) and item.kind in ("crash", "signal"):
            self._deaths.hold(item, self._now)
        else:
            self._outputs.publish(item)

    def send_files(self, item: Files) -> None:
        self._outputs.save_files(item)

    def advance(self, position: Position, now: float) -> Hashable:
        self._now = now
        self._roster.report(self._ranks[0], position, now)
        self._check_store()
        self._write_rows(final=False, blames=True)
        self._alert(self._stalls.report(now))
        if self._inbox:
            self._inbox.question = self._stalls.question
        return self._stalls.question

    def flush(self) -> None:
        while self._released:  # after the `lost` alert that they may be the echoes of
            self._outputs.publish(self._released.pop(0))
        self._outputs.flush()

    def is_settled(self, now: float) -> bool:
        roster = self._roster
        if self._closing_since == math.inf:
            self._closing_since = now
            roster.leave(self._ranks[0])
            if self._inbox:
                self._inbox.is_hurried = True
                self._inbox.link.wake()
        in_grace = now - self._closing_since < _GRACE_FOR_SILENT_RANKS
        is_done = self._store_is_lost or not any(
            rank not in roster.late
            or roster.is_alive(rank, now)
            or (in_grace and roster.heard[rank] == -math.inf)
            for rank in roster.present - self._deaths.lost.keys()
        )
        return is_done and self._attempt.earlier(now) is not None

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        if self._inbox:
            self._inbox.close(min(ending.time_left() / 2, 1 + self._inbox.interval))
        self._write_rows(final=True, blames=ending.status == "finished")
        drain()
        self._outputs.to_disk({"status": ending.status, "ended": time.time()})
        self.flush()
        losses = self._outputs.close(ending.time_left, drain)
        if self._inbox:
            self._inbox.link.join(0 if self._store_is_lost else min(ending.time_left() / 8, 0.1))
            self._inbox.link.stop(min(ending.time_left(), 1 + self._inbox.interval))
        absent = self._roster.present - {self._ranks[0]}
        if absent and ending.status == "finished":
            losses.append(f"whatever {name_ranks(absent)} had not sent yet")
        return losses

    def _write_rows(self, *, final: bool, blames: bool) -> None:
        now, polled = self._now, self._inbox.polled if self._inbox else self._now
        for delivery in self._inbox.take() if self._inbox else ():
            self._take(delivery)
            self._pause()
        if self._has_new_hosts:
            self._has_new_hosts = False
            self._attempt.note_hosts(self._roster.hosts)
        lost, released = self._deaths.check(self._ranks[0], polled, now, final=final)
        self._alert(lost)
        self._released += released
        if (earlier := self._attempt.earlier(math.inf if final else now)) is None:
            return  # totals go on from the earlier attempts', which are still being read
        self._totals.earlier = earlier
        for ready in self._collator.ready(now, final=final):
            self._pause()
            if ready.newly_late and blames:
                self._alert_late(ready, final)
            self._publish(ready)
        while self._collator.errors:
            error = self._collator.errors.pop()
            self._alert(Finding("internal", internal_error(error), once=repr(type(error))))
        for values in self._by_rank.due(now, final=final):
            self._outputs.to_disk(values)
        self._alert(*self._phases.check(now, final=final))

    def _publish(self, ready: Ready) -> None:
        try:
            for_disk, for_sinks, findings = self._pipeline.records(ready)
        except Exception as error:  # it must not cost the rows behind it
            self._alert(Finding("internal", internal_error(error), once=repr(type(error))))
            return
        for record in for_disk:
            self._outputs.to_disk(record)
        for record in for_sinks:
            self._outputs.to_sinks(record)
        self._alert(*findings)

    def _take(self, delivery: Delivery) -> None:
        for rank in delivery.malformed:
            self._malformed(rank, ValueError("it is not a distlog message"))
        for some in delivery.messages:
            windows: dict[bytes, dict[int, bytes]] = {}
            for rank, message in some.items():
                if parts := messages.split_window(message):
                    windows.setdefault(parts[0], {})[rank] = parts[1]
                    continue
                try:
                    item = messages.unpack(message)
                except messages.MALFORMED as error:
                    self._malformed(rank, error)
                else:
                    self.send(item, rank)
            for head, bodies in windows.items():
                self._take_windows(head, bodies)
        roster, now = self._roster, self._now
        for rank, box in delivery.boxes.items():
            if box.state == mailbox.BEHIND:
                roster.heard[rank] = now
                continue
            roster.report(rank, box.position, now)
            if box.state == mailbox.CLOSED:
                roster.leave(rank)

    def _take_windows(self, head: bytes, bodies: dict[int, bytes]) -> None:
        try:
            heading, window = messages.unpack_windows(head, list(bodies), list(bodies.values()))
        except messages.MALFORMED as error:
            if len(bodies) == 1:
                return self._malformed(min(bodies), error)
            for rank, body in bodies.items():  # to find whose it is
                self._take_windows(head, {rank: body})
            return None
        return self.send_window(heading, window)

    def _check_store(self) -> None:
        if self._inbox is None:
            if self._attempt.info.world_size == 1 and has_process_group() and world_size() > 1:
                message = (
                    "this Logger started before the job had its other ranks, so it logs alone; "
                    "record only after init_process_group() or fabric.launch()"
                )
                self._intake.alert("store", message, once="early")
            return
        link, trouble = self._inbox.link, None
        if link.failure:
            trouble = f"has gone ({link.failure})"
        elif link.busy_for() > self._timeout / 2 + self._inbox.interval:
            trouble = "does not answer"
        if trouble and not self._store_is_lost:
            self._write_rows(final=False, blames=True)
            self._roster.give_up_on(self._ranks[1:])
            message = f"the job's store {trouble}. Until it is back, rows hold the writer's values "
            self._intake.alert("store", f"{message}alone; other ranks keep theirs in their logs")
        elif self._store_is_lost and not trouble:  # the ranks could not be heard meanwhile
            heard = self._roster.heard
            heard.update({rank: self._now for rank in heard if heard[rank] > -math.inf})
        self._store_is_lost = trouble is not None

    def _is_running(self, rank: int) -> bool | None:
        return is_running(self._pids[rank]) if rank in self._pids else None

    def _alert(self, *findings: Finding | None) -> None:
        for finding in filter(None, findings):
            self._intake.alert(*finding)

    def _alert_late(self, ready: Ready, final: bool) -> None:
        step, who = ready.heading.id.step, name_ranks(ready.newly_late)
        when = "before the writer closed" if final else f"within {self._timeout:g} s"
        message = f"{who} did not reach step {step} {when}; "
        message += "rows go on without them, and have no rates, until they catch up"
        if not any(self._roster.counts[rank] for rank in ready.newly_late):
            message += ". Every rank must make a Logger and step it, unless ranks= leaves it out"
        self._alert(Finding("late", message, ready.newly_late, step))

    def _malformed(self, rank: int, error: Exception) -> None:
        message = f"skipped a malformed message from rank {rank} ({describe(error)})"
        self._alert(Finding("malformed", message, [rank], once=rank // 64))

    def _pause(self) -> None:
        # Left alone, Python would make the training thread wait 5 ms for the GIL at every op.
        if len(self._ranks) > 16 and time.monotonic() - self._paused > 0.001:
            time.sleep(0)
            self._paused = time.monotonic()
