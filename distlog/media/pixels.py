"""From any dtype and range to uint8."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Scale(NamedTuple):
    """A level from 0 to 255 is `value * gain + offset`, for all channels or for each."""

    gain: tuple[float, ...]
    offset: tuple[float, ...]


def choose_scale(value_range: Any, mean: Any, std: Any, what: str) -> Scale | None:
    """None leaves it to the dtype: 0-1 for floats and bools, 0-255 for integers."""
    if (mean is None) != (std is None):
        raise ValueError(f"{what}: pass both mean and std, or neither")
    if mean is not None:
        if value_range is not None:
            raise ValueError(f"{what}: pass value_range, or mean and std, but not both")
        gain, offset = _numbers(std, "std", what), _numbers(mean, "mean", what)
        if min(gain) <= 0:
            raise ValueError(f"{what}: std is {gain}; it must be positive")
        return Scale(tuple(255 * x for x in gain), tuple(255 * x for x in offset))
    if value_range is None:
        return None
    low, high = checked_range(value_range, "value_range", what)
    slope = 255 / (high - low)
    return Scale((slope,), (-low * slope,))


def checked_range(given: Any, name: str, what: str) -> tuple[float, float]:
    bounds = _numbers(given, name, what)
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError(f"{what}: {name} is {given!r}; pass (low, high), low first")
    return bounds[0], bounds[1]


def _numbers(given: Any, name: str, what: str) -> tuple[float, ...]:
    try:
        values = np.asarray(given.tolist() if hasattr(given, "tolist") else given, dtype=float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if not values.size or not np.isfinite(values).all():
        raise ValueError(f"{what}: {name} is {given!r}; pass finite numbers")
    return tuple(values.ravel().tolist())


def check_channels(scale: Scale | None, channels: int, what: str) -> None:
    for values in scale or ():
        if len(values) not in (1, channels):
            raise ValueError(
                f"{what}: the data has {channels} channel(s), but mean or std has {len(values)} "
                "values; pass one number, or one per channel"
            )


def to_levels(frames: torch.Tensor, scale: Scale | None) -> Sequence[torch.Tensor]:
    """`b t c h w` as uint8, and the lowest and highest level before clamping."""
    if scale is None and frames.dtype == torch.uint8:
        return frames.clone(), frames.new_zeros(2, dtype=torch.float32)
    if scale is None:
        scale = Scale(
            (255.0 if frames.is_floating_point() or frames.dtype == torch.bool else 1,), (0,)
        )
    # Float32 would lose a narrow range that lies far from zero.
    wide = frames.dtype == torch.float64 or max(map(abs, scale.offset)) > 1e5
    work = torch.float64 if wide and not frames.is_mps else torch.float32
    levels = torch.empty(frames.shape, dtype=torch.uint8, device=frames.device)
    # On the CPU a sample at a time stays in cache; on an accelerator fewer kernels are faster.
    stride = 1 if frames.is_cpu else len(frames)
    extremes: list[torch.Tensor] = []
    for source, target in zip(frames.split(stride), levels.split(stride), strict=True):
        values = source.to(work, copy=True)
        for apply, operands in ((torch.Tensor.mul_, scale.gain), (torch.Tensor.add_, scale.offset)):
            # Python numbers, since making a tensor of them on the device would wait for it.
            channels = [values] if len(operands) == 1 else values.unbind(2)
            for channel, operand in zip(channels, operands, strict=True):
                if operand:
                    apply(channel, operand)
        extremes += torch.aminmax(values.nan_to_num_(0, math.inf, -math.inf))
        target.copy_(values.clamp_(0, 255).round_())
    return levels, torch.stack(torch.stack(extremes).float().aminmax())


def is_far_outside(low: float, high: float) -> bool:
    """By more than half the range: enough to tell -1..1 or 0..255 from 0..1 with overshoot."""
    return low < -127.5 or high > 382.5
