"""The names of keys: which are distlog's own, and the order in which they are listed."""

import re
from collections.abc import Container

STEP_TIME = "time/step"
DATA_TIME = "time/data"
PEAK_MEMORY = "memory/peak_mib"
PEAK_MEMORY_RANK = "memory/peak_rank"
TOTALS = ("total/samples", "total/tokens", "total/flops")

_FIXED = re.compile(
    r"total/(samples|tokens|flops)"
    r"|(.+/)?(rate/(samples|tokens|mfu)|memory/(peak_mib|peak_rank|reserved_mib|alloc_retries))"
)
# These come with the worst rank's value and number. A phase puts its name in front.
_BY_RANK = re.compile(r"(?P<key>(?P<phase>.+/)??(time|system)/(?P<name>.+?))(_m(ax|in)(_rank)?)?")
_COMPANION = re.compile("(.+)_(max|min)(|_rank|_step)")


def is_automatic(key: str, keys: Container[str] | None = None) -> bool:
    """Whether distlog measured this. `keys` are its row's or run's, and tell timers from guesses.

    >>> keys = {"time/forward", "time/forward_max_rank", "time/eta", "total/loss", "total/tokens"}
    >>> sorted(key for key in keys if is_automatic(key, keys))
    ['time/forward', 'time/forward_max_rank', 'total/tokens']
    >>> is_automatic("val/time/total"), is_automatic("train/time/x")
    (True, False)
    """
    if _FIXED.fullmatch(key):
        return True
    found = _BY_RANK.fullmatch(key)
    if found is None:
        return False
    if keys is None:
        return not found["phase"] or found["name"] in ("data", "total")
    base = found["key"]
    is_watched = f"{base}_max_step" in keys
    return not is_watched and (f"{base}_max_rank" in keys or f"{base}_min_rank" in keys)


def is_timing(key: str, keys: Container[str] | None = None) -> bool:
    """Whether this is in seconds. Without `keys`, any key in a folder `time` is taken to be."""
    is_named_so = "/time/" in f"/{key}" and not key.endswith("_rank")
    return is_named_so and (keys is None or is_automatic(key, keys))


def is_position(key: str, keys: Container[str]) -> bool:
    """Whether this is a rank's number or a step, which make no curve and have no mean."""
    is_place = key.endswith(("_rank", "_step")) and is_companion(key, keys)
    return is_place or f"/{key}".endswith(f"/{PEAK_MEMORY_RANK}")


def is_watch_detail(key: str, keys: Container[str]) -> bool:
    """Whether this is one of the three keys that come with a watched key."""
    return is_companion(key, keys) and f"{leader(key, keys)}_max_step" in keys


def leader(key: str, keys: Container[str]) -> str:
    """The key that this one is a companion of, or else itself."""
    return key[: key.rindex("_m")] if is_companion(key, keys) else key


def is_companion(key: str, keys: Container[str]) -> bool:
    """Whether this says how, or where, another key was at its worst.

    >>> keys = {"loss", "loss_max", "loss_max_rank", "lr", "lr_max"}
    >>> sorted(key for key in keys if is_companion(key, keys))
    ['loss_max', 'loss_max_rank']
    """
    found = _COMPANION.fullmatch(key)
    if found is None or f"{found[1]}_{found[2]}_rank" not in keys:
        return False
    # A watched key that is logged as points has its companions in the window's row, without it.
    return found[1] in keys or f"{found[1]}_max_step" in keys


def natural_key(key: str) -> tuple[list[tuple[str, int, str]], str]:
    """For sorting, so that a run of digits counts as the number that it spells.

    >>> sorted(["t/10", "t/2", "t", "t/²"], key=natural_key)
    ['t', 't/2', 't/10', 't/²']
    """
    # By length and then by text, since int() refuses very long numbers.
    pieces = re.findall("([^0-9]*)([0-9]*)", key)
    return [(text, len(n.lstrip("0")) + bool(n), n.lstrip("0")) for text, n in pieces], key
