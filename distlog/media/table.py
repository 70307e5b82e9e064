"""Tables and texts. Their size depends on the data, so too much is shortened and never refused."""

import bisect
import itertools
import json
import math
import numbers
from collections.abc import Mapping, Set
from types import NoneType
from typing import Any

import numpy as np
import torch

from distlog.job.checks import check_nesting, plain_text
from distlog.media.draft import (
    MOST_CHARACTERS,
    SHORTENED,
    SHORTEST_CUT,
    Cells,
    Draft,
    Warn,
    as_text,
    cut,
    with_options,
)
from distlog.media.formats import Array

_MOST_COLUMNS = 100
_MOST_CELLS = 100_000
_CELL_TYPES = (
    str,
    numbers.Real,
    NoneType,
    list,
    tuple,
    Mapping,
    np.generic,
    np.ndarray,
    torch.Tensor,
)


def text_draft(what: str, text: Any) -> Draft:
    if not isinstance(text, str):
        raise TypeError(f"{what} is a {type(text).__name__}; pass a string")

    def encode(portions: list[list[Array]], warn: Warn) -> list[str]:
        if len(text) > MOST_CHARACTERS:
            sizes = f"from {len(text):,} to {MOST_CHARACTERS:,} characters"
            warn(SHORTENED, f"{what} was shortened {sizes}")
        return [as_text(cut(plain_text(text), MOST_CHARACTERS))]

    return Draft(list, encode)


def table_draft(what: str, columns: Any) -> Draft | None:
    """None for a table with no rows. It has portions only if some cells are on a device."""
    if not hasattr(columns, "items"):
        raise TypeError(f"{what} is a {type(columns).__name__}; pass a dict of columns")
    given = dict(columns.items())
    lengths = {name: _length(name, column, what) for name, column in given.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{what}: the columns have lengths {lengths}; pass equally long ones")
    rows = max(lengths.values(), default=0)
    if not rows:
        return None
    names = list(given)[:_MOST_COLUMNS]
    most = _MOST_CELLS // len(names)
    cells = [_first_cells(given[name], most, f"{what}: column {name!r}") for name in names]

    def encode(portions: list[list[Array]], arrived: Any, warn: Warn) -> list[Cells]:
        whole = [[_final(cell) for cell in column] for column in arrived]
        kept_rows, longest = _what_fits(whole)
        losses = []
        if len(names) < len(lengths):
            losses.append(f"the first {len(names)} of {len(lengths):,} columns")
        if kept_rows < rows:
            losses.append(f"the first {kept_rows:,} of {rows:,} rows")
        if any(isinstance(c, str) and len(c) > longest for one in whole for c in one[:kept_rows]):
            losses.append(f"{longest:,} characters in a cell")
        if losses:
            warn(SHORTENED, f"{what} was shortened to {' and '.join(losses)}")
        kept = (
            tuple(cut(c, longest) if isinstance(c, str) else c for c in column[:kept_rows])
            for column in whole
        )
        return [dict(zip(map(as_text, names), kept, strict=True))]

    return with_options(what, cells, list, encode)


def _length(name: object, column: Any, what: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"{what}: the column name {name!r} is not a string")
    if getattr(column, "ndim", 1) != 1:
        shape = tuple(column.shape)
        raise ValueError(f"{what}: column {name!r} has shape {shape}; pass one value for each row")
    if isinstance(column, str | bytes | Mapping | Set) or not hasattr(column, "__len__"):
        raise TypeError(f"{what}: column {name!r} is a {type(column).__name__}; pass a list")
    return len(column)


def _first_cells(column: Any, most: int, what: str) -> Any:
    if isinstance(column, torch.Tensor):
        return column[:most]
    cells = []
    for cell in itertools.islice(column, most):
        if isinstance(cell, torch.Tensor | np.ndarray) and math.prod(cell.shape) == 1:
            cell = cell.reshape(())
        elif not isinstance(cell, _CELL_TYPES):
            raise TypeError(
                f"{what} holds a {type(cell).__name__}; a cell is text, a number, None, a list or "
                "a dict"
            )
        cells.append(_plain(cell, what, 0))
    return cells


def _plain(value: Any, what: str, depth: int) -> Any:
    """A snapshot in JSON's types, but for tensors. Any other object becomes its text."""
    check_nesting(depth, what)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, bool | torch.Tensor):
        return value
    if isinstance(value, str):
        return plain_text(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, what, depth + 1) for item in value]
    return str(value)


def _final(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, int):
        return int(cell) if -(2**63) <= cell < 2**63 else str(cell)
    return as_text(cell) if isinstance(cell, str) else cell


def _what_fits(columns: list[list[Any]]) -> tuple[int, int]:
    """How many rows to keep, and the length to which their longest cells are cut."""
    sizes = np.array([[len(c) if isinstance(c, str) else 0 for c in column] for column in columns])
    least_room = sizes.clip(max=SHORTEST_CUT).sum(0).cumsum()
    rows = int(np.searchsorted(least_room, MOST_CHARACTERS, side="right"))
    sizes = sizes[:, :rows]
    if sizes.sum() <= MOST_CHARACTERS:
        return rows, MOST_CHARACTERS
    too_long = bisect.bisect(
        range(MOST_CHARACTERS + 1), MOST_CHARACTERS, key=lambda n: sizes.clip(max=n).sum()
    )
    return rows, too_long - 1
