"""The recording threads' side of a Logger: the count, and where each value goes.

It knows nothing of windows. It seals what each step recorded and puts it on a queue, and the
dispatcher makes windows of those steps. So a window can be closed while these threads are stuck.

A KeyboardInterrupt can land between any two lines here, and must cost at most that call.
"""

import dataclasses
import math
import queue
import threading
import time
from typing import Any

import torch

from distlog.job.checks import whole_number
from distlog.job.device import streams
from distlog.job.device.memory import allocator_figures
from distlog.logger.record.clock import DATA_WAIT, PAUSED, TOTAL, Clock, Laps, Moment
from distlog.logger.record.events import Amounts, EventQueue, Flush, Point, Step, Tail
from distlog.logger.send.partial import AMOUNT_KEYS, Heading, Kind, Origin, Start, Totals
from distlog.primitives.every import Every, next_due
from distlog.primitives.stats.accumulator import Accumulator
from distlog.primitives.stats.samples import LARGEST_INT, checked_amount
from distlog.run.records import Progress

NO_AMOUNTS: Amounts = (None, None, None)
_EVERY_THREAD = 0
_ROW_COST = 20  # of finishing and writing a row, in the units of `Batch.size`
_LOOK_EVERY = 16  # steps between looks for a newly used accelerator
_MOST_PHASE_POINTS = 64


@dataclasses.dataclass
class PointValues:
    """One rank's values for one phase and step."""

    open: Accumulator
    sent: Accumulator  # those of earlier entries, for the phase's StreamingMeans


@dataclasses.dataclass(eq=False)
class Phase:
    """One entry of a phase."""

    heading: Heading
    thread: int
    values: PointValues
    began: Moment | None  # None once its time has been taken
    began_on_the_wall: float
    laps: Laps = dataclasses.field(default_factory=Laps)
    has_ended: bool = False


class Recorder:
    """Changed only under `lock`."""

    def __init__(self, every: Every, events: EventQueue) -> None:
        self.lock = threading.RLock()
        self.events = events
        self.clock = Clock()
        self.training = Accumulator()
        self.entered: dict[int, Phase] = {}  # by the thread whose values they take
        self.count = 0
        self.calls = 0  # only so that the writer can tell a stall
        self.start: Start | None = None
        self.steps = 0  # that this attempt has sealed
        self.needs_attention = True  # false while a call has nothing to do but record
        self.attends_to_windows = True  # whether it does after each window, even on the host
        self._every = every
        self._due: float = -1  # the next step that closes a window, once that is known
        self._sealed = 0  # the count, unless Fabric has named a step that step() is yet to end
        self._first = (0, 0.0)  # the count after the first step, and when that was
        self.stepping_thread = threading.get_ident()
        self.counts_itself = False  # whether step() has been called
        self._is_named = False  # whether Fabric has moved the count since the last step()
        self._points = Accumulator()
        self._point_step = -1
        self._phase_points: dict[tuple[str, int], PointValues] = {}

    @property
    def due(self) -> bool:
        return next_due(self._every, self.count) == self.count + 1

    @property
    def saved_totals(self) -> Totals | None:
        """Those of the loaded checkpoint, until the first step outdates them."""
        return self.start.totals if self.start and not self.steps else None

    def progress(self, total_steps: int | None) -> Progress:
        left, phase = None, self.entered.get(_EVERY_THREAD)
        first, since = self._first
        # Wall time per step, so validation counts. The first step, with its warm-up, does not.
        if total_steps and self.steps and self.count > first:
            pace = (time.monotonic() - since) / (self.count - first)
            left = max(total_steps - self.count, 0) * pace
        start = self.start.step if self.start else 0
        return Progress(start, self.count, phase.heading.phase if phase else None, left)

    def resume_at(self, step: int, totals: Totals | None = None) -> None:
        if self.steps:
            raise RuntimeError("load_state_dict came after step(); load before the first step")
        self.start = Start(step, Origin.GIVEN, totals)
        self.count = self._sealed = step

    # Values

    def phase(self) -> Phase | None:
        """The phase that takes this thread's values."""
        entered = self.entered
        phase = entered.get(threading.get_ident()) or entered.get(_EVERY_THREAD)
        return None if phase is None or phase.has_ended else phase

    def values(self, step: int | None) -> Accumulator:
        """Where this thread's values go. With a step, call `send_point` after adding them."""
        phase = self.phase() if self.entered else None
        if step is None:
            return phase.values.open if phase else self.training
        step = whole_number("step", step)
        if phase:
            is_own = step == phase.heading.step
            return (phase.values if is_own else self._values_of(phase.heading.phase, step)).open
        if step != self._point_step:
            self._points.forget_keys()
            self._point_step = step
        return self._points

    def send_point(
        self, step: int, values: Accumulator, lap: int = 0, *, is_followed: bool = False
    ) -> None:
        """With `is_followed`, the count is about to move up to the step."""
        phase, step = self.phase() if self.entered else None, int(step)
        if values.is_empty or (phase and phase.heading.step == step):  # that leaves with the phase
            return
        name = phase.heading.phase if phase else ""
        count = max(self.count, step) if is_followed else self.count
        point = Point(Heading(step, Kind.POINT, count, name, lap, is_pinned=True), values.batch)
        self.events.put_values(point, values, _ROW_COST)
        if phase:
            self._values_of(name, step).sent.absorb(point.values)
        self.events.keep_pace()

    def _values_of(self, name: str, step: int) -> PointValues:
        kept = self._phase_points
        found = kept.pop((name, step), None)
        found = found or PointValues(Accumulator(prefix=f"{name}/"), Accumulator())
        kept[name, step] = found
        if len(kept) > _MOST_PHASE_POINTS:
            del kept[next(iter(kept))]
        return found

    # Steps

    def step(self, to: int | None, amounts: tuple[Any, Any, Any]) -> None:
        self.stepping_thread = threading.get_ident()
        if self.entered:
            self._check_no_phase()
        if to is None:
            target = self.count if self._is_named else self.count + 1
        elif (target := whole_number("step: to", to)) < self.count:
            raise ValueError(
                f"step(to={target}) goes back from step {self.count}; to resume from an earlier "
                "step, pass start_step= or call load_state_dict() on a new Logger"
            )
        if self.clock.device is not None:
            self._refuse_capture("step()")
        for amount in amounts:
            if amount is not None and not (type(amount) is int and 0 <= amount < LARGEST_INT):
                amounts = self._record_tensor_amounts(amounts)
                break
        if self.start is None:
            self.start = Start(max(target - 1, 0), Origin.NONE if to is None else Origin.FIRST_STEP)
            self._sealed = target - 1
        if self._is_named and self.steps == 1 and self._sealed == target:
            # Fabric's first step was sealed before it was known that step() ends it: end it anew.
            self._sealed, self._due = self.start.step, -1
        self.counts_itself, self._is_named = True, False
        self._seal(target, amounts)

    def infer_start(self, step: int, is_new_key: bool) -> None:
        """Guess where a Fabric loop resumes, from a step that it is about to give a value for.

        It may log a key that counts epochs first, so the guess moves until a key comes again.
        """
        is_unsettled = self.start is None or (
            self.start.origin is Origin.FABRIC and self.count == self._first[0] < step
        )
        if is_unsettled and (is_new_key or self.start is None):
            self.start = Start(max(step - 1, 0), Origin.FABRIC)
            self._sealed, self._due, self.steps = self.start.step, -1, 0
            self.events.put(self.start)

    def follow(self, step: int) -> None:
        """Move the count up to a step that Fabric has given a value for."""
        if step <= self.count:
            return
        self.stepping_thread = threading.get_ident()
        if self.counts_itself:  # its step() is still to come, with the amounts
            self._seal_named_step()
            self.count = step
        else:
            self._seal(step, NO_AMOUNTS)
        self._is_named = True

    def flush(self, reply: "queue.SimpleQueue[Totals] | None" = None) -> None:
        self._refuse_capture("state_dict()" if reply else "flush()")
        self._seal_named_step()
        self._put_tail()
        self.events.put(Flush(self.count, self._memory(), reply))
        self.training.forget_keys()
        self.needs_attention |= not self.clock.collect()

    def flush_without_device(self) -> None:
        """For another thread, while the one that records is stuck."""
        self.offer_tail()
        self.events.put(Flush(self._sealed, None))

    def offer_tail(self) -> bool:
        """For the dispatcher, so with no device call. False if values are left that need one."""
        if not self.lock.acquire(timeout=0.02):
            return False
        try:
            if not (self.training.is_empty or self.training.needs_fence):
                self._put_tail()
            return self.training.is_empty
        finally:
            self.lock.release()

    def finish(self, *, is_orderly: bool) -> None:
        """Hand over all that is open. Unless orderly, it reads no clock and no allocator.

        The allocator's lock may be held by a thread that is stuck, and a timer may hold a step
        that was never counted.
        """
        for phase in list(self.entered.values()):
            self.exit_phase(phase, is_timed=is_orderly)
        if self.count > self._sealed:
            step = Step(self._sealed, self.count, self.training.batch, Laps(), NO_AMOUNTS, None)
            self.events.put_values(step, self.training)
        laps = self.clock.take_laps() if is_orderly else Laps()
        laps.read.pop(DATA_WAIT, None)  # that batch was never trained on
        self._put_tail(laps)
        self.events.put(Flush(self.count, self._memory() if is_orderly else None))

    def _put_tail(self, laps: Laps | None = None) -> None:
        self.events.put_values(Tail(self.training.batch, laps), self.training)

    def _seal_named_step(self) -> None:
        if self.count > self._sealed:
            self._seal(self.count, NO_AMOUNTS)

    def _seal(self, count: int, amounts: Amounts) -> None:
        clock, previous = self.clock, self._sealed
        if not self.steps:
            assert self.start is not None
            self.events.put(self.start)
            self._first = count, time.monotonic()
            self.needs_attention = True  # for the gauges, which have yet to hear of the device
        if self._due <= previous:
            due = next_due(self._every, previous)
            self._due = math.inf if due is None else due
        is_due = self._due <= count
        if self.steps < _LOOK_EVERY or not self.steps % _LOOK_EVERY:
            clock.look_for_device()
        memory = self._memory() if clock.device and (is_due or not self.steps) else None
        laps = clock.end_step(is_first=count == self._first[0])
        step = Step(previous, count, self.training.batch, laps, amounts, memory)
        self.count = count
        self.events.put_values(step, self.training, _ROW_COST if is_due else 1)
        self._sealed = count
        self.steps += 1
        if is_due:
            self.training.forget_keys()
            self.needs_attention |= self.attends_to_windows or clock.device is not None
        self.events.keep_pace()

    def _record_tensor_amounts(self, amounts: Amounts) -> Amounts:
        """Check them all. Tensors then go with the values, and numbers are returned."""
        checked = [
            None if amount is None else checked_amount(amount, f"step: {unit}")
            for unit, amount in zip(AMOUNT_KEYS.values(), amounts, strict=True)
        ]
        for key, amount in zip(AMOUNT_KEYS, checked, strict=True):
            if isinstance(amount, torch.Tensor):
                self.training.add_amount(key, amount)
        samples, tokens, flops = (0 if isinstance(a, torch.Tensor) else a for a in checked)
        return samples, tokens, flops

    def _memory(self) -> dict[str, float] | None:
        device = self.clock.device
        return allocator_figures(device) if device and device.type in ("cuda", "xpu") else None

    def _refuse_capture(self, call: str) -> None:
        if streams.is_capturing(self.clock.device):
            raise RuntimeError(f"{call} during CUDA graph capture; call it after each replay")

    # Phases and timers

    def enter_phase(self, name: str, step: int | None) -> Phase:
        thread = threading.get_ident()
        if (inside := self.phase()) and inside.thread == thread:
            raise RuntimeError(
                f"phase {name!r} inside phase {inside.heading.phase!r}; leave that first"
            )
        at = self.count if step is None else step
        heading = Heading(at, Kind.POINT, self.count, name, is_pinned=step is not None)
        self.clock.look_for_device()
        phase = Phase(heading, thread, self._values_of(name, at), self.clock.now(), time.time())
        is_shared = thread == self.stepping_thread and not self.entered.get(_EVERY_THREAD)
        self.entered = {**self.entered, _EVERY_THREAD if is_shared else thread: phase}
        return phase

    def exit_phase(self, phase: Phase, *, is_timed: bool = True) -> None:
        """May be called again, if an interrupt cut it short."""
        began, phase.began = phase.began, None  # a device's event must be dropped on this thread
        if is_timed and began is not None:
            now = self.clock.now()
            phase.laps.add(TOTAL, began, now)
            if self.entered.get(_EVERY_THREAD) is phase:
                self.clock.laps.add(PAUSED, began, now)
        if not phase.has_ended:
            values, laps = phase.values, self.clock.hand_over(phase.laps)
            point = Point(
                phase.heading, values.open.batch, laps, (phase.began_on_the_wall, time.time())
            )
            phase.laps = Laps()
            self.events.put_values(point, values.open, _ROW_COST)
            values.sent.absorb(point.values)
            self.needs_attention |= bool(laps.unread)
            phase.has_ended = True
            self.events.keep_pace()
        self.entered = {key: one for key, one in self.entered.items() if not one.has_ended}

    def exit_phase_of(self, thread: int, *, unless: Phase | None) -> None:
        for phase in self.entered.values():
            if phase.thread == thread and phase is not unless:
                self.exit_phase(phase)

    def end_lap(self, name: str, start: Moment, calls: int = 1) -> None:
        phase = self.phase() if self.entered else None
        laps = phase.laps if phase else self.clock.laps
        if isinstance(start, float):
            laps.add(name, start, time.perf_counter(), calls)
        elif not streams.is_capturing(self.clock.device):  # a capture runs nothing
            laps.add(name, start, self.clock.now(), calls)

    def _check_no_phase(self) -> None:
        if (phase := self.phase()) is None:
            return
        if phase.thread == self.stepping_thread:
            name = phase.heading.phase
            raise RuntimeError(f"step() inside phase {name!r}; leave the phase first")
        # It was entered before it was known that another thread steps.
        others = {key: one for key, one in self.entered.items() if one is not phase}
        self.entered = {**others, phase.thread: phase}
