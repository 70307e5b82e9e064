"""The TensorBoard sink."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from distlog.run.records import Alert, Message, Record, Row, RunInfo

if TYPE_CHECKING:
    from distlog.sinks.event_file import EventFile

_MOST_HELD = 2_000


class TensorBoard:
    """Writes event files to `directory`, by default `tensorboard/` in the run directory.

    The config appears as hparams, alerts as the text `distlog/alerts`, and videos as GIFs. A job
    that only evaluates at steps which earlier attempts have passed gets a sub-run, `attemptN`,
    since its points would otherwise cut their curves short.
    """

    writes_to_run_directory = True

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self._given = None if directory is None else Path(directory).expanduser().absolute()

    def open(self, info: RunInfo) -> None:
        self._info = info
        self._directory = self._given or info.directory / "tensorboard"
        self._aside: EventFile | None = None
        self._held: list[Record] = []
        self._must_rewind, self._start = info.attempt > 0, 0
        self._file = self._new_file(self._directory)
        if not self._must_rewind:
            self._file.purge_from(0)  # the Python loader ignores a run's first purge
        self._file.add_config(info.config)

    def write(self, record: Record) -> None:
        if isinstance(record, Message):
            return
        if self._must_rewind:
            progress = self._info.progress()
            start = progress.start_step
            trains = isinstance(record, Row) and record.phase is None and record.step > start
            if trains or progress.step > start:
                self._rewind(start)
            elif isinstance(record, Alert):
                pass
            elif record.step < self._info.last_step or record.step > start:
                # Until this attempt trains, it is not known whether it replaces the old points.
                self._held.append(record)
                if len(self._held) >= _MOST_HELD:
                    self._set_aside()
                return
        self._add(record)

    def flush(self) -> None:
        self._file.flush()
        if self._aside:
            self._aside.flush()

    def close(self) -> None:
        self._set_aside()
        self.flush()

    def _new_file(self, directory: Path) -> "EventFile":
        from distlog.sinks.event_file import EventFile  # importing protobuf takes a while

        # Loaders read files in name order.
        name = f"events.out.tfevents.{int(time.time())}.{self._info.attempt:04d}.{os.getpid()}"
        return EventFile(directory / name)

    def _rewind(self, start: int) -> None:
        self._must_rewind, self._start = False, start
        # Twice, in case no earlier attempt wrote the first purge, which is ignored.
        for _ in range(2):
            self._file.purge_from(start + 1 if start or not self._info.last_step else 0)
        self._file.add_config(self._info.config)
        held, self._held = self._held, []
        for record in held:
            self._add(record)

    def _add(self, record: Record) -> None:
        is_early = isinstance(record, Row) and record.step < self._start
        (self._aside_file() if is_early and self._info.last_step else self._file).add(record)

    def _set_aside(self) -> None:
        held, self._held = self._held, []
        for record in held:
            (self._file if record.step >= self._info.last_step else self._aside_file()).add(record)

    def _aside_file(self) -> "EventFile":
        if self._aside is None:
            self._aside = self._new_file(self._directory / f"attempt{self._info.attempt}")
        return self._aside
