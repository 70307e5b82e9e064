"""Pickles name public paths, and those that name the modules of earlier versions still load.

To load a pickle, Python imports the module that it names, and so `distlog` first. From then on
`_OldModules` supplies each module in the table that no longer exists.
"""

import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any, Self

from distlog.run import manifest

# The modules of 0.1.0 and 0.2.0 that pickles can name, by package. Their public names are now
# found in `distlog` or `distlog.sinks`.
_OLD_MODULES = {
    "collectives": "gather reduce",
    "device": "clock memory timer",
    "integrations": "fabric samples",
    "job": "errors ranks",
    "logger": "logger",
    "loop": "evaluating every unpadded",
    "measure": "grad_stats streaming_means",
    "media": "save",
    "reading": "columns history lines ranks run",
    "run": "reader",
    "sinks": "console memory mlflow notify tensorboard wandb",
}
# Private classes whose data the `__setstate__` of a Run or a Timer takes over.
_OLD_PARTS = ("Columns", "Heads", "History", "Lines", "Mark", "RankFile", "Writer", "_Part")


class _OldPart(tuple[Any, ...]):
    """Takes a named tuple's fields, or another object's attributes."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


def _old_name(name: str) -> Any:
    if name in _OLD_PARTS:
        return _OldPart
    if name == "Unpadded":
        return importlib.import_module("distlog.primitives.unpadded").Unpadded
    for package in map(importlib.import_module, ("distlog", "distlog.sinks")):
        if name in package.__all__ and name[0] != "_":
            return getattr(package, name)
    raise AttributeError(f"distlog has no public name {name!r}")


class _OldModules:
    def find_spec(self, name: str, *unused: object) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        package, _, module = rest.partition(".")
        if top == "distlog" and package in _OLD_MODULES:
            if not module or module in _OLD_MODULES[package].split():
                return ModuleSpec(name, self, is_package=not module)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = _old_name


def find_old_modules() -> None:
    sys.meta_path.append(_OldModules())  # last, so that a module that exists is found first
    _OldModules().exec_module(manifest)  # it still exists, but has lost a class


def publish(package: types.ModuleType) -> None:
    """Make `package` the module by which pickles know its public classes and functions."""
    for name in package.__all__:
        thing = vars(package).get(name)
        # A logger is never stored, and `inspect` finds a class's source by its module.
        if isinstance(thing, type | types.FunctionType) and not name.endswith("Logger"):
            thing.__module__ = package.__name__
