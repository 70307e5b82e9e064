"""The name by which pickles know `Run`."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("Run", "read"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("distlog.run.reading.run"), name)
