"""What the recording threads hand to the dispatcher, in order, through one queue.

Once it is on the queue an event is the dispatcher's, but for its `Laps`, which a recording thread
may still complete.
"""

import queue
import time
from collections.abc import Callable
from typing import TypeAlias

import msgspec

from distlog.logger.record.clock import Laps
from distlog.logger.send.partial import Heading, Start, Totals
from distlog.primitives.stats.accumulator import Accumulator
from distlog.primitives.stats.batch import Batch

Amounts: TypeAlias = tuple[float | None, float | None, float | None]  # samples, tokens, flops


class Step(msgspec.Struct, gc=False):
    """All that was recorded while the count was `previous`, up to the call that made it `count`."""

    previous: int
    count: int
    values: Batch
    laps: Laps
    amounts: Amounts  # those that were tensors are among the values
    memory: dict[str, float] | None  # the accelerator's figures, where they were read


class Point(msgspec.Struct, gc=False):
    """Values at a step of their own. A phase's entry also has times."""

    heading: Heading
    values: Batch
    laps: Laps | None = None
    span: tuple[float, float] | None = None  # when the phase began and ended, in Unix time


class Tail(msgspec.Struct, gc=False):
    """Values that no step has come after yet."""

    values: Batch
    laps: Laps | None = None  # only when the Logger closes: until then they are the next step's


class Flush(msgspec.Struct, gc=False):
    """Close the window. With `reply`, on every rank, and put the totals there once on disk."""

    count: int
    memory: dict[str, float] | None
    reply: "queue.SimpleQueue[Totals] | None" = None


Event: TypeAlias = Step | Point | Tail | Flush | Start

_SECONDS_ALLOWED = 0.6  # of waiting work, so that the quickest ending has time for it
_LEAST_LIMIT, _FIRST_LIMIT, _MOST_LIMIT = 4_000, 60_000, 200_000
_STUCK_AFTER = 2.0
_LONGEST_HOLD = 0.5  # for one call, while it is the outputs that are behind


class EventQueue:
    """Holds the caller to the dispatcher's pace. Costs are in the units of `Batch.size`."""

    def __init__(self) -> None:
        self.limit = _FIRST_LIMIT
        self.wake: Callable[[], None] | None = None  # None while no dispatcher serves it
        self.is_congested = False  # whether what comes after the dispatcher is behind
        self.held_seconds = 0.0
        self._events: queue.SimpleQueue[tuple[Event, int]] = queue.SimpleQueue()
        self._cost_in = 0  # changed under the recorder's lock
        self._cost_out = 0  # changed by the dispatcher
        self._stuck_at = -1

    def __len__(self) -> int:
        return self._events.qsize()

    def put(self, event: Event, cost: int = 1) -> None:
        self._events.put((event, cost))
        self._cost_in += cost

    def put_values(self, event: Step | Point | Tail, source: Accumulator, cost: int = 1) -> None:
        """Put an event that holds the source's open batch, which the source then gives up.

        After an interrupt it may be put twice, so the dispatcher skips an event that is repeated.
        """
        try:
            source.take()
            self.put(event, cost + event.values.size + event.values.extra_cost)
        except BaseException:
            if source.batch is not event.values:
                self.put(event)
            raise

    def get(self) -> tuple[Event, int]:
        event, cost = self._events.get()
        self._cost_out += cost
        return event, cost

    def note_pace(self, cost: int, seconds: float) -> None:
        """The dispatcher has needed that long for that much."""
        if cost >= _LEAST_LIMIT / 4:
            limit = (self.limit + cost * _SECONDS_ALLOWED / max(seconds, 1e-6)) / 2
            self.limit = int(min(max(limit, _LEAST_LIMIT), _MOST_LIMIT))

    def keep_pace(self) -> None:
        """Wait while too much is queued, here or further on, unless the dispatcher is stuck."""
        if self.is_congested:
            until = time.monotonic() + _LONGEST_HOLD
            while self.is_congested and self.wake is not None and time.monotonic() < until:
                self._wait()
        if 4 * (self._cost_in - self._cost_out) <= self.limit or self.wake is None:
            return
        self.wake()
        seen, since = self._cost_out, time.monotonic()
        while (
            self.wake is not None and self._cost_in - seen > self.limit and seen != self._stuck_at
        ):
            self._wait()
            if self._cost_out != seen:
                seen, since = self._cost_out, time.monotonic()
            elif time.monotonic() - since > _STUCK_AFTER:
                self._stuck_at = seen

    def _wait(self) -> None:
        began = time.monotonic()
        time.sleep(0.002)  # longer where the dispatcher has the GIL
        self.held_seconds += time.monotonic() - began


class DiscardedEvents(EventQueue):
    """For a Logger that counts steps and sends nothing."""

    def put(self, event: Event, cost: int = 1) -> None:
        pass
