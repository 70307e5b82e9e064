"""The names of keys: which are distlog's own, and the order in which they are listed."""

import re
from collections.abc import Container

_AUTOMATIC = re.compile("(^|/)(time|rate|memory|system|total)/")
_COMPANION = re.compile("(.+)_(max|min)(|_rank|_step)")


def is_automatic(key: str) -> bool:
    return bool(_AUTOMATIC.search(key))


def is_companion(key: str, keys: Container[str]) -> bool:
    """Whether this says how, or where, another key was at its worst.

    >>> keys = {"loss", "loss_max", "loss_max_rank", "lr", "lr_max"}
    >>> sorted(key for key in keys if is_companion(key, keys))
    ['loss_max', 'loss_max_rank']
    """
    found = _COMPANION.fullmatch(key)
    return found is not None and found[1] in keys and f"{found[1]}_{found[2]}_rank" in keys


def natural_key(key: str) -> tuple[list[tuple[str, int, str]], str]:
    """For sorting, so that a run of digits counts as the number that it spells.

    >>> sorted(["t/10", "t/2", "t", "t/²"], key=natural_key)
    ['t', 't/2', 't/10', 't/²']
    """
    # By length and then by text, since int() refuses very long numbers.
    pieces = re.findall("([^0-9]*)([0-9]*)", key)
    return [(text, len(n.lstrip("0")) + bool(n), n.lstrip("0")) for text, n in pieces], key
