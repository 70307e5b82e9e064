"""The writer rank: from all ranks' messages to rows and alerts."""

import time
from collections.abc import Callable, Sequence

from distlog.job.notice import describe
from distlog.job.ranks import name_ranks
from distlog.logger import wire
from distlog.logger.collator import Collator, Ready
from distlog.logger.endings import is_interactive
from distlog.logger.health.non_finite import NonFiniteWatch
from distlog.logger.health.stalls import StallWatch
from distlog.logger.health.starts import StartWatch
from distlog.logger.health.stragglers import StragglerWatch
from distlog.logger.merge import merge
from distlog.logger.options import Options
from distlog.logger.publisher import Publisher
from distlog.logger.recorder import Position
from distlog.logger.routes import mailbox
from distlog.logger.routes.inbox import Batch
from distlog.recording.intake import Intake
from distlog.run.records import Row


class Writer:
    """Runs on the courier's thread, and does no I/O."""

    def __init__(
        self,
        options: Options,
        ranks: Sequence[int],
        post: Intake,
        publisher: Publisher,
        on_files: Callable[[wire.Files], None],
        on_too_late: Callable[[int, bytes], object],
    ) -> None:
        self._post, self._publisher = post, publisher
        self._on_files, self._on_too_late = on_files, on_too_late
        self._timeout = options.timeout
        lag = mailbox.heartbeat_interval(len(ranks)) + 2 * mailbox.poll_interval(len(ranks))
        self.collator = Collator(ranks, options.timeout, max(options.timeout, 2 * lag))
        self._hosts: dict[int, str] = {}
        self._hosts_changed = False
        self._non_finite = NonFiniteWatch()
        self._stragglers = StragglerWatch()
        self._starts = StartWatch(resumes=publisher.info.last_step > 0)
        # One process at a prompt is waiting for its user.
        is_at_prompt = publisher.info.world_size == 1 and is_interactive()
        stall_after = None if is_at_prompt else options.stall_after
        self._stalls = StallWatch(stall_after or float("inf"), lag, time.monotonic())
        self._paused = time.monotonic()

    def take(self, batch: Batch, now: float) -> None:
        for rank in batch.malformed:
            self._malformed(rank, "it is not a distlog message")
        for rank, message in batch.messages:
            self.receive(rank, message, now)
        for rank, state, floor, phase, held, calls in batch.reports:
            self.collator.heard[rank] = now
            if state != mailbox.BEHIND:
                self.report(rank, Position(floor, phase, held, calls), now)
            if state == mailbox.CLOSED:
                self.collator.leave(rank)
        self._pause()

    def report(self, rank: int, position: Position, now: float) -> None:
        self.collator.report(rank, position, now)
        self._stalls.note_calls(rank, position.calls, now)

    def receive(self, rank: int, message: bytes, now: float) -> None:
        try:
            item = wire.unpack(message)
        except wire.MALFORMED as error:
            self._malformed(rank, describe(error))
            return
        if isinstance(item, wire.PackedWindow):
            if mismatch := self._starts.see(rank, item):
                self._post.alert("step_mismatch", mismatch[1], ranks=mismatch[0])
            if not self.collator.add(rank, item, now):
                self._on_too_late(rank, message)
                text = f"rank {rank}'s windows come too late to correct their rows"
                self._post.alert(
                    "late", f"{text}; they go to the writer's log", ranks=[rank], once="old"
                )
        elif isinstance(item, wire.Hello):
            self._hosts[rank], self._hosts_changed = item.host, True
        elif isinstance(item, wire.Stack):
            self._stalls.note_stack(rank, item, now)
        elif isinstance(item, wire.Files):
            self._on_files(item)
        else:
            self._publisher.publish(item)

    def write_rows(self, now: float, *, final: bool = False, blame: bool = True) -> None:
        if self._hosts_changed:
            self._hosts_changed = False
            self._publisher.note(hosts=sorted(set(self._hosts.values())))
        for ready in self.collator.ready(now, final=final):
            if ready.newly_late and blame:
                self._alert_late(ready, final)
            try:
                self._write(ready)
            except wire.MALFORMED as error:  # numbers that no rank could have recorded
                self._malformed(min(ready.windows.senders), describe(error))
        if not final and (stall := self._stalls.report(self.collator.present, self._hosts, now)):
            self._post.alert("stall", stall[1], ranks=stall[0])

    def _write(self, ready: Ready) -> None:
        step, phase, _ = ready.name
        merged = merge(ready.windows, with_rates=ready.complete, pause=self._pause)
        if not phase and step > ready.start_step:
            self._publisher.note_training_from(ready.start_step)
        if merged.values:
            attempt, senders = self._publisher.info.attempt, len(ready.windows.senders)
            row = Row(step, merged.values, phase or None, time.time(), attempt, senders)
            self._publisher.publish(row, disk_only=ready.correction)
        for key, (ranks, ops) in merged.conflicts.items():
            message = f"key {key!r} has op {ops}, so it is dropped; use one op per key"
            self._post.alert("op_mismatch", message, ranks=ranks, step=step, once=key)
        if not ready.correction or merged.non_finite:
            for ranks, message in self._non_finite.see(step, merged):
                self._post.alert("non_finite", message, ranks=ranks, step=step)
        if not phase and not ready.correction:
            for ranks, message in self._stragglers.see(merged.automatic):
                self._post.alert("straggler", message, ranks=ranks, step=step)

    def _alert_late(self, ready: Ready, final: bool) -> None:
        (step, phase, _), who = ready.name, name_ranks(ready.newly_late)
        when = "before the writer closed" if final else f"within {self._timeout:g} s"
        message = f"{who} did not reach step {step} {when}; "
        message += "rows go on without them, and have no rates, until they catch up"
        if not any(map(self.collator.has_stepped, ready.newly_late)):
            message += ". Every rank must make a Logger and step it, unless ranks= leaves it out"
        if ready.correction:
            message = f"{who} did not enter phase {phase!r} {when}; its row at step {step} is "
            message += "corrected in the run directory, but sinks got it without them"
        self._post.alert("late", message, ranks=ready.newly_late, step=step)

    def _malformed(self, rank: int, why: str) -> None:
        message = f"skipped a malformed message from rank {rank} ({why})"
        self._post.alert("malformed", message, ranks=[rank], once=rank // 64)

    def _pause(self) -> None:
        # Left alone, Python would make the training thread wait 5 ms for the GIL at every op.
        if time.monotonic() - self._paused > 0.001:
            time.sleep(0)
            self._paused = time.monotonic()
