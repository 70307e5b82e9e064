"""Taking closed windows from the recorder once they are ready. Nothing here calls a device."""

import time
from collections.abc import Iterator

from distlog.job.device.memory import peak_resident_set
from distlog.job.notice import internal_error
from distlog.logger.health.probes.system import SystemSampler
from distlog.logger.record.intake import Intake
from distlog.logger.record.recorder import Recorder
from distlog.logger.record.window import Window
from distlog.logger.send.partial import Heading, Partial, Position, Rule, WindowId
from distlog.logger.send.partials import Contents, Measures, partial_of

# Only a recording thread may read the device's times. A phase or a flushed window waits this long
# for its next call, and then goes ahead of its times: the job may be saving a checkpoint.
_WAIT_FOR_TIMES = 0.15
_WAIT_FOR_SYSTEM = 1.0  # for the first sample, so that a short job has one too
_MOST_COMING = 16
_UNTIMED = (Rule.STEPS, "untimed")


class Pickup:
    def __init__(self, recorder: Recorder, intake: Intake, system: SystemSampler | None) -> None:
        self.peak_flops: float | None = None
        self.unfinished = 0  # windows that went without some of their device's values
        self._recorder, self._intake, self._system = recorder, intake, system
        self._arrived: dict[Window, float] = {}
        self._without_times: list[Contents] = []
        self._began = time.monotonic()
        self._is_urgent = False

    @property
    def is_waiting(self) -> bool:
        """Whether a closed window is still to be sent."""
        return len(self._recorder.training) > 1 or any(p.heading for p in [*self._recorder.phases])

    @property
    def is_urgent(self) -> bool:
        return self._is_urgent and self.is_waiting

    def position(self, count: int, flushed_at: int) -> Position:
        """Given what the recorder said before `take`: the writer takes this as a promise."""
        recorder = self._recorder
        floor = count + (flushed_at == count)
        coming = [WindowId(phase.step, phase.phase) for phase in [*recorder.phases]]
        if len(recorder.training) > 1 and (oldest := recorder.training[0].heading):
            floor, coming = min(floor, oldest.id.step), [oldest.id, *coming]
        return Position(count, floor, tuple(dict.fromkeys(coming))[:_MOST_COMING], recorder.calls)

    def take(self, *, force: bool = False) -> Iterator[tuple[Heading, Partial]]:
        """With `force`, windows go with what the device has delivered so far."""
        recorder, now = self._recorder, time.monotonic()
        self._is_urgent = False
        yield from self._late_times()
        if len(recorder.training) > 1:
            system = self._system.take() if self._system else {}
            awaits_system = self._system and not system and now - self._began < _WAIT_FOR_SYSTEM
            on_host = {"memory/peak_mib": peak_resident_set() / 2**20}
            for _ in range(0 if awaits_system and not force else len(recorder.training) - 1):
                window = recorder.training[0]
                is_urgent = bool(window.heading and window.heading.id.step <= recorder.flushed_at)
                if not (force or self._is_ready(window, is_urgent, now)):
                    break
                yield from self._partials(
                    window, on_host if window.memory is None else window.memory, system
                )
                recorder.training.popleft()
        held_up = set()
        for phase in [*recorder.phases]:
            if not phase.heading or phase.heading.id in held_up:
                continue
            if force or self._is_ready(phase, True, now):
                yield from self._partials(phase, {}, {})
                del recorder.phases[phase]
            else:
                held_up.add(phase.heading.id)  # entries stay in order, for op="last"

    def _is_ready(self, window: Window, is_urgent: bool, now: float) -> bool:
        self._is_urgent |= is_urgent
        if not (window.tally and window.tally.has_arrived()):
            return False
        if window.is_timed or not is_urgent:
            return window.is_timed
        return now - self._arrived.setdefault(window, now) >= _WAIT_FOR_TIMES

    def _partials(
        self, window: Window, memory: dict[str, float], system: dict[str, float]
    ) -> list[tuple[Heading, Partial]]:
        self._arrived.pop(window, None)
        if window.heading and window.tally and not window.tally.has_arrived():
            self.unfinished += 1
            message = (
                f"the device of rank {self._intake.rank} had not finished its work, so rows from "
                f"step {window.heading.id.step} on lack the tensors that it still held"
            )
            self._intake.alert("device", message, step=window.heading.id.step, once="unfinished")
        try:
            contents, measures = Contents(window), Measures()
            if window.is_timed:
                measures = contents.times(self.peak_flops)
            else:
                self._without_times.append(contents)
                measures[_UNTIMED] = 1, 0
            measures |= contents.measures(memory, system)
            return list(contents.partials(self._intake.rank, contents.shared(), measures))
        except Exception as error:  # it must not hold up the windows behind it
            self._intake.alert("internal", internal_error(error), once=repr(type(error)))
            return []

    def _late_times(self) -> Iterator[tuple[Heading, Partial]]:
        for contents in [one for one in self._without_times if one.window.is_timed]:
            self._without_times.remove(contents)
            measures = contents.times(self.peak_flops) | {_UNTIMED: (-1, 0)}
            yield contents.heading, partial_of(self._intake.rank, [], measures)
