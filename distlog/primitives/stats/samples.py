"""Checking what a caller records. Nothing here reads a device's memory."""

import functools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence, Set, Sized
from typing import Any, TypeAlias

import numpy as np
import torch

from distlog.job.checks import check_key, plain_text
from distlog.job.device import streams
from distlog.job.device.readback import host_array, readable
from distlog.job.device.tensors import real_view, widened
from distlog.primitives.stats.tables import OUTSIDE

Value: TypeAlias = float | np.number[Any] | np.bool_ | torch.Tensor | np.ndarray[Any, Any]
By: TypeAlias = int | Sequence[int] | torch.Tensor | np.ndarray[Any, Any]
Names: TypeAlias = Iterable[str | int]
Checked: TypeAlias = float | torch.Tensor

LARGEST_INT = 2**960
MAX_NAMES = 100_000


def checked(value: object, what: str) -> Checked:
    """A number, or a tensor that may still share the caller's memory."""
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = real_view(value, what)
        streams.refuse_capture(streams.of(tensor), what)
        return tensor
    if isinstance(value, numbers.Integral | np.bool_):
        if abs(int(value)) > LARGEST_INT:
            raise ValueError(f"{what} is too large for a float64; scale it down")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    fix = "log.text() takes strings" if isinstance(value, str) else "give each number its own key"
    raise TypeError(
        f"{what} is a {type(value).__name__}; pass a real number, a tensor or an array ({fix})"
    )


def checked_weight(given: object, what: str) -> Checked | None:
    if given is None:
        return None
    weight = checked(given, what)
    if isinstance(weight, torch.Tensor):
        if streams.of(weight) is not None or (weight.ndim and weight.dtype == torch.bool):
            return weight
        if weight.ndim:  # host memory can be checked at the call
            entries = readable(host_array(widened(weight)))
            if entries.size and not (entries.min() >= 0 and entries.max() < math.inf):
                raise ValueError(
                    f"{what} has a negative or non-finite entry; use 0 to leave a sample out"
                )
            return weight
        weight = +weight.item()
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"{what} is {weight}; it must be finite and not negative (use 0 to leave a sample out)"
        )
    return weight


def checked_by(given: object, what: str) -> torch.Tensor:
    if isinstance(given, numbers.Number | list | tuple | range):
        given = np.array(given) if given or not isinstance(given, Sized) else np.zeros(0, int)
    by = checked(given, f"{what}: by")
    if not isinstance(by, torch.Tensor) or by.is_floating_point():
        raise TypeError(f"{what}: by must hold each sample's position in names, as integers")
    return by.view(torch.int64) if by.dtype == torch.uint64 else by


def check_positions(by: torch.Tensor, weight: Checked | None, count: int, what: str) -> None:
    """Where `by` can be read. A sample of weight 0 has no effect, so its position is free."""
    if streams.of(by) is not None or not by.numel() or by.numpy().max() < count:
        return
    outside = widened(by) >= count
    if isinstance(weight, torch.Tensor) and streams.of(weight) is not None:
        return
    if weight is None or (outside & (weight != 0)).any():
        raise ValueError(
            f"{what}: by holds {by.numpy().max()}, but names has only {count} entries; name every "
            "position, or use a negative one to leave a sample out"
        )


def fitted(tensor: torch.Tensor, shape: tuple[int, ...], key: str, role: str) -> torch.Tensor:
    """A weight, mask or `by` with the value's shape. Only an axis of size 1 is stretched."""
    own = tuple(tensor.shape)
    if own == shape:
        return tensor
    same_axes = len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape))  # noqa: B905
    if not same_axes and (own or (role != "by" and math.prod(shape) != 1)):
        raise shape_error(key, shape, role, own)
    return tensor.expand(shape)


def shape_error(key: str, shape: tuple[int, ...], role: str, own: tuple[int, ...]) -> ValueError:
    advice = "a tensor" if role == "by" else "a mask"
    advice += " with the value's axes, any of which may have size 1"
    if role == "weight":
        advice += ", or a number with a one-element value such as its mean"
    return ValueError(f"{key!r} has shape {shape} but its {role} has shape {own}; give {advice}")


def checked_names(given: Any, what: str) -> Sequence[Any]:
    """The names as something that can be hashed."""
    if isinstance(given, str | bytes | torch.Tensor | set | frozenset) or not isinstance(
        given, Sized
    ):
        order = ", in an order that all ranks share" if isinstance(given, Set) else ""
        raise TypeError(f"{what}: names is a {type(given).__name__}; pass a list or a range{order}")
    if not 0 < len(given) <= MAX_NAMES:
        raise ValueError(f"{what} has {len(given):,} names; pass from 1 to {MAX_NAMES:,}")
    return given if isinstance(given, range) else tuple(given)  # type: ignore[arg-type]


def named_keys(key: str, names: Sequence[Any]) -> tuple[str, ...]:
    """A key for each name, and a reserved one for positions past the end."""
    try:
        return _known_names(key, names)
    except TypeError:  # perhaps only that a name cannot be hashed
        return _named_keys(key, names)


def _named_keys(key: str, names: Sequence[Any]) -> tuple[str, ...]:
    for name in names:
        if not isinstance(name, str | numbers.Integral) or name == "":
            raise TypeError(f"{key!r}: the name {name!r} is neither a word nor an integer")
    words = (plain_text(name) if isinstance(name, str) else name for name in names)
    keys = tuple(check_key(f"{key}/{word}") for word in words)
    if len(set(keys)) < len(keys):
        raise ValueError(f"{key!r}: names has repeats; give each position a name of its own")
    return (*keys, OUTSIDE + key)


_known_names = functools.lru_cache(maxsize=256)(_named_keys)


def key_as_given(key: str) -> str:
    return key.removeprefix(OUTSIDE)


def chunks(tensors: Sequence[torch.Tensor], most: int) -> Iterator[list[torch.Tensor]]:
    """Flat pieces of equally shaped tensors, in order. No more than a piece is ever copied."""
    size = tensors[0].numel()
    if size <= most:
        yield [widened(tensor if tensor.ndim == 1 else tensor.reshape(-1)) for tensor in tensors]
        return
    rows = most // (size // len(tensors[0]))
    for pieces in zip(*(t.split(rows) if rows else t.unbind() for t in tensors), strict=True):
        yield from chunks(pieces, most)
