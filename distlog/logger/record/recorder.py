"""The recording threads' side of a Logger: the count, the open windows and the step clock.

A KeyboardInterrupt can land anywhere in here. So each change that matters is made by one last
assignment or append, and what comes before it can be done again.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from distlog.job.checks import whole_number
from distlog.job.device import streams
from distlog.job.device.clock import Mark, Span, Stopwatch, mark
from distlog.job.device.memory import allocator_figures
from distlog.logger.record.window import Phase, Window
from distlog.logger.send.partial import AMOUNT_KEYS, DATA_WAIT, UNITS, Heading, Start, WindowId
from distlog.primitives.every import Every, next_due
from distlog.primitives.stats.samples import LARGEST_INT, Checked, checked_weight
from distlog.run.records import Progress

UNTIMED = "_untimed"  # precedes the key of an amount whose step the clock partly missed
_EVERY_THREAD = 0
_MOST_PLAIN = 16  # steps in a row that do not look for a newly used accelerator


class Recorder:
    """Changed only under the runtime's lock. The dispatcher takes closed windows without it."""

    def __init__(
        self,
        every: Every,
        is_watched: Callable[[str], object] | None,
        on_close: Callable[[int], None] = lambda waiting: None,
        *,
        keeps_windows: bool = True,
    ) -> None:
        """`on_close` is told how many windows wait for the dispatcher."""
        self.count = self.calls = 0
        self.flushed_at = -1
        self.start: Start | None = None
        self.device: torch.device | None = None  # None until the process uses an accelerator
        self.has_stepped = False
        # The last is the open one.
        self.training = deque([Window("", is_watched)], None if keeps_windows else 1)
        self.phases: dict[Phase, None] = {}  # until the dispatcher has taken them
        self.untimed: deque[Window] = deque()  # closed, but the device has yet to reach their end
        # Timers' names and seconds for the open training window. Appending needs no lock.
        self.laps: list[tuple[str, float]] = []
        self.raised_in: dict[
            str, int
        ] = {}  # timers, each with the count when its block last raised
        self._every, self._is_watched, self._on_close = every, is_watched, on_close
        self._keeps_windows = keeps_windows
        self.entered: dict[int, Phase] = {}  # by the thread whose values they take
        self._stepping_thread = threading.get_ident()
        self._due: int | None = None  # the next step that closes a window
        self._plain_until: float = 0  # steps before this one cannot close a window
        self._first_step: tuple[float, int] | None = None
        self._close_is_held = self._saw_step_begin = False
        # The keys and the timers' names of each window that was closed at this count.
        self._keys_at_count: list[tuple[Iterable[str], Iterable[str]]] = []
        self._paused = Stopwatch()

    def window(self) -> Window:
        """Where this thread's values go."""
        if entered := self.entered:
            phase = entered.get(threading.get_ident()) or entered.get(_EVERY_THREAD)
            if phase and not phase.heading:
                return phase
        return self.training[-1]

    def progress(self, total_steps: int | None) -> Progress:
        left, phase = None, self.entered.get(_EVERY_THREAD)
        # Wall time per step, so validation counts. The first step, with its warm-up, does not.
        if total_steps and self._first_step and self.count > self._first_step[1]:
            since, first = self._first_step
            pace = (time.monotonic() - since) / (self.count - first)
            left = max(total_steps - self.count, 0) * pace
        return Progress(
            (self.start or Start()).step, self.count, phase.phase if phase else None, left
        )

    @property
    def due(self) -> bool:
        return next_due(self._every, self.count) == self.count + 1

    def resume_at(self, step: int) -> None:
        if self.has_stepped:
            raise RuntimeError("load_state_dict came after step(); load before the first step")
        self.count, self.start, self.flushed_at = step, Start(step, is_given=True), -1

    def start_clock(self, is_wanted: bool) -> bool:
        """Start it unless this call is inside a phase, and say whether it is running."""
        if is_wanted and (window := self.window()).began is None and not window.phase:
            window.began = self.now()
        return self.training[-1].began is not None

    def now(self, replaced: Mark | None = None) -> Mark:
        if self.device is None:
            self.device = streams.active_accelerator()
        return mark(self.device, replaced)

    def begin_timing(self, window: Window, host: bool) -> Mark | float:
        if not self.has_stepped:  # later, steps look for an accelerator, which is often enough
            self._saw_step_begin |= not window.phase and not window.values.ops
            self.device = self.device or (None if host else streams.active_accelerator())
        return time.perf_counter() if host or self.device is None else mark(self.device)

    def end_timing(self, window: Window, name: str, start: Mark | float, counted: bool) -> None:
        self._take_laps()
        # A capture runs nothing, so it has no time.
        if self.device is None or not streams.is_capturing(self.device):
            (window.timers.get(name) or window.timer(name)).add_since(start, counted)

    def step_within_window(self, samples: Any, tokens: Any, flops: Any) -> bool:
        """Count a step that only adds integers to the open window, or else give False.

        Most steps are such, and each line costs them dearly: training has emptied the caches.
        """
        count, window = self.count + 1, self.training[-1]
        if count >= self._plain_until or self.entered or self._paused.count:
            return False
        for amount in samples, tokens, flops:
            if amount is not None and not (type(amount) is int and 0 <= amount < LARGEST_INT):
                return False
        if self.device is None:
            window.ended = Mark(time.perf_counter())
        else:
            self._refuse_capture("step()")
            window.ended = mark(self.device, None if window.ended is window.began else window.ended)
        amounts, self._stepping_thread = window.amounts, threading.get_ident()
        if samples is not None:
            amounts["_samples"] = amounts.get("_samples", 0) + samples
        if tokens is not None:
            amounts["_tokens"] = amounts.get("_tokens", 0) + tokens
        if flops is not None:
            amounts["_flops"] = amounts.get("_flops", 0) + flops
        window.timed_steps += 1
        window.steps += 1
        window.values.end_step(count)
        self.count, self._keys_at_count = count, []
        return True

    def step(self, to: int | None, amounts: list[Any], *, hold: bool = False) -> None:
        """With `hold`, values keep counting toward the new step until a later one begins."""
        self._stepping_thread = threading.get_ident()
        if self.entered:
            self._check_no_phase()
        target = self.count + 1 if to is None else whole_number("step: to", to)
        if target < self.count:
            raise ValueError(
                f"step(to={target}) goes back from step {self.count}; to resume from an earlier "
                "step, pass start_step= or call load_state_dict() on a new Logger"
            )
        for place, amount in enumerate(amounts):
            if amount is not None and not (type(amount) is int and 0 <= amount < LARGEST_INT):
                amounts[place] = _checked_amount(UNITS[place], amount)
        if self.device is not None:
            self._refuse_capture("step()")
        previous = self.count
        if self.start is None:
            previous = target - 1
            self.start = Start(max(previous, 0), is_inferred=to is not None)
        if hold:
            self.training[-1].values.end_step(self.count)
            if target > previous and self._close_is_held:
                self._close_training(is_short=False)
        if not self.has_stepped or (self._due is not None and self._due <= previous):
            self._due = next_due(self._every, previous)
        closes = self._due is not None and self._due <= target
        self._count_steps(target - previous, amounts, closes)
        if not hold:
            self.training[-1].values.end_step(target)
        if not self.has_stepped:
            self.has_stepped, self._first_step = True, (time.monotonic(), target)
        if target > self.count:
            self.count, self._keys_at_count = target, []
        if closes and hold:
            self._close_is_held = True
        elif closes:
            self._close_training(is_short=False)
        if to is None:  # a resume may come before the model is on its accelerator
            self._plain_until = min(next_due(self._every, target) or math.inf, target + _MOST_PLAIN)

    def flush(self) -> None:
        self._refuse_capture("flush()")
        self._take_laps()
        window = self.training[-1]
        if window.steps:
            self._close_training(is_short=not self._close_is_held)
        else:
            # Its clock and timers belong to the next step, so only the values leave. With none,
            # it still tells the writer that this rank has flushed too.
            extra = Window("", self._is_watched)
            if not (window.amounts or self._clashes(window)):
                extra.values, window.values = window.values, extra.values
            extra.seal(self._heading(has_steps=False, is_short=True), fence=True)
            self._keys_at_count.append((extra.values.ops, ()))
            if self._keeps_windows:
                self.training.insert(len(self.training) - 1, extra)
        self.flushed_at = self.count

    def enter_phase(self, name: str, step: int | None) -> Phase:
        thread = threading.get_ident()
        if isinstance(inside := self.window(), Phase) and inside.thread == thread:
            raise RuntimeError(f"phase {name!r} inside phase {inside.phase!r}; leave that first")
        at, own_count = (self.count, None) if step is None else (step, self.count)
        phase = Phase(name, at, own_count, thread)
        phase.began, phase.wall_times[0] = self.now(), time.time()
        is_shared = thread == self._stepping_thread and not self.entered.get(_EVERY_THREAD)
        self.entered[_EVERY_THREAD if is_shared else thread] = phase
        if self._keeps_windows:
            self.phases[phase] = None
        return phase

    def exit_phase(self, phase: Phase, *, uses_device: bool = True) -> None:
        if not phase.heading:
            assert phase.began is not None
            phase.ended = mark(phase.began.device) if uses_device else None
            phase.wall_times[1] = time.time()
            is_pause = self.entered.get(_EVERY_THREAD) is phase and self.training[-1].began
            if phase.ended and is_pause:
                self._paused.add(Span(phase.began, phase.ended))
            name, start = WindowId(phase.step, phase.phase), self.start or Start()
            phase.seal(Heading(name, start, False, False, phase.entered_at), fence=uses_device)
            self._await_times(phase, uses_device)
        self.entered = {key: one for key, one in self.entered.items() if not one.heading}
        self._on_close(len(self.phases))

    def exit_phase_of(self, thread: int, *, unless: Window) -> None:
        for phase in self.entered.values():
            if phase.thread == thread and phase is not unless:
                self.exit_phase(phase)

    def finish(self, *, is_orderly: bool) -> list[Window]:
        """Close what is open, and return it. Unless orderly, it makes no device call."""
        self._take_laps()
        closed: list[Window] = list(self.entered.values())
        for phase in self.entered.values():
            self.exit_phase(phase, uses_device=is_orderly)
        window = self.training[-1]
        if window.steps and not is_orderly:  # such a timer holds a step that was never counted
            for name in [name for name, at in [*self.raised_in.items()] if at == self.count]:
                window.timers.pop(name, None)
        if not window.steps:
            window.timers.pop(DATA_WAIT, None)  # the wait for a batch that was never trained on
            window.for_next_step, window.ended = self._clashes(window), None
            if self._keys_at_count:  # a step(to=) that stayed at a finished row's count
                window.for_next_step.update(window.amounts)
        if window.steps or window.values.ops or window.timers or window.for_next_step:
            self._close_training(is_short=not self._close_is_held, uses_device=is_orderly)
        return [*closed, window]

    def collect(self) -> bool:
        """Take in the times that the device has reached, and say whether that was all."""
        if self.untimed and not streams.is_capturing(self.device):
            while self.untimed and self.untimed[0].collect_times():
                self.untimed.popleft()
        return not self.untimed

    def _take_laps(self) -> None:
        timers, taken = self.training[-1].timers, self.laps[:]
        del self.laps[: len(taken)]  # another thread may have added more
        for name, seconds in taken:
            watch = timers.get(name) or timers.setdefault(name, Stopwatch())
            watch.seconds += seconds
            watch.count += 1

    def _check_no_phase(self) -> None:
        phase = self.window()
        if isinstance(phase, Phase) and phase.thread == self._stepping_thread:
            raise RuntimeError(f"step() inside phase {phase.phase!r}; leave the phase first")
        if isinstance(phase, Phase):  # entered before it was known that another thread steps
            self.entered[phase.thread] = self.entered.pop(_EVERY_THREAD)

    def _refuse_capture(self, call: str) -> None:
        if streams.is_capturing(self.device):
            raise RuntimeError(f"{call} during CUDA graph capture; call it after each replay")

    def _count_steps(self, steps: int, amounts: list[Any], closes: bool) -> None:
        window = self.training[-1]
        now = self.now(None if window.ended is window.began else window.ended)
        # Values come after the work that made them, so unless a timer or iterate() came first the
        # clock missed part of the first step. It is then timed only if the window has no other.
        is_timed = self.has_stepped or self._saw_step_begin or (closes and window.began is not None)
        for key, amount in zip(AMOUNT_KEYS, amounts, strict=False):
            if amount is not None:
                key = key if is_timed else UNTIMED + key
                if type(amount) is not int and isinstance(amount, torch.Tensor):
                    window.values.add_amount(key, amount)
                    amount = 0
                window.amounts[key] = window.amounts.get(key, 0) + amount
        if self._paused.count:
            window.pauses += [self._paused] * is_timed
            self._paused = Stopwatch()
        if is_timed:
            window.timed_steps += steps
        if not is_timed or window.began is None:
            window.began = now
        window.ended = now
        window.steps += steps

    def _clashes(self, window: Window) -> set[str]:
        closed = {key for names in self._keys_at_count for key in _keys(*names)}
        return closed.intersection(_keys(window.values.ops, window.timers))

    def _heading(self, *, has_steps: bool, is_short: bool) -> Heading:
        return Heading(WindowId(self.count), self.start or Start(), is_short, has_steps)

    def _close_training(self, *, is_short: bool, uses_device: bool = True) -> None:
        self._take_laps()
        window, following = self.training[-1], Window("", self._is_watched)
        following.began = window.ended or window.began
        if self.device is not None and self.device.type in ("cuda", "xpu"):
            self.device = (uses_device and streams.active_accelerator()) or self.device
            window.memory = allocator_figures(self.device)
        has_steps = window.ended is not None
        window.seal(self._heading(has_steps=has_steps, is_short=is_short), fence=uses_device)
        self._keys_at_count.append((window.values.ops, [*window.timers]))
        self._close_is_held = False
        self._await_times(window, uses_device)
        self._on_close(len(self.training))
        self.training.append(following)

    def _await_times(self, window: Window, uses_device: bool) -> None:
        if not window.is_timed:
            self.untimed.append(window)
            if uses_device:
                self.collect()


def _keys(of_values: Iterable[str], timers: Iterable[str]) -> list[str]:
    return [*of_values, *(f"time/{name}" for name in timers)]


def _checked_amount(unit: str, given: Any) -> Checked:
    amount = checked_weight(given, f"step: {unit}")
    assert amount is not None
    if not isinstance(amount, torch.Tensor):
        return amount
    if amount.numel() != 1:
        raise ValueError(f"step: {unit} has shape {tuple(amount.shape)}; pass its sum()")
    if amount.is_meta:
        raise ValueError(f"step: {unit} is on the meta device, so it has no value")
    return amount
