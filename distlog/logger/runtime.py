"""A Logger's life, from new to closed."""

import collections
import contextlib
import dataclasses
import enum
import functools
import multiprocessing
import threading
import time
import weakref
import zlib
from typing import Any

import torch

from distlog.job import forks  # noqa: F401 - makes forks wait for the background threads' imports
from distlog.job.device import streams
from distlog.job.notice import describe, notice
from distlog.job.ranks import (
    Identity,
    has_process_group,
    identity,
    in_loader_worker,
    launcher_identity,
)
from distlog.job.store import StoreFinder
from distlog.job.threads import start_thread
from distlog.logger.background import Background
from distlog.logger.ending import endings
from distlog.logger.ending.ending import Ending
from distlog.logger.options import Options
from distlog.logger.record.intake import Intake
from distlog.logger.record.recorder import Recorder
from distlog.logger.record.window import Window
from distlog.media.draft import Draft
from distlog.run.codec import LEVELS
from distlog.run.records import Alert, Message
from distlog.run.secrets import mask_text
from distlog.sinks import Console

_MOST_MESSAGE = 100_000
_LOCK_WAIT = 0.3  # at an ending; the thread that holds the lock may be stuck for good
_made: collections.Counter[tuple[str, tuple[int, ...] | None]] = collections.Counter()
_by_place: weakref.WeakValueDictionary[object, "Runtime"] = weakref.WeakValueDictionary()
_never_freed: list[object] = []  # what a child inherits: freeing a device's events there crashes


class State(enum.Enum):
    NEW = enum.auto()
    RUNNING = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()
    FORKED = enum.auto()  # a copy in another process, which counts steps and sends nothing


class Runtime:
    """`lock` guards the recorder. Calls take it so that threads may record at once."""

    def __init__(self, options: Options, start_step: int | None) -> None:
        pairing = (options.name, options.ranks)
        self.prefix = f"{zlib.crc32(repr(pairing).encode()):08x}/{_made[pairing]}"
        _made[pairing] += 1
        self._reset(options, State.NEW, start_step, is_copy=False)
        self._note_identity()
        endings.watch(self)

    def _reset(self, options: Options, state: State, start: int | None, *, is_copy: bool) -> None:
        self.options, self.state, self.lock = options, state, threading.RLock()
        self.intake = Intake(lambda: self.recorder.count)
        keeps = state is State.NEW
        self.recorder = Recorder(
            options.every, options.is_watched, self._on_window, keeps_windows=keeps
        )
        if start is not None:
            self.recorder.resume_at(start)
        self.ranks: tuple[int, ...] = ()  # that take part; empty where this process sends nothing
        self.needs_attention = True  # false while a call has nothing to do but record
        self._is_copy, self._has_copies, self._close_was_called = is_copy, False, False
        self._inherits_group = False
        self._background: Background | None = None
        self._ending: Ending | None = None
        self._finder: StoreFinder | None = None
        self._identity: Identity | None = None
        self._previewing: threading.Thread | None = None
        self._noted_device: torch.device | bool | None = False

    @property
    def is_closed(self) -> bool:
        # While the process ends, other threads and exit hooks run on, and must not fail.
        ending = self._ending
        return ending is not None and self._close_was_called and ending.status != "terminated"

    def window(self, starts_clock: bool = True) -> Window:
        """The calling thread's open window, for a call that holds `lock`."""
        if self.needs_attention:
            self._attend(starts_clock)
        recorder = self.recorder
        recorder.calls += 1
        return recorder.window() if recorder.entered else recorder.training[-1]

    def flush(self) -> None:
        self.window(starts_clock=False)
        self.recorder.flush()
        self.intake.wake()

    def submit(self, step: int, key: str, draft: Draft) -> None:
        """Without `lock`, since it may wait for room."""
        if self._background:
            try:
                self._background.media.submit(step, key, draft)
            finally:
                self.needs_attention = True

    def message(self, level: str, text: str) -> None:
        """Waits for no lock, so any thread or signal handler may call it."""
        if self.state is State.FORKED or in_loader_worker():
            return
        text = mask_text(text)[:_MOST_MESSAGE]
        message = Message(self.recorder.count, self.intake.rank, level, text, time.time())
        if self.state is State.CLOSED:
            if LEVELS[level] >= LEVELS["warning"]:
                notice(f"[rank {message.rank}] {text}")
            return
        self.intake.put(message)
        if self.state is State.NEW and self._may_start():
            self._note_identity()
            self._watch_process()
            if level != "debug":
                self._preview(message)

    def close(self, error: BaseException | None, *, may_be_caught: bool = False) -> None:
        if may_be_caught and isinstance(error, StopIteration):  # the usual end of a next() loop
            if self._ending is None:
                endings.if_uncaught(error, self._note_crash)
            error = None
        self._close_was_called = True
        try:
            self._begin_closing(Ending.of(error, self.options.timeout))
        finally:
            self.finish_closing()

    def end_with_process(self, error: BaseException | None) -> None:
        if self.state is State.NEW:
            self._note_identity()
            # Not the Logger that mp.spawn's parent made on import and never used.
            if not len(self.intake) and (self._identity or identity()).world_size == 1:
                return
        self._begin_closing(Ending.of(error, self.options.timeout))

    def end_by_signal(self, ending: Ending) -> None:
        """On a thread of its own, while the main thread is stuck or stands still."""
        streams.select(self.recorder.device)
        if self._ending is not None:
            self._ending.bring_forward(ending)
        elif self.state is not State.NEW or len(self.intake):
            self._begin_closing(ending)
        self.finish_closing()

    def flush_for_interrupt(self, where: str) -> None:
        """On a thread of its own, when Ctrl-C has not reached the script."""
        if self.state is State.RUNNING and self.lock.acquire(timeout=_LOCK_WAIT):
            try:
                self.intake.say("warning", f"Ctrl-C is waiting for the call at {where} to return")
                streams.select(self.recorder.device)
                with contextlib.suppress(RuntimeError):  # the Logger has closed, or a device broke
                    self.flush()
            finally:
                self.lock.release()

    def finish_closing(self) -> None:
        if self._background and self._ending:
            self._background.dispatcher.end(self._ending)  # in case Ctrl-C cut `_seal` short
            self._background.dispatcher.join(self._ending)
            self._background.stop()
        if self.state is not State.FORKED:
            self.state = State.CLOSED
        if self._finder:
            self._finder.release()
        endings.forget(self)

    def after_fork(self, in_child: bool) -> None:
        self._has_copies = True
        if in_child:
            _never_freed.append(dict(vars(self)))
            if self._background:
                self._background.fatal_stacks.disable()
            self.__setstate__(self._copied_state(may_start=not has_process_group()), watch=False)
            self._inherits_group = has_process_group()

    def __getstate__(self) -> tuple[Any, ...]:
        self._has_copies = True
        return self._copied_state(may_start=True)

    def __setstate__(self, state: tuple[Any, ...], watch: bool = True) -> None:
        self.prefix, options, own_state, start = state
        self._reset(options, own_state, start, is_copy=True)
        if watch and own_state is State.NEW:
            endings.watch(self)

    def _copied_state(self, *, may_start: bool) -> tuple[Any, ...]:
        """A launcher's children each start a Logger that their parent only made."""
        if self.state is State.NEW and may_start:
            start = self.recorder.start
            return self.prefix, self.options, State.NEW, start and start.step
        options = dataclasses.replace(self.options, sinks=[], formulas={})
        return self.prefix, options, State.FORKED, self.recorder.count

    def _may_start(self) -> bool:
        """A copy is a rank's only if it has joined a process group. Other children are helpers."""
        is_rank = not self._is_copy or self._identity is not None or has_process_group()
        return is_rank and not in_loader_worker()

    def _begin_closing(self, ending: Ending) -> None:
        has_lock = self.lock.acquire(timeout=_LOCK_WAIT if ending.cause else self.options.timeout)
        try:
            if self._ending is not None and ending.cause:  # as when Ctrl-C interrupted close()
                self._ending.bring_forward(ending)
            if self._ending is not None or self.state is State.FORKED:
                return
            if self.state is State.NEW and has_lock and not self._was_run_by_copies():
                try:
                    self._start()
                except BaseException:
                    self._ending, self.needs_attention = ending, True
                    raise
            if self.state in (State.NEW, State.RUNNING):  # a copy may have found that it is no rank
                self._ending, self.state, self.needs_attention = ending, State.CLOSING, True
                self._seal(ending)
        finally:
            ending.is_sealed = True
            self.intake.wake()
            if has_lock:
                self.lock.release()

    def _note_crash(self, error: BaseException) -> None:
        """For an error that close() took for the end of a loop. Only the disk can still be told."""
        if attempt := self._background and self._background.attempt:
            ending, own = Ending.of(error, self.options.timeout), self.intake.rank
            message = mask_text(f"rank {own} {ending.cause}")
            alert = Alert("crash", self.recorder.count, (own,), message, time.time())
            amending = start_thread("ending", attempt.directory.amend, alert, {"status": "crashed"})
            amending.join(ending.time_left())

    def _was_run_by_copies(self) -> bool:
        is_alone = not has_process_group() and self._identity is None
        return self._has_copies and is_alone and (self.options.directory / "run.json").exists()

    def _seal(self, ending: Ending) -> None:
        if (background := self._background) is None:
            return
        if ending.cause:
            kind = "crash" if ending.status == "crashed" else "signal"
            self.intake.alert(kind, f"rank {self.intake.rank} {ending.cause}")
        background.dispatcher.end(ending)  # first, so that it ends on time if the device hangs
        try:
            for window in self.recorder.finish(is_orderly=ending.status == "finished"):
                for batch in window.tally.batches if window.tally else ():
                    if batch.needs_fence:
                        batch.mark(None)
            while ending.may_wait_for_device() and self._collect():
                time.sleep(0.001)
            if stuck := background.media.collect():
                ending.losses.append(f"{stuck} media item(s) that the device had not finished")
        except RuntimeError as error:  # a broken device must not hide the script's own error
            ending.losses.append(f"what the device still held ({describe(error)})")

    def _attend(self, starts_clock: bool) -> None:
        if self.is_closed:
            raise RuntimeError("this Logger is closed; record before close(), or make a new one")
        if (reason := self._why_not_kept()) and self.intake.is_new(reason):
            notice(f"values recorded here are not kept: {reason}")
        if self.state is State.NEW:
            self._start()
        attempt = self._background and self._background.attempt
        if attempt and attempt.directory.refusal:
            raise attempt.directory.refusal
        is_running = self.recorder.start_clock(starts_clock)
        is_waiting = attempt and attempt.directory.is_waiting_for_lock
        self.needs_attention = bool(self._collect() or is_waiting or not is_running or self._ending)

    def _why_not_kept(self) -> str | None:
        """Where the script could well expect that they are."""
        if self._ending and self._ending.status != "terminated":
            return "the process is ending, and its Logger has closed"
        if self.state is State.FORKED and has_process_group() and not self._inherits_group:
            return "this Logger had started in the parent; record only after the ranks are launched"
        return None

    def _collect(self) -> bool:
        """Take in what the device has finished, and say whether anything is left."""
        if streams.is_capturing(self.recorder.device):
            return True
        media_left = self._background is not None and self._background.media.collect() > 0
        return not self.recorder.collect() or media_left

    def _on_window(self, waiting: int) -> None:
        if self.recorder.untimed:
            self.needs_attention = True
        if self._background and self._noted_device != self.recorder.device:
            self._noted_device = self.recorder.device
            self._background.note_device(self.recorder.device)
        if self._finder and self._finder.is_served_here:
            self._finder.look()
        self.intake.hurry(waiting)

    def _note_identity(self) -> None:
        """While there is a process group: it may be gone by the time this Logger starts."""
        if has_process_group():
            self._identity = identity()
            self._finder = self._finder or StoreFinder()

    def _watch_process(self) -> None:
        endings.watch(self)
        if self.options.signals:
            endings.signals.arm(self, interrupts=not endings.is_interactive())

    def _preview(self, message: Message) -> None:
        """Show a message at once, although the sinks are not open yet."""
        # A child of mp.spawn looks like rank 0 until it has a process group.
        is_sure = self._identity or launcher_identity() or not multiprocessing.parent_process()
        own = (self._identity or identity()).rank

        def show(console: Console) -> None:
            with contextlib.suppress(OSError, ValueError):
                console.preview(dataclasses.replace(message, rank=own))

        for sink in self.options.sinks if is_sure and own == self.options.writer_rank else ():
            if isinstance(sink, Console) and not (self._previewing and self._previewing.is_alive()):
                self._previewing = start_thread("preview", show, sink)
                self._previewing.join(1)  # the terminal may be blocked

    def _start(self) -> None:
        if not self._may_start():
            self.__setstate__(self._copied_state(may_start=False))
            return
        self._note_identity()
        options, own = self.options, self._identity or identity()
        ranks = options.ranks or tuple(range(own.world_size))
        if ranks[-1] >= own.world_size:
            raise ValueError(
                f"ranks includes {ranks[-1]}, but this job has {own.world_size} rank(s); if it has "
                "more, record only after init_process_group() or fabric.launch()"
            )
        place = (options.name, options.directory)
        if (earlier := _by_place.get(place)) is not None:
            earlier.close(None)  # a notebook's cell, run again
        self.intake.rank, self._finder = own.rank, self._finder or StoreFinder()
        connect = functools.partial(
            self._finder.connect, self.prefix, own.world_size, options.timeout
        )
        self._watch_process()
        with endings.signals.interrupts_deferred():  # half a start could not be closed
            self._background = Background(options, own, ranks, self.recorder, self.intake, connect)
            self.ranks, self.state = ranks if own.rank in ranks else (), State.RUNNING
        _by_place[place] = self
