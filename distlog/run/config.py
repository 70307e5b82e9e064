"""A run's configuration as plain, masked, JSON-safe data."""

import collections
import enum
import numbers
import sys
import types
from collections.abc import Mapping
from typing import Any

from distlog.job.checks import MAX_NESTING, check_nesting
from distlog.run import secrets
from distlog.run.codec import strict
from distlog.run.config_objects import attributes, contents, safe_text

# An ordinary object with more values than this is a model or a data set, and not settings.
_MOST_IN_AN_OBJECT = 2_000
_LISTS = (list, tuple, set, frozenset, collections.deque, collections.UserList)


def plain_config(config: object) -> dict[str, Any]:
    """Also remembers the config's secrets, so that they are masked wherever else they appear."""
    if isinstance(config, type | types.ModuleType):
        config = attributes(config)
    converted = _Converter().plain({} if config is None else config, 0)
    if not isinstance(converted, dict):
        raise TypeError(
            f"config is a {type(config).__name__}; pass a mapping, a dataclass, a Namespace, an "
            "OmegaConf object or another object with settings as its fields"
        )
    secrets.remember_launch_secrets()
    return dict(_masked(_without_secrets(converted, "")))


class _TooLarge(Exception):
    pass


class _Converter:
    def __init__(self) -> None:
        self._inside: list[int] = []  # the ordinary objects that are being taken apart
        self._room = 0

    def plain(self, value: Any, depth: int) -> Any:
        self._room -= 1
        if self._inside and (self._room < 0 or depth > MAX_NESTING):
            raise _TooLarge
        check_nesting(depth, "config")
        if isinstance(value, enum.Enum):
            return value.name
        numpy = sys.modules.get("numpy")
        if numpy is not None and isinstance(value, numpy.generic):
            value = value.item()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else strict(float(value))
        if hasattr(type(value), "get_secret_value"):
            secrets.remember_value(value.get_secret_value())
            return secrets.MASK
        value = contents(value)
        if isinstance(value, Mapping):
            return {str(key): self.plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, _LISTS):
            items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
            return [self.plain(item, depth + 1) for item in items]
        text = safe_text(value)
        return self._ordinary_object(value, depth) if text is None else text

    def _ordinary_object(self, value: object, depth: int) -> Any:
        """Its attributes, or else its class's name. Never its repr, which nothing could mask."""
        name = f"<{type(value).__name__}>"
        if id(value) in self._inside or hasattr(type(value), "shape"):
            return name
        if not self._inside:
            self._room = _MOST_IN_AN_OBJECT
        self._inside.append(id(value))
        try:
            if not depth:  # the config itself, which may be of any size
                self._inside.clear()
            return self.plain(attributes(value), depth) or name
        except _TooLarge:
            if len(self._inside) > 1:
                raise
            return name
        finally:
            del self._inside[-1:]


def _without_secrets(value: Any, section: str) -> Any:
    """Masks by name."""
    if isinstance(value, list):
        secrets.remember_arguments(value)
        return [_without_secrets(item, section) for item in secrets.mask_arguments(value)]
    if not isinstance(value, dict):
        return value
    masked = {}
    for key, item in value.items():
        # Lists of environment variables have entries like {"name": "HF_TOKEN", "value": ...}.
        name = str(value.get("name", key)) if key == "value" else key
        if not isinstance(item, bool | None) and secrets.is_secret_name(name, section):
            _remember(item)
            masked[key] = secrets.MASK
        else:
            masked[key] = _without_secrets(item, key)
    return masked


def _remember(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _remember(item)
    secrets.remember_value(value)


def _masked(value: Any) -> Any:
    """Masks inside text, once every secret is known."""
    if isinstance(value, dict):
        return {_masked_key(key): _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return secrets.mask_setting(value) if isinstance(value, str) else value


def _masked_key(key: str) -> str:
    # A weak password such as "password" must not rename the settings.
    return secrets.mask_text(key) if "://" in key else key


def flatten(nested: Mapping[Any, Any], separator: str, depth: int = 0) -> dict[str, Any]:
    """
    >>> flatten({"a": {"b": 1}, "c": 2}, "/")
    {'a/b': 1, 'c': 2}
    """
    check_nesting(depth, "the dict")
    flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            for inner, leaf in flatten(value, separator, depth + 1).items():
                flat[f"{key}{separator}{inner}"] = leaf
        else:
            flat[str(key)] = value
    return flat
