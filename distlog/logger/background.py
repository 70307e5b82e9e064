"""Everything that runs beside the recording threads, once a Logger has started."""

import os
import socket
from collections.abc import Callable

import torch

from distlog.job.device import streams
from distlog.job.ranks import Identity
from distlog.job.store import Store
from distlog.logger.dispatcher import Dispatcher
from distlog.logger.ending.fatal import FatalStacks
from distlog.logger.health.probes.peak_flops import dense_bf16_flops
from distlog.logger.health.probes.system import SystemSampler
from distlog.logger.options import Options
from distlog.logger.rank_log import RankLog
from distlog.logger.record.intake import Intake
from distlog.logger.record.media_queue import MediaQueue
from distlog.logger.record.recorder import Recorder
from distlog.logger.send.inbox import Inbox
from distlog.logger.send.link import RunningClock
from distlog.logger.send.mailbox import Welcome
from distlog.logger.send.outbox import Outbox
from distlog.logger.send.pickup import Pickup
from distlog.logger.send.role import Bystander, Role
from distlog.logger.send.sender import Sender
from distlog.logger.stderr import Stderr
from distlog.logger.write.attempt import Attempt
from distlog.logger.write.writer import Writer


class Background:
    def __init__(
        self,
        options: Options,
        identity: Identity,
        ranks: tuple[int, ...],
        recorder: Recorder,
        intake: Intake,
        connect: Callable[[], Store | None],
    ) -> None:
        """Raises, having started nothing, if this is the writer and the directory is another's."""
        (own, size, local), clock, stderr = identity, RunningClock(), Stderr()
        self._options, self._intake, self._is_writer = options, intake, own == ranks[0]
        self.fatal_stacks = FatalStacks()
        self.attempt: Attempt | None = None
        self.media = MediaQueue(intake, options.timeout, lambda files: role.send_files(files))
        rank_log = RankLog(options.directory, own, self.fatal_stacks.move_to)
        role: Role = Bystander(stderr)
        if own in ranks[1:]:
            role = Sender(
                options, intake, Outbox(own, len(ranks), connect, clock), rank_log, stderr
            )
        else:
            rank_log.settle(None)
        if self._is_writer:
            progress = lambda: recorder.progress(options.total_steps)  # noqa: E731
            self.attempt = Attempt(options, size, progress, intake, stderr)
            welcome = Welcome(str(options.directory), self.attempt.info.run_id)
            inbox = Inbox(ranks[1:], welcome, connect, clock, intake.wake) if ranks[1:] else None
            role = Writer(options, ranks, intake, self.attempt, inbox, self.media.accept)
        self._system = None
        if options.system and own in ranks:
            is_first_here = set(ranks).isdisjoint(range(own - local, own))
            self._system = SystemSampler(samples_host=is_first_here, on_trouble=self._on_trouble)
        self._pickup = Pickup(recorder, intake, self._system)
        self._pickup.peak_flops = None if options.peak_flops == "auto" else options.peak_flops
        if options.signals:
            self.fatal_stacks.enable()
        intake.say(
            "debug", f"rank {own} of {size} on {socket.gethostname()}, process {os.getpid()}"
        )
        is_writer, is_encoding = self._is_writer, self.media.is_encoding
        self.dispatcher = Dispatcher(
            intake, recorder, self._pickup, role, clock, rank_log, stderr, is_writer, is_encoding
        )

    def note_device(self, device: torch.device | None) -> None:
        """On a recording thread, which alone may ask about the device. None is the CPU."""
        is_auto = self._options.peak_flops == "auto"
        name, uuid = streams.card(device) if device and (is_auto or self._system) else ("", "")
        if self._system and uuid:
            self._system.watch_card(uuid)
        if is_auto:
            self._pickup.peak_flops = dense_bf16_flops(name)
            if not self._pickup.peak_flops and self._is_writer:
                self._intake.warn_once(
                    "peak_flops",
                    f"peak_flops='auto' does not know {name or 'this device'}, so there is no "
                    "rate/mfu; pass its dense BF16 FLOP/s as a number",
                )

    def stop(self) -> None:
        self.media.close()
        self.fatal_stacks.disable()
        if self._system:
            self._system.stop()

    def _on_trouble(self, topic: str, message: str) -> None:
        where = f"rank {self._intake.rank} on {socket.gethostname()}"
        self._intake.alert("hardware", f"{where}: {message}")
