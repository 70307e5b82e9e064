"""A Logger's life. It is at one of three stages: not started, live, or inert."""

import contextlib
import dataclasses
import mmap
import multiprocessing
import threading
import time
import weakref
from typing import Any

import torch.distributed as dist

from distlog.job import forks  # noqa: F401 - makes forks wait for the background threads' imports
from distlog.job.device import streams
from distlog.job.launchers import ALONE, parent_identity
from distlog.job.notice import notice
from distlog.job.ranks import (
    Identity,
    has_process_group,
    identity,
    in_loader_worker,
    launcher_identity,
)
from distlog.job.store import StoreFinder
from distlog.job.threads import start_thread
from distlog.logger.arguments import Options
from distlog.logger.ending import endings
from distlog.logger.ending.ending import Ending
from distlog.logger.live import Live
from distlog.logger.record.events import DiscardedEvents, EventQueue
from distlog.logger.record.intake import Intake
from distlog.logger.record.recorder import Recorder
from distlog.logger.send.partial import Start, Totals
from distlog.run.codec import LEVELS
from distlog.run.records import Message
from distlog.run.secrets import mask_text

_MOST_MESSAGE = 100_000
_LOCK_WAIT = 0.3  # at an ending; the thread that holds the lock may be stuck for good
_by_place: weakref.WeakValueDictionary[object, "Runtime"] = weakref.WeakValueDictionary()
_never_freed: list[object] = []  # what a child inherits: freeing a device's events there crashes
# One byte that forked children share, so that many workers over many epochs say it once.
_copies_have_spoken = mmap.mmap(-1, 1)


class NotStarted:
    """A Logger starts at its first recording call, so that it can be made before its ranks are."""

    def __init__(self, options: Options, *, is_copy: bool) -> None:
        self.is_copy = is_copy  # from the process that made the Logger
        self.has_copies = False
        self.noted: Identity | None = None
        self.finder: StoreFinder | None = None
        self._options = options
        self._previewing: threading.Thread | None = None

    @property
    def is_writer(self) -> bool:
        return self.may_start() and self.identity().rank == self._options.writer_rank

    def identity(self) -> Identity:
        """It is noted while there is a process group, which may be gone by the start."""
        if has_process_group():
            self.noted = identity()
            self.finder = self.finder or StoreFinder()
        return self.noted or identity()

    def may_start(self) -> bool:
        """A copy is a rank's only if it has joined a process group. Other children are helpers."""
        if in_loader_worker():
            return False
        if not self.is_copy:
            return True
        if self.noted is None and not has_process_group():
            return False
        # A group that a rank's child made for itself alone does not entitle it to the job's run.
        return self.identity().world_size > 1 or (parent_identity() or ALONE).world_size == 1

    def was_run_by_copies(self) -> bool:
        is_alone = not has_process_group() and self.noted is None
        return self.has_copies and is_alone and (self._options.directory / "run.json").exists()

    def preview(self, message: Message) -> None:
        """Show a message at once, although the sinks are not open yet."""
        # A child of mp.spawn looks like rank 0 until it has a process group.
        is_sure = self.noted or launcher_identity() or not multiprocessing.parent_process()
        if not (is_sure and self.is_writer):
            return
        message = dataclasses.replace(message, rank=self._options.writer_rank)

        def show(sink: Any) -> None:
            with contextlib.suppress(OSError, ValueError):
                sink.preview(message)

        for sink in self._options.sinks:
            if hasattr(sink, "preview") and not (self._previewing and self._previewing.is_alive()):
                self._previewing = start_thread("preview", show, sink)
                self._previewing.join(1)  # the terminal may be blocked


@dataclasses.dataclass
class Inert:
    """It counts steps and keeps nothing: it has closed, or is a copy in another process."""

    ending: Ending | None = None  # None for a copy
    live: Live | None = None  # what it was
    is_writer: bool = False
    was_closed: bool = False  # by the script, and not by the end of the process
    has_spoken: bool = False

    def attend(self, recorder: Recorder, keeps_values: bool) -> None:
        # While a signal ends the process, other threads run on, and must not fail.
        if self.ending and self.ending.status == "terminated":
            return
        if self.ending and self.was_closed:
            raise RuntimeError("this Logger is closed; record before close(), or make a new one")
        if keeps_values and not self.has_spoken:
            self.has_spoken = True
            if reason := self._why_not_kept():
                notice(f"values recorded here are not kept: {reason}")

    def _why_not_kept(self) -> str | None:
        if self.ending:
            return "the process is ending, and its Logger has closed"
        if has_process_group():
            return "this Logger had started in the parent; record only after the ranks are launched"
        if _copies_have_spoken[0]:
            return None
        _copies_have_spoken[0] = 1
        return "this is a child's copy of a Logger; log from a child with distlog.attach()"


class Runtime:
    """The recorder's lock guards changes of `stage` too."""

    def __init__(self, options: Options, start_step: int | None) -> None:
        stage = NotStarted(options, is_copy=False)
        self._begin(options, stage)
        if start_step is not None:
            self.recorder.resume_at(start_step)
        stage.identity()
        endings.watch(self)

    def _begin(self, options: Options, stage: NotStarted | Inert) -> None:
        self.options = options
        self.stage: NotStarted | Live | Inert = stage
        events = DiscardedEvents() if isinstance(stage, Inert) else EventQueue()
        self.recorder = Recorder(options.every, events)
        self.intake = Intake(lambda: self.recorder.count)

    def adjust(self, **changes: Any) -> None:
        """Change options that no argument sets, before the start."""
        assert isinstance(self.stage, NotStarted)
        self.options = dataclasses.replace(self.options, **changes)

    def attend(self, *, keeps_values: bool = True) -> None:
        """For a call that holds the lock, when the recorder `needs_attention`."""
        stage = self.stage
        (self._start(stage) if isinstance(stage, NotStarted) else stage).attend(
            self.recorder, keeps_values
        )

    def save(self) -> tuple[int, Totals | None]:
        """The count, and the totals at it if they are known."""
        stage, recorder = self.stage, self.recorder
        if isinstance(stage, Live):
            return stage.save()
        live = stage.live if isinstance(stage, Inert) else None
        return recorder.count, (live and live.final_totals()) or recorder.saved_totals

    def message(self, level: str, text: str) -> None:
        """Waits for no lock, so any thread or signal handler may call it."""
        stage = self.stage
        if isinstance(stage, Inert) and stage.ending is None:
            return
        text = mask_text(text)[:_MOST_MESSAGE]
        message = Message(self.recorder.count, self.intake.rank, level, text, time.time())
        if isinstance(stage, Inert) and (stage.live is None or stage.live.has_stopped):
            if LEVELS[level] >= LEVELS["warning"]:
                notice(f"[rank {message.rank}] {text}")
            return
        self.intake.put(message)
        if isinstance(stage, NotStarted) and stage.may_start():
            stage.identity()
            self._watch_process()
            if level != "debug":
                stage.preview(message)

    def _start(self, stage: NotStarted) -> Live | Inert:
        if not stage.may_start():
            self.stage, self.recorder.events = Inert(), DiscardedEvents()
            return self.stage
        options, own = self.options, stage.identity()
        place = (options.name, options.directory)
        if (earlier := _by_place.get(place)) is not None:
            earlier.close(None)  # a notebook's cell, run again
        self._watch_process()
        with endings.signals.interrupts_deferred():  # half a start could not be closed
            self.stage = Live(
                options, own, stage.finder or StoreFinder(), self.recorder, self.intake
            )
        _by_place[place] = self
        return self.stage

    def _watch_process(self) -> None:
        endings.watch(self)
        if self.options.signals:
            endings.signals.arm(self, interrupts=not endings.is_interactive())

    # Endings

    def close(self, error: BaseException | None, *, may_be_caught: bool = False) -> None:
        if may_be_caught and isinstance(error, StopIteration):  # the usual end of a next() loop
            if not isinstance(self.stage, Inert):
                endings.if_uncaught(error, self._note_crash)
            error = None
        try:
            self._begin_closing(Ending.of(error, self.options.timeout))
        finally:
            if isinstance(self.stage, Inert):
                self.stage.was_closed = True
            self.finish_closing()

    def end_with_process(self, error: BaseException | None) -> None:
        stage = self.stage
        # Not the Logger that mp.spawn's parent made on import and never used.
        is_alone = isinstance(stage, NotStarted) and stage.identity().world_size == 1
        if len(self.intake) or not is_alone:
            self._begin_closing(Ending.of(error, self.options.timeout))

    def end_by_signal(self, ending: Ending) -> None:
        """On a thread of its own, while the main thread is stuck or stands still."""
        streams.select(self.recorder.clock.device)
        if isinstance(stage := self.stage, Inert) and stage.ending:
            stage.ending.bring_forward(ending)
        elif len(self.intake) or not isinstance(stage, NotStarted):
            self._begin_closing(ending)
        self.finish_closing()

    def flush_for_interrupt(self, where: str) -> None:
        """On a thread of its own, when Ctrl-C has not reached the script."""
        recorder = self.recorder
        if isinstance(self.stage, Live) and recorder.lock.acquire(timeout=_LOCK_WAIT):
            try:
                self.intake.say("warning", f"Ctrl-C is waiting for the call at {where} to return")
                recorder.flush_without_device()
                self.intake.wake()
            finally:
                recorder.lock.release()

    def finish_closing(self) -> None:
        stage = self.stage
        if isinstance(stage, Inert) and stage.live and stage.ending:
            stage.live.finish_closing(stage.ending)
        elif isinstance(stage, NotStarted) and stage.finder:
            stage.finder.release()
        endings.forget(self)

    def _begin_closing(self, ending: Ending) -> None:
        recorder = self.recorder
        has_lock = recorder.lock.acquire(
            timeout=_LOCK_WAIT if ending.cause else self.options.timeout
        )
        try:
            stage = self.stage
            try:
                if isinstance(stage, NotStarted) and has_lock and not stage.was_run_by_copies():
                    stage = self._start(stage)
            finally:
                if not isinstance(stage, Inert):
                    live = stage if isinstance(stage, Live) else None
                    self.stage, recorder.needs_attention = (
                        Inert(ending, live, stage.is_writer),
                        True,
                    )
            if isinstance(stage, Live):
                stage.begin_closing(ending)
            elif isinstance(stage, Inert) and stage.ending and ending.cause:
                stage.ending.bring_forward(ending)  # as when Ctrl-C interrupted close()
        finally:
            ending.is_sealed, recorder.events = True, DiscardedEvents()
            self.intake.wake()
            if has_lock:
                recorder.lock.release()

    def _note_crash(self, error: BaseException) -> None:
        if isinstance(self.stage, Inert) and self.stage.live:
            self.stage.live.note_crash(Ending.of(error, self.options.timeout))

    # Copies in other processes

    def after_fork(self, in_child: bool) -> None:
        # In a rank's child, the parent's process group is still there.
        state = self._for_a_copy(is_ranks_child=dist.is_available() and dist.is_initialized())
        if in_child:
            _never_freed.append(dict(vars(self)))
            if isinstance(self.stage, Live):
                self.stage.fatal_stacks.disable()
            self._become_copy(*state)

    def __getstate__(self) -> tuple[Options, Start | None, bool]:
        return self._for_a_copy(is_ranks_child=has_process_group())

    def __setstate__(self, state: tuple[Options, Start | None, bool]) -> None:
        self._become_copy(*state)
        if isinstance(self.stage, NotStarted):
            endings.watch(self)

    def _for_a_copy(self, *, is_ranks_child: bool) -> tuple[Options, Start | None, bool]:
        """A launcher's children each start a Logger that their parent only made."""
        if isinstance(self.stage, NotStarted):
            self.stage.has_copies = True
            if not is_ranks_child:
                return self.options, self.recorder.start, True
        options = dataclasses.replace(self.options, sinks=[], formulas={}, mesh=None)
        return options, Start(self.recorder.count), False

    def _become_copy(self, options: Options, start: Start | None, may_start: bool) -> None:
        self._begin(options, NotStarted(options, is_copy=True) if may_start else Inert())
        if start is not None:
            self.recorder.resume_at(start.step, start.totals)
