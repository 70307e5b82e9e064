"""Captions, titles and the labels of axes."""

import itertools
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import torch

Labels: TypeAlias = Collection[Any] | torch.Tensor | None


def checked_labels(given: Any, name: str, what: str, total: int, shown: int, of: str) -> Any:
    """The first `shown` labels, for `defer`. Any number from `shown` to `total` may be given."""
    if given is None:
        return []
    is_single = isinstance(given, str) or getattr(given, "ndim", None) == 0
    labels = [given] if is_single else given
    if not hasattr(labels, "__len__") or not shown <= len(labels) <= total:
        raise ValueError(f"{what}: {name} must be a list with one for each of {total} {of}")
    if isinstance(labels, torch.Tensor | np.ndarray):
        return labels[:shown]
    first = itertools.islice(labels, shown)
    return [label if _has_tensor(label) else str(label) for label in first]


def _has_tensor(label: object) -> bool:
    items = label if isinstance(label, list | tuple) else [label]
    return any(isinstance(item, torch.Tensor) for item in items)


def as_text(label: object) -> str:
    """Text that any file can hold."""
    return str(label).encode(errors="replace").decode()
