"""From any dtype to uint8: which values are black and white, and which colours stand for them."""

import contextlib
import difflib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from distlog.job.checks import require
from distlog.media.formats import Array
from distlog.media.tensors import (
    chunks,
    converted,
    finite_extremes,
    is_on_device,
    view_of,
    widest_float,
)

ValueRange: TypeAlias = Sequence[Any] | torch.Tensor | Literal["each"] | None
# A number on a device stays a 0-d tensor. It is checked again once it has reached the host.
Numbers: TypeAlias = Sequence[Any]

_MOST_NUMBERS = 4096
_CLASS_COLOURS = 4093  # a prime, so that round numbers such as 1000 * class + instance differ
# Of a chunk, which is a stack of `b t c h w`.
_SAMPLE_AXIS = 1
_CHANNEL_AXIS = 3
# Clamping is heavy if any level is half the range outside, or 5% are a quarter outside. That
# tells -1..1 or 0..255 from 0..1 with the overshoot that models have.
_FAR = 255 / 2
_WELL_OUTSIDE = 255 / 4
_MANY = 0.05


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
    if not lists_ranges(value_range):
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
    if value_range is None:
        return Range()
    if _has_no_width(value_range, what):
        return Range("each")
    return Range(checked_range(value_range, "value_range", what))


def checked_range(given: Any, name: str, what: str) -> Numbers:
    bounds = _numbers(given, name, what)
    is_known = all(isinstance(bound, float) for bound in bounds)
    if len(bounds) != 2 or (is_known and bounds[0] >= bounds[1]):
        raise ValueError(f"{what}: {name} is {_shown(bounds)}; pass (low, high), low first")
    return bounds


def _has_no_width(given: Any, what: str) -> bool:
    """As `(x.min(), x.max())` has on the day that `x` is constant or broken. That is no mistake."""
    bounds = _flattened(given, f"{what}: value_range")
    if len(bounds) != 2 or not all(isinstance(bound, float) for bound in bounds):
        return False
    if set(map(type, given)) in ({int}, {int, float}):
        return False  # as `(0, math.inf)`, it was typed and not measured
    return bounds[0] == bounds[1] or not all(map(math.isfinite, bounds))


def lists_ranges(given: Any) -> bool:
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
        raise ValueError(f"{what}: {name} is {_shown(values)}; pass finite numbers")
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
    if given is not None:
        with contextlib.suppress(TypeError, ValueError):
            return tuple(np.asarray(given, dtype=float).ravel().tolist())
    raise ValueError(f"{what} holds {given!r}; pass finite numbers")


def _shown(numbers: Numbers) -> str:
    """Printing a tensor would wait for its device."""
    return f"({', '.join(f'{n:g}' if isinstance(n, float) else 'tensor' for n in numbers[:8])})"


class _Scaling(NamedTuple):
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


def _line(shown: Range, like: torch.Tensor) -> _Scaling | None:
    def beside(numbers: Numbers) -> list[Any]:
        # Python numbers stay so, since making a tensor of them on the device would wait for it.
        wide = widest_float(like)
        return [n if isinstance(n, float) else n.to(like.device, wide) for n in numbers]

    if shown.mean:
        gain = [255 * n for n in beside(shown.std)]
        offset = [255 * n for n in beside(shown.mean)]
    elif shown.bounds and shown.bounds != "each":
        low, high = beside(shown.bounds)
        gain = [255 / (high - low)]
        offset = [-low * gain[0]]
    else:
        return None
    # Float32 would lose a narrow range that lies far from zero, and one on a device may be such.
    is_far = any(abs(n) > 1e5 if isinstance(n, float) else not shown.mean for n in offset)
    return _Scaling(gain, offset, is_far)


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
    line: _Scaling | None,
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


def to_classes(maps: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Pieces of label maps, as int16 places in `class_colours()`."""
    for _, chunk in chunks(maps, torch.int64):
        yield converted(chunk, torch.int64).remainder_(_CLASS_COLOURS).to(torch.int16)


@functools.cache
def class_colours() -> Array:
    """Black first. Each next colour is the one farthest from all before it, so white is second."""
    cube = 17 * np.indices((16, 16, 16)).reshape(3, -1)
    distances = np.full(cube.shape[1], np.inf)
    order = [0]
    while len(order) < _CLASS_COLOURS:
        distances = np.minimum(distances, ((cube - cube[:, order[-1], None]) ** 2).sum(0))
        order.append(int(distances.argmax()))
    return np.asarray(cube.T[order], np.uint8)


def colour_map(cmap: Any, what: str) -> Any:
    """A copy of the map with this name, or of this map."""
    require("matplotlib", f"{what}: cmap")
    import matplotlib

    if isinstance(cmap, matplotlib.colors.Colormap):
        return cmap.copy()
    if not isinstance(cmap, str):
        raise TypeError(f"{what}: cmap is a {type(cmap).__name__}; pass a name such as 'viridis'")
    if cmap not in matplotlib.colormaps:
        close = difflib.get_close_matches(cmap, list(matplotlib.colormaps), 1) or ["viridis"]
        raise ValueError(f"{what}: unknown cmap {cmap!r}; use matplotlib's, such as {close[0]!r}")
    return matplotlib.colormaps[cmap]


def colour_table(cmap: Any) -> Array:
    """The RGB of each level from 0 to 255."""
    return np.asarray(cmap(np.linspace(0, 1, 256), bytes=True)[:, :3])
