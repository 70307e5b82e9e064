"""Choosing which of a row's keys a person is shown."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable

from distlog.run.keys import natural_key
from distlog.sinks.formatting import one_line

_WATCH_DETAILS = ("_max", "_max_rank", "_max_step")
_WORST_RANK = re.compile("_m(ax|in)(_rank)?$")
_MOST_NAMED = 3


def watch_details(keys: Collection[str]) -> set[str]:
    """The three keys that come with each watched key, and that a spike alert puts in words."""
    watched = [key.removesuffix("_max_step") for key in keys if key.endswith("_max_step")]
    return {
        key + suffix
        for key in watched
        if all(key + suffix in keys for suffix in _WATCH_DETAILS)
        for suffix in _WATCH_DETAILS
    }


def matching(keys: Collection[str], globs: Iterable[str]) -> list[str]:
    """Sorted. A final `*` does not reach a watched key's details; they have to be asked for."""
    details, found = watch_details(keys), set()
    for glob in globs:
        matches = {key for key in keys if key == glob or fnmatch.fnmatchcase(key, glob)}
        found |= matches - details if glob.endswith("*") else matches
    return sorted(found, key=natural_key)


def overview(keys: Collection[str], most: int, prefix: str = "") -> tuple[list[str], str]:
    """About `most` keys, sorted, and a phrase for the rest. The largest families go first.

    >>> overview(["loss", "lr", *(f"accuracy/{n}" for n in range(100))], 10)
    (['loss', 'lr'], '100 more: accuracy/*')
    """
    details = watch_details(keys)
    # The worst rank's value goes with its key, and takes no place of its own.
    leaders = {key: _leader(key, keys) for key in keys if key not in details}
    families: dict[str, list[str]] = {}
    for key in set(leaders.values()):
        families.setdefault(_family(key, prefix), []).append(key)
    shown: set[str] = set()
    left_out: Counter[str] = Counter()
    for name in sorted(families, key=lambda name: _priority(name, len(families[name]))):
        if len(shown) + len(families[name]) <= most:
            shown.update(families[name])
        else:
            left_out[name] = len(families[name])
    chosen = sorted((key for key, leader in leaders.items() if leader in shown), key=natural_key)
    if not left_out:
        return chosen, ""
    names = [one_line(name) for name, _ in left_out.most_common(_MOST_NAMED)]
    names += ["..."] * (len(left_out) > _MOST_NAMED)
    return chosen, f"{len(leaders) - len(chosen):,} more: {', '.join(names)}"


def _leader(key: str, keys: Collection[str]) -> str:
    base = _WORST_RANK.sub("", key)
    return base if base in keys and (key.endswith("_rank") or f"{key}_rank" in keys) else key


def _family(key: str, prefix: str) -> str:
    """A glob for the key and its like: those in its folder, or that differ only in a number."""
    folder, _, name = key.removeprefix(prefix).rpartition("/")
    family = f"{key.removesuffix(name)}*" if folder and name != "loss" else key
    return re.sub("[0-9]+", "*", family)


def _priority(family: str, size: int) -> tuple[object, ...]:
    """Small families first, and among equals the losses, the plainest name leading."""
    return size, len(family) if "loss" in family else math.inf, natural_key(family)
