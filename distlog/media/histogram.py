"""Drafts of histograms, binned where the values are."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.job.checks import whole_number
from distlog.media.draft import Bins, Draft, Part, Warn
from distlog.media.encoders import Array
from distlog.media.values.chunks import chunks, converted, finite_extremes, widest_float
from distlog.media.values.inputs import is_on_device, rows_of, view_of

MOST_BINS = 512  # W&B's limit


def histogram_draft(what: str, values: Any, bins: int) -> Draft | None:
    bins = whole_number(f"{what}: bins", bins, 1)
    if bins > MOST_BINS:
        raise ValueError(f"{what}: bins is {bins}; use at most {MOST_BINS}")
    rows, shape = rows_of(values, what)
    if 0 in shape:
        return None
    places = {row.device if is_on_device(row) else "cpu" for row in rows}
    if len(places) > 1:
        raise ValueError(f"{what}: the list is on {sorted(map(str, places))}; use one device")

    def load() -> list[Part]:
        tensors = [view_of(row, what) for row in rows]
        return [Part(tensors, functools.partial(_count, bins=bins), 8 * (bins + 3))]

    def encode(parts: list[list[Array]], warn: Warn) -> list[Bins]:
        counts, (low, high) = parts[0][0].tolist(), parts[0][1].tolist()
        non_finite = counts.pop()
        if not low < high:  # one value, or no finite one
            middle = low if low == high else 0.0
            half = max(0.5, abs(middle) * 1e-6)
            return [Bins((sum(counts),), (middle - half, middle + half), non_finite)]
        shares = np.linspace(0, 1, bins + 1)
        edges = low * (1 - shares) + high * shares
        return [Bins(tuple(counts), tuple(edges.tolist()), non_finite)]

    return Draft(load, encode)


def _count(tensors: Sequence[torch.Tensor], bins: int) -> list[torch.Tensor]:
    """Counts, the non-finite values' last, and the range. `histc` would read the range back."""
    work = widest_float(tensors[0])
    extremes = (finite_extremes(chunk, work) for _, chunk in chunks(tensors, work))
    low, high = functools.reduce(lambda a, b: (a[0].minimum(b[0]), a[1].maximum(b[1])), extremes)
    span, one = high - low, low.new_ones(1, dtype=torch.int64)
    counts = one.new_zeros(bins + 1)

    def add(chunk: torch.Tensor) -> None:
        wide = converted(chunk, work).view(-1)
        is_broken = wide.isfinite().logical_not_()
        # Multiplied first, so that a whole number on an edge lands exactly there.
        place = wide.sub_(low).mul_(bins).div_(span).nan_to_num_(0).clamp_(0, bins - 1)
        index = place.long().masked_fill_(is_broken, bins)
        counts.scatter_add_(0, index, one.expand_as(index))

    # Places are int64, so a chunk is sized for that even where `work` is narrower.
    for _, chunk in chunks(tensors, torch.int64):
        add(chunk)
    return [counts, torch.stack([low, high])]
