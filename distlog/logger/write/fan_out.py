"""Handing the writer's records to the run directory and to every sink."""

import copy
import dataclasses
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence

from distlog.job.notice import describe
from distlog.job.threads import start_thread
from distlog.logger.ending.endings import run_first_at_exit
from distlog.logger.output_queue import OutputQueue, Stderr
from distlog.logger.record.intake import Intake
from distlog.media.draft import Files
from distlog.run import media_files
from distlog.run.reading.attached import AttachedRecords
from distlog.run.records import Alert, Config, Media, Record, Row, RunInfo, Table
from distlog.run.writing.directory import Facts, ForDisk, RunDirectory
from distlog.run.writing.provenance import git_facts
from distlog.sinks import Sink

_RESERVED_FOR_DISK = 0.3  # seconds at an ending
_DISK_ROOM = 15  # times a sink's: the run directory is the record, and disks do pause


class FanOut:
    """The dispatcher calls everything but `save_files`, which runs on the media thread."""

    def __init__(
        self,
        directory: RunDirectory,
        sinks: Sequence[Sink],
        info: RunInfo,
        intake: Intake,
        stderr: Stderr,
    ) -> None:
        self._directory = directory
        self._info = info
        self._intake = intake
        self._stderr = stderr
        open_directory = functools.partial(directory.open, info)
        self._disk = OutputQueue(
            "run directory", directory, self._failed, open_directory, _DISK_ROOM
        )
        self._sinks = [self._queue_for(sink) for sink in sinks]
        self._for_disk: list[ForDisk] = []
        self._for_sinks: list[Record] = []
        self._git_facts: list[Facts] = []
        self._git = start_thread("git", lambda: self._git_facts.append(Facts({"git": git_facts()})))
        self._from_attached: queue.SimpleQueue[list[Record]] = queue.SimpleQueue()
        self._is_closing = threading.Event()
        self._follower = start_thread("attached", self._follow_attached) if sinks else None

    @property
    def bottleneck(self) -> str | None:
        now = time.monotonic()
        return next((one.name for one in (self._disk, *self._sinks) if one.is_congested(now)), None)

    def to_disk(self, record: ForDisk) -> None:
        self._for_disk.append(record)

    def to_sinks(self, record: Record) -> None:
        if isinstance(record, Alert) and record.kind not in ("crash", "signal"):
            if not any(_shows_alerts(one.sink) and one.is_healthy for one in self._sinks):
                self._stderr.say(f"{record.kind}: {record.message}")
        self._for_sinks.append(record)

    def publish(self, record: Record) -> None:
        self.to_disk(record)
        self.to_sinks(record)

    def after_disk(self, then: Callable[[], None]) -> None:
        """Call `then`, on any thread, once the disk has had all that it was given so far."""
        records, self._for_disk = self._for_disk, []
        is_stuck = self._directory.is_waiting_for_lock or self._disk.busy_for(time.monotonic()) > 1
        self._disk.put(records, None if is_stuck else then)
        if is_stuck:
            then()

    def flush(self) -> None:
        """One hand-over for all that was published, so that each thread wakes once."""
        if self._git_facts:
            self.to_disk(self._git_facts.pop())
        if self._for_disk:
            records, self._for_disk = self._for_disk, []
            self._disk.put(records)
        while not self._from_attached.empty():
            self._for_sinks += self._from_attached.get()
        if self._for_sinks:
            for output in self._sinks:
                output.put(list(map(_own_copy, self._for_sinks)))
            self._for_sinks = []
        now, may_be_busy = time.monotonic(), self._directory.is_waiting_for_lock
        for output in (self._disk, *self._sinks):
            is_stuck = output.busy_for(now) > self._info.timeout and not may_be_busy
            if (output.dropped or is_stuck) and not output.is_done:
                output.is_healthy = False
                trouble = "is stuck or too slow; what does not fit its queue is dropped for it"
                kind = "disk" if output is self._disk else "sink"
                self._intake.alert(kind, f"the {output.name} {trouble}", once=output)

    def save_files(self, item: Files) -> None:
        (kind, files, captions), folder = item.encoded, self._info.directory
        self._directory.await_lock()
        try:
            paths = [
                media_files.write_new(folder, item.key, item.step, suffix, data)
                for suffix, data in files.items()
            ]
        except OSError as error:
            self._intake.disk_alert(folder, error)
            self._intake.count_dropped()
            return
        preview = paths[1] if len(paths) > 1 else None
        self._intake.put(Media(item.step, item.key, kind, paths[0], preview, captions, time.time()))

    def close(self, time_left: Callable[[], float], last_alerts: Callable[[], None]) -> list[str]:
        """Close the sinks and then the directory, and return a phrase for each loss."""
        self._is_closing.set()
        self._git.join(min(time_left() / 4, 2))
        if self._follower:
            self._follower.join(min(time_left() / 8, 1))
        self.flush()
        for output in self._sinks:
            output.close()
        for output in self._sinks:
            while not output.is_done and time_left() > _RESERVED_FOR_DISK:
                output.join(0.02)
        while not self._disk.has_caught_up and time_left() > _RESERVED_FOR_DISK:
            self._disk.join(0.002)  # it may have an alert to raise
        self._sinks, sinks = [], self._sinks  # from here on, alerts go to the disk and stderr
        for output in sinks:
            if output.is_healthy and output.unwritten:  # so no alert has named it yet
                message = f"the {output.name} had no time for its last {output.unwritten:,} records"
                self._intake.alert("unwritten", f"{message}; `distlog export` can fill them in")
        last_alerts()
        self.flush()
        self._disk.close()
        while not self._disk.is_done and time_left() > 0:
            self._disk.join(0.02)
        self._directory.give_up()
        lost = {output: output.unwritten for output in (self._disk, *sinks)}
        lost[self._disk] += self._directory.unwritten
        return [
            f"{count:,} record(s) for the {output.name}" + ", which is stuck" * (not output.is_done)
            for output, count in lost.items()
            if count or not output.is_done
        ]

    def _follow_attached(self) -> None:
        """Pass on what attached processes write. A thread of its own, since the disk may hang."""
        try:
            self._directory.await_lock()
        except Exception:  # the directory is another job's, which its own queue reports
            return
        attached = AttachedRecords(self._info.directory)
        while True:
            is_last = self._is_closing.is_set()
            began = time.monotonic()
            if records := attached.take_new():
                self._from_attached.put(records)
                self._intake.wake()
            if is_last:
                return
            # Less often where there are many folders, or the file system is slow.
            shortest = 1 if attached.exist else 4
            self._is_closing.wait(min(max(shortest, 20 * (time.monotonic() - began)), 30))

    def _queue_for(self, sink: Sink) -> OutputQueue:
        def open_sink() -> None:
            if not _shows_alerts(sink):  # any other may write in the directory
                self._directory.await_lock()
            sink.open(self._info)
            run_first_at_exit()

        return OutputQueue(f"sink {type(sink).__name__}", sink, self._failed, open_sink)

    def _failed(self, output: OutputQueue, error: Exception) -> None:
        if error is self._directory.refusal:
            self._intake.alert("disk", str(error), once="refused")
        elif isinstance(error, OSError) and getattr(output.sink, "writes_to_run_directory", False):
            self._intake.disk_alert(self._info.directory, error)
        else:
            message = f"the {output.name} raised {describe(error)}. Training goes on"
            self._intake.alert("sink", message, once=output)


def _shows_alerts(sink: Sink) -> bool:
    return getattr(sink, "shows_alerts", False)


def _own_copy(record: Record) -> Record:
    """A sink may change what it is given, and no other must notice."""
    if type(record) is Row:
        step, values, phase = record.step, dict(record.values), record.phase
        rest = record.time, record.attempt, record.ranks, record.missing, record.logged_at
        return Row(step, values, phase, *rest)
    if isinstance(record, Table):
        return dataclasses.replace(record, columns=dict(record.columns))
    return copy.deepcopy(record) if isinstance(record, Config) else record
