"""A run's configuration as plain, masked, JSON-safe data."""

import argparse
import dataclasses
import enum
import numbers
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from distlog.job.checks import check_nesting
from distlog.run.codec import strict
from distlog.run.secrets import MASK, is_secret_name, mask_text


def plain_config(config: object) -> dict[str, Any]:
    converted = _plain({} if config is None else config, 0)
    if not isinstance(converted, dict):
        raise TypeError(
            f"config is a {type(config).__name__}; pass a mapping, a dataclass, a Namespace or "
            "an OmegaConf object"
        )
    return converted


def _plain(value: Any, depth: int) -> Any:
    check_nesting(depth, "config")
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else strict(float(value))
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        try:
            value = omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:
            value = omegaconf.OmegaConf.to_container(value, resolve=False)
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            str(key): MASK if _hides(str(key), item) else _plain(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [_plain(item, depth + 1) for item in items]
    return mask_text(str(value))


def _hides(name: str, value: object) -> bool:
    return not isinstance(value, bool | None) and is_secret_name(name)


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
