"""The writer's role: from its own and all other ranks' messages to rows and alerts."""

import functools
import math
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distlog.job.naming import name_ranks
from distlog.job.ranks import has_process_group, world_size
from distlog.logger.arguments import Options
from distlog.logger.ending.ending import Ending
from distlog.logger.ending.endings import is_interactive
from distlog.logger.health.fingerprints import Fingerprints
from distlog.logger.health.job_watch import JobWatch
from distlog.logger.health.stalls import Whereabouts
from distlog.logger.record.intake import Intake
from distlog.logger.send import mailbox
from distlog.logger.send.mailbox import Notice, Position, Reply
from distlog.logger.send.messages import Answer, Ask, Hello, Item
from distlog.logger.send.partial import Heading, Kind, Partial, Start, Totals
from distlog.logger.send.sender import undelivered
from distlog.logger.write.attempt import OwnAttempt
from distlog.logger.write.checkpoints import Checkpoint, Checkpoints
from distlog.logger.write.copies import Copies
from distlog.logger.write.inbox import Delivery, Inbox
from distlog.logger.write.pending import Ready
from distlog.logger.write.pipeline import Pipeline
from distlog.logger.write.points import Points
from distlog.logger.write.roster import Roster
from distlog.logger.write.rows import Finding, mesh_findings
from distlog.logger.write.totals import RunningTotals
from distlog.logger.write.windows import Windows
from distlog.media.draft import Files
from distlog.run.records import Alert, Config
from distlog.run.writing.directory import Facts

# A rank with nothing to say starts its Logger only when it closes it.
_GRACE_FOR_SILENT_RANKS = 2.0
_MOST_FAULTS = 100  # in one round


class Writer:
    """Runs on the dispatcher's thread, and does no I/O."""

    def __init__(
        self,
        options: Options,
        ranks: Sequence[int],
        own: Hello,
        intake: Intake,
        attempt: OwnAttempt,
        inbox: Inbox | None,
        on_files: Callable[[Files], None],
    ) -> None:
        self.schedule = options.every
        self._rank = ranks[0]
        self._timeout = options.timeout
        self._is_attached = options.is_attached
        self._intake = intake
        self._attempt = attempt
        self._outputs = attempt.outputs
        self._inbox = inbox
        self._on_files = on_files
        self._now = 0.0
        self._closing_since = math.inf

        self._roster = roster = Roster(ranks, max(options.timeout, 2 * mailbox.lag(len(ranks))))
        self._copies = copies = Copies(ranks[-1], own.place, own.visible_copies)
        self._points = Points(roster, options.row_timeout)
        self._windows = Windows(roster, options.row_timeout, self._points.keys_at)
        self._checkpoints = Checkpoints(roster)
        self.totals = RunningTotals(ranks, copies, may_hide_rows=is_interactive())
        self._pipeline = Pipeline(
            roster, copies, self.totals, options.formulas, attempt.info.attempt, self._outputs
        )

        # One process at a prompt is waiting for its user.
        is_at_a_prompt = attempt.info.world_size == 1 and is_interactive()
        stall_after = math.inf if is_at_a_prompt else options.stall_after or math.inf
        self.watch = JobWatch(roster, attempt, intake, stall_after)
        self._named_hosts = 0  # how many ranks' hosts run.json has
        self._store_is_lost = False
        self._next_corrections = 0.0
        self._yielded_at = 0.0
        if inbox:
            inbox.keeps_ranks_apart = copies.keeps_ranks_apart
            inbox.link.start()

    @property
    def notice(self) -> Notice:
        return Notice(self._checkpoints.requests, self.watch.stalls.question)

    @property
    def bottleneck(self) -> str | None:
        return self._outputs.bottleneck

    # What ranks send

    def send_partial(self, heading: Heading, partial: Partial) -> None:
        partial.keeps_ranks_apart = self._copies.keeps_ranks_apart
        self.watch.see_partial(heading, partial, self._now)
        if heading.kind is Kind.POINT:
            is_taken = self._points.add(heading, partial, self._now)
        else:
            self.totals.note(heading.step, partial.reports)
            is_taken = self._windows.add(heading, partial, self._now)
        if not is_taken and partial.tables:
            self._intake.say("debug", undelivered(heading, partial))
            message = (
                f"values from {name_ranks(partial.senders)} come too late to correct their rows; "
                "they go to the writer's log"
            )
            self.watch.alert([Finding("late", message, sorted(partial.senders), once="old")])

    def send(self, item: Item, rank: int | None = None) -> None:
        rank = self._rank if rank is None else rank
        if isinstance(item, Answer):
            self._checkpoints.note_answer(rank, item)
        elif isinstance(item, Ask):
            reply = functools.partial(self._reply, rank, item.ticket)
            self._checkpoints.ask(rank, item.step, reply, self._now)
        elif isinstance(item, Files):
            self._on_files(item)
        elif isinstance(item, Config):
            self._outputs.publish(self._attempt.add_to_config(item))
        elif isinstance(item, Hello | Start | Whereabouts | Fingerprints | Alert):
            if isinstance(item, Hello):
                self._greet(rank, item)
            elif isinstance(item, Start):
                self._attempt.note_start(item, self._now)
            self.watch.see(rank, item, self._now)
        else:
            self._outputs.publish(item)

    def send_files(self, item: Files) -> None:
        self._outputs.save_files(item)

    def ask(self, step: int, reply: "queue.SimpleQueue[Totals]") -> None:
        self._checkpoints.ask(self._rank, step, reply.put, self._now)
        self._intake.wake()  # for this rank's own answer

    def _reply(self, rank: int, ticket: int, totals: Totals) -> None:
        assert self._inbox is not None
        self._inbox.reply(rank, Reply(ticket, totals))

    def _greet(self, rank: int, hello: Hello) -> None:
        self._roster.hosts[rank] = hello.host
        if place := hello.place:
            self._roster.places[rank] = place
            self._roster.stages[rank] = place.stage
        self.watch.alert(mesh_findings(self._copies.note(rank, place, hello.visible_copies)))

    def _take_deliveries(self) -> None:
        for delivery in self._inbox.take() if self._inbox else ():
            self._take(delivery)
            self._let_training_run()

    def _take(self, delivery: Delivery) -> None:
        for arrival in delivery.items:
            match arrival:
                case Heading() as heading, Partial() as partial:
                    self.send_partial(heading, partial)
                case int(rank), Exception() as error:
                    self.watch.malformed(rank, error)
                case int(rank), item:
                    self.send(item, rank)
        roster, now = self._roster, self._now
        for rank, position in delivery.positions.items():
            roster.report(rank, position, now)
        for rank, state in delivery.states.items():
            if state == mailbox.CLOSED:
                roster.leave(rank)
            else:
                roster.heard[rank] = now

    # Each round

    def advance(self, position: Position, now: float) -> None:
        self._now = now
        self._roster.report(self._rank, position, now)
        self._check_store()
        self._write_rows()
        if self._inbox:
            self._inbox.post(self.notice)

    def flush(self) -> None:
        self.watch.release_echoes()
        self._outputs.flush()

    def _write_rows(self, *, final: bool = False, blames: bool = True) -> None:
        now, polled = self._now, self._inbox.polled if self._inbox else self._now
        self._take_deliveries()
        if self._named_hosts < len(self._roster.hosts):
            self._named_hosts = len(self._roster.hosts)
            self._attempt.note_ranks(self._roster.hosts, self._roster.places)
        self.watch.check(polled, now, final=final)
        if (earlier := self._attempt.earlier(math.inf if final else now)) is None:
            return  # totals go on from the earlier attempts', which are still being read
        self.totals.earlier, self.totals.start = earlier, self._attempt.start or Start()
        through = math.inf if final else -1
        self._publish(self._points.ready, now, through)
        self._publish(self._windows.ready, now, through)
        if final or now >= self._next_corrections:
            began = time.thread_time()
            self._publish(self._points.corrections)
            self._publish(self._windows.corrections)
            # A rank that stays away leaves thousands of rows to look through.
            self._next_corrections = now + min(max(1, 200 * (time.thread_time() - began)), 10)
        for checkpoint in self._checkpoints.take_due(now, self._is_in_a_phase):
            self._complete(checkpoint)
        self._pipeline.write_values_by_rank(now, final=final)
        self._name_trouble(final, blames)

    def _publish(self, take_rows: Callable[..., Iterable[Ready]], *args: Any) -> None:
        """A fault in distlog itself costs one row, and the others are taken anew."""
        for _ in range(_MOST_FAULTS):
            try:
                for ready in take_rows(*args):
                    self.watch.alert(self._pipeline.publish(ready))
                    self._let_training_run()
                return
            except Exception as error:
                self.watch.alert([Finding.of_a_fault(error)])

    def _is_in_a_phase(self, checkpoint: Checkpoint) -> bool:
        return self._points.is_underway(checkpoint.request.step, checkpoint.replies, self._now)

    def _complete(self, checkpoint: Checkpoint) -> None:
        """Write all rows up to its step, and reply once they are on disk."""
        step, answers, roster = checkpoint.request.step, checkpoint.answers, self._roster
        absent = self._checkpoints.absent(checkpoint, self._now)
        holding = [rank for rank, answer in answers.items() if answer.holds_values]
        self._publish(self._points.ready, self._now, step)
        self._publish(self._windows.ready, self._now, step, holding)
        known = {
            rank: answer.totals
            for rank, answer in answers.items()
            if answer.totals is not None and (rank in checkpoint.reached or rank in roster.active)
        }
        # A rank may have gone past the step, and closed, before it heard of the checkpoint.
        past = (rank for rank in roster.heard.keys() - known if roster.last_window[rank] > step)
        is_exact = not absent and all(self.totals.had_window_at(rank, step) for rank in past)
        totals = self.totals.at(step, known, is_exact)
        for reply in checkpoint.replies.values():
            self._outputs.after_disk(functools.partial(reply, totals))

    def _name_trouble(self, final: bool, blames: bool) -> None:
        for newly_late in (self._windows.newly_late, self._points.newly_late):
            while newly_late:
                step, ranks = newly_late.pop(0)
                self.watch.alert([self._late(step, ranks, final)] if blames else [])
        while self._points.replaced:
            step, key = self._points.replaced.pop(0)
            message = (
                f"{key!r} has gone back to step {step}, so its new values replace the points that "
                "it had; give a step that keeps counting, such as the number of batches so far"
            )
            self.watch.alert([Finding("step_mismatch", message, step=step, once="back", key=key)])

    def _late(self, step: int, ranks: list[int], final: bool) -> Finding:
        when = "before the writer closed" if final else "in time"
        summary = f"{name_ranks(ranks)} did not reach step {step} {when}"
        message = f"{summary}; until they catch up, rows go on without them, and are marked"
        if not any(self._roster.counts[rank] for rank in ranks):
            message += ". Every rank must make a Logger and step it, unless ranks= leaves it out"
        return Finding("late", message, ranks, step, summary=summary)

    def _check_store(self) -> None:
        if self._inbox is None:
            if self._attempt.info.world_size == 1 and has_process_group() and world_size() > 1:
                message = (
                    "this Logger started before the job had its other ranks, so it logs alone; "
                    "record only after init_process_group() or fabric.launch()"
                )
                self._intake.alert("store", message, once="early")
            return
        link, roster, trouble = self._inbox.link, self._roster, None
        if link.failure:
            trouble = f"has gone ({link.failure})"
        elif link.busy_for() > self._timeout / 2 + self._inbox.interval:
            trouble = "does not answer"
        if trouble and not self._store_is_lost:
            self._write_rows()
            roster.give_up_on(roster.heard.keys() - {self._rank})
            message = f"the job's store {trouble}. Until it is back, rows hold the writer's values "
            self._intake.alert("store", f"{message}alone; other ranks keep theirs in their logs")
        elif self._store_is_lost and not trouble:  # the ranks could not be heard meanwhile
            heard = [rank for rank, when in roster.heard.items() if when > -math.inf]
            roster.heard.update(
                dict.fromkeys(set(heard) - self.watch.deaths.lost.keys(), self._now)
            )
        self._store_is_lost = trouble is not None

    # The ending

    def is_settled(self, ending: Ending, now: float) -> bool:
        roster = self._roster
        if self._closing_since == math.inf:
            self._closing_since = now
            roster.leave(self._rank)
            if self._inbox:
                self._inbox.is_hurried = True
                self._inbox.link.wake()
        if ending.cause or not ending.may_wait_for_device():
            self._checkpoints.ask_for_everything(roster.counts[self._rank])
        in_grace = now - self._closing_since < _GRACE_FOR_SILENT_RANKS
        is_done = self._store_is_lost or not any(
            rank not in roster.late
            or roster.is_alive(rank, now)
            or (in_grace and roster.heard[rank] == -math.inf)
            for rank in roster.present - self.watch.deaths.lost.keys()
        )
        return is_done and self._attempt.earlier(now) is not None

    def close(self, ending: Ending, drain: Callable[[], None]) -> None:
        if self._inbox:
            self._inbox.close(min(ending.time_left() / 2, 1 + self._inbox.interval))
        if self._is_attached:
            self._forget_strangers()
        self._write_rows(final=True, blames=ending.status == "finished")
        drain()
        self._outputs.to_disk(Facts({"status": ending.status, "ended": time.time()}))
        self.flush()
        ending.losses += self._outputs.close(ending.time_left, drain)
        if self._inbox:
            self._inbox.link.join(0 if self._store_is_lost else min(ending.time_left() / 8, 0.1))
            self._inbox.link.stop(min(ending.time_left(), 1 + self._inbox.interval))
        if (absent := self._roster.present) and ending.status == "finished":
            ending.losses.append(f"whatever {name_ranks(absent)} had not sent yet")

    def _forget_strangers(self) -> None:
        """Ranks that never attached owe nothing."""
        self._take_deliveries()
        roster = self._roster
        for rank in roster.present - roster.hosts.keys():
            roster.leave(rank)
        if roster.hosts and len(roster.hosts) < len(roster.heard):
            self._intake.say(
                "warning",
                f"only {name_ranks(roster.hosts)} attached, and waited for the job's others; "
                "ranks= names those to wait for",
            )

    def _let_training_run(self) -> None:
        # Left alone, Python would make the training thread wait 5 ms for the GIL at every op.
        if len(self._roster.heard) > 16 and time.monotonic() - self._yielded_at > 0.001:
            time.sleep(0)
            self._yielded_at = time.monotonic()
