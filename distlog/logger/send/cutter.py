"""Cutting one rank's steps into windows, on the dispatcher's thread. It never calls a device.

Steps stay apart until their window closes, so the window can still be cut at an earlier count
when another rank saves a checkpoint there.
"""

import dataclasses
import math
import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from distlog.logger.record.clock import Laps
from distlog.logger.record.events import Amounts, Event, Flush, Point, Step, Tail
from distlog.logger.record.recorder import NO_AMOUNTS, Recorder
from distlog.logger.send import summary
from distlog.logger.send.gauges import Gauges
from distlog.logger.send.mailbox import Position, Request
from distlog.logger.send.messages import Answer, Item
from distlog.logger.send.partial import (
    AMOUNT_KEYS,
    Heading,
    Kind,
    Partial,
    Report,
    Start,
    Totals,
    for_the_store,
    merge,
)
from distlog.logger.send.summary import ArrivedStep, WatchedMean
from distlog.primitives.every import Every, next_due
from distlog.primitives.stats.batch import Batch, Entry, means

# Only a recording thread may read the device's times. When something waits behind them, values
# go ahead after this long, and their times follow: the job may be saving a checkpoint.
_WAIT_FOR_TIMES = 0.15
_MOST_APART = 4096  # the cost of open steps past which the older half is folded
_MOST_WITHOUT_SCHEDULE = 10_000  # events
_MOST_TOTALS, _MOST_COMING, _MOST_FLUSHES = 10_000, 16, 4
_WITH_VALUES = Step, Point, Tail


class Receiver(Protocol):
    def send_partial(self, heading: Heading, partial: Partial) -> None: ...
    def send(self, item: Item) -> None: ...
    def ask(self, step: int, reply: "queue.SimpleQueue[Totals]") -> None: ...


@dataclasses.dataclass
class _OpenWindow:
    steps: list[ArrivedStep] = dataclasses.field(default_factory=list)
    cost: int = 0
    folded: list[Partial] = dataclasses.field(default_factory=list)  # its older steps
    began: int = 0  # the count at which the window before it closed
    earliest_cut: int = 0  # that, or the count after the folded steps


class Cutter:
    def __init__(
        self,
        rank: int,
        recorder: Recorder,
        every: Every,
        is_watched: Callable[[str], object] | None,
        gauges: Gauges,
        receiver: Receiver,
    ) -> None:
        self.unfinished_from: int | None = None  # the first step that a device never delivered
        self._rank = rank
        self._recorder = recorder
        self._events = recorder.events
        self._every = every
        self._is_watched = is_watched
        self._gauges = gauges
        self._receiver = receiver
        self._count = 0  # after the latest step that has arrived
        self._waiting: deque[tuple[Event, int]] = deque()  # for the device, with their costs
        self._waiting_since: float | None = None  # for times alone
        self._latest: Event | None = None
        self._due: tuple[Every, int, float] = every, 0, 0  # a schedule's next step after a count
        self._open = _OpenWindow()
        self._memory: dict[str, float] | None = None
        # The totals after each of the latest steps, for a checkpoint that is heard of late.
        self._totals: deque[tuple[int, Amounts]] = deque([(0, NO_AMOUNTS)], _MOST_TOTALS)
        self._tail: list[Entry] = []  # recorded since the latest step
        self._last_laps: Laps | None = None  # set once the Logger closes
        self._row_keys: set[str] = set()  # that the latest window gave its row, timers too
        self._flushes: deque[int] = deque(maxlen=_MOST_FLUSHES)
        self._last_cut: int | None = None
        self._points: dict[Heading, list[Point]] = {}
        self._point_means: list[tuple[int, list[WatchedMean]]] = []
        self._without_times: list[tuple[Heading, list[ArrivedStep] | Laps]] = []
        self._requests: dict[Request, bool] = {}  # and whether each has had a first answer
        self._has_stepped = False

    @property
    def has_work(self) -> bool:
        """Whether any event is still to be sent or put in the open window."""
        return bool(self._waiting or len(self._events))

    @property
    def is_awaited(self) -> bool:
        """Whether a flush is held up by the device."""
        return any(isinstance(event, Flush) for event, _ in self._waiting)

    def position(self) -> Position:
        """The writer takes it as a promise that all earlier counts' points have been sent."""
        recorder = self._recorder
        count, inside = recorder.count, [phase.heading for phase in recorder.entered.values()]
        queued = [event.heading for event, _ in self._waiting if isinstance(event, Point)]
        coming = dict.fromkeys((heading.step, heading.phase) for heading in inside + queued)
        passed = self._count if self.has_work else count
        flushes = tuple(self._flushes)
        return Position(count, passed, flushes, tuple(coming)[:_MOST_COMING], recorder.calls)

    def serve(self, requests: tuple[Request, ...], earlier: tuple[Request, ...]) -> None:
        """The writer's open requests, now and at the last call."""
        self._requests = {
            request: self._requests.get(request, False)
            for request in requests
            if request in self._requests or request not in earlier
        }

    def advance(self, schedule: Every | None, most: int, *, force: bool = False) -> int:
        """Deal with events up to a cost of `most`, and return their cost.

        `schedule` is the writer's, once it is known. With `force`, values go with what the device
        has delivered so far.
        """
        events, spent = self._events, 0
        holds_values = bool(self._requests) and not self._recorder.offer_tail()
        self._send_late_times()
        if schedule is None and (force or len(self._waiting) > _MOST_WITHOUT_SCHEDULE):
            schedule = self._every
        while spent < most and (self._waiting or len(events)):
            if not self._waiting:
                self._waiting.append(events.get())
            event, cost = self._waiting[0]
            if schedule is None or not (force or self._is_ready(event, schedule)):
                self._waiting.extend(events.get() for _ in range(len(events)))
                if isinstance(event, Step | Point):  # its kernels may wait for the rank that asks
                    self._answer_requests(holds_values=True)
                break
            self._waiting.popleft()
            self._waiting_since = None
            spent += cost
            if event is not self._latest:
                self._latest = event
                self._take(event, cost, schedule)
        else:
            if spent < most:
                self._answer_requests(holds_values)
        self._send_points()
        return spent

    def abandon(self) -> int:
        """Drop the events that are left, and say how many held values."""
        self._waiting.extend(self._events.get() for _ in range(len(self._events)))
        left = sum(isinstance(event, Step | Point) for event, _ in self._waiting)
        self._waiting.clear()
        return left

    def finish(self) -> None:
        """Send all that is left, without overwriting the row of the latest step."""
        self._cut(self._count)
        self._send_tail(self._tail, is_last=True)

    def _is_ready(self, event: Event, schedule: Every) -> bool:
        if isinstance(event, _WITH_VALUES) and not event.values.has_arrived():
            return False
        if isinstance(event, Step):
            is_whole = not event.laps.unread and self._gauges.is_ready()
            if is_whole or self._requests or not self._is_due(schedule, event):
                return True
            if all(isinstance(other, Step) for other, _ in self._waiting):
                return False
        elif isinstance(event, Point):
            if event.laps is None or not event.laps.unread:
                return True
        elif not (isinstance(event, Flush) and self._lacks_times()):
            return True
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since > _WAIT_FOR_TIMES

    def _is_due(self, schedule: Every, step: Step) -> bool:
        known, since, due = self._due
        if known is not schedule or not since <= step.previous < due:
            found = next_due(schedule, step.previous)
            due = math.inf if found is None else found
            self._due = schedule, step.previous, due
        return due <= step.count

    def _lacks_times(self) -> bool:
        return any(step.laps.unread for step in self._open.steps[-1:])

    def _take(self, event: Event, cost: int, schedule: Every) -> None:
        if isinstance(event, Step):
            self._take_step(event, cost, schedule)
        elif isinstance(event, Point):
            self._points.setdefault(event.heading, []).append(event)
            if self._is_watched and not event.heading.phase:
                watched = means(event.values.delivered(), self._is_watched)
                self._point_means += [(event.heading.step, watched)] if watched else []
                del self._point_means[:-_MOST_APART]  # a script may never take a step
        elif isinstance(event, Tail):
            self._tail += self._delivered(event.values, self._count)
            self._last_laps = event.laps
        elif isinstance(event, Flush):
            self._take_flush(event)
        elif isinstance(event, Start):
            self._count = max(self._count, event.step)
            self._send_points()  # which may have been logged before the start was known
            self._receiver.send(event)

    def _take_step(self, step: Step, cost: int, schedule: Every) -> None:
        amounts, entries = step.amounts, self._delivered(step.values, step.count)
        if 0 in amounts:
            amounts, entries = summary.with_tensor_amounts(amounts, entries)
        if self._tail:
            entries, self._tail = self._tail + entries, []
        self._totals.append((step.count, _added(self._totals[-1][1], amounts)))
        self._count, self._has_stepped = step.count, True
        self._memory = step.memory or self._memory
        window = self._open
        window.steps.append(
            ArrivedStep(step.previous, step.count, entries, step.laps, amounts, self._point_means)
        )
        window.cost += cost
        self._point_means = []
        for request in list(self._requests):
            if request.step < step.count and not request.is_last:
                self._answer(request, holds_values=False)
        if self._is_due(schedule, step):
            self._close(len(self._open.steps), is_short=False)
        elif self._open.cost > _MOST_APART:
            self._fold_older_half()

    def _take_flush(self, flush: Flush) -> None:
        self._count = max(self._count, flush.count)
        self._memory = flush.memory or self._memory
        self._cut(self._count)
        if self._last_laps is None:
            self._tail = self._send_tail(self._tail)
            self._flushes.append(self._count)
        self._send_points()
        if flush.reply is not None:
            self._receiver.ask(flush.count, flush.reply)

    def _delivered(self, values: Batch, step: int) -> list[Entry]:
        if not (values.fences or values.unfenced):  # all on the host
            return values.entries
        if self.unfinished_from is None and not values.has_arrived():
            self.unfinished_from = step
        return values.delivered()

    # Requests

    def _answer_requests(self, holds_values: bool) -> None:
        """A rank that is behind answers where it is, and again when it gets there."""
        for request, has_answered in list(self._requests.items()):
            if request.step <= self._count or not has_answered:
                self._answer(request, holds_values)

    def _answer(self, request: Request, holds_values: bool) -> None:
        step = request.step
        if self._has_stepped and self._cut(step):
            # The values of the next step were recorded at this count.
            if steps := self._open.steps:
                steps[0].entries = self._send_tail(steps[0].entries)
            elif not request.is_last:
                self._tail = self._send_tail(self._tail)
        if request.is_last:
            self.finish()
        self._send_points()
        totals = self._totals_at(step)
        self._receiver.send(Answer(request.serial, min(self._count, step), totals, holds_values))
        self._requests[request] = True
        if step <= self._count:
            del self._requests[request]

    def _totals_at(self, step: int) -> dict[str, int | float | str] | None:
        for count, totals in reversed(self._totals):
            if count <= step:
                pairs = zip(AMOUNT_KEYS.values(), totals, strict=True)
                return for_the_store({unit: total for unit, total in pairs if total is not None})
        return None

    # Windows

    def _cut(self, step: int) -> bool:
        """Close a window of the steps up to this one. False if they have left with later ones."""
        window = self._open
        if window.earliest_cut > step:
            return False
        count = sum(one.count <= step for one in window.steps)
        if count or window.folded:
            self._close(count, is_short=True)
        self._last_cut = self._open.steps[0].previous if self._open.steps else self._count
        return True

    def _close(self, count: int, *, is_short: bool) -> None:
        """Send a window of the first `count` open steps."""
        window = self._open
        steps = window.steps[:count]
        end = steps[-1].count if steps else window.earliest_cut
        self._open = _OpenWindow(window.steps[count:], began=end, earliest_cut=end)
        heading = Heading(end, Kind.WINDOW, window.began, is_short=is_short)
        partial = merge([*window.folded, self._summary(heading, steps)])
        last_began = max(steps[-1].previous, 0) if steps else None
        if partial.lone:
            # The last step's keys stay with the row, but for new ones that a flush on another rank
            # has sent ahead.
            partial.lone = {
                key: (at, at == last_began)
                for key, (at, _) in partial.lone.items()
                if at != last_began or key not in self._row_keys
            }
        report = summary.report_of(partial)
        report.totals = self._totals_at(end) or {}
        self._gauges.fill(report, self._memory)
        self._row_keys = partial.keys().union(report.timers)
        self._row_keys -= {key for key, (_, is_last) in partial.lone.items() if not is_last}
        self._send_points()
        self._receiver.send_partial(heading, partial)

    def _summary(self, heading: Heading | None, steps: list[ArrivedStep]) -> Partial:
        partial = summary.values_of(self._rank, [e for step in steps for e in step.entries])
        partial.lone = {key: (at, False) for key, at in summary.lone_keys(steps).items()}
        report = summary.report_of(partial)
        report.steps = sum([step.count - step.previous for step in steps])
        if is_watched := self._is_watched:
            own = [(step.count, means(step.entries, is_watched)) for step in steps]
            report.watched = summary.watch(own + [m for step in steps for m in step.point_means])
        untimed = [step for step in steps if step.laps.unread]
        if untimed and heading:
            self._without_times.append((heading, untimed))
            steps = [step for step in steps if not any(step is other for other in untimed)]
        summary.add_times(report, steps)
        return partial

    def _fold_older_half(self) -> None:
        window = self._open
        older = window.steps[: (len(window.steps) + 1) // 2]
        if not older[-1].laps.unread and len(older) < len(window.steps):
            window.folded = [merge([*window.folded, self._summary(None, older)])]
            window.steps = window.steps[len(older) :]
            window.cost //= 2
            window.earliest_cut = older[-1].count

    def _send_tail(self, entries: list[Entry], *, is_last: bool = False) -> list[Entry]:
        """Send the values that stand at the count of the cut, and return the next step's.

        A key that the row has already is the next step's. With `is_last` there will be no next
        step, so those keys get a row of their own.
        """
        count, row_keys = self._last_cut or 0, self._row_keys
        heading = Heading(count, Kind.AFTER, count, is_short=not is_last)
        if is_last:
            self._send_last_values(heading, entries)
            return []
        is_free = [row_keys.isdisjoint(entry[0].keys) for entry in entries]
        if free := [entry for entry, flag in zip(entries, is_free, strict=True) if flag]:
            partial = summary.values_of(self._rank, free)
            step = ArrivedStep(count, count, free, Laps(), NO_AMOUNTS, [])
            partial.lone = dict.fromkeys(summary.lone_keys([step]), (count, False))
            self._receiver.send_partial(heading, partial)
        return [entry for entry, flag in zip(entries, is_free, strict=True) if not flag]

    def _send_last_values(self, heading: Heading, entries: list[Entry]) -> None:
        laps, self._last_laps, self._tail = self._last_laps or Laps(), None, []
        following, standing = summary.values_of(self._rank, entries).split(self._row_keys)
        if timers := {name: lap for name, lap in laps.read.items() if name not in self._row_keys}:
            summary.add_laps(summary.report_of(standing), [Laps(timers)])
        if standing.tables or timers:
            self._receiver.send_partial(heading, standing)
        if following.tables:
            self._receiver.send_partial(Heading(heading.step + 1, is_short=True), following)

    # Points and late times

    def _send_points(self) -> None:
        """Together, since a phase that is entered for each batch makes many of one row."""
        by_heading, self._points = self._points, {}
        for heading, points in by_heading.items():
            entries = [e for point in points for e in self._delivered(point.values, heading.step)]
            partial = summary.values_of(self._rank, entries)
            if spans := [point.span for point in points if point.span]:
                report = summary.report_of(partial)
                report.span = spans[0][0], spans[-1][1]
                read = []
                for laps in [point.laps for point in points if point.laps is not None]:
                    if laps.unread:
                        self._without_times.append((heading, laps))
                    else:
                        read.append(laps)
                summary.add_laps(report, read, of_a_phase=True)
            self._receiver.send_partial(heading, partial)

    def _send_late_times(self) -> None:
        waiting, self._without_times = self._without_times, []
        for heading, timed in waiting:
            if timed.unread if isinstance(timed, Laps) else timed[-1].laps.unread:
                self._without_times.append((heading, timed))
                continue
            report = Report(self._rank)
            if isinstance(timed, Laps):
                summary.add_laps(report, [timed], of_a_phase=True)
            else:
                summary.add_times(report, timed)
                self._gauges.fill(report, self._memory)
            self._receiver.send_partial(heading, Partial(frozenset([self._rank]), [], [report]))


def _added(totals: Amounts, amounts: Amounts) -> Amounts:
    (samples, tokens, flops), (more_samples, more_tokens, more_flops) = totals, amounts
    return (
        samples if more_samples is None else (samples or 0) + more_samples,
        tokens if more_tokens is None else (tokens or 0) + more_tokens,
        flops if more_flops is None else (flops or 0) + more_flops,
    )
