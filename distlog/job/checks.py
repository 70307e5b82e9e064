"""Argument checks and limits that several layers share."""

import importlib.util
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

MAX_KEYS = 10_000
MAX_KEY_LENGTH = 1_024
MAX_NESTING = 32


def check_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"key {key!r} is a {type(key).__name__}; use a string")
    if not key:
        raise ValueError("a key is empty; give it a name")
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(
            f"key {key[:40]!r}... has {len(key):,} characters; the limit is {MAX_KEY_LENGTH:,}"
        )
    if key.startswith("_"):
        raise ValueError(f"key {key!r} starts with '_', which is reserved; rename it")
    if not key.isascii() and any("\ud800" <= character <= "\udfff" for character in key):
        raise ValueError(f"key {key!r} is not valid Unicode; rename it")
    return plain_text(key)


def plain_text(text: str) -> str:
    """A subclass, such as NumPy's or an enum's, may format as something else or not be sendable."""
    return str.__str__(text)


def check_nesting(depth: int, what: str) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"{what} is nested more than {MAX_NESTING} deep, or contains itself")


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def is_installed(package: str) -> bool:
    """Looks without importing, since an import can take seconds."""
    if package in sys.modules:
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


def require(package: str, feature: str) -> None:
    if not is_installed(package):
        raise ImportError(f"{feature} needs {package}: pip install {package}", name=package)


def check_state_format(state: object, newest: int, owner: str, field: str) -> None:
    found = state.get("format") if isinstance(state, Mapping) else None
    if isinstance(found, int) and found > newest:
        raise ValueError(f"{owner}: the state has format {found}; upgrade distlog to load it")
    if not (isinstance(state, Mapping) and isinstance(found, int) and field in state):
        raise ValueError(f"{owner}.load_state_dict: pass what {owner}.state_dict() returned")
