"""The route of every other rank, and what it does when the writer cannot be reached."""

import math
import time
from collections.abc import Callable, Sequence

from distlog.job.notice import notice
from distlog.job.store import Store
from distlog.logger import wire
from distlog.logger.endings import Ending
from distlog.logger.options import Options
from distlog.logger.rank_log import RankLog
from distlog.logger.recorder import Position
from distlog.logger.routes.outbox import Outbox
from distlog.logger.routes.undelivered import keep_in_log
from distlog.recording.intake import Intake
from distlog.run import codec
from distlog.run.records import Message


class ToWriter:
    def __init__(
        self,
        options: Options,
        ranks: Sequence[int],
        post: Intake,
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
            self._kept += keep_in_log(self._post, self._post.rank, message)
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
