"""Drafts of tables."""

import numbers
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

from distlog.media.draft import (
    Cells,
    Draft,
    as_text,
    defer,
)

MOST_COLUMNS, MOST_CELLS, MOST_CHARACTERS = 100, 100_000, 2**20


def checked_table(what: str, columns: Any) -> Cells | Draft | None:
    """The cells, or a draft while some are on a device. None for a table with no rows."""
    if not hasattr(columns, "items"):
        raise TypeError(f"{what} is a {type(columns).__name__}; pass a dict of columns")
    given = dict(columns.items())
    lengths = {name: _length(name, column, what) for name, column in given.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{what}: the columns have lengths {lengths}; pass equally long ones")
    if len(given) > MOST_COLUMNS or sum(lengths.values()) > MOST_CELLS:
        raise ValueError(
            f"{what} has {len(given):,} columns and {sum(lengths.values()):,} cells; the limits "
            f"are {MOST_COLUMNS} and {MOST_CELLS:,}"
        )
    if not any(lengths.values()):
        return None
    names = [as_text(name) for name in given]
    cells = [
        column if isinstance(column, torch.Tensor) else [_cell(c, name, what) for c in column]
        for name, column in given.items()
    ]
    texts = (c for column in [names, *cells] if isinstance(column, list) for c in column)
    if sum(len(text) for text in texts if isinstance(text, str)) > MOST_CHARACTERS:
        raise ValueError(f"{what} is over {MOST_CHARACTERS:,} characters; log fewer rows")
    deferred, portions = defer(cells, what)

    def finished(arrived: list[Any]) -> Cells:
        read = zip(names, deferred.read(arrived), strict=True)
        return Cells({name: tuple(_cell(c, name, what) for c in column) for name, column in read})

    return (
        Draft(portions.copy, lambda arrived, warn: [finished(arrived)])
        if portions
        else finished([])
    )


def _length(name: object, column: Any, what: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"{what}: the column name {name!r} is not a string")
    if getattr(column, "ndim", 1) != 1:
        shape = tuple(column.shape)
        raise ValueError(f"{what}: column {name!r} has shape {shape}; pass one value for each row")
    if isinstance(column, str | bytes | Mapping | Set) or not hasattr(column, "__len__"):
        raise TypeError(f"{what}: column {name!r} is a {type(column).__name__}; pass a list")
    return len(column)


def _cell(value: Any, name: str, what: str) -> Any:
    if isinstance(value, str):
        return as_text(value)
    if value is None:
        return None
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.reshape(())
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else str(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(
        f"{what}: column {name!r} holds a {type(value).__name__}; a cell is text, a number or None"
    )
