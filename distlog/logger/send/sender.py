"""The roles of the ranks that are not the writer."""

import json
import math
import queue
import secrets
import time
from collections.abc import Callable
from typing import Protocol

from distlog.logger.arguments import Options
from distlog.logger.ending.ending import Ending
from distlog.logger.output_queue import Stderr
from distlog.logger.rank_log import RankLog
from distlog.logger.record.intake import Intake
from distlog.logger.send import messages
from distlog.logger.send.cutter import Receiver
from distlog.logger.send.mailbox import Notice, Position
from distlog.logger.send.messages import Ask, Item, Parcel
from distlog.logger.send.outbox import Outbox
from distlog.logger.send.partial import Heading, Partial, Totals
from distlog.media.draft import Files
from distlog.primitives.every import Every
from distlog.primitives.stats import tables
from distlog.run import codec
from distlog.run.records import Config, Histogram, Message, Table, Text


class Role(Receiver, Protocol):
    """What the dispatcher needs of a rank's role. Only `send_files` runs on another thread."""

    @property
    def schedule(self) -> Every | None:
        """Where windows close, or None while the writer may yet say."""

    @property
    def notice(self) -> Notice: ...

    @property
    def bottleneck(self) -> str | None:
        """What is still working off the things sent, if more should wait for it."""

    def send_files(self, item: Files) -> None: ...

    def advance(self, position: Position, now: float) -> None:
        """Called after every window that `position` has passed was sent."""

    def flush(self) -> None:
        """Ends a round."""

    def is_settled(self, ending: Ending, now: float) -> bool:
        """Called again and again once this rank has sent everything."""

    def close(self, ending: Ending, drain: Callable[[], None]) -> None:
        """Adds to `ending.losses`. `drain` sends what has been queued meanwhile."""


class Bystander:
    """A rank outside the Logger's `ranks`, which has only its log file and stderr."""

    schedule = Every(1)
    notice = Notice()
    bottleneck = None

    def __init__(self, stderr: Stderr) -> None:
        self._stderr = stderr

    def send(self, item: Item) -> None:
        if isinstance(item, Message):
            self._stderr.say(f"[rank {item.rank}] {item.text}")

    def is_settled(self, ending: Ending, now: float) -> bool:
        return True

    def _ignore(self, *anything: object) -> None:
        pass

    send_partial = send_files = ask = advance = flush = close = _ignore


class Sender:
    """Sends to the writer, and keeps in the rank's log what does not get there."""

    def __init__(
        self, options: Options, intake: Intake, outbox: Outbox, rank_log: RankLog, stderr: Stderr
    ) -> None:
        self.schedule: Every | None = None
        self._options = options
        self._intake = intake
        self._outbox = outbox
        self._rank_log = rank_log
        self._stderr = stderr
        self._patience = max(options.timeout, 5 * outbox.interval)
        self._position = Position()
        self._reply: queue.SimpleQueue[Totals] | None = None
        self._is_closing = False
        self._has_skipped = False  # a window, for want of room
        self._logged: list[int] = []  # for each window in the log, the receipt that would cover it
        self._never_sent = 0
        outbox.link.start()

    @property
    def notice(self) -> Notice:
        return Notice() if self._is_cut_off else self._outbox.notice

    @property
    def bottleneck(self) -> str | None:
        return "writer" if self._outbox.is_congested else None

    @property
    def _is_cut_off(self) -> bool:
        return self._outbox.link.has_ended or self._outbox.link.failure is not None

    def send_partial(self, heading: Heading, partial: Partial) -> None:
        self._send(messages.pack_partial(heading, partial))

    def send(self, item: Item) -> None:
        if isinstance(item, codec.Event):
            self._send(messages.pack(item))
        elif not isinstance(item, Config):
            self._outbox.send(messages.pack(item), must_arrive=False)

    def ask(self, step: int, reply: "queue.SimpleQueue[Totals]") -> None:
        # Random, since a reply from before a restart may still be in the store.
        self._reply, self._outbox.awaited_ticket = reply, secrets.randbits(62)
        self.send(Ask(step, self._outbox.awaited_ticket))
        self._outbox.hurry()

    def send_files(self, item: Files) -> None:
        deadline = time.monotonic() + self._options.timeout
        while self._outbox.is_full(media=True) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not self._outbox.send(messages.pack(item), media=True):
            self._intake.count_dropped()

    def advance(self, position: Position, now: float) -> None:
        outbox, self._position = self._outbox, position
        self._meet_writer(now)
        if self._reply is not None:
            reply = outbox.reply
            is_answered = reply is not None and reply.ticket == outbox.awaited_ticket
            has_no_writer = outbox.welcome is None and self.schedule is not None
            if is_answered or has_no_writer or self._is_cut_off:
                self._reply.put(reply.totals if reply and is_answered else Totals(is_exact=False))
                self._reply = outbox.awaited_ticket = None
        self._keep_overdue(now - self._patience)
        if self._has_skipped and not (outbox.is_full(media=False) or self._is_cut_off):
            self._has_skipped = False
            message = (
                f"rows before step {position.passed} lack windows that rank {self._intake.rank} "
                "could not send; its log has them"
            )
            self._intake.alert("late", message, once="gap")

    def flush(self) -> None:
        self._outbox.report(self._position, closing=self._is_closing)

    def is_settled(self, ending: Ending, now: float) -> bool:
        if not self._is_closing:
            self._is_closing = True
            self._outbox.hurry()
        self.flush()
        return self._is_cut_off

    def close(self, ending: Ending, drain: Callable[[], None]) -> None:
        self._outbox.link.stop(min(ending.time_left() / 2, 0.5))
        self._meet_writer(math.inf)
        self._keep_overdue(math.inf)
        drain()
        if lost := self._never_sent + len(self._logged):
            ending.losses.append(f"{lost:,} window(s), which are in this rank's log file")

    def _meet_writer(self, now: float) -> None:
        if welcome := self._outbox.welcome:
            if self.schedule is None or self.schedule is self._options.every:
                n, warmup, first = welcome.every
                self.schedule = Every(n, warmup=warmup, first=first)
                self._rank_log.settle((welcome.directory, welcome.run_id))
                self._intake.wake()
        elif self.schedule is None and (now > self._options.timeout or self._is_cut_off):
            self.schedule = self._options.every
            self._rank_log.settle(None)

    def _send(self, message: bytes) -> None:
        if not self._outbox.send(message):
            self._has_skipped = True
            self._never_sent += self._keep_in_log(message)

    def _keep_overdue(self, before: float) -> None:
        confirmed, waiting = self._outbox.confirmed, len(self._logged)
        if waiting and self._logged[0] <= confirmed:
            self._logged = [end for end in self._logged if end > confirmed]
            count = waiting - len(self._logged)
            self._intake.say(
                "debug", f"{count:,} of those windows have reached the writer after all"
            )
        for end, message in self._outbox.overdue(before):
            if self._keep_in_log(message):
                self._logged.append(end)

    def _keep_in_log(self, message: bytes) -> bool:
        """Say whether it was a window."""
        self._warn()
        item = messages.unpack(message)
        if isinstance(item, Parcel):
            partial = messages.unpack_parcels({self._intake.rank: item})
            self._intake.say("debug", undelivered(item.heading, partial))
        elif isinstance(item, Text | Table | Histogram):  # messages and alerts are in the log
            self._intake.count_dropped()
        return isinstance(item, Parcel)

    def _warn(self) -> None:
        if not self._intake.is_new("undelivered"):
            return
        if self._outbox.link.failure:
            cause = f"the job's store has gone ({self._outbox.link.failure})"
        elif self._outbox.writer_has_left:
            cause = "it has closed its Logger"
        else:
            cause = "it has died or not started its Logger, or the job's store does not answer"
        text = (
            f"rank {self._intake.rank} cannot reach the writer, rank {self._options.writer_rank}: "
            f"{cause}. Its windows go to logs/{self._rank_log.path.name}"
        )
        if self._outbox.welcome is None:
            text += f". If this rank is meant to log alone, pass ranks=[{self._intake.rank}]"
        self._stderr.say(text)
        self._intake.say("debug", text)


def undelivered(heading: Heading, partial: Partial) -> str:
    """A line for the log, with enough to merge the window's means by hand."""
    merged = tables.merge(partial.tables)
    fields = {
        "rank": min(partial.senders),
        "step": heading.step,
        "phase": heading.phase or None,
        "values": {key: codec.strict(v) for key, v in tables.finish(merged).values.items()},
        "weights": tables.weights(merged),
    }
    return f"undelivered window {json.dumps(fields)}"
