"""Timing steps, phases and timers, on the device where there is one.

Only a recording thread may touch a device's events. So each step's times go to the dispatcher as
`Laps`, which a later recording call completes once the device has got there.
"""

import time
from collections import deque
from typing import TypeAlias

import msgspec
import torch

from distlog.job.device import streams
from distlog.job.device.clock import Mark, Span, mark

# Names of laps. A timer may not have the first two, and no key begins with "_".
STEP, TOTAL, PAUSED, DATA_WAIT = "step", "total", "_paused", "data"
_MOST_LAPS = 256

Moment: TypeAlias = float | Mark  # a number is a `time.perf_counter()`
Lap: TypeAlias = tuple[str, float, int]  # a name, seconds, and the calls that they cover


class Laps(msgspec.Struct, gc=False):
    """The times of one step or one entry of a phase. `read` is whole once `unread` is empty."""

    read: list[Lap] = []
    unread: list[tuple[str, Span, int]] = []

    def add(self, name: str, start: Moment, end: Moment, calls: int = 1) -> None:
        if isinstance(start, float) and isinstance(end, float):
            self.read.append((name, end - start, calls))
        elif (span := Span(_as_mark(start), _as_mark(end))).on_device:
            self.unread.append((name, span, calls))
            if not len(self.unread) % _MOST_LAPS:
                self.collect()
        else:
            self.read.append((name, span.seconds(), calls))
        if len(self.read) > _MOST_LAPS and not len(self.read) % _MOST_LAPS:
            self.read = [(name, *lap) for name, lap in by_name(self.read).items()]

    def collect(self) -> bool:
        """Read the spans that the device has finished, and say whether that was all of them."""
        done = []
        for name, span, calls in self.unread:
            if not span.is_over():
                break
            done.append((name, span.seconds(), calls))
        # One statement, so that no interrupt can leave a span in both lists.
        self.read, self.unread = self.read + done, self.unread[len(done) :]
        return not self.unread


def by_name(laps: list[Lap]) -> dict[str, tuple[float, int]]:
    """Seconds and calls, in the order in which the names first came."""
    totals: dict[str, tuple[float, int]] = {}
    for name, seconds, calls in laps:
        before = totals.get(name)
        totals[name] = (before[0] + seconds, before[1] + calls) if before else (seconds, calls)
    return totals


def _as_mark(moment: Moment) -> Mark:
    return moment if isinstance(moment, Mark) else Mark(moment)


class Clock:
    """Changed only under the recorder's lock."""

    def __init__(self) -> None:
        self.device: torch.device | None = None  # None until the process uses an accelerator
        self.laps = Laps()  # of the step that is under way
        self.handed_over: deque[Laps] = deque()  # those that the device has yet to finish
        self._step_began: Moment | None = None
        self._first_laps: list[Laps] = []

    def look_for_device(self) -> None:
        self.device = streams.active_accelerator() or self.device

    def now(self) -> Moment:
        return time.perf_counter() if self.device is None else mark(self.device)

    def end_step(self, is_first: bool) -> Laps:
        """The times of the step that ends now.

        An attempt's first step has none: it holds the warm-up, and perhaps the batches that a
        resume passed over.
        """
        laps, now = self.laps, self.now()
        began, self._step_began = self._step_began, now
        self.laps = Laps()
        if is_first or began is None:
            self._first_laps.append(laps)
            return Laps()
        laps.add(STEP, began, now)
        if self._first_laps:
            self._keep_one_off_timers(laps)
        if self.device is not None:
            self.collect()
            self.hand_over(laps)
        return laps

    def take_laps(self) -> Laps:
        """The timers that no step has come after."""
        laps, self.laps = self.laps, Laps()
        return self.hand_over(laps)

    def hand_over(self, laps: Laps) -> Laps:
        if laps.unread:
            self.handed_over.append(laps)
        return laps

    def collect(self) -> bool:
        """Complete the laps that the device has finished, and say whether that was all."""
        if self.handed_over and not streams.is_capturing(self.device):
            while self.handed_over and self.handed_over[0].collect():
                self.handed_over.popleft()
        return not self.handed_over

    def _keep_one_off_timers(self, second: Laps) -> None:
        """A timer of the first step alone, as around loading a model, times no step at all."""
        recurring = {DATA_WAIT, PAUSED, *(lap[0] for lap in (*second.read, *second.unread))}
        while self._first_laps:
            first = self._first_laps.pop()
            second.read += [lap for lap in first.read if lap[0] not in recurring]
            second.unread[:0] = [lap for lap in first.unread if lap[0] not in recurring]
