"""A Logger that has started: everything that runs beside the recording threads."""

import contextlib
import dataclasses
import functools
import os
import queue
import socket
import time
from collections.abc import Callable

from distlog.job.device import streams
from distlog.job.mesh import place_of, visible_copies
from distlog.job.notice import describe
from distlog.job.ranks import Identity
from distlog.job.store import StoreFinder
from distlog.job.threads import start_thread
from distlog.logger.arguments import Options
from distlog.logger.dispatcher import Dispatcher
from distlog.logger.ending.ending import Ending
from distlog.logger.ending.fatal import FatalStacks
from distlog.logger.health.fingerprints import Fingerprinter
from distlog.logger.health.probes.processes import machine_id
from distlog.logger.output_queue import Stderr
from distlog.logger.rank_log import RankLog
from distlog.logger.record.events import DiscardedEvents
from distlog.logger.record.intake import Intake
from distlog.logger.record.media_queue import MediaQueue
from distlog.logger.record.recorder import Recorder
from distlog.logger.send.cutter import Cutter
from distlog.logger.send.gauges import Gauges
from distlog.logger.send.link import Connections, RunningClock
from distlog.logger.send.mailbox import Welcome
from distlog.logger.send.messages import Hello
from distlog.logger.send.outbox import Outbox
from distlog.logger.send.partial import Totals
from distlog.logger.send.sender import Bystander, Role, Sender
from distlog.logger.write.attempt import OwnAttempt
from distlog.logger.write.inbox import Inbox
from distlog.logger.write.stand_in import StandIn
from distlog.logger.write.writer import Writer
from distlog.media.draft import Files
from distlog.primitives.every import Every
from distlog.run.writing.directory import Facts

_LONGEST_SAVE = 4.8  # seconds, of the five that `state_dict()` may take


class Live:
    def __init__(
        self,
        options: Options,
        identity: Identity,
        finder: StoreFinder,
        recorder: Recorder,
        intake: Intake,
    ) -> None:
        """Raises, having started nothing, for wrong ranks or mesh, or another job's directory."""
        own, size, local = identity
        if options.is_attached and not (options.ranks or finder.has_store(size)):
            options = dataclasses.replace(options, ranks=(own,))  # such ranks can never meet
        ranks = options.ranks or tuple(range(size))
        if ranks[-1] >= size:
            raise ValueError(
                f"ranks includes {ranks[-1]}, but this job has {size} rank(s); if it has more, "
                "record only after init_process_group() or fabric.launch()"
            )
        self.place = place_of(options.mesh, options.same_data)
        self.ranks = ranks if own in ranks else ()  # empty where this rank takes no part
        self.is_writer = own == ranks[0]
        self.has_stopped = False
        self.fatal_stacks = FatalStacks()
        self.media = MediaQueue(intake, options.timeout, lambda files: role.send_files(files))
        self.fingerprinter = Fingerprinter(self.place, size if len(self.ranks) > 1 else 1)
        self._finder = finder
        self._recorder = recorder
        self._intake = intake
        self._attempt: OwnAttempt | None = None
        self._writer: Writer | None = None
        self._stand_in: StandIn | None = None

        intake.rank = own
        clock, stderr = RunningClock(), Stderr()
        rank_log = RankLog(options.directory, own, self.fatal_stacks.move_to)
        where = options.store_prefix, size, options.timeout
        connections = Connections(
            functools.partial(finder.connect, *where),
            functools.partial(finder.connect_apart, *where),
        )
        hello = self._hello(options.every)
        start_writer = functools.partial(
            self._start_writer, options, size, hello, connections, stderr
        )
        role: Role
        if self.is_writer:
            role = self._writer = start_writer(intake, clock, self.media.accept)
            rank_log.settle(None)
        elif self.ranks:
            outbox = Outbox(own, ranks, connections, clock, intake.wake)
            role = Sender(options, intake, outbox, rank_log, stderr)
            if options.is_attached:
                self._stand_in = StandIn(own, outbox, connections, start_writer)
        else:
            role, recorder.events = Bystander(stderr), DiscardedEvents()
            rank_log.settle(None)
            options = dataclasses.replace(options, system=False)
        role.send(hello)
        is_first_here = set(ranks).isdisjoint(range(own - local, own))
        self._gauges = Gauges(options, intake, samples_host=is_first_here)
        if options.signals:
            self.fatal_stacks.enable()
        intake.say(
            "debug", f"rank {own} of {size} on {socket.gethostname()}, process {os.getpid()}"
        )
        self._dispatcher = Dispatcher(
            intake=intake,
            events=recorder.events,
            cutter=Cutter(own, recorder, options.every, options.is_watched, self._gauges, role),
            fingerprinter=self.fingerprinter,
            role=role,
            clock=clock,
            rank_log=rank_log,
            stderr=stderr,
            is_writer=self.is_writer,
            is_encoding=self.media.is_encoding,
        )

    def attend(self, recorder: Recorder, keeps_values: bool) -> None:
        """What only a recording thread can do, when a call finds that it is needed."""
        directory = self._attempt and self._attempt.directory
        if directory and directory.refusal:
            raise directory.refusal
        if recorder.steps and not streams.is_capturing(recorder.clock.device):
            self._gauges.note_device(recorder.clock.device)
        if self._finder.is_served_here:
            self._finder.look()
        recorder.attends_to_windows = self._finder.is_served_here
        is_waiting = bool(directory and directory.is_waiting_for_lock)
        recorder.needs_attention = self._collect() or is_waiting

    def save(self) -> tuple[int, Totals | None]:
        """The count, and the totals there once all ranks' rows up to it are on disk."""
        recorder, deadline = self._recorder, time.monotonic() + _LONGEST_SAVE
        reply: queue.SimpleQueue[Totals] = queue.SimpleQueue()
        with recorder.lock:
            count = recorder.count
            if not (self.ranks and recorder.steps):
                return count, recorder.saved_totals
            recorder.flush(reply)
        self._intake.wake()
        while (left := deadline - time.monotonic()) > 0:
            with recorder.lock:
                is_on_device = self._collect()
            with contextlib.suppress(queue.Empty):
                return count, reply.get(timeout=0.001 if is_on_device else left)
        return count, None

    def final_totals(self) -> Totals | None:
        """After closing, on the writer."""
        latest = self._writer and self._writer.totals.latest
        return latest[1] if latest and latest[0] == self._recorder.count else None

    def begin_closing(self, ending: Ending) -> None:
        if ending.cause:
            kind = "crash" if ending.status == "crashed" else "signal"
            message = f"rank {self._intake.rank} {ending.cause}"
            self._intake.alert(kind, message, signal=ending.signal)
        self._dispatcher.end(ending)  # first, so that it ends on time if the device hangs
        try:
            self._recorder.finish(is_orderly=ending.status == "finished")
            self._intake.wake()
            while ending.may_wait_for_device() and self._collect():
                time.sleep(0.001)
            if stuck := self.media.collect():
                ending.losses.append(f"{stuck} media item(s) that the device had not finished")
        except RuntimeError as error:  # a broken device must not hide the script's own error
            ending.losses.append(f"what the device still held ({describe(error)})")

    def finish_closing(self, ending: Ending) -> None:
        self._dispatcher.end(ending)  # in case Ctrl-C cut `begin_closing` short
        stand_in, self._stand_in = self._stand_in, None
        if stand_in:
            start_thread("stand-in", stand_in.serve, ending).join(ending.time_left())
        self._dispatcher.join(ending)
        self.has_stopped = True
        self.media.close()
        self.fatal_stacks.disable()
        self._gauges.stop()
        self._finder.release()

    def note_crash(self, ending: Ending) -> None:
        """For an error that close() took for the end of a loop. Only the disk can still be told."""
        if self._attempt and self._writer:
            message = f"rank {self._intake.rank} {ending.cause}"
            alert = self._writer.watch.with_facts(self._intake.alert_of("crash", message))
            amend = self._attempt.directory.amend
            start_thread("ending", amend, alert, Facts({"status": "crashed"})).join(
                ending.time_left()
            )

    def _start_writer(
        self,
        options: Options,
        size: int,
        hello: Hello,
        connections: Connections,
        stderr: Stderr,
        intake: Intake,
        clock: RunningClock,
        on_files: Callable[[Files], None],
    ) -> Writer:
        progress = functools.partial(self._recorder.progress, options.total_steps)
        self._attempt = attempt = OwnAttempt(options, size, progress, intake, stderr)
        inbox, every = None, options.every
        if len(self.ranks) > 1:
            schedule = every.n, bool(every.warmup), bool(every.first)
            welcome = Welcome(str(options.directory), attempt.info.run_id, schedule)
            inbox = Inbox(self.ranks, welcome, connections, clock, intake.wake)
        return Writer(options, self.ranks, hello, intake, attempt, inbox, on_files)

    def _hello(self, every: Every) -> Hello:
        visible = visible_copies() if self.place is None and len(self.ranks) > 1 else None
        return Hello(
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=machine_id(),
            every=repr(every) if every.warmup else str(every.n),
            place=self.place,
            visible_copies=visible and (visible[0], min(visible[1])),
        )

    def _collect(self) -> bool:
        """Take in what the device has finished, and say whether anything is left."""
        clock = self._recorder.clock
        if streams.is_capturing(clock.device):
            return True
        is_media_left = self.media.collect() > 0
        return not clock.collect() or is_media_left
