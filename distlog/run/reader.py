"""The end of metrics.jsonl, and the name by which pickles know `Run`."""

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

from distlog.run import codec
from distlog.run.records import Row


def __getattr__(name: str) -> Any:
    if name not in ("Run", "read"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("distlog.reading.run"), name)


def last_rows(directory: Path) -> list[Row]:
    """The rows near the end of metrics.jsonl, without reading the rest."""
    rows = []
    with (directory / "metrics.jsonl").open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for tail in (2**16, 2**24):
            file.seek(max(size - tail, 0))
            for line in file.read().splitlines():
                with contextlib.suppress(*codec.MALFORMED):
                    rows.append(codec.parse_row(codec.parse_line(line)))
            if rows:
                break
    return rows
