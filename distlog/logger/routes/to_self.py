"""The writer's route: its own messages and the inbox's go to the same Writer."""

import math
import time
from collections.abc import Callable, Sequence

from distlog.job.ranks import has_process_group, name_ranks, world_size
from distlog.job.store import Store
from distlog.logger import wire
from distlog.logger.endings import Ending
from distlog.logger.options import Options
from distlog.logger.publisher import Publisher
from distlog.logger.recorder import Position
from distlog.logger.routes.inbox import Inbox
from distlog.logger.routes.outbox import Welcome
from distlog.logger.routes.undelivered import keep_in_log
from distlog.logger.writer import Writer
from distlog.recording.intake import Intake
from distlog.run import codec
from distlog.run.records import Progress

# A rank with nothing to say starts its Logger only when it closes it.
_GRACE_FOR_SILENT_RANKS = 2.0


class ToSelf:
    def __init__(
        self,
        options: Options,
        ranks: Sequence[int],
        job_size: int,
        post: Intake,
        connect: Callable[[], Store | None],
        progress: Callable[[], Progress],
        on_files: Callable[[wire.Files], None],
    ) -> None:
        self._post, self._ranks, self._timeout = post, ranks, options.timeout
        self._world_size = job_size
        self._publisher = Publisher(options, job_size, post, progress)
        self._writer = Writer(
            options,
            ranks,
            post,
            self._publisher,
            on_files,
            lambda rank, data: keep_in_log(post, rank, data),
        )
        welcome = Welcome(str(options.directory), self._publisher.info.run_id)
        self._inbox = Inbox(ranks[1:], welcome, post.wake.set)
        self._link = self._inbox.open(connect) if len(ranks) > 1 else None
        self._store_is_lost = False
        self._closing_since: float | None = None

    def send(self, message: bytes, *, must_arrive: bool = True) -> None:
        self._writer.receive(self._ranks[0], message, time.monotonic())

    def send_record(self, record: codec.Event) -> None:
        self._publisher.publish(record)

    def send_files(self, item: wire.Files) -> None:
        self._publisher.save_files(item)

    def advance(self, position: Position, now: float) -> None:
        self._writer.report(self._ranks[0], position, now)
        self._check_store(now)
        self._read_inbox(now)
        self._writer.write_rows(now)
        self._publisher.flush(now)

    def is_settled(self, now: float) -> bool:
        collator = self._writer.collator
        if self._closing_since is None:
            self._closing_since, self._inbox.hurried = now, True
            collator.leave(self._ranks[0])
            if self._link:
                self._link.wake()
        in_grace = now - self._closing_since < _GRACE_FOR_SILENT_RANKS
        return self._store_is_lost or not any(
            rank not in collator.late
            or collator.is_alive(rank, now)
            or (in_grace and collator.heard[rank] == -math.inf)
            for rank in collator.present
        )

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        if self._link:
            self._inbox.leave(
                time.monotonic() + min(ending.time_left() / 2, 1 + self._inbox.interval)
            )
            self._link.wake()
            self._link.join(time.monotonic() + min(ending.time_left() / 8, 0.1))
        self._read_inbox(time.monotonic())
        self._writer.write_rows(time.monotonic(), final=True, blame=ending.status == "finished")
        drain()
        self._publisher.note(status=ending.status, ended=time.time())
        losses = self._publisher.close(ending.time_left, drain)
        if self._link:
            self._link.stop(time.monotonic() + min(ending.time_left(), 1 + self._inbox.interval))
        absent = self._writer.collator.present - {self._ranks[0]}
        if absent and ending.status == "finished":
            losses.append(f"whatever {name_ranks(absent)} had not sent yet")
        return losses

    def _read_inbox(self, now: float) -> None:
        for batch in self._inbox.take():
            self._writer.take(batch, now)

    def _check_store(self, now: float) -> None:
        if self._link is None:
            if self._world_size == 1 and has_process_group() and world_size() > 1:
                message = (
                    "this Logger started before the job had its other ranks, so it logs alone; "
                    "record only after init_process_group() or fabric.launch()"
                )
                self._post.alert("store", message, once="early")
            return
        trouble = None
        if self._link.failure:
            trouble = f"has gone ({self._link.failure})"
        elif self._link.busy_for(now) > self._timeout / 2 + self._inbox.interval:
            trouble = "does not answer"
        if trouble and not self._store_is_lost:
            self._read_inbox(now)
            self._writer.collator.give_up_on(self._ranks[1:])
            message = f"the job's store {trouble}. Rows now hold the writer's values alone"
            self._post.alert("store", f"{message}; other ranks keep theirs in their log files")
        self._store_is_lost = trouble is not None
