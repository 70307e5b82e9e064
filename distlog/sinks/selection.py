"""Choosing which of a row's keys a person is shown."""

from collections import Counter
from collections.abc import Collection, Iterable

from distlog.sinks.formatting import natural_key

_DETAILS = ("_max", "_max_rank", "_max_step")


def watch_details(keys: Collection[str]) -> set[str]:
    """The three keys that come with each watched key, and that a spike alert puts in words."""
    watched = [key.removesuffix("_max_step") for key in keys if key.endswith("_max_step")]
    return {
        key + suffix
        for key in watched
        if key in keys and all(key + suffix in keys for suffix in _DETAILS)
        for suffix in _DETAILS
    }


def group_of(key: str) -> str:
    return key.rpartition("/")[0]


def most_general(keys: Iterable[str], most: int) -> list[str]:
    """At most `most` keys, sorted: first those with few neighbours, so `loss` before `loss/7`.

    >>> most_general(["acc/1", "acc/2", "acc/3", "val/loss", "loss"], 3)
    ['acc/1', 'loss', 'val/loss']
    """
    keys = list(keys)
    sizes = Counter(map(group_of, keys))
    keys.sort(key=lambda key: ("/" in key and sizes[group_of(key)], natural_key(key)))
    return sorted(keys[:most], key=natural_key)
