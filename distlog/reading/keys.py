"""Telling the caller's keys from automatic ones, and choosing the few to show first."""

import re
from collections.abc import Container, Sequence

from distlog.reading.history import History
from distlog.run.order import natural_key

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


def main_keys(histories: Sequence[History], most: int) -> list[str]:
    """The training loss, a phase's loss, other results of phases, and then the rest."""
    keys = {key for history in histories for key in history.keys}
    phases = tuple(f"{name}/" for one in histories for name in one.columns.phases if name)

    def importance(key: str) -> tuple[object, ...]:
        is_loss, in_phase = key.lower().rpartition("/")[2] == "loss", key.startswith(phases)
        kind = in_phase if is_loss else 2 if in_phase else 3 if "loss" in key.lower() else 4
        return kind, key.count("/"), natural_key(key)

    own = (key for key in keys if not (is_automatic(key) or is_companion(key, keys)))
    return sorted(own, key=importance)[:most]
