"""A run's configuration as plain, masked, JSON-safe data.

Settings objects are taken apart by the protocols that they follow, and never by their repr, which
could show a secret that nothing would find.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import numbers
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from distlog.job.checks import MAX_NESTING, check_nesting
from distlog.run import secrets
from distlog.run.codec import strict
from distlog.run.secrets import MASK, Suspicion, suspicion

# With more values than these, a thing is data or a model and not settings. Its kind is stored.
_MOST_IN_A_LIST = 25_000  # or in an array, or a mapping; enough for ImageNet-21k's classes
_MOST_IN_AN_OBJECT = 2_000
_LISTS = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_TO_DICT = ("model_dump", "to_dict", "as_dict", "_asdict", "asdict", "dict")
# Their text describes a value, a tensor or a layer, and not what some object holds.
_PRINTABLE = set(
    "datetime decimal fractions ipaddress numpy pathlib re torch torchaudio torchvision "
    "uuid".split()
)
_URL_OR_VERSION = re.compile(r"[\w+]+://\S+|\d+(\.\w+)+")


def plain_config(config: object) -> dict[str, Any]:
    """Also remembers the config's secrets, so that they are masked wherever else they appear."""
    if isinstance(config, type | types.ModuleType):
        config = _attributes(config)
    converted = _Converter().plain({} if config is None else config, 0)
    if not isinstance(converted, dict):
        raise TypeError(
            f"config is a {type(config).__name__}; pass a mapping, a dataclass, a Namespace, an "
            "OmegaConf object or another object with settings as its fields"
        )
    secrets.remember_launch_secrets()
    return dict(_masked_in_text(_masked_by_name(converted, "", Suspicion.NONE)))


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


class _TooLarge(Exception):
    pass


class _Converter:
    def __init__(self) -> None:
        self._objects: list[int] = []  # the ids of the ordinary objects that are being taken apart
        self._room = math.inf  # for values, in the outermost list or ordinary object

    def plain(self, value: Any, depth: int) -> Any:
        self._room -= 1
        if self._room < 0 or (self._objects and depth > MAX_NESTING):
            raise _TooLarge
        if value is None or type(value) in (bool, int, str):
            return value
        check_nesting(depth, "config")
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bool):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else strict(float(value))
        if hasattr(type(value), "get_secret_value"):
            secrets.remember_value(value.get_secret_value())
            return MASK
        if hasattr(type(value), "shape") and hasattr(type(value), "tolist"):
            return self._array(value, depth)
        if depth and isinstance(value, (Mapping, *_LISTS)) and len(value) > _MOST_IN_A_LIST:
            return _size_of(value)
        value = _contents(value)
        if isinstance(value, Mapping):
            return {str(key): self.plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, _LISTS):
            return self._list(value, depth)
        text = _safe_text(value)
        return self._ordinary_object(value, depth) if text is None else text

    def _within(self, room: int, convert: Callable[[], Any]) -> Any:
        """None if it has more values than that. One that is inside another shares its room."""
        if self._room < math.inf:
            return convert()
        self._room = room
        try:
            return convert()
        except _TooLarge:
            return None
        finally:
            self._room = math.inf

    def _list(self, value: Any, depth: int) -> Any:
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        found = self._within(_MOST_IN_A_LIST, lambda: [self.plain(x, depth + 1) for x in items])
        return _size_of(value) if found is None else found

    def _array(self, value: Any, depth: int) -> Any:
        items = None
        if math.prod(value.shape) <= _MOST_IN_A_LIST:
            with contextlib.suppress(Exception):  # such as a sharded, sparse or meta tensor
                items = value.tolist()
        if items is None:
            return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
        return self.plain(items, depth)

    def _ordinary_object(self, value: object, depth: int) -> Any:
        """Its attributes, or else its class's name."""
        name = f"<{type(value).__name__}>"
        if id(value) in self._objects or hasattr(type(value), "shape"):
            return name
        if not depth:  # the config itself, which may be of any size
            return self.plain(_attributes(value), depth) or name
        self._objects.append(id(value))
        try:
            fields = _attributes(value)
            return self._within(_MOST_IN_AN_OBJECT, lambda: self.plain(fields, depth)) or name
        finally:
            self._objects.pop()


def _size_of(value: Any) -> str:
    return f"<{type(value).__name__} of {len(value):,} items>"


def _contents(value: Any) -> Any:
    """The fields of an object that says what its fields are; any other value as it is."""
    kind = type(value)
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        return _resolved(value, omegaconf.OmegaConf.to_container(value, resolve=False))
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    # With a shape it is data, such as a data frame, and may be of any size.
    if not isinstance(value, type | dict | list | str) and not hasattr(kind, "shape"):
        for way in _ways_to_take_apart(value):
            with contextlib.suppress(Exception):  # such as a required field that is not yet set
                if isinstance(fields := way(), dict):
                    return fields
    return value


def _attributes(value: Any) -> dict[str, Any]:
    """The public data of an ordinary object, a class or a module. No property is run."""
    owners = reversed(value.__mro__ if isinstance(value, type) else type(value).__mro__)
    found = {name: item for owner in owners for name, item in vars(owner).items()}
    for name, item in found.items():
        if inspect.ismemberdescriptor(item) and not isinstance(value, type):  # a slot
            found[name] = getattr(value, name, None)
    is_instance = not isinstance(value, type | types.ModuleType)
    own = getattr(value, "__dict__", {})
    found |= own
    return {
        name: item
        for name, item in found.items()
        if not str(name).startswith("_")
        and not inspect.ismodule(item)
        # A class's functions are methods or properties, but an instance's are settings.
        and (not hasattr(type(item), "__get__") or (is_instance and name in own))
    }


def _safe_text(value: Any) -> str | None:
    """None for an object whose text could show a secret that it holds."""
    plain = str | bytes | range | slice | complex | type
    if isinstance(value, plain | os.PathLike) or value is ...:
        return str(value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if inspect.isroutine(value) and hasattr(value, "__name__"):
        # The qualified name of a native function is that of some private class.
        name = value.__name__ if inspect.isbuiltin(value) else getattr(value, "__qualname__", "")
        module = getattr(value, "__module__", None)
        return f"{module}.{name}" if module else name or value.__name__
    owner = next(k for k in type(value).__mro__ if vars(k).keys() & {"__str__", "__repr__"})
    if owner.__module__.partition(".")[0] in _PRINTABLE:
        return re.sub(" at 0x[0-9a-fA-F]+", "", str(value))  # or equal runs would seem to differ
    if any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
        with contextlib.suppress(Exception):
            if _URL_OR_VERSION.fullmatch(text := str(value)):
                return text
    return None


def _ways_to_take_apart(value: Any) -> Iterator[Callable[[], Any]]:
    # Asked of the class, since many configs make up any attribute that is asked of them.
    kind = type(value)

    def fields(names: Any) -> dict[str, Any]:
        return {name: getattr(value, name, None) for name in names}

    if dataclasses.is_dataclass(kind):
        yield lambda: fields(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        yield lambda: fields(field.name for field in kind.__attrs_attrs__)
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        yield lambda: dict(value)
    for name in _TO_DICT:
        if callable(getattr(kind, name, None)):
            yield getattr(value, name)


def _resolved(config: Any, written: Any) -> Any:
    """Each of an OmegaConf container's own values, or what was written if it cannot be resolved."""
    if not isinstance(written, dict | list):
        return written
    for key in list(written) if isinstance(written, dict) else range(len(written)):
        with contextlib.suppress(Exception):
            item = config[key]
            text = written[key]
            sources = re.findall(r"\$\{([^${},]*)", text) if isinstance(text, str) else []
            is_masked_anyway = suspicion(str(key)) is Suspicion.SURE
            if (
                isinstance(item, str)
                and any(map(_is_secret_source, sources))
                and not is_masked_anyway
            ):
                # The secret may be too short to look for, or be in another part of the config.
                item = re.sub(r"\$\{([^${}]*)\}", _masked_reference, text)
            written[key] = item
    return written


def _is_secret_source(name: str) -> bool:
    """A token in the environment is a service's, while one in the config may be a tokenizer's."""
    least = Suspicion.UNLESS_WORDS if name.startswith("oc.env:") else Suspicion.SURE
    return suspicion(name) >= least


def _masked_reference(found: re.Match[str]) -> str:
    return MASK if _is_secret_source(found[1].partition(",")[0]) else found[0]


def _masked_by_name(value: Any, name: str, level: Suspicion) -> Any:
    """`level` is that of the setting's name, or of a section of secrets that it is in."""
    if isinstance(value, str):
        if not secrets.is_secret(value, level):
            return value
        secrets.remember_value(value)
        return MASK
    if isinstance(value, list):
        items = [_masked_item(item, name, level) for item in secrets.mask_arguments(value)]
        return MASK if items and level is Suspicion.SURE and _is_all_masked(items) else items
    if not isinstance(value, dict):
        return value
    inherited: Suspicion = level if level is Suspicion.SURE else Suspicion.NONE
    if name in ("token", "secret"):  # as sections, these are a tokenizer's or a watermark's
        inherited = Suspicion.UNLESS_WORDS
    masked = {}
    for key, item in value.items():
        # Lists of environment variables have entries like {"name": "HF_TOKEN", "value": ...}.
        own = str(value.get("name", value.get("key", key))) if key == "value" else key
        masked[key] = _masked_by_name(item, key, max(suspicion(own, name), inherited))
    return (
        MASK
        if masked and level is Suspicion.SURE and _is_all_masked([*masked.values()])
        else masked
    )


def _masked_item(item: Any, name: str, level: Suspicion) -> Any:
    """An item of a list, which may be a name and its value, as headers are."""
    match item:
        case [str(key), str(text)] if level is not Suspicion.SURE and suspicion(key):
            own = Suspicion.UNLESS_WORDS if key == "token" else suspicion(key)
            return [key, _masked_by_name(text, key, max(level, own))]
    return _masked_by_name(item, name, level)


def _is_all_masked(items: list[Any]) -> bool:
    return all(item == MASK for item in items)


def _masked_in_text(value: Any) -> Any:
    """Call once every secret is known."""
    if isinstance(value, dict):
        return {secrets.mask_text(key): _masked_in_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked_in_text(item) for item in value]
    return secrets.mask_text(value) if isinstance(value, str) else value
