"""Running means that stay exact over steps and ranks."""

from collections.abc import Mapping
from typing import Any

from distlog.job.checks import check_state_format
from distlog.job.eager import eager
from distlog.primitives.collectives.reduce import reduce_tables, values_of
from distlog.primitives.collectives.rollcall import Group
from distlog.primitives.stats.accumulator import Accumulator
from distlog.primitives.stats.samples import By, Names, Value
from distlog.primitives.stats.tables import StateTable, conflicts, from_plain, merge, to_plain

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

    _replica: tuple[int, ...] | None = None  # equal on the ranks that report the same samples

    def __init__(self) -> None:
        self._start([])

    def _start(self, tables: list[StateTable]) -> None:
        self._accumulator = Accumulator(tables, takes_meta=True, has_limits=False)
        self._earlier: tuple[Accumulator, ...] = ()  # what a phase recorded before

    @classmethod
    def _over(
        cls, current: Accumulator, *earlier: Accumulator, replica: tuple[int, ...] | None = None
    ) -> "StreamingMeans":
        """Updates go to `current`. Results cover `earlier`, and then `current`."""
        means = cls()
        means._accumulator = current
        means._earlier = earlier
        means._replica = replica
        return means

    def _tables(self) -> list[StateTable]:
        return merge([t for one in (*self._earlier, self._accumulator) for t in one.tables()])

    @eager
    def update(
        self,
        values: Mapping[str, Value],
        *,
        weight: Value | None = None,
        op: str = "mean",
        by: By | None = None,
        names: Names | None = None,
    ) -> None:
        """Add samples. Local; never waits for the device.

        Each value, and each option, is as in `Logger.scalar`.
        """
        self._accumulator.add_many(values, weight, op, by, names)

    @eager
    def compute(self) -> dict[str, float]:
        """This rank's results, without keys that have no samples. Local; waits for the device."""
        return values_of(self._tables())

    @eager
    def reduce(self, *, group: Group = None, timeout: float | None = None) -> dict[str, float]:
        """All ranks' results, leaving the state alone. Collective; waits for the device."""
        return reduce_tables("StreamingMeans.reduce", self._tables, self._replica, group, timeout)

    def reset(self) -> None:
        """Forget every sample. Local; never waits for the device."""
        self._start([])

    def __add__(self, other: "StreamingMeans") -> "StreamingMeans":
        """The samples of both, with `other`'s as the later. Local; waits for the device."""
        if not isinstance(other, StreamingMeans):
            return NotImplemented
        both = merge([*self._tables(), *other._tables()])
        for key, ops in conflicts(both).items():
            raise ValueError(f"key {key!r} has the ops {ops[0][1]!r} and {ops[1][1]!r}; use one")
        return self._over(
            Accumulator(both, takes_meta=True, has_limits=False), replica=self._replica
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, as plain data. Local; waits for the device."""
        return {"format": STATE_FORMAT, "stats": to_plain(self._tables())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state. Local; never waits for the device."""
        check_state_format(state, STATE_FORMAT, "StreamingMeans", "stats")
        self._start(from_plain(state["stats"]))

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
