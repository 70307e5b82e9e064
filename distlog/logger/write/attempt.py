"""The writer's attempt: its claim on the run directory, its entry in run.json, and its past."""

import copy
import dataclasses
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

from distlog.job.mesh import Place
from distlog.job.threads import start_thread
from distlog.logger.arguments import Options
from distlog.logger.output_queue import Stderr
from distlog.logger.record.intake import Intake
from distlog.logger.send.partial import Origin, Start
from distlog.logger.write.fan_out import FanOut
from distlog.run.records import Config, Progress, RunInfo
from distlog.run.writing import history
from distlog.run.writing.directory import Facts, RunDirectory
from distlog.run.writing.history import Earlier


class OwnAttempt:
    def __init__(
        self,
        options: Options,
        world_size: int,
        progress: Callable[[], Progress],
        intake: Intake,
        stderr: Stderr,
    ) -> None:
        """Raises, having written nothing, if the directory is another job's."""
        self.start: Start | None = None
        self._own_progress = progress
        self._intake = intake
        self._earlier: Earlier | None = Earlier()
        self._give_up_at = 0.0
        path = options.directory
        facts: dict[str, Any] = {
            "start_step": progress().start_step,
            "hosts": [],
            "total_steps": options.total_steps,
            "world_size": world_size,
            "writer": {"rank": intake.rank, "host": socket.gethostname(), "pid": os.getpid()},
        }
        self.directory = RunDirectory(path, options.name, options.config, facts, self._removed)
        self.directory.claim(patience=min(options.timeout, 5))
        self._config = self.directory.config
        self.info = RunInfo(
            directory=path,
            run_id=self.directory.run_id,
            name=options.name,
            attempt=self.directory.attempt,
            config=copy.deepcopy(self._config),
            world_size=world_size,
            total_steps=options.total_steps,
            last_step=self.directory.last_step,
            progress=self._progress,
            timeout=options.timeout,
        )
        if self.directory.is_waiting_for_lock:
            intake.say("warning", f"another host holds {path / '.lock'}; waiting for it to let go")
        self.outputs = FanOut(self.directory, options.sinks, self.info, intake, stderr)

    def note_start(self, start: Start, now: float) -> None:
        """Any rank's first step settles it: the writer itself may never take one."""
        known = self.start
        if known and known.step == start.step:
            self.start = known if known.totals else start
        elif known is None or (
            known.origin is start.origin is Origin.FABRIC and known.step < start.step
        ):
            self.start = start
            facts: dict[str, Any] = {"start_step": start.step}
            if start.origin is Origin.FABRIC:
                facts["start_is_inferred"] = True
            self.outputs.to_disk(Facts(facts))
            self._earlier = None if start.step else Earlier(has_rows=self.directory.has_rows)
            if start.step:
                self._give_up_at = now + min(self.info.timeout, 10)
                start_thread("history", self._read_history, start.step)

    def note_ranks(self, hosts: Mapping[int, str], places: Mapping[int, Place]) -> None:
        ranks = range(self.info.world_size)
        numbers = {host: number for number, host in enumerate(sorted(set(hosts.values())))}
        facts: dict[str, Any] = {
            "hosts": list(numbers),
            "host_of_rank": [numbers.get(hosts.get(rank, "")) for rank in ranks],
        }
        if own := places.get(self._intake.rank):
            coordinates = [places[rank].coordinates if rank in places else None for rank in ranks]
            facts["mesh"] = {
                "dims": own.dims,
                "same_data": own.same_data,
                "coordinates": coordinates,
            }
        self.outputs.to_disk(Facts(facts))

    def add_to_config(self, more: Config) -> Config:
        """The whole config, with these settings added."""
        self._config = {**self._config, **more.config}
        return dataclasses.replace(more, config=self._config)

    def earlier(self, now: float) -> Earlier | None:
        """What earlier attempts left, or None while the disk may yet tell."""
        return self._earlier or (Earlier() if now > self._give_up_at else None)

    def _read_history(self, start: int) -> None:
        try:
            earlier = history.before(self.info.directory, start, self.directory.attempt)
        except (OSError, ValueError):  # the run directory's own queue reports these
            earlier = Earlier()
        if self.start and self.start.step == start:
            self._earlier = earlier
            self._intake.wake()

    def _progress(self) -> Progress:
        own, start = self._own_progress(), self.start
        if start is None:
            return own
        is_inferred = start.origin is Origin.FABRIC
        return dataclasses.replace(own, start_step=start.step, start_is_inferred=is_inferred)

    def _removed(self) -> None:
        message = f"{self.info.directory} was removed; making it again, without what it held"
        self._intake.alert("disk", message, once="removed")
