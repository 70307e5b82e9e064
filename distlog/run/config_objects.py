"""Taking settings objects apart by the protocols that they follow."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from distlog.run.secrets import MASK, is_secret_name

_TO_DICT = ("model_dump", "to_dict", "as_dict", "_asdict", "asdict", "dict")
# Their text describes a value, a tensor or a layer, and not what some object holds.
_PRINTABLE = set(
    "datetime decimal fractions ipaddress numpy pathlib re torch torchaudio torchvision "
    "uuid".split()
)
_URL_OR_VERSION = re.compile(r"[\w+]+://\S+|\d+(\.\w+)+")


def contents(value: Any) -> Any:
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


def attributes(value: Any) -> dict[str, Any]:
    """The public data of an ordinary object, a class or a module. No property is run."""
    owners = reversed(value.__mro__ if isinstance(value, type) else type(value).__mro__)
    found = {name: item for owner in owners for name, item in vars(owner).items()}
    for name, item in found.items():
        if inspect.ismemberdescriptor(item) and not isinstance(value, type):  # a slot
            found[name] = getattr(value, name, None)
    found |= getattr(value, "__dict__", {})
    return {
        name: item
        for name, item in found.items()
        if not str(name).startswith("_")
        and not inspect.ismodule(item)
        and not hasattr(type(item), "__get__")  # a method or a property
    }


def safe_text(value: Any) -> str | None:
    """None for an object whose text could show a secret that it holds."""
    plain = str | bytes | range | slice | complex | type | types.FunctionType | types.ModuleType
    if isinstance(value, plain | os.PathLike) or value is ...:
        return str(value)
    if isinstance(value, types.BuiltinFunctionType | types.MethodType):
        return f"<{value.__name__}>"
    owner = next(k for k in type(value).__mro__ if vars(k).keys() & {"__str__", "__repr__"})
    if owner.__module__.partition(".")[0] in _PRINTABLE:
        return str(value)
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
            item, text = config[key], written[key]
            sources = re.findall(r"\$\{([^${},]*)", text) if isinstance(text, str) else []
            if is_secret_name(str(key)) or not any(map(is_secret_name, sources)):
                written[key] = item
            else:  # the secret may be too short to look for, or be in another part of the config
                written[key] = re.sub(r"\$\{([^${}]*)\}", _masked_reference, text)
    return written


def _masked_reference(found: re.Match[str]) -> str:
    return MASK if is_secret_name(found[1].partition(",")[0]) else found[0]
