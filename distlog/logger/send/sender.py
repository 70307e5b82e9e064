"""The role of every rank but the writer, and what it does when the writer cannot be reached."""

import json
import math
import time
from collections.abc import Callable, Hashable

from distlog.logger.ending.ending import Ending
from distlog.logger.options import Options
from distlog.logger.rank_log import RankLog
from distlog.logger.record.intake import Intake
from distlog.logger.send import messages
from distlog.logger.send.messages import Item
from distlog.logger.send.outbox import Outbox
from distlog.logger.send.partial import Heading, Partial, Position
from distlog.logger.stderr import Stderr
from distlog.logger.write import rows
from distlog.media.draft import Files
from distlog.run import codec
from distlog.run.records import Alert, Message


class Sender:
    def __init__(
        self, options: Options, intake: Intake, outbox: Outbox, rank_log: RankLog, stderr: Stderr
    ) -> None:
        self._intake, self._outbox, self._rank_log, self._stderr = intake, outbox, rank_log, stderr
        self._writer_rank, self._timeout = options.writer_rank, options.timeout
        self._patience = max(options.timeout, 5 * outbox.interval)
        self._idle_after = min((options.stall_after or math.inf) / 2, 30)
        self._position, self._active = Position(), 0.0
        self._closing = self._has_skipped = False
        self._logged: list[int] = []  # for each window in the log, the receipt that would cover it
        self._never_sent = 0
        outbox.link.start()

    def send_window(self, heading: Heading, window: Partial) -> None:
        self._send(messages.pack_window(heading, window))

    def send(self, item: Item) -> None:
        if isinstance(item, codec.Event):
            self._send(messages.pack(item))
        else:
            self._outbox.send(messages.pack(item), must_arrive=False)

    def send_files(self, item: Files) -> None:
        deadline = time.monotonic() + self._timeout
        while self._outbox.is_full(media=True) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not self._outbox.send(messages.pack(item), media=True):
            self._intake.count_dropped()

    def advance(self, position: Position, now: float) -> Hashable:
        outbox = self._outbox
        self._active = now if position.calls != self._position.calls else self._active
        self._position, outbox.is_idle = position, now - self._active > self._idle_after
        is_unreachable = outbox.link.has_ended or outbox.link.failure
        if outbox.welcome or now > self._timeout or is_unreachable:
            self._rank_log.settle(outbox.welcome)
        self._keep_overdue(now - self._patience)
        if self._has_skipped and not (outbox.is_full(media=False) or is_unreachable):
            self._has_skipped = False
            message = (
                f"rows before step {position.floor} lack windows that rank {self._intake.rank}"
            )
            self._intake.alert("late", f"{message} could not send; its log has them", once="gap")
        return outbox.question

    def flush(self) -> None:
        self._outbox.report(self._position, closing=self._closing)

    def is_settled(self, now: float) -> bool:
        self._closing = True
        self.flush()
        return self._outbox.link.has_ended or self._outbox.link.failure is not None

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        self._outbox.link.stop(min(ending.time_left() / 2, 0.5))
        self._rank_log.settle(self._outbox.welcome)
        self._keep_overdue(math.inf)
        drain()
        lost = self._never_sent + len(self._logged)
        return [f"{lost:,} window(s), which are in this rank's log file"] if lost else []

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
        if parts := messages.split_window(message):
            window = messages.unpack_windows(parts[0], [self._intake.rank], [parts[1]])
            self._intake.say("debug", undelivered(*window))
        elif not isinstance(messages.unpack(message), Message | Alert):  # those are in the log
            self._intake.count_dropped()
        return parts is not None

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
            f"rank {self._intake.rank} cannot reach the writer, rank {self._writer_rank}: {cause}. "
            f"Its windows go to logs/{self._rank_log.path.name}"
        )
        self._stderr.say(text)
        self._intake.say("debug", text)


def undelivered(heading: Heading, window: Partial) -> str:
    """A line for the log, with enough to merge the window's means by hand."""
    values = rows.finish(heading, window, is_complete=True, is_first=True).values
    means = [table for table in window.shared if table.op == "mean"]
    fields = {
        "rank": min(window.senders),
        "step": heading.id.step,
        "phase": heading.id.phase or None,
        "values": {key: codec.strict(value) for key, value in values.items()},
        "weights": {
            k: w for t in means for k, w in zip(t.keys, t.states[0, :, 1], strict=True) if w
        },
    }
    return f"undelivered window {json.dumps(fields)}"
