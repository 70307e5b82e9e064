"""Handing records to the run directory and to every sink."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from distlog.job.notice import describe, notice
from distlog.job.threads import start_thread
from distlog.logger.endings import run_first_at_exit
from distlog.logger.options import Options
from distlog.logger.worker import Worker
from distlog.media.draft import Files
from distlog.recording.intake import Intake
from distlog.run import media_files
from distlog.run.directory import RunDirectory
from distlog.run.provenance import git_facts
from distlog.run.records import Alert, Media, Progress, Record, Row, RunInfo
from distlog.sinks import Console, TensorBoard

_MOST_KEYS_REMEMBERED = 100_000
_RESERVED_FOR_DISK = 0.15


class Publisher:
    """The courier calls everything but `save_files`, which runs on the studio's thread."""

    def __init__(
        self,
        options: Options,
        world_size: int,
        post: Intake,
        progress: Callable[[], Progress],
    ) -> None:
        self._post, self._timeout = post, options.timeout
        self._own_progress = progress
        self._start_step: int | None = None
        path = options.directory
        facts: dict[str, Any] = {"start_step": progress().start_step, "hosts": []}
        facts |= {"total_steps": options.total_steps, "world_size": world_size}
        directory = RunDirectory(path, options.name, options.config, facts, self._removed)
        directory.claim(patience=min(options.timeout, 5))
        self.info = RunInfo(
            directory=path,
            run_id=directory.run_id,
            name=options.name,
            attempt=directory.attempt,
            config=directory.config,
            world_size=world_size,
            total_steps=options.total_steps,
            last_step=directory.last_step,
            progress=self._progress,
        )
        self._disk = Worker("run directory", directory, self.info, self._failed)
        self._sinks = [
            Worker(f"sink {type(sink).__name__}", sink, self.info, self._failed, run_first_at_exit)
            for sink in options.sinks
        ]
        self._for_disk: list[Any] = []
        self._for_sinks: list[Record] = []
        self._latest_step: dict[str, int] = {}
        self._git = start_thread("git", self._note_git)

    def note(self, **facts: Any) -> None:
        """Update this attempt's entry in run.json."""
        self._for_disk.append(facts)

    def note_training_from(self, start_step: int) -> None:
        """Settled by the first training row, since the writer itself may never take a step."""
        if self._start_step is None:
            self._start_step = start_step
            self.note(start_step=start_step)

    def publish(self, record: Record, *, disk_only: bool = False) -> None:
        self._for_disk.append(record)
        if isinstance(record, Row):
            if disk_only or not (record := self._in_step_order(record)).values:
                return
        elif isinstance(record, Alert) and record.kind not in ("crash", "signal"):
            if not any(isinstance(w.sink, Console) and w.is_healthy for w in self._sinks):
                notice(f"{record.kind}: {record.message}")
        self._for_sinks.append(record)

    def flush(self, now: float) -> None:
        """One hand-over for all that was published, so that each worker wakes once."""
        for_disk, self._for_disk = self._for_disk, []
        for_sinks, self._for_sinks = self._for_sinks, []
        for worker in (self._disk, *self._sinks):
            if records := for_disk if worker is self._disk else for_sinks:
                worker.put(records)
            if not worker.is_done and (worker.dropped or worker.busy_for(now) > self._timeout):
                worker.is_healthy = False
                trouble = "is stuck or too slow; what does not fit its queue is dropped for it"
                self._post.alert("sink", f"the {worker.name} {trouble}", once=worker)

    def save_files(self, item: Files) -> None:
        kind, files, captions = item.encoded
        try:
            paths = [
                media_files.write_new(self.info.directory, item.key, item.step, suffix, data)
                for suffix, data in files.items()
            ]
        except OSError as error:
            self._post.disk_alert(self.info.directory, error)
            self._post.dropped += 1
            return
        preview = paths[1] if len(paths) > 1 else None
        self._post.put(Media(item.step, item.key, kind, paths[0], preview, captions, time.time()))

    def close(self, time_left: Callable[[], float], last_alerts: Callable[[], None]) -> list[str]:
        """Close the sinks and then the directory, and return a phrase for each loss."""
        self._git.join(min(time_left() / 4, 2))
        self.flush(time.monotonic())
        for worker in self._sinks:
            worker.close()
        for worker in self._sinks:
            while not worker.is_done and time_left() > _RESERVED_FOR_DISK:
                worker.join(0.02)
        self._sinks, sinks = [], self._sinks  # from here on, alerts go to the disk and stderr
        last_alerts()
        self.flush(time.monotonic())
        self._disk.close()
        while not self._disk.is_done and time_left() > 0:
            self._disk.join(0.02)
        lost = {worker: worker.unwritten for worker in (self._disk, *sinks)}
        lost[self._disk] += self._disk.sink.unwritten
        return [
            f"{count:,} record(s) for the {worker.name}" + ", which is stuck" * (not worker.is_done)
            for worker, count in lost.items()
            if count or not worker.is_done
        ]

    def _progress(self) -> Progress:
        own, start = self._own_progress(), self._start_step
        return own if start is None else dataclasses.replace(own, start_step=start)

    def _in_step_order(self, row: Row) -> Row:
        """A copy for sinks, without the keys that they have already had at a later step."""
        latest = self._latest_step
        if len(latest) > _MOST_KEYS_REMEMBERED:
            latest.clear()
        values = {key: v for key, v in row.values.items() if latest.get(key, 0) <= row.step}
        latest.update(dict.fromkeys(values, row.step))
        return dataclasses.replace(row, values=values)

    def _note_git(self) -> None:
        if facts := git_facts():
            self._disk.put([{"git": facts}])

    def _removed(self) -> None:
        message = f"{self.info.directory} was removed; making it again, without what it held"
        self._post.alert("disk", message, once="removed")

    def _failed(self, worker: Worker, error: Exception) -> None:
        if isinstance(error, OSError) and isinstance(worker.sink, RunDirectory | TensorBoard):
            self._post.disk_alert(self.info.directory, error)
        else:
            message = f"the {worker.name} raised {describe(error)}. Training goes on"
            self._post.alert("sink", message, once=worker)
