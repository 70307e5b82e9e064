"""What a kind of statistic is."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from distlog.job.device.readback import Array
from distlog.primitives.stats.kinds.groups import Groups


class Bins(NamedTuple):
    counts: tuple[int, ...]
    edges: tuple[float, ...]
    non_finite: int


class Finished(NamedTuple):
    values: dict[str, float]
    histograms: dict[str, Bins]


class Kind(Protocol):
    """A state is an array with one line for each key, whose fields are the kind's own.

    Field 1 is the weight, and a key of weight 0 has no samples. The array is float64, or of Python
    objects where float64 would lose something, such as an integer. `options` is whatever the call
    gave besides samples.
    """

    fields: int
    most_raw: int  # up to this many samples, copying them is cheaper than `shrink`
    keeps_objects: bool  # False if the result is a float anyway, so float64 may cross the store
    is_ordered: bool  # whether the order of samples matters

    def fold(self, samples: Array, weights: Array | None, options: Any) -> Array:
        """A state from host samples of shape (n, keys), and weights of shape (n,)."""

    def shrink(
        self, samples: torch.Tensor, weights: torch.Tensor | None, groups: Groups
    ) -> Sequence[torch.Tensor | float]:
        """Make samples small on their own device, reading nothing back.

        They are flat, unless they are one masked group and their order does not matter.
        """

    def restore(self, shrunk: Sequence[Array], options: Any) -> Array:
        """States (calls, keys, fields), from `shrink`'s results with a line for each call."""

    def merge(self, states: Array, ranks: Array | None) -> Array:
        """One state from (parts, keys, fields). `ranks` says where each part's keys came from."""

    def finish(self, keys: Sequence[str], state: Array) -> Finished: ...

    def non_finite(self, keys: Sequence[str], state: Array) -> dict[str, str]:
        """For each key that met a NaN or an infinity, a phrase such as "is nan"."""
