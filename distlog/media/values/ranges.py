"""The options that say which values are black and which are white."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from distlog.media.values.inputs import is_on_device, view_of

ValueRange: TypeAlias = Sequence[Any] | torch.Tensor | Literal["each"] | None
# A number on a device stays a 0-d tensor. It is checked again once it has reached the host.
Numbers: TypeAlias = Sequence[Any]

_MOST_NUMBERS = 4096


class Range(NamedTuple):
    """With nothing set the dtype decides: 0-1 for floats and bools, 0-255 for integers."""

    bounds: Numbers | Literal["each"] = ()
    mean: Numbers = ()
    std: Numbers = ()

    @property
    def is_on_device(self) -> bool:
        return any(isinstance(number, torch.Tensor) for numbers in self for number in numbers)

    def check_channels(self, channels: int, what: str) -> None:
        for values in (self.std, self.mean):
            if len(values) not in (0, 1, channels):
                raise ValueError(
                    f"{what}: the data has {channels} channel(s), but mean or std has "
                    f"{len(values)} values; pass one number, or one per channel"
                )


def choose_ranges(value_range: Any, mean: Any, std: Any, batches: int, what: str) -> list[Range]:
    """One for each batch."""
    if mean is not None and value_range is not None:
        raise ValueError(f"{what}: pass value_range, or mean and std, but not both")
    if not _lists_ranges(value_range):
        return [choose_range(value_range, mean, std, what)] * batches
    if len(value_range) != batches:
        raise ValueError(
            f"{what}: value_range lists {len(value_range)} range(s) for {batches} batch(es); "
            "pass one range, or a list with one for each batch"
        )
    return [choose_range(one, mean, std, what) for one in value_range]


def choose_range(value_range: Any, mean: Any, std: Any, what: str) -> Range:
    if (mean is None) != (std is None):
        raise ValueError(f"{what}: pass both mean and std, or neither")
    if mean is not None:
        spread = _numbers(std, "std", what)
        if any(isinstance(number, float) and number <= 0 for number in spread):
            raise ValueError(f"{what}: std is {_shown(spread)}; it must be positive")
        return Range((), _numbers(mean, "mean", what), spread)
    if isinstance(value_range, str):
        if value_range != "each":
            raise ValueError(f"{what}: value_range is {value_range!r}; pass 'each' or (low, high)")
        return Range("each")
    return Range(() if value_range is None else checked_range(value_range, "value_range", what))


def checked_range(given: Any, name: str, what: str) -> Numbers:
    bounds = _numbers(given, name, what)
    is_known = all(isinstance(bound, float) for bound in bounds)
    if len(bounds) != 2 or (is_known and bounds[0] >= bounds[1]):
        raise ValueError(f"{what}: {name} is {_shown(bounds)}; pass (low, high), low first")
    return bounds


def _lists_ranges(given: Any) -> bool:
    if isinstance(given, torch.Tensor | np.ndarray):
        return given.ndim == 2 and len(given) > 1 and given.shape[1] == 2
    return isinstance(given, list | tuple) and any(
        one is None
        or isinstance(one, str)
        or (isinstance(one, list | tuple) and len(one) > 1)
        or getattr(one, "shape", None) == (2,)
        for one in given
    )


def _numbers(given: Any, name: str, what: str) -> Numbers:
    values = _flattened(given, f"{what}: {name}")
    if not values or not all(math.isfinite(v) for v in values if isinstance(v, float)):
        shown = repr(given) if isinstance(given, str) else _shown(values)
        raise ValueError(f"{what}: {name} is {shown}; pass finite numbers")
    return values


def _flattened(given: Any, what: str) -> tuple[Any, ...]:
    if isinstance(given, torch.Tensor):
        given = view_of(given, what)
        if given.numel() > _MOST_NUMBERS:
            raise ValueError(f"{what} has shape {tuple(given.shape)}; pass a few numbers")
        if not is_on_device(given):
            given = given.tolist()
        elif not given.ndim:
            return (given,)
    if isinstance(given, list | tuple | torch.Tensor):
        return tuple(number for item in given for number in _flattened(item, what))
    try:
        return tuple(np.asarray(given, dtype=float).ravel().tolist())
    except (TypeError, ValueError):
        return (math.nan,)


def _shown(numbers: Numbers) -> str:
    """Printing a tensor would wait for its device."""
    return f"({', '.join(f'{n:g}' if isinstance(n, float) else 'tensor' for n in numbers[:8])})"
