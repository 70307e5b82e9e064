"""The thread that takes everything a rank records to its role."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

from distlog.job.notice import internal_error
from distlog.job.threads import start_thread
from distlog.logger.ending.ending import Ending
from distlog.logger.health.fingerprints import Fingerprinter
from distlog.logger.health.probes.flight_recorder import recent_collectives
from distlog.logger.health.probes.processes import stacks
from distlog.logger.health.stalls import ANSWER_WITHIN, Whereabouts
from distlog.logger.output_queue import OutputQueue, Stderr
from distlog.logger.rank_log import RankLog
from distlog.logger.record.events import EventQueue
from distlog.logger.record.intake import Intake
from distlog.logger.send import mailbox
from distlog.logger.send.cutter import Cutter
from distlog.logger.send.link import RunningClock
from distlog.logger.send.mailbox import Notice
from distlog.logger.send.sender import Role
from distlog.run.codec import LEVELS
from distlog.run.records import Alert, Message
from distlog.run.secrets import mask_text
from distlog.sinks.formatting import utf8

_HURRIED = 0.002
_RESERVED_FOR_OUTPUTS = 0.8  # seconds at an ending
_HELD_WORTH_SAYING = 0.25  # seconds in all


@dataclasses.dataclass
class Dispatcher:
    """Never blocks on a disk, a stream, the store or the device, so it can always end on time."""

    intake: Intake
    events: EventQueue
    cutter: Cutter
    fingerprinter: Fingerprinter
    role: Role
    clock: RunningClock
    rank_log: RankLog
    stderr: Stderr
    is_writer: bool
    is_encoding: Callable[[], bool]

    def __post_init__(self) -> None:
        self._log = OutputQueue("log file", self.rank_log, self._log_failed)
        self._least_level = LEVELS["info" if self.is_writer else "warning"]  # for sinks
        self._ending: Ending | None = None
        self._notice = Notice()  # as it was last acted on
        self._has_more = False  # whether the last round left events that were ready
        self._held_by = "Logger"  # what the caller last had to wait for
        self._has_named_backlog = False
        self.intake.is_served = True
        self.events.wake = self.intake.wake
        self._thread = start_thread("dispatcher", self._run)

    def end(self, ending: Ending) -> None:
        self._ending = ending
        self.events.wake = None  # the caller is held no longer
        self.intake.wake()

    def join(self, ending: Ending) -> None:
        while self._thread.is_alive() and ending.time_left() > -0.3:
            self._thread.join(0.02)

    def _run(self) -> None:
        self._round(0)
        while self._ending is None:
            self._round(self._pause())
        ending, cutter = self._ending, self.cutter
        while ending.may_wait_for_device() and (
            not ending.is_sealed or cutter.has_work or self.fingerprinter.has_work
        ):
            self._round(0 if self._has_more else _HURRIED)
        self._round(0, force=True)
        while self._has_more and ending.time_left() > _RESERVED_FOR_OUTPUTS:
            self._round(0, force=True)
        self._finish_windows(ending)
        while ending.may_wait() and self.is_encoding():
            self._round(2 * _HURRIED)
        self._round(0)
        while not self.role.is_settled(ending, self.clock.now) and ending.may_wait():
            self._round(2 * _HURRIED)
        while ending.may_wait() and self.is_encoding():  # the other ranks' last media
            self._round(2 * _HURRIED)
        self._round(0)
        self._close(ending)

    def _pause(self) -> float:
        if self._has_more:
            return 0
        if self._notice.requests or self.cutter.is_awaited:
            return _HURRIED
        if self.events.is_congested:
            return 10 * _HURRIED
        if self.clock.now < 0.5:
            return mailbox.TICK / 7
        # The writer's is the last, since other ranks' news may wake it anyway.
        late_by = mailbox.TICK / 5 if self.is_writer else 0
        return mailbox.until_next(mailbox.round_interval(), late_by)

    def _round(self, pause: float, *, force: bool = False) -> None:
        self.intake.sleep(pause)
        began, cost = time.monotonic(), 0
        with self._guarded():
            now = self.clock.advance()
            self._read_notice()
            self._drain()
            cost = self._cut_windows(force)
            self.role.advance(self.cutter.position(), now)
            if self.role.notice != self._notice:
                self.intake.wake()
        with self._guarded():  # apart, so that the alert gets out if the fault comes every round
            self._drain()
            self.role.flush()
            bottleneck = self.role.bottleneck
            self._held_by = bottleneck or self._held_by
            self.events.is_congested = bottleneck is not None
        self.events.note_pace(cost, time.monotonic() - began)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault in distlog itself must not end the logging too."""
        try:
            yield
        except Exception as error:
            self.intake.alert("internal", internal_error(error), once=repr(type(error)))

    def _read_notice(self) -> None:
        notice, before = self.role.notice, self._notice
        if notice != before:
            self._notice = notice
            self.cutter.serve(notice.requests, before.requests)
            if notice.question not in (0, before.question):
                start_thread("answer", self._say_whereabouts, notice.question % 2 == 1)

    def _cut_windows(self, force: bool) -> int:
        """A slice of the events, so that rows reach the outputs while more are waiting."""
        if self.events.held_seconds > _HELD_WORTH_SAYING and not self._has_named_backlog:
            self._has_named_backlog = True
            message = (
                f"rank {self.intake.rank} makes rows faster than the {self._held_by} takes them, "
                "so its calls wait; log fewer values, or less often"
            )
            self.intake.alert("backlog", message)
        self._has_more = True  # also if an event raises
        most = self.events.limit // 8
        cost = self.cutter.advance(self.role.schedule, most, force=force)
        self._has_more = cost >= most
        return cost

    def _finish_windows(self, ending: Ending) -> None:
        cutter, rank = self.cutter, self.intake.rank
        if self._has_more and (left := cutter.abandon()):
            message = f"rank {rank} had no time for its last {left:,} step(s) or point(s)"
            self.intake.alert("unwritten", message)
            ending.losses.append(f"{left:,} step(s) or point(s), for lack of time")
        with self._guarded():
            cutter.finish()
        if (step := cutter.unfinished_from) is not None:
            message = (
                f"the device of rank {rank} had not finished its work, so rows from step {step} "
                "on lack the tensors that it still held"
            )
            self.intake.alert("device", message, step=step)
            ending.losses.append(f"the values from step {step} on that the device had not finished")

    def _drain(self) -> None:
        for_log = []
        for item in self.intake.take():
            if isinstance(item, Message):
                item = dataclasses.replace(item, rank=self.intake.rank)
            if isinstance(item, Message | Alert):
                for_log.append(item)
            if not isinstance(item, Message) or LEVELS[item.level] >= self._least_level:
                self.role.send(item)
        if for_log:
            self._log.put(for_log)
        for fingerprints in self.fingerprinter.arrived():
            self.role.send(fingerprints)

    def _say_whereabouts(self, wants_stacks: bool) -> None:
        step = self.intake.step()
        if wants_stacks:
            text = utf8(mask_text(stacks()))
            self.intake.put(Whereabouts(step, text))
        else:
            collectives = tuple(recent_collectives(ANSWER_WITHIN * 0.75))
            self.intake.put(Whereabouts(step, collectives=collectives))
        self.intake.wake()

    def _close(self, ending: Ending) -> None:
        self.intake.is_served = False
        losses = ending.losses
        try:
            self.role.close(ending, self._drain)
        except Exception as error:
            losses.append(f"its last records: {internal_error(error)}")
        if self.intake.dropped:
            losses.append(f"{self.intake.dropped:,} media item(s) or message(s)")
        if self.is_encoding():
            losses.append("media that was still being encoded")
        if losses:
            text = f"rank {self.intake.rank} closed without delivering {'; '.join(losses)}"
            self.stderr.say(text)
            self._log.put([Message(self.intake.step(), 0, "warning", text, time.time())])
        self._log.close()
        self._log.join(max(ending.time_left(), 0.1))
        self.stderr.finish(min(max(ending.time_left(), 0.1), 1))

    def _log_failed(self, output: OutputQueue, error: Exception) -> None:
        if isinstance(error, OSError):
            self.intake.disk_alert(self.rank_log.path.parent.parent, error)
