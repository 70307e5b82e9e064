"""Where a rank's messages go: into the writer on this rank, or through the store to another."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from distlog.job.notice import notice
from distlog.job.ranks import has_process_group, name_ranks, world_size
from distlog.job.store import Store
from distlog.logger import wire
from distlog.logger.endings import Ending
from distlog.logger.inbox import Inbox
from distlog.logger.merge import Windows, merge
from distlog.logger.options import Options
from distlog.logger.outbox import Outbox, Welcome
from distlog.logger.post import Post
from distlog.logger.publisher import Publisher
from distlog.logger.rank_log import RankLog
from distlog.logger.recorder import Position
from distlog.logger.writer import Writer
from distlog.run import codec
from distlog.run.records import Histogram, Message, Progress, Text

# A rank with nothing to say starts its Logger only when it closes it.
_GRACE_FOR_SILENT_RANKS = 2.0


class Route(Protocol):
    """The courier calls all but `send_files`, which runs on the studio's thread."""

    def send(self, message: bytes, *, must_arrive: bool = True) -> None: ...
    def send_record(self, record: codec.Event) -> None: ...
    def send_files(self, item: wire.Files) -> None: ...
    def advance(self, position: Position, now: float) -> None: ...
    def is_settled(self, now: float) -> bool:
        """Called again and again once this rank has sent everything."""

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        """Returns a phrase for each loss. `drain` sends what has been posted meanwhile."""


class ToSelf:
    def __init__(
        self,
        options: Options,
        ranks: Sequence[int],
        job_size: int,
        post: Post,
        connect: Callable[[], Store | None],
        progress: Callable[[], Progress],
        on_files: Callable[[wire.Files], None],
    ) -> None:
        self._post, self._ranks, self._timeout = post, ranks, options.timeout
        self._world_size, self._own_progress = job_size, progress
        self._writer: Writer | None = None
        self._publisher = Publisher(options, job_size, post, self._progress)
        self.writer = self._writer = Writer(
            options,
            ranks,
            post,
            self._publisher,
            on_files,
            lambda rank, data: _keep(post, rank, data),
        )
        welcome = Welcome(str(options.directory), self._publisher.info.run_id)
        self._inbox = Inbox(ranks[1:], welcome, post.wake.set)
        self._link = self._inbox.open(connect) if len(ranks) > 1 else None
        self._store_is_lost = False
        self._closing_since: float | None = None

    def send(self, message: bytes, *, must_arrive: bool = True) -> None:
        self.writer.receive(self._ranks[0], message, time.monotonic())

    def send_record(self, record: codec.Event) -> None:
        self._publisher.publish(record)

    def send_files(self, item: wire.Files) -> None:
        self._publisher.save_files(item)

    def advance(self, position: Position, now: float) -> None:
        self.writer.report(self._ranks[0], position, now)
        self._check_store(now)
        self._read_inbox(now)
        self.writer.write_rows(now)
        self._publisher.flush(now)

    def is_settled(self, now: float) -> bool:
        collator = self.writer.collator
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
        self.writer.write_rows(time.monotonic(), final=True, blame=ending.status == "finished")
        drain()
        self._publisher.note(status=ending.status, ended=time.time())
        losses = self._publisher.close(ending.time_left, drain)
        if self._link:
            self._link.stop(time.monotonic() + min(ending.time_left(), 1 + self._inbox.interval))
        if (
            absent := self.writer.collator.present - {self._ranks[0]}
        ) and ending.status == "finished":
            losses.append(f"whatever {name_ranks(absent)} had not sent yet")
        return losses

    def _read_inbox(self, now: float) -> None:
        for batch in self._inbox.take():
            self.writer.take(batch, now)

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
            self.writer.collator.give_up_on(self._ranks[1:])
            message = f"the job's store {trouble}. Rows now hold the writer's values alone"
            self._post.alert("store", f"{message}; other ranks keep theirs in their log files")
        self._store_is_lost = trouble is not None

    def _progress(self) -> Progress:
        own = self._own_progress()
        start = self._writer.start_step if self._writer else None
        return own if start is None else dataclasses.replace(own, start_step=start)


class ToWriter:
    def __init__(
        self,
        options: Options,
        ranks: Sequence[int],
        post: Post,
        connect: Callable[[], Store | None],
        rank_log: RankLog,
    ) -> None:
        self._post, self._rank_log = post, rank_log
        self._writer_rank = ranks[0]
        self._timeout = options.timeout
        self._outbox = Outbox(post.rank, len(ranks), connect)
        self._patience = max(options.timeout, 5 * self._outbox.interval)
        self._began = time.monotonic()
        self._position = Position()
        self._closing = self._has_skipped = False
        self._kept = 0

    def send(self, message: bytes, *, must_arrive: bool = True) -> None:
        if not self._outbox.send(message, must_arrive=must_arrive) and must_arrive:
            self._undelivered([message])
            self._has_skipped = True

    def send_record(self, record: codec.Event) -> None:
        self.send(wire.pack(record))

    def send_files(self, item: wire.Files) -> None:
        deadline = time.monotonic() + self._timeout
        while self._outbox.is_full(media=True) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not self._outbox.send(wire.pack(item), media=True):
            self._post.dropped += 1
            self._warn()

    def advance(self, position: Position, now: float) -> None:
        self._position = position
        self._outbox.report(position, closing=self._closing)
        if self._outbox.welcome or now - self._began > self._timeout or self._outbox.link.has_ended:
            self._rank_log.settle(self._outbox.welcome)
        self._undelivered(self._outbox.overdue(now - self._patience))
        if self._has_skipped and not (
            self._outbox.is_full(media=False) or self._outbox.link.has_ended
        ):
            self._has_skipped = False
            message = f"rows before step {position.floor} lack windows that rank {self._post.rank}"
            self._post.alert(
                "late", f"{message} could not send; they are in its log file", once="gap"
            )

    def is_settled(self, now: float) -> bool:
        if not self._closing:
            self._closing = True
            self._outbox.report(self._position, closing=True)
            self._outbox.link.wake()
        return self._outbox.link.has_ended

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        self._outbox.link.stop(time.monotonic() + min(ending.time_left() / 2, 0.5))
        self._rank_log.settle(self._outbox.welcome)
        self._undelivered(self._outbox.overdue(math.inf))
        drain()
        return (
            [f"{self._kept:,} window(s), which are in this rank's log file"] if self._kept else []
        )

    def _undelivered(self, messages: list[bytes]) -> None:
        for message in messages:
            self._kept += _keep(self._post, self._post.rank, message)
            self._warn()

    def _warn(self) -> None:
        if not self._post.is_new("undelivered"):
            return
        if self._outbox.link.failure:
            cause = f"the job's store has gone ({self._outbox.link.failure})"
        elif self._outbox.writer_has_left:
            cause = "it has closed its Logger"
        else:
            cause = "it has died or not started its Logger, or the job's store does not answer"
        text = (
            f"rank {self._post.rank} cannot reach the writer, rank {self._writer_rank}: {cause}. "
            f"Its windows go to logs/{self._rank_log.path.name}"
        )
        notice(text)
        self._post.put(Message(self._position.floor, self._post.rank, "debug", text, time.time()))


class Nowhere:
    """For a rank outside the Logger's `ranks`, which has only its log file and stderr."""

    def send(self, message: bytes, *, must_arrive: bool = True) -> None:
        pass

    def send_record(self, record: codec.Event) -> None:
        if isinstance(record, Message):
            notice(f"[rank {record.rank}] {record.text}")

    def send_files(self, item: wire.Files) -> None:
        pass

    def advance(self, position: Position, now: float) -> None:
        pass

    def is_settled(self, now: float) -> bool:
        return True

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        return []


def _keep(post: Post, rank: int, message: bytes) -> bool:
    """Put a message that the writer will not use in this rank's log. True if it was a window."""
    item = wire.unpack(message)
    if isinstance(item, wire.PackedWindow):
        alone = Windows()
        alone.add(rank, item)
        values = merge(alone, with_rates=True).values
        numbers = memoryview(item.data).cast("d")[len(item.schema.columns) :]
        columns = zip(item.schema.columns, numbers, strict=True)
        fields = {
            "rank": rank,
            "step": item.name.step,
            "phase": item.name.phase or None,
            "values": {key: codec.strict(value) for key, value in values.items()},
            "weights": {key: weight for (key, op, _), weight in columns if op == "mean"},
        }
        text = f"undelivered window {json.dumps(fields)}"
        post.items.append(Message(item.name.step, rank, "debug", text, time.time()))
        return True
    # Messages and alerts are in the log already.
    post.dropped += isinstance(item, wire.Files | Text | Histogram)
    return False
