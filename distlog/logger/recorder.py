"""The recording thread's side of a Logger: the count, the open windows and the step clock."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from distlog.device import streams
from distlog.device.clock import Mark, Span, Stopwatch, mark
from distlog.device.memory import peak_memory
from distlog.job.checks import whole_number
from distlog.logger.window import DATA_WAIT, Name, Start, Window
from distlog.loop.every import Every, next_due
from distlog.run.records import Progress
from distlog.stats.accumulator import Accumulator
from distlog.stats.samples import LARGEST_INT, Snapshot, checked_weight


class Position(NamedTuple):
    """Every window still to come from this rank has a step of at least `floor`.

    `held` is the step of its newest window that is closed but has not left the device.
    """

    floor: int = 0
    phase: str = ""
    held: int = -1
    calls: int = 0


class Recorder:
    """Mutated only under the session's lock. Other threads may call `position` and `progress`."""

    def __init__(self, every: Every) -> None:
        self.deliver: Callable[[Window], None] = lambda window: None
        self.count = 0
        self.calls = 0
        self.phase = ""
        self.window = self._training = Window()
        self.needs_attention = True
        self._every = every
        self._start: Start | None = None
        self.has_stepped = False
        self._first_step: tuple[float, int] | None = None
        self._close_is_held = False
        self._numbers: dict[str, int] = {}
        self._previous_keys: tuple[Iterable[str], Iterable[str]] = (), ()
        self._in_flight: deque[Window] = deque()
        self._position = (0, "", -1)
        self.device: torch.device | None = None  # None until the process uses an accelerator
        self._saw_step_begin = False
        self._paused = Stopwatch()

    def position(self) -> Position:
        return Position(*self._position, self.calls)

    def progress(self, total_steps: int | None) -> Progress:
        left = None
        # Wall time per step, so validation counts. The first step, with its warm-up, does not.
        if total_steps and self._first_step and self.count > self._first_step[1]:
            since, first = self._first_step
            pace = (time.monotonic() - since) / (self.count - first)
            left = max(total_steps - self.count, 0) * pace
        return Progress((self._start or Start()).step, self.count, self.phase or None, left)

    @property
    def due(self) -> bool:
        return next_due(self._every, self.count) == self.count + 1

    def resume_at(self, step: int) -> None:
        if self.has_stepped:
            raise RuntimeError("load_state_dict came after step(); load before the first step")
        self.count, self._start = step, Start(step)
        self._numbers = {}
        self._report()

    def attend(self, starts_clock: bool) -> None:
        """What any recording call does first, when `needs_attention`."""
        if starts_clock and self._training.began is None and not self.phase:
            self._training.began = self.now()
        self.collect()

    def now(self) -> Mark:
        if self.device is None:
            self.device = streams.active_accelerator()
        return mark(self.device)

    def begin_timing(self, *, host: bool) -> Mark:
        if self.has_stepped:  # each step looks for an accelerator, which is often enough
            return mark(None if host else self.device)
        self._saw_step_begin |= not self.phase and not self._training.values.ops
        return mark(None) if host else self.now()

    def end_timing(self, name: str, start: Mark, *, counted: bool = True) -> None:
        # A capture runs nothing, so it has no time.
        if self.device is None or not streams.is_capturing(self.device):
            window = self.window
            (window.timers.get(name) or window.new_timer(name)).add_since(start, counted)

    def step(self, to: int | None, counts: dict[str, Any], *, hold: bool = False) -> None:
        """With `hold`, values keep counting toward the new step until a later one begins."""
        if self.phase:
            raise RuntimeError(f"step() inside phase {self.phase!r}; leave the phase first")
        target = self.count + 1 if to is None else whole_number("step: to", to)
        if target < self.count:
            raise ValueError(
                f"step(to={target}) goes back from step {self.count}; to resume from an earlier "
                "step, pass start_step= or call load_state_dict() on a new Logger"
            )
        for unit, amount in counts.items():
            if amount is not None and not (type(amount) is int and 0 <= amount < LARGEST_INT):
                counts[unit] = _checked_amount(unit, amount)
        if self.device is not None and streams.is_capturing(self.device):
            raise RuntimeError("step() during CUDA graph capture; call it after each replay")
        previous = self.count
        if self._start is None:
            previous = target - 1
            self._start = Start(max(previous, 0), is_inferred=to is not None)
        if target > previous and self._close_is_held:
            self._close_training()
        due = next_due(self._every, previous)
        closes = due is not None and due <= target
        window, now = self._training, self.now()
        # Values come after the work that made them, so unless a timer or iterate() came first the
        # clock missed part of the first step. It is then timed only if the window has no other.
        timed = self.has_stepped or self._saw_step_begin or (closes and window.began is not None)
        if timed:
            for unit, amount in counts.items():
                if type(amount) in (int, float):
                    window.counts[unit] = window.counts.get(unit, 0) + amount
                elif amount is not None:
                    window.values.add_count(f"_{unit}", amount)
            window.timed_steps += target - previous
            if self._paused.count:
                window.pauses.append(self._paused)
        else:
            window.began = now
        if self._paused.count:
            self._paused = Stopwatch()
        window.ended = now
        window.steps += target - previous
        if target > self.count:
            self._numbers = {}
        if not self.has_stepped:
            self.has_stepped, self._first_step = True, (time.monotonic(), target)
        self.count = target
        if closes and hold:
            self._close_is_held = True
        elif closes:
            self._close_training()
        self.collect()

    def enter_phase(self, name: str) -> Accumulator:
        if self.phase:
            raise RuntimeError(f"phase {name!r} inside phase {self.phase!r}; leave that one first")
        self.window, self.phase = Window(name), name
        self.window.began = self.now()
        self.collect()
        return self.window.values

    def exit_phase(self, *, complete: bool = True) -> None:
        window, phase = self.window, self.phase
        if not phase:
            return
        assert window.began is not None
        window.ended = mark(window.began.device) if complete else None
        if window.ended and self._training.began is not None:
            self._paused.add(Span(window.began, window.ended))
        self.window, self.phase = self._training, ""
        self._send(window, self.count, phase)
        self.collect()

    def finish(self, may_wait: Callable[[], bool], *, complete: bool) -> int:
        """Close what is open, and return how many windows the device did not finish in time."""
        self.collect()  # first, since what follows may block on a device that is stuck
        self.exit_phase(complete=complete)
        window = self._training
        if window.steps:
            self._close_training()
        else:
            window.timers.pop(DATA_WAIT, None)  # the wait for a batch that was never trained on
            if window.values.ops or window.timers:
                if self._numbers.get(""):
                    ops, timers = self._previous_keys
                    window.for_next_step = {*ops, *(f"time/{name}" for name in timers)}
                self._send(window, self.count, "")
        self.collect()
        while self._in_flight and may_wait():
            time.sleep(0.001)
            self.collect()
        return len(self._in_flight)

    def collect(self) -> None:
        """Pass on the windows that the device has finished."""
        if self._in_flight and not streams.is_capturing(self.device):
            while self._in_flight and self._in_flight[0].collect():
                self.deliver(self._in_flight.popleft())
        self.needs_attention = bool(self._in_flight) or self._training.began is None
        self._report()

    def _close_training(self) -> None:
        window = self._training
        self._close_is_held = False
        self.window = self._training = Window()
        self._training.began, self._training.values.trays = window.ended, window.values.trays
        self._previous_keys = window.values.ops, window.timers
        window.is_on_host = self.device is None or self.device.type not in ("cuda", "xpu")
        if not window.is_on_host:
            self.device = streams.active_accelerator()
            with contextlib.suppress(RuntimeError):  # a pluggable allocator keeps no statistics
                window.peak_bytes = peak_memory(self.device)
        self._send(window, self.count, "")

    def _send(self, window: Window, step: int, phase: str) -> None:
        number = self._numbers.get(phase, 0)
        self._numbers[phase] = number + 1
        window.seal(Name(step, phase, number), self._start or Start())
        self._in_flight.append(window)

    def _report(self) -> None:
        # Only after windows have been delivered: the writer takes this as a promise.
        if self._in_flight:
            self._position = (*self._in_flight[0].name[:2], self._in_flight[-1].name.step)
        else:
            self._position = (self.count, self.phase, -1)


def _checked_amount(unit: str, given: Any) -> Snapshot:
    amount = checked_weight(given, f"step: {unit}")
    assert amount is not None
    if isinstance(amount, torch.Tensor) and amount.numel() != 1:
        raise ValueError(f"step: {unit} has shape {tuple(amount.shape)}; pass its sum()")
    return amount
