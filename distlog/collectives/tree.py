"""Taking nested containers apart into named leaves, and putting them back together."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distlog.job.checks import check_nesting

ITEM_TYPES = (str, numbers.Real, np.bool_)


def map_leaves(tree: Any, visit: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """A tree of the same form, with `visit(path, leaf)` in place of each leaf.

    A list or tuple of strings and numbers is a leaf; any other is structure.

    >>> map_leaves({"a": [np.ones(1), None], "b": ["x"]}, lambda path, leaf: path)
    {'a': ["['a'][0]", "['a'][1]"], 'b': "['b']"}
    """
    if hasattr(tree, "dtype"):
        return visit(path, tree)
    check_nesting(depth, "gather: the data")

    def child(step: str, node: Any) -> Any:
        return map_leaves(node, visit, path + step, depth + 1)

    if isinstance(tree, Mapping):
        mapped = {key: child(f"[{_name(key)}]", node) for key, node in tree.items()}
        if type(tree) is dict or not hasattr(tree, "__setitem__"):
            return mapped
        rebuilt: Any = copy.copy(tree)  # keeps the type, and a defaultdict's factory
        for key, node in mapped.items():
            rebuilt[key] = node
        return rebuilt
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(child(f".{name}", getattr(tree, name)) for name in tree._fields))
    if isinstance(tree, list | tuple) and not all(isinstance(item, ITEM_TYPES) for item in tree):
        return type(tree)([child(f"[{index}]", node) for index, node in enumerate(tree)])
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        rebuilt = copy.copy(tree)  # __init__ may have other parameters, or side effects
        for field in dataclasses.fields(tree):
            node = child(f".{field.name}", getattr(tree, field.name))
            object.__setattr__(rebuilt, field.name, node)
        return rebuilt
    return visit(path, tree)


def _name(key: object) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)


def name_leaf(path: str) -> str:
    if not path:
        return "the data"
    return f"leaf {path[1:-1] if path.count('[') == 1 and path[0] + path[-1] == '[]' else path}"
