"""The thread that takes everything a rank records to its role."""

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Callable, Hashable, Iterator

from distlog.job.notice import internal_error
from distlog.job.threads import start_thread
from distlog.logger.ending.ending import Ending
from distlog.logger.health.probes.flight_recorder import recent_collectives
from distlog.logger.health.probes.processes import machine_id, stacks
from distlog.logger.health.stalls import ANSWER_WITHIN, Whereabouts
from distlog.logger.output_queue import OutputQueue
from distlog.logger.rank_log import RankLog
from distlog.logger.record.intake import Intake
from distlog.logger.record.recorder import Recorder
from distlog.logger.send import partial
from distlog.logger.send.link import RunningClock
from distlog.logger.send.mailbox import TICK
from distlog.logger.send.messages import Hello
from distlog.logger.send.partial import Heading, Partial
from distlog.logger.send.pickup import Pickup
from distlog.logger.send.role import Role
from distlog.logger.stderr import Stderr
from distlog.run.codec import LEVELS
from distlog.run.records import Alert, Message
from distlog.run.secrets import mask_text

_HURRIED = 0.005


@dataclasses.dataclass
class Dispatcher:
    """Never blocks on a disk, a stream, the store or the device, so it can always end on time."""

    intake: Intake
    recorder: Recorder
    pickup: Pickup
    role: Role
    clock: RunningClock
    rank_log: RankLog
    stderr: Stderr
    is_writer: bool
    is_encoding: Callable[[], bool]

    def __post_init__(self) -> None:
        self._log = OutputQueue("log file", self.rank_log, self._log_failed)
        self._least_level = LEVELS["info" if self.is_writer else "warning"]  # for sinks
        # The writer's own windows cross no store, and other ranks' news wakes it.
        self._tick = TICK * (2 if self.is_writer else 1.5)
        self._ending: Ending | None = None
        self._question: Hashable = None
        self.intake.is_served = True
        self._thread = start_thread("dispatcher", self._run)

    def end(self, ending: Ending) -> None:
        self._ending = ending
        self.intake.wake()

    def join(self, ending: Ending) -> None:
        while self._thread.is_alive() and ending.time_left() > -0.3:
            self._thread.join(0.02)

    def _run(self) -> None:
        self.role.send(Hello(socket.gethostname(), os.getpid(), machine_id()))
        self._round(0)
        while self._ending is None:
            self._round(TICK / 7 if self.pickup.is_urgent or self.clock.now < 0.5 else self._tick)
        ending = self._ending
        while ending.may_wait_for_device() and (not ending.is_sealed or self.pickup.is_waiting):
            self._round(_HURRIED)
        self._round(0, force=True)
        while ending.may_wait() and self.is_encoding():
            self._round(_HURRIED, force=True)
        self._round(0, force=True)
        while not self.role.is_settled(self.clock.now) and ending.may_wait():
            self._round(_HURRIED)
        while ending.may_wait() and self.is_encoding():  # the other ranks' last media
            self._round(_HURRIED)
        self._round(0)
        self._close(ending)

    def _round(self, pause: float, *, force: bool = False) -> None:
        self.intake.sleep(pause)
        with self._guarded():
            now = self.clock.advance()
            count, flushed_at = self.recorder.count, self.recorder.flushed_at
            self._send_windows(force)
            self._drain()
            question = self.role.advance(self.pickup.position(count, flushed_at), now)
            if question and question != self._question:
                self._question = question
                start_thread("answer", self._say_whereabouts)
        with self._guarded():  # apart, so that the alert gets out if the fault comes every round
            self._drain()
            self.role.flush()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault in distlog itself must not end the logging too."""
        try:
            yield
        except Exception as error:
            self.intake.alert("internal", internal_error(error), once=repr(type(error)))

    def _send_windows(self, force: bool) -> None:
        # A phase that is entered for each batch closes many windows of one row.
        by_row: dict[Heading, list[Partial]] = {}
        for heading, window in self.pickup.take(force=force):
            by_row.setdefault(heading, []).append(window)
        for heading, windows in by_row.items():
            with self._guarded():
                self.role.send_window(heading, partial.merge(windows))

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

    def _say_whereabouts(self) -> None:
        text = mask_text(stacks()).encode(errors="backslashreplace").decode()
        collectives = tuple(recent_collectives(ANSWER_WITHIN * 0.75))
        self.intake.put(Whereabouts(self.recorder.count, text, collectives))
        self.intake.wake()

    def _close(self, ending: Ending) -> None:
        self.intake.is_served = False
        if self.pickup.unfinished:
            ending.losses.append(
                f"the values in {self.pickup.unfinished} window(s) that the device had not finished"
            )
        try:
            losses = self.role.close(ending, self._drain) + ending.losses
        except Exception as error:
            losses = [*ending.losses, f"its last records: {internal_error(error)}"]
        if self.intake.dropped:
            losses.append(f"{self.intake.dropped:,} media item(s) or message(s)")
        if self.is_encoding():
            losses.append("media that was still being encoded")
        if losses:
            text = f"rank {self.intake.rank} closed without delivering {'; '.join(losses)}"
            self.stderr.say(text)
            self._log.put([Message(self.recorder.count, 0, "warning", text, time.time())])
        self._log.close()
        self._log.join(max(ending.time_left(), 0.1))
        self.stderr.close(min(max(ending.time_left(), 0.1), 1))

    def _log_failed(self, output: OutputQueue, error: Exception) -> None:
        if isinstance(error, OSError):
            self.intake.disk_alert(self.rank_log.path.parent.parent, error)
