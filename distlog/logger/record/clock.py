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
_MOST_UNREAD = 256  # spans, before asking the device about them

Moment: TypeAlias = float | Mark  # a number is a `time.perf_counter()`


class Laps(msgspec.Struct, gc=False):
    """The times of one step or one entry of a phase. `read` is whole once `unread` is empty."""

    read: dict[str, tuple[float, int]] = {}  # seconds and calls, in the order of the step
    unread: list[tuple[str, Span, int]] = []

    def add(self, name: str, start: Moment, end: Moment, calls: int = 1) -> None:
        if isinstance(start, float) and isinstance(end, float):
            _add_lap(self.read, name, end - start, calls)
        elif (span := Span(_as_mark(start), _as_mark(end))).on_device:
            self.unread.append((name, span, calls))
            if not len(self.unread) % _MOST_UNREAD:
                self.collect()
        else:
            _add_lap(self.read, name, span.seconds(), calls)

    def collect(self) -> bool:
        """Read the spans that the device has finished, and say whether that was all of them."""
        read, done = dict(self.read), 0
        for name, span, calls in self.unread:
            if not span.is_over():
                break
            _add_lap(read, name, span.seconds(), calls)
            done += 1
        # One statement, so that no interrupt can leave a span in both.
        self.read, self.unread = read, self.unread[done:]
        return not self.unread


def _add_lap(read: dict[str, tuple[float, int]], name: str, seconds: float, calls: int) -> None:
    lap = seconds, calls
    if (before := read.setdefault(name, lap)) is not lap:  # a timer may add a name at any moment
        read[name] = before[0] + seconds, before[1] + calls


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
        laps, now = self.laps, time.perf_counter() if self.device is None else mark(self.device)
        began, self._step_began = self._step_began, now
        self.laps = Laps()
        if is_first or began is None:
            self._first_laps.append(laps)
            return Laps()
        if self._first_laps:
            self._keep_one_off_timers(laps)
        if type(now) is float and type(began) is float:
            laps.read[STEP] = now - began, 1
        else:
            laps.add(STEP, began, now)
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
        recurring = {DATA_WAIT, PAUSED, *second.read, *(lap[0] for lap in second.unread)}
        while self._first_laps:
            first = self._first_laps.pop()
            second.read |= {k: lap for k, lap in first.read.items() if k not in recurring}
            second.unread[:0] = [lap for lap in first.unread if lap[0] not in recurring]
