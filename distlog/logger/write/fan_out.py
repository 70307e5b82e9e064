"""Handing the writer's records to the run directory and to every sink."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from distlog.job.notice import describe
from distlog.job.threads import start_thread
from distlog.logger.ending.endings import run_first_at_exit
from distlog.logger.output_queue import OutputQueue
from distlog.logger.record.intake import Intake
from distlog.logger.stderr import Stderr
from distlog.media.draft import Files
from distlog.run import media_files
from distlog.run.records import Alert, Media, Record, Row, RunInfo
from distlog.run.writing.directory import RunDirectory
from distlog.run.writing.provenance import git_facts
from distlog.sinks import Console, Sink, TensorBoard

_MOST_KEYS_REMEMBERED = 100_000
_RESERVED_FOR_DISK = 0.15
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
        self._directory, self._info, self._intake, self._stderr = directory, info, intake, stderr
        open_directory = functools.partial(directory.open, info)
        self._disk = OutputQueue(
            "run directory", directory, self._failed, open_directory, _DISK_ROOM
        )
        self._sinks = [
            OutputQueue(
                f"sink {type(s).__name__}", s, self._failed, functools.partial(self._open, s)
            )
            for s in sinks
        ]
        self._for_disk: list[Any] = []
        self._for_sinks: list[Record] = []
        self._latest_step: dict[str, int] = {}
        self._highest_step = 0
        self._git_facts: list[dict[str, Any]] = []
        self._git = start_thread("git", lambda: self._git_facts.append({"git": git_facts()}))

    def to_disk(self, record: Any) -> None:
        """A record, values by rank, or a dict that updates this attempt's entry in run.json."""
        self._for_disk.append(record)

    def to_sinks(self, record: Record) -> None:
        if isinstance(record, Row):
            if not (record := self._in_step_order(record)).values:
                return
        elif isinstance(record, Alert) and record.kind not in ("crash", "signal"):
            if not any(isinstance(q.sink, Console) and q.is_healthy for q in self._sinks):
                self._stderr.say(f"{record.kind}: {record.message}")
        self._for_sinks.append(record)

    def publish(self, record: Record) -> None:
        self.to_disk(record)
        self.to_sinks(record)

    def flush(self) -> None:
        """One hand-over for all that was published, so that each thread wakes once."""
        if self._git_facts:
            self.to_disk(self._git_facts.pop())
        for_disk, self._for_disk = self._for_disk, []
        for_sinks, self._for_sinks = self._for_sinks, []
        now, may_be_busy = time.monotonic(), self._directory.is_waiting_for_lock
        for output in (self._disk, *self._sinks):
            if records := for_disk if output is self._disk else for_sinks:
                output.put(records)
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
        self._git.join(min(time_left() / 4, 2))
        self.flush()
        for output in self._sinks:
            output.close()
        for output in self._sinks:
            while not output.is_done and time_left() > _RESERVED_FOR_DISK:
                output.join(0.02)
        while not self._disk.has_caught_up and time_left() > _RESERVED_FOR_DISK:
            self._disk.join(0.002)  # it may have an alert to raise
        self._sinks, sinks = [], self._sinks  # from here on, alerts go to the disk and stderr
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

    def _open(self, sink: Sink) -> None:
        if not isinstance(sink, Console):
            self._directory.await_lock()
        sink.open(self._info)
        run_first_at_exit()

    def _in_step_order(self, row: Row) -> Row:
        """Without the keys that sinks have already had at a later step."""
        latest = self._latest_step
        if len(latest) > _MOST_KEYS_REMEMBERED:
            latest.clear()
        if row.step < self._highest_step:
            values = {key: v for key, v in row.values.items() if latest.get(key, 0) <= row.step}
        else:
            values, self._highest_step = dict(row.values), row.step
        latest.update(dict.fromkeys(values, row.step))
        return Row(row.step, values, row.phase, row.time, row.attempt, row.ranks)

    def _failed(self, output: OutputQueue, error: Exception) -> None:
        if error is self._directory.refusal:
            self._intake.alert("disk", str(error), once="refused")
        elif isinstance(error, OSError) and isinstance(output.sink, RunDirectory | TensorBoard):
            self._intake.disk_alert(self._info.directory, error)
        else:
            message = f"the {output.name} raised {describe(error)}. Training goes on"
            self._intake.alert("sink", message, once=output)
