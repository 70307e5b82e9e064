"""From any dtype and range to uint8."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from distlog.media.values.chunks import chunks, converted, finite_extremes, widest_float
from distlog.media.values.inputs import is_on_device
from distlog.media.values.ranges import Numbers, Range

_SAMPLE_AXIS, _CHANNEL_AXIS = 1, 3  # of a chunk, which is a stack of `b t c h w`
# Clamping is heavy if any level is half the range outside, or 5% are a quarter outside. That
# tells -1..1 or 0..255 from 0..1 with the overshoot that models have.
_FAR, _WELL_OUTSIDE, _MANY = 255 / 2, 255 / 4, 0.05


class _Line(NamedTuple):
    """A level from 0 to 255 is `value * gain + offset`, for all channels or for each."""

    gain: Numbers
    offset: Numbers
    needs_float64: bool = False


def to_levels(frames: Sequence[torch.Tensor], shown: Range) -> Iterator[torch.Tensor]:
    """Pieces of uint8 `b t c h w`, then two shares: of NaN, and of clamped values if heavy."""
    first = frames[0]
    line = _line(shown, first)
    is_wide = first.dtype == torch.float64 or (line is not None and line.needs_float64)
    work = widest_float(first) if is_wide or shown.bounds == "each" else torch.float32
    extremes = _extremes_of_samples(frames, work) if shown.bounds == "each" else None
    counts = first.new_zeros(4, dtype=torch.float32)
    for place, chunk in chunks(frames, work):
        if not any(shown) and chunk.dtype == torch.uint8:
            yield converted(chunk, torch.uint8)
        else:
            yield _rounded(_scaled(chunk, place, work, line, extremes), counts)
    missing, clamped, well_outside, far = counts / (len(frames) * first.numel())
    yield torch.stack([missing, clamped * ((far > 0) | (well_outside > _MANY))])


def _line(shown: Range, like: torch.Tensor) -> _Line | None:
    def beside(numbers: Numbers) -> list[Any]:
        # Python numbers stay so, since making a tensor of them on the device would wait for it.
        wide = widest_float(like)
        return [n if isinstance(n, float) else n.to(like.device, wide) for n in numbers]

    if shown.mean:
        gain, offset = [255 * n for n in beside(shown.std)], [255 * n for n in beside(shown.mean)]
    elif shown.bounds and shown.bounds != "each":
        low, high = beside(shown.bounds)
        gain = [255 / (high - low)]
        offset = [-low * gain[0]]
    else:
        return None
    # Float32 would lose a narrow range that lies far from zero, and one on a device may be such.
    is_far = any(abs(n) > 1e5 if isinstance(n, float) else not shown.mean for n in offset)
    return _Line(gain, offset, is_far)


def _extremes_of_samples(frames: Sequence[torch.Tensor], work: torch.dtype) -> torch.Tensor:
    """Each sample's lowest finite value and its distance to the highest, to broadcast."""
    low = frames[0].new_full((len(frames[0]),), math.inf, dtype=work)
    high = -low
    for place, chunk in chunks(frames, work):
        own = place[_SAMPLE_AXIS]
        lowest, highest = finite_extremes(chunk, work, (0, 2, 3, 4, 5))
        low[own].clamp_(max=lowest)
        high[own].clamp_(min=highest)
    span = high - low
    return torch.stack([low.nan_to_num(0, 0), span.masked_fill(span <= 0, 1)]).view(
        2, -1, 1, 1, 1, 1
    )


def _scaled(
    chunk: torch.Tensor,
    place: tuple[slice, ...],
    work: torch.dtype,
    line: _Line | None,
    extremes: torch.Tensor | None,
) -> torch.Tensor:
    values = converted(chunk, work)
    if extremes is not None:
        low, span = extremes[:, place[_SAMPLE_AXIS]]
        return values.sub_(low).div_(span).mul_(255)
    if line is None:
        is_fraction = chunk.is_floating_point() or chunk.dtype == torch.bool
        return values.mul_(255) if is_fraction else values
    for apply, operands in ((torch.Tensor.mul_, line.gain), (torch.Tensor.add_, line.offset)):
        if len(operands) == 1:
            apply(values, operands[0])
            continue
        channels = values.unbind(_CHANNEL_AXIS)
        for channel, operand in zip(channels, operands[place[_CHANNEL_AXIS]], strict=True):
            apply(channel, operand)
    return values


def _rounded(values: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Overwrites `values`. Adds to `counts` how many are NaN, outside, well outside and far."""
    if not is_on_device(values):  # where looking first is free, and mostly saves the counting
        low, high = values.aminmax()
        if low >= -0.5 and high < 255.5:
            # By way of int32, which is several times as fast.
            return values.round_().to(torch.int32).to(torch.uint8)
    scratch = values.clamp(0, 255)
    excess = values.sub_(scratch).abs_()
    levels = scratch.nan_to_num_(0).round_().to(torch.uint8)
    # Into floats, since a sum of bools first makes an int64 copy of them.
    found = [torch.ne(excess, excess, out=scratch).sum()]
    found += [torch.gt(excess, by, out=scratch).sum() for by in (0.5, _WELL_OUTSIDE, _FAR)]
    counts += torch.stack(found)
    return levels
