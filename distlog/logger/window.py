"""What one rank recorded between two rows."""

from typing import NamedTuple

from distlog.device.clock import Mark, Span, Stopwatch
from distlog.job.checks import MAX_KEYS
from distlog.stats.accumulator import Accumulator, Tally
from distlog.stats.stat import Stat

# Besides the caller's ops, a window carries these. automatic.py says what becomes of each.
TIME, RATE, SHARE, PEAK, PAUSED = "time", "rate", "share", "peak", "paused"
DATA_WAIT, STEP_TIME = "data", "time/step"

Entries = list[tuple[str, Stat]]


class Name(NamedTuple):
    """Windows of the same name, one from each rank, make one row. Training has the phase ''."""

    step: int
    phase: str
    number: int


class Start(NamedTuple):
    """The step that a rank counts from, and whether only its first `step(to=)` said so."""

    step: int = 0
    is_inferred: bool = False


class Window:
    """Belongs to the recording thread until `collect` is true, and to the courier after that."""

    def __init__(self, phase: str = "") -> None:
        self.prefix = f"{phase}/" if phase else ""
        self.values = Accumulator(prefix=self.prefix)
        self.timers: dict[str, Stopwatch] = {}
        self.steps = 0
        self.counts: dict[str, float] = {}  # those on a device are in `values`, as "_unit"
        # The span that `timed_steps` took, and the phases inside it.
        self.timed_steps = 0
        self.began: Mark | None = None
        self.ended: Mark | None = None
        self.pauses: list[Stopwatch] = []
        self.is_on_host = True
        self.peak_bytes: int | None = None
        # Recorded after the last step(), these would overwrite that step's row.
        self.for_next_step: set[str] = set()

    def new_timer(self, name: str) -> Stopwatch:
        if len(self.timers) >= MAX_KEYS:
            raise ValueError(f"timer {name!r} is past the limit of {MAX_KEYS:,} in a window")
        return self.timers.setdefault(name, Stopwatch())

    def seal(self, name: Name, start: Start) -> None:
        self.name, self.start = name, start
        self._tally: Tally = self.values.tally()
        self._whole = Stopwatch()
        if self.began and self.ended:
            self._whole.add(Span(self.began, self.ended))
        # Events must be dropped on this thread, and the phase's accumulator stays the caller's.
        self.began = self.ended = None
        del self.values

    def collect(self) -> bool:
        """Take in what the device has finished, and say whether that was everything."""
        watches = (self._whole, *self.timers.values(), *self.pauses)
        return self._tally.collect() and all(watch.collect() for watch in watches)

    def by_row(self, peak_flops: float | None, host_peak: int) -> list[tuple[Name, Entries]]:
        entries = self._entries(peak_flops, host_peak)
        moved = [entry for entry in entries if entry[0] in self.for_next_step]
        if not moved:
            return [(self.name, entries)]
        staying = [entry for entry in entries if entry[0] not in self.for_next_step]
        return [(self.name, staying), (Name(self.name.step + 1, "", 0), moved)]

    def _entries(self, peak_flops: float | None, host_peak: int) -> Entries:
        stats = self._tally.stats()
        counts = dict(self.counts)
        for unit in ("samples", "tokens", "flops"):
            if on_device := stats.pop(f"_{unit}", None):
                counts[unit] = counts.get(unit, 0) + on_device.total
        entries = list(stats.items())
        # In the order of the step, which is how a straggler is told from those that wait for it.
        for name in sorted(self.timers, key=lambda name: name != DATA_WAIT):
            watch = self.timers[name]
            per = max(watch.count if self.prefix else self.steps, 1)
            entries.append((f"{self.prefix}time/{name}", Stat(TIME, watch.seconds, per)))
        paused = sum(pause.seconds for pause in self.pauses)
        seconds = self._whole.seconds - paused
        if self.prefix and self._whole.count:
            entries.append((f"{self.prefix}time/total", Stat(TIME, seconds, 1)))
        elif self.timed_steps and seconds > 0:
            entries.append((STEP_TIME, Stat(TIME, seconds, self.timed_steps)))
            if paused:
                entries.append((PAUSED, Stat(PAUSED, paused, 1)))
            for unit in ("samples", "tokens"):
                if unit in counts:
                    entries.append((f"rate/{unit}", Stat(RATE, counts[unit], seconds)))
            if peak_flops and "flops" in counts:
                entries.append(("rate/mfu", Stat(SHARE, counts["flops"] / peak_flops, seconds)))
        peak = host_peak if self.is_on_host else self.peak_bytes
        if self.steps and peak is not None:
            entries.append(("memory/peak_mib", Stat(PEAK, peak / 2**20, 1)))
        return entries
