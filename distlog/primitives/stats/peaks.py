"""Following watched keys step by step, where a window's mean would hide a spike."""

import math
from collections.abc import Sequence

import msgspec

from distlog.job.device.readback import readable
from distlog.primitives.stats.batch import Entry, Form, Lane, fold
from distlog.primitives.stats.tables import merge

_ONE_FOR_EACH_KEY = Form.NUMBERS, Form.ROW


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
        for key, total, weight in _watched_states(entries):
            if weight:
                so_far = self._open.get(key, (0, 0))
                self._open[key] = so_far[0] + total, so_far[1] + weight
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


def _watched_states(entries: Sequence[Entry]) -> list[tuple[str, float, float]]:
    """Watched keys, each with a total and a weight. A key may come several times."""
    found = []
    to_fold: dict[Lane, list[Entry]] = {}
    for entry in entries:
        lane, values, weight = entry
        if lane.watched and lane.form in _ONE_FOR_EACH_KEY:
            numbers = readable(values).tolist() if lane.is_on_device else values
            weight = 1 if weight is None else weight
            for place in lane.watched:
                found.append((lane.keys[place], numbers[place] * weight, weight))
        elif lane.watched:
            to_fold.setdefault(lane, []).append(entry)
    for lane, own in to_fold.items():
        [table] = merge(fold(own))
        for place in lane.watched:
            total, weight = table.states[0, place].tolist()
            found.append((lane.keys[place], total, weight))
    return found


def is_higher(value: float, other: float) -> bool:
    """NaN is the highest of all, so that it is never hidden."""
    return value > other or (value != value and other == other)
