"""The writer's attempt: its claim on the run directory, its entry in run.json, and its past."""

import dataclasses
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

from distlog.job.threads import start_thread
from distlog.logger.options import Options
from distlog.logger.record.intake import Intake
from distlog.logger.send.partial import Heading
from distlog.logger.stderr import Stderr
from distlog.logger.write.fan_out import FanOut
from distlog.run.records import Progress, RunInfo
from distlog.run.writing import history
from distlog.run.writing.directory import RunDirectory
from distlog.run.writing.history import Earlier


class Attempt:
    def __init__(
        self,
        options: Options,
        world_size: int,
        progress: Callable[[], Progress],
        intake: Intake,
        stderr: Stderr,
    ) -> None:
        """Raises, having written nothing, if the directory is another job's."""
        self._own_progress, self._intake, path = progress, intake, options.directory
        self._start_step: int | None = None
        self._earlier: Earlier | None = Earlier()
        self._give_up_at = 0.0
        facts: dict[str, Any] = {"start_step": progress().start_step, "hosts": []}
        facts |= {"total_steps": options.total_steps, "world_size": world_size}
        facts["writer"] = {"rank": intake.rank, "host": socket.gethostname(), "pid": os.getpid()}
        self.directory = RunDirectory(path, options.name, options.config, facts, self._removed)
        self.directory.claim(patience=min(options.timeout, 5))
        self.info = RunInfo(
            directory=path,
            run_id=self.directory.run_id,
            name=options.name,
            attempt=self.directory.attempt,
            config=self.directory.config,
            world_size=world_size,
            total_steps=options.total_steps,
            last_step=self.directory.last_step,
            progress=self._progress,
            timeout=options.timeout,
        )
        if self.directory.is_waiting_for_lock:
            intake.say("warning", f"another host holds {path / '.lock'}; waiting for it to let go")
        self.outputs = FanOut(self.directory, options.sinks, self.info, intake, stderr)

    def note_window(self, heading: Heading, now: float) -> None:
        """The first training window settles the start: the writer itself may never take a step."""
        start = heading.start.step
        if self._start_step is None and not heading.id.phase and heading.id.step > start:
            self._start_step = start
            self.outputs.to_disk({"start_step": start})
            self._earlier = None if start else Earlier(has_rows=self.directory.has_rows)
            if start:
                self._give_up_at = now + min(self.info.timeout, 10)
                start_thread("history", self._read_history, start)

    def note_hosts(self, by_rank: Mapping[int, str]) -> None:
        places = {host: place for place, host in enumerate(sorted(set(by_rank.values())))}
        ranks = [places.get(by_rank.get(rank, "")) for rank in range(self.info.world_size)]
        self.outputs.to_disk({"hosts": list(places), "host_of_rank": ranks})

    def earlier(self, now: float) -> Earlier | None:
        """What earlier attempts left, or None while the disk may yet tell."""
        return self._earlier or (Earlier() if now > self._give_up_at else None)

    def _read_history(self, start: int) -> None:
        try:
            self._earlier = history.before(self.info.directory, start, self.directory.attempt)
        except (OSError, ValueError):  # the run directory's own queue reports these
            self._earlier = Earlier()
        self._intake.wake()

    def _progress(self) -> Progress:
        own, start = self._own_progress(), self._start_step
        return own if start is None else dataclasses.replace(own, start_step=start)

    def _removed(self) -> None:
        message = f"{self.info.directory} was removed; making it again, without what it held"
        self._intake.alert("disk", message, once="removed")
