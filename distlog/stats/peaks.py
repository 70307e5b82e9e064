"""Following watched keys step by step, where a window's mean would hide a spike."""

import math
from collections.abc import Iterable, Sequence

import msgspec

from distlog.device.readback import readable
from distlog.stats.batch import Entry, Form, fold


class Peak(msgspec.Struct, gc=False):
    """Of one key's means over single steps: the highest, and the first that was not finite."""

    highest: float
    step: int
    broken_at: int | None
    total: float  # over all those steps
    weight: float


class Peaks:
    def __init__(self, earlier: "Peaks | None" = None) -> None:
        self.by_key: dict[str, Peak] = dict(earlier.by_key) if earlier else {}
        self._open: dict[str, tuple[float, float]] = dict(earlier._open) if earlier else {}

    def add(self, entries: Sequence[Entry], step: int | None) -> None:
        """Add to the step that has not ended yet, and end it if it has a number."""
        for entry in entries:
            lane = entry[0]
            for place, (total, weight) in _watched_states(entry) if lane.watched else ():
                if weight:
                    so_far = self._open.get(lane.keys[place], (0, 0))
                    self._open[lane.keys[place]] = so_far[0] + total, so_far[1] + weight
        if self._open and step is not None:
            self._end_step(step)

    def _end_step(self, step: int) -> None:
        for key, (total, weight) in self._open.items():
            mean = total / weight
            old = self.by_key.get(key) or Peak(mean, step, None, 0, 0)
            highest, at, broken_at = old.highest, old.step, old.broken_at
            if broken_at is None and not math.isfinite(mean):
                broken_at = step
            if is_higher(mean, highest):
                highest, at = mean, step
            self.by_key[key] = Peak(highest, at, broken_at, old.total + total, old.weight + weight)
        self._open.clear()


def _watched_states(entry: Entry) -> Iterable[tuple[int, Sequence[float]]]:
    """The place of each watched key, with its total and its weight."""
    lane, values, weight = entry
    weight = 1 if weight is None else weight
    if lane.form is Form.ROW:
        values = readable(values).tolist()
    elif lane.form is not Form.NUMBERS:
        return zip(lane.watched, fold([entry])[0].states[0, lane.watched].tolist(), strict=True)
    return [(place, (values[place] * weight, weight)) for place in lane.watched]


def is_higher(value: float, other: float) -> bool:
    """NaN is the highest of all, so that it is never hidden."""
    return value > other or (value != value and other == other)
