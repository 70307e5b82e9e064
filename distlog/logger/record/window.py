"""What one rank recorded between two rows."""

from collections.abc import Callable
from operator import attrgetter

from distlog.job.checks import MAX_KEYS
from distlog.job.device.clock import Mark, Span, Stopwatch
from distlog.logger.send.partial import Heading
from distlog.primitives.stats.accumulator import Accumulator, Tally

_unread = attrgetter("unread")


class Window:
    """The recording threads' until it has a `heading`. Then the dispatcher reads it.

    Its stopwatches hold device events, so they stay the recording threads' until `is_timed`.
    """

    def __init__(self, phase: str = "", is_watched: Callable[[str], object] | None = None) -> None:
        self.phase = phase
        self.prefix = f"{phase}/" if phase else ""
        self.values = Accumulator(prefix=self.prefix, is_watched=is_watched)
        self.timers: dict[str, Stopwatch] = {}
        self.steps = 0
        # What step() was given, by unit. Those on a device are in `values`, under these keys too.
        self.amounts: dict[str, float] = {}
        # The span that `timed_steps` took, and the phases inside it.
        self.timed_steps = 0
        self.began: Mark | None = None
        self.ended: Mark | None = None
        self.whole: Stopwatch  # from `seal`
        self.pauses: list[Stopwatch] = []
        self.memory: dict[str, float] | None = None  # None where it is the host's
        # Recorded after the last step(), these would overwrite that step's row.
        self.for_next_step: set[str] = set()
        self.heading: Heading | None = None
        self.tally: Tally | None = None
        self.is_timed = False

    def timer(self, name: str) -> Stopwatch:
        if name not in self.timers and len(self.timers) >= MAX_KEYS:
            raise ValueError(f"timer {name!r} is past the limit of {MAX_KEYS:,} in a window")
        return self.timers.get(name) or self.timers.setdefault(name, Stopwatch())

    def seal(self, heading: Heading, *, fence: bool) -> None:
        """May be done again, if an interrupt came before the window was handed on."""
        self.tally, self.whole = self.values.tally(fence=fence), Stopwatch()
        if self.began and self.ended:
            self.whole.add(Span(self.began, self.ended))
        self.is_timed = not any(map(_unread, (self.whole, *self.timers.values(), *self.pauses)))
        self.heading = heading

    def collect_times(self) -> bool:
        """Read the device's events, and say whether it had reached all of them."""
        if all(watch.collect() for watch in (self.whole, *self.timers.values(), *self.pauses)):
            self.began = self.ended = None  # an event must be dropped on this thread
            self.is_timed = True
        return self.is_timed


class Phase(Window):
    def __init__(self, name: str, step: int, entered_at: int | None, thread: int) -> None:
        """`entered_at` is the rank's own count, if the caller chose the step."""
        super().__init__(name)
        self.step, self.entered_at, self.thread = step, entered_at, thread
        self.wall_times = [0.0, 0.0]
