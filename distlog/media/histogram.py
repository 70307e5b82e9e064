"""Drafts of histograms, binned where the values are."""

import functools
import math
from typing import Any

import numpy as np
import torch

from distlog.device import streams
from distlog.device.tensors import real_tensor
from distlog.job.checks import whole_number
from distlog.media.draft import Array, Bins, Draft, Part, Warn, as_numeric, shape_of

MOST_BINS = 512  # W&B's limit
_CHUNK = 2**22


def histogram_draft(what: str, values: Any, bins: int) -> Draft | None:
    bins = whole_number(f"{what}: bins", bins, 1)
    if bins > MOST_BINS:
        raise ValueError(f"{what}: bins is {bins}; use at most {MOST_BINS}")
    values = as_numeric(values, what)
    if 0 in shape_of(values, what):
        return None

    def load() -> list[Part]:
        return [Part(real_tensor(values, what), functools.partial(_count, bins=bins))]

    def encode(parts: list[list[Array]], warn: Warn) -> Bins:
        counts, (low, high) = parts[0][0].tolist(), parts[0][1].tolist()
        non_finite = counts.pop()
        if not low < high:  # one value, or no finite one
            middle = low if low == high else 0.0
            half = max(0.5, abs(middle) * 1e-6)
            return Bins((sum(counts),), (middle - half, middle + half), non_finite)
        shares = np.linspace(0, 1, bins + 1)
        return Bins(tuple(counts), tuple((low * (1 - shares) + high * shares).tolist()), non_finite)

    return Draft(load, encode)


def _count(values: torch.Tensor, bins: int) -> list[torch.Tensor]:
    """Counts, the non-finite values' last, and the range. `histc` would read the range back."""
    work = torch.float64 if streams.has_float64(values) else torch.float32
    chunks = values.reshape(-1).split(_CHUNK)  # keeps the scratch memory small
    lows = [c.to(work).nan_to_num(math.inf, math.inf, math.inf).amin() for c in chunks]
    highs = [c.to(work).nan_to_num(-math.inf, -math.inf, -math.inf).amax() for c in chunks]
    low, high = torch.stack(lows).amin(), torch.stack(highs).amax()
    counts = values.new_zeros(bins + 1, dtype=torch.int64)
    for chunk in chunks:
        wide = chunk.to(work)
        # Multiplied first, so that a whole number on an edge lands exactly there.
        place = ((wide - low) * bins / (high - low)).nan_to_num_(0)
        index = place.clamp_(0, bins - 1).long().masked_fill_(~wide.isfinite(), bins)
        counts.scatter_add_(0, index, index.new_ones(1).expand_as(index))
    return [counts, torch.stack([low, high])]
