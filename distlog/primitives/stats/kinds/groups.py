"""Reducing a flat tensor for each name, with as few kernels for many names as for one."""

import math

import torch


class Groups:
    """Results have a slot for each of `count` names, and a last one for positions past the end.

    With no `positions`, all samples are one group, and results are 0-d.
    """

    def __init__(self, positions: torch.Tensor | None = None, count: int = 0) -> None:
        # Slot 0 takes the negative positions, and is cut off.
        self._index = None if positions is None else positions.long().clamp(-1, count).add_(1)
        self._slots = count + 2

    @property
    def is_whole(self) -> bool:
        return self._index is None

    def sum(self, terms: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self._index is None:
            return terms.sum(dtype=dtype)
        slots = terms.new_zeros(self._slots, dtype=dtype)
        return slots.scatter_add_(0, self._index, terms.to(dtype))[1:]

    def extreme(self, values: torch.Tensor, *, highest: bool) -> torch.Tensor:
        if self._index is None:
            return values.amax() if highest else values.amin()
        slots = values.new_full((self._slots,), neutral(values.dtype, highest=highest))
        return slots.scatter_reduce_(0, self._index, values, "amax" if highest else "amin")[1:]

    def weight(self, like: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor | int:
        """NaN where a weight is negative, which on a device could not raise at the call."""
        if weights is None:
            if self._index is None:
                return len(like)
            weights = like.new_ones(1, dtype=torch.bool).expand(len(like))
        if weights.dtype == torch.bool:
            return self.sum(weights, torch.int64)
        return self.sum(weights.double().masked_fill(weights < 0, math.nan), torch.float64)


def neutral(dtype: torch.dtype, *, highest: bool) -> float:
    """What changes no maximum, or no minimum."""
    if dtype.is_floating_point:
        return -math.inf if highest else math.inf
    return torch.iinfo(dtype).min if highest else torch.iinfo(dtype).max
