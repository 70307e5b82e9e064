"""Taking nested containers apart into named leaves, and putting them back together."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from distlog.job.checks import check_nesting

SCALAR_TYPES = (str, bytes, numbers.Real, np.bool_, PurePath)


def map_leaves(
    tree: Any,
    visit: Callable[[str, Any], Any],
    is_leaf: Callable[[str, Any], bool],
    path: str = "",
    depth: int = 0,
) -> Any:
    """A tree of the same form, with `visit(path, leaf)` in place of each leaf.

    `is_leaf(path, node)` can keep a container whole.

    >>> tree = {"a": [np.ones(1), None], "b": ["x"]}
    >>> map_leaves(tree, lambda path, leaf: path, lambda path, node: path == "['b']")
    {'a': ["['a'][0]", "['a'][1]"], 'b': "['b']"}
    """
    if hasattr(tree, "dtype") or is_leaf(path, tree):
        return visit(path, tree)
    check_nesting(depth, "gather: the data")

    def child(step: str, node: Any) -> Any:
        return map_leaves(node, visit, is_leaf, path + step, depth + 1)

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
    if isinstance(tree, list | tuple):
        return type(tree)([child(f"[{index}]", node) for index, node in enumerate(tree)])
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        rebuilt = copy.copy(tree)  # __init__ may have other parameters, or side effects
        for field in dataclasses.fields(tree):
            node = child(f".{field.name}", getattr(tree, field.name))
            object.__setattr__(rebuilt, field.name, node)
        return rebuilt
    return visit(path, tree)


def joined_strings(items: Sequence[Any]) -> str | None:
    """The items between NULs, if all are strings. Quicker than to look at each one's type."""
    try:
        return "\0".join(items)
    except TypeError:
        return None


def are_scalars(items: Sequence[Any]) -> bool:
    return joined_strings(items) is not None or all(
        issubclass(kind, SCALAR_TYPES) for kind in set(map(type, items))
    )


def is_batch(node: Any, lists: str | None) -> bool:
    """Whether a node is a list or tuple whose items are samples."""
    if isinstance(node, list):
        return lists == "batch" or are_scalars(node)
    return isinstance(node, tuple) and not hasattr(node, "_fields") and are_scalars(node)


def looks_like_samples(items: list[Any], dim: int) -> bool:
    """Whether a list holds records of one kind, plain data alone, or tensors of unequal length.

    >>> looks_like_samples([[1, 2], [3]], 0), looks_like_samples([np.ones((2, 3)), np.ones(2)], 0)
    (True, False)
    """
    if all(isinstance(item, Mapping) for item in items):
        return all(item.keys() == items[0].keys() for item in items)
    if all(dataclasses.is_dataclass(item) or hasattr(item, "_fields") for item in items):
        return len(set(map(type, items))) == 1
    if all(
        isinstance(item, torch.Tensor | np.ndarray) and -item.ndim <= dim < item.ndim
        for item in items
    ):
        are_alike = len({(item.dtype, item.ndim) for item in items}) == 1
        return are_alike and len({item.shape[dim] for item in items}) > 1
    return any(item is not None for item in items) and _is_plain(items, 0)


def _is_plain(node: Any, depth: int) -> bool:
    check_nesting(depth, "gather: the data")
    if isinstance(node, Mapping):
        node = list(node.values())
    if isinstance(node, list | tuple):
        return are_scalars(node) or all(_is_plain(item, depth + 1) for item in node)
    return node is None or isinstance(node, SCALAR_TYPES)


def describe_node(node: Any) -> str:
    """What a node is, for an error that compares ranks' structures."""
    if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
        kind = "list" if isinstance(node, list) else "tuple"
        return f"a {kind} of {len(node)} item{'s' * (len(node) != 1)}"
    return "a dict" if isinstance(node, Mapping) else f"a {type(node).__name__}"


def _name(key: object) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)


def name_leaf(path: str) -> str:
    if not path:
        return "the data"
    return f"leaf {path[1:-1] if path.count('[') == 1 and path[0] + path[-1] == '[]' else path}"
