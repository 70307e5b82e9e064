"""Running means that stay exact over steps and ranks."""

from collections.abc import Mapping
from typing import Any

from distlog.collectives.reduce import reduce_stats
from distlog.collectives.rollcall import Group
from distlog.job.checks import check_state_format
from distlog.job.eager import eager
from distlog.stats.accumulator import Accumulator
from distlog.stats.samples import Value
from distlog.stats.stat import OPS, Stat, merge_into, values_of

STATE_FORMAT = 1


class StreamingMeans:
    """Weighted means (or sums, minima, maxima, latest values) by key.

    >>> import torch
    >>> means = StreamingMeans()
    >>> means.update({"loss": torch.tensor(1.0)}, weight=9)
    >>> means.update({"loss": 11.0})
    >>> means.compute()
    {'loss': 2.0}
    """

    def __init__(self) -> None:
        self._accumulator = Accumulator()

    @classmethod
    def _over(cls, accumulator: Accumulator) -> "StreamingMeans":
        means = cls()
        means._accumulator = accumulator
        return means

    @eager
    def update(
        self, values: Mapping[str, Value], *, weight: Value | None = None, op: str = "mean"
    ) -> None:
        """Add samples. Local; never waits for the device.

        A value with many elements counts as that many samples. `weight` is a number or 0-d tensor
        for one-element values, or a mask of the value's shape.
        """
        self._accumulator.add_many(values, weight, op)

    @eager
    def compute(self) -> dict[str, float]:
        """This rank's results, without keys that have no samples. Local; waits for the device."""
        return values_of(self._accumulator.stats())

    @eager
    def reduce(self, *, group: Group = None, timeout: float | None = None) -> dict[str, float]:
        """All ranks' results, leaving the state alone. Collective; waits for the device."""
        return reduce_stats("StreamingMeans.reduce", self._accumulator.stats, group, timeout)

    def reset(self) -> None:
        """Forget every sample. Local; never waits for the device."""
        self._accumulator = Accumulator()

    def __add__(self, other: "StreamingMeans") -> "StreamingMeans":
        """The samples of both, with `other`'s as the later. Local; waits for the device."""
        if not isinstance(other, StreamingMeans):
            return NotImplemented
        stats = self._accumulator.stats()
        merge_into(stats, other._accumulator.stats().items())
        return self._over(Accumulator(stats))

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, as plain data. Local; waits for the device."""
        stats = self._accumulator.stats()
        return {"format": STATE_FORMAT, "stats": {key: list(stat) for key, stat in stats.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state. Local; never waits for the device."""
        check_state_format(state, STATE_FORMAT, "StreamingMeans", "stats")
        stats = {key: Stat(*fields) for key, fields in state["stats"].items()}
        for key, stat in stats.items():
            if stat.op not in OPS or not stat.weight > 0:
                raise ValueError(f"StreamingMeans.load_state_dict: {key!r} is damaged: {stat}")
        self._accumulator = Accumulator(stats)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        shown = ", ".join(
            f"{key}={value}" if isinstance(value, int) else f"{key}={value:.6g}"
            for key, value in self.compute().items()
        )
        return f"StreamingMeans({shown})"
