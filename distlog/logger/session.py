"""A Logger's life: made, started, closed."""

import collections
import contextlib
import dataclasses
import multiprocessing
import os
import socket
import threading
import time
import weakref
import zlib

from distlog.device import streams
from distlog.job import forks  # noqa: F401
from distlog.job.notice import describe, notice
from distlog.job.ranks import (
    Identity,
    has_process_group,
    identity,
    in_loader_worker,
    launcher_identity,
)
from distlog.job.store import Store, StoreFinder
from distlog.logger import endings
from distlog.logger.courier import Courier
from distlog.logger.endings import Ending
from distlog.logger.options import Options
from distlog.logger.rank_log import RankLog
from distlog.logger.recorder import Recorder
from distlog.logger.routes.route import Nowhere, Route
from distlog.logger.routes.to_self import ToSelf
from distlog.logger.routes.to_writer import ToWriter
from distlog.media.draft import Draft
from distlog.recording.intake import Intake
from distlog.recording.media_queue import MediaQueue
from distlog.run.codec import LEVELS
from distlog.run.records import Message
from distlog.run.secrets import mask_text
from distlog.sinks import Console

_MOST_MESSAGE = 100_000
_made: collections.Counter[tuple[str, tuple[int, ...] | None]] = collections.Counter()
_by_place: weakref.WeakValueDictionary[tuple[object, ...], "Session"] = (
    weakref.WeakValueDictionary()
)


class Session:
    """`lock` guards the recorder. Calls take it so that a signal can close a window safely."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.lock = threading.RLock()
        self.recorder = Recorder(options.every)
        self.post = Intake(lambda: self.recorder.count)
        self.studio = MediaQueue(self.post, options.timeout, lambda item: self._files(item))
        self.is_closed = False
        # The ranks that take part, once started. Empty where this process sends nothing.
        self.ranks: tuple[int, ...] = ()
        self.world_size = 1
        self._is_started = self._is_inert = False
        self._needs_attention = True
        self._courier: Courier | None = None
        self._ending: Ending | None = None
        self._finder = StoreFinder()
        self._identity: Identity | None = None
        self._note_identity()
        pairing = (options.name, options.ranks)
        self._prefix = f"distlog/{zlib.crc32(repr(pairing).encode()):08x}/{_made[pairing]}"
        _made[pairing] += 1
        endings.watch(self)

    def recording(self, *, starts_clock: bool = True) -> Recorder:
        """The recorder, for a call that holds `lock`."""
        recorder = self.recorder
        if recorder.needs_attention or self._needs_attention:
            self._attend(starts_clock)
        recorder.calls += 1
        return recorder

    def begin_step(self, step: int) -> None:
        """For Fabric, which names a step with its first value and never says when it ends."""
        with self.lock:
            recorder = self.recording(starts_clock=False)
            is_new = step > recorder.count or (step == recorder.count and not recorder.has_stepped)
            if is_new and not recorder.phase:
                recorder.step(step, {}, hold=True)

    def submit(self, step: int, key: str, draft: Draft) -> None:
        """Without `lock`, since it may wait for room."""
        self.studio.submit(step, key, draft)
        self._needs_attention = True

    def message(self, level: str, text: str) -> None:
        """Takes no lock, so any thread or signal handler may call it."""
        if self._is_inert or in_loader_worker():
            return
        text = mask_text(text)[:_MOST_MESSAGE]
        message = Message(self.recorder.count, self.post.rank, level, text, time.time())
        if self.is_closed:
            if LEVELS[level] >= LEVELS["warning"]:
                notice(f"[rank {message.rank}] {text}")
            return
        self.post.put(message)
        if not self._is_started and level != "debug":
            self._preview(message)

    def warn_once(self, text: str) -> None:
        if self.post.is_new(text):
            self.post.put(Message(self.recorder.count, 0, "warning", text, time.time()))

    def close(self, error: BaseException | None) -> None:
        try:
            self.begin_closing(Ending.of(error, self.options.timeout))
        finally:
            self.finish_closing()

    def end_with_process(self, error: BaseException | None) -> None:
        self._note_identity()
        is_alone = (self._identity or identity()).world_size == 1
        # Not the Logger that mp.spawn's parent made on import and never used.
        if self._is_started or self.post.items or not is_alone:
            self.begin_closing(Ending.of(error, self.options.timeout))

    def end_by_signal(self, ending: Ending) -> None:
        if self._ending is not None:
            self._ending.deadline = min(self._ending.deadline, ending.deadline)
            self._ending.patience = min(self._ending.patience, ending.patience)
        elif self._is_started:
            # The script runs on until the signal is raised again, and must not fail meanwhile.
            self._is_inert = True
            self.begin_closing(ending)
        self.finish_closing()

    def disown(self) -> None:
        # The parent's objects stay referenced: freeing its device events here would crash.
        self._inherited = self.recorder, self.studio
        self.lock = threading.RLock()
        self.recorder = Recorder(self.options.every)
        self.recorder.resume_at(self._inherited[0].count)
        self.studio = MediaQueue(self.post, 0, lambda item: None)
        self._is_started = self._is_inert = True
        self._courier = self._ending = None
        self.ranks = ()

    def begin_closing(self, ending: Ending) -> None:
        if self._ending is not None:
            return
        if not self._is_started:
            with self.lock:
                try:
                    self._start()
                except BaseException:
                    self._ending, self.is_closed = ending, True
                    raise
        self._ending = ending
        if ending.cause:
            kind = "crash" if ending.status == "crashed" else "signal"
            self.post.alert(kind, f"rank {self.post.rank} {ending.cause}")
        if self._courier is not None:
            self._courier.end(ending)  # first, so that it ends on time even if sealing hangs
        if self.lock.acquire(timeout=max(ending.patience - time.monotonic(), 0)):
            try:
                self._seal(ending)
            finally:
                self.lock.release()
        ending.is_sealed = True
        self.post.wake.set()

    def finish_closing(self) -> None:
        if self._courier is not None and self._ending is not None:
            self._courier.join(self._ending)
        self.is_closed = self._needs_attention = not self._is_inert
        self.studio.close()
        self._finder.release()
        endings.forget(self)

    def _seal(self, ending: Ending) -> None:
        self.is_closed = self._needs_attention = not self._is_inert
        recorder = self.recorder
        try:
            if self.ranks:
                stuck = recorder.finish(ending.may_wait, complete=ending.status == "finished")
                while self.studio.collect() and ending.may_wait():
                    time.sleep(0.001)
                if stuck := stuck + self.studio.collect():
                    ending.losses.append(
                        f"{stuck} window(s) or media that the device had not finished"
                    )
        except RuntimeError as error:  # a broken device must not hide the script's own error
            ending.losses.append(f"the open window ({describe(error)})")
        recorder.deliver, self.ranks = lambda window: None, ()

    def _attend(self, starts_clock: bool) -> None:
        if self.is_closed:
            raise RuntimeError("this Logger is closed; record before close(), or make a new one")
        if not self._is_started:
            self._start()
        self.recorder.attend(starts_clock)
        self._needs_attention = (
            streams.is_capturing(self.recorder.device) or self.studio.collect() > 0
        )

    def _note_identity(self) -> None:
        """While there is a process group: it may be gone by the time this Logger starts."""
        if has_process_group():
            self._identity = identity()
            self._finder.look()

    def _preview(self, message: Message) -> None:
        self._note_identity()
        # A child of mp.spawn looks like rank 0 until it has a process group.
        is_sure = self._identity or launcher_identity() or not multiprocessing.parent_process()
        own = (self._identity or identity()).rank
        if is_sure and own == self.options.writer_rank:
            for sink in self.options.sinks:
                if isinstance(sink, Console):
                    with contextlib.suppress(OSError, ValueError):
                        sink._preview(dataclasses.replace(message, rank=own))

    def _start(self) -> None:
        if in_loader_worker():
            self.disown()
            return
        self._note_identity()
        options, (own, size, _) = self.options, self._identity or identity()
        ranks = options.ranks or tuple(range(size))
        if ranks[-1] >= size:
            raise ValueError(
                f"ranks includes {ranks[-1]}, but this job has {size} rank(s); if it has more, "
                "record only after init_process_group() or fabric.launch()"
            )
        place = (options.name, options.directory)
        if (earlier := _by_place.get(place)) is not None:
            earlier.close(None)  # a notebook's cell, run again
        self.post.rank, self.world_size = own, size
        rank_log = RankLog(options.directory, own)
        route = self._route(ranks, rank_log)
        _by_place[place] = self
        if own in ranks:
            self.ranks, self.recorder.deliver = ranks, self.post.put
            self._files = route.send_files
            hello = f"rank {own} of {size} on {socket.gethostname()}, process {os.getpid()}"
            self.post.items.appendleft(
                Message(self.recorder.count, own, "debug", hello, time.time())
            )
        self._courier = Courier(
            options,
            self.post,
            self.recorder,
            route,
            rank_log,
            own == ranks[0],
            self.studio.is_encoding,
        )
        self._is_started = True
        endings.signals.arm(interrupts=not endings.is_interactive())

    def _route(self, ranks: tuple[int, ...], rank_log: RankLog) -> Route:
        options, own = self.options, self.post.rank

        def connect() -> Store | None:
            return self._finder.connect(self._prefix, self.world_size, options.timeout)

        if own in ranks[1:]:
            return ToWriter(options, ranks, self.post, connect, rank_log)
        rank_log.settle(None)
        if own not in ranks:
            return Nowhere()
        return ToSelf(
            options,
            ranks,
            self.world_size,
            self.post,
            connect,
            lambda: self.recorder.progress(options.total_steps),
            self.studio.accept,
        )
