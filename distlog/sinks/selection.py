"""What a person is shown of a row: the caller's keys, then a few words on speed and memory."""

import fnmatch
import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from distlog.run import keys as names
from distlog.run.records import Row
from distlog.sinks.formatting import number, one_line, seconds

_MOST_KEYS = 50
_MOST_NAMED = 3  # of the families that are left out
# When an automatic key stands out.
_FAR_FROM_THE_MEAN = 0.25
_MUCH_OF_A_STEP = 0.2
_NEARLY_FULL = 90  # percent


class Reading(NamedTuple):
    """A row as a person reads it."""

    values: dict[str, float]  # the caller's, or those that were asked for
    left_out: str  # a phrase for the caller's keys that did not fit
    speed: list[str]
    standouts: list[str]


def reading(row: Row, globs: tuple[str, ...] | None) -> Reading:
    prefix = f"{row.phase}/" if row.phase else ""
    shown, left_out, measured = _choose(tuple(row.values), prefix, globs)
    values = {key: row.values[key] for key in shown}
    automatic = {key.removeprefix(prefix): row.values[key] for key in measured}
    return Reading(values, left_out, list(_speed(automatic)), list(_standouts(automatic)))


def own_keys(keys: Collection[str]) -> list[str]:
    """Those that the caller logged. A spike alert puts a watched key's details in words."""
    return [k for k in keys if not names.is_automatic(k, keys) and not names.is_companion(k, keys)]


def overview(keys: Collection[str], most: int, prefix: str = "") -> tuple[list[str], str]:
    """At most `most` keys, sorted, and a phrase for the rest. The largest families are left out.

    >>> overview(["loss", "lr", *(f"accuracy/{n}" for n in range(100))], 10)
    (['loss', 'lr'], '100 more: accuracy/*')
    """
    families: dict[str, list[str]] = {}
    for key in keys:
        families.setdefault(_family(key, prefix), []).append(key)
    shown: list[str] = []
    left_out: Counter[str] = Counter()
    for name in sorted(families, key=lambda name: _priority(name, len(families[name]))):
        if len(shown) + len(families[name]) <= most:
            shown += families[name]
        else:
            left_out[name] = len(families[name])
    shown.sort(key=names.natural_key)
    if not left_out:
        return shown, ""
    largest = [one_line(name) for name, _ in left_out.most_common(_MOST_NAMED)]
    largest += ["..."] * (len(left_out) > _MOST_NAMED)
    return shown, f"{left_out.total():,} more: {', '.join(largest)}"


@functools.lru_cache(maxsize=16)  # row after row has the same keys
def _choose(
    keys: tuple[str, ...], prefix: str, globs: tuple[str, ...] | None
) -> tuple[list[str], str, list[str]]:
    """The keys to show, a phrase for those left out, and the automatic keys to put in words."""
    every = set(keys)
    if globs is None:
        shown, left_out = overview(own_keys(every), _MOST_KEYS, prefix)
        automatic = [key for key in keys if names.is_automatic(key, every)]
    else:
        shown, left_out = _matching(every, globs), ""
        automatic = []
    # The caller's keys come first, and of them those without a folder, as the loss is.
    shown.sort(key=lambda key: (names.is_automatic(key, every), "/" in key.removeprefix(prefix)))
    return shown, left_out, automatic


def _matching(keys: set[str], globs: tuple[str, ...]) -> list[str]:
    """A final `*` does not reach a watched key's details; they have to be asked for."""
    details = {key for key in keys if names.is_watch_detail(key, keys)}
    found: set[str] = set()
    for glob in globs:
        matches = {key for key in keys if key == glob or fnmatch.fnmatchcase(key, glob)}
        found |= matches - details if glob.endswith("*") else matches
    return sorted(found, key=names.natural_key)


def _family(key: str, prefix: str) -> str:
    """A glob for the key and its like: those in its folder, or that differ only in a number."""
    folder, _, name = key.removeprefix(prefix).rpartition("/")
    family = f"{key.removesuffix(name)}*" if folder and name != "loss" else key
    return re.sub("[0-9]+", "*", family)


def _priority(family: str, size: int) -> tuple[object, ...]:
    """Small families first, and among equals the losses, the plainest name leading."""
    return size, len(family) if "loss" in family else math.inf, names.natural_key(family)


def _speed(automatic: Mapping[str, float]) -> Iterator[str]:
    if names.STEP_TIME in automatic:
        yield f"{seconds(automatic[names.STEP_TIME])}/step"
    if "time/total" in automatic:
        yield f"took {seconds(automatic['time/total'])}"
    for unit in ("samples", "tokens"):
        if f"rate/{unit}" in automatic:
            yield f"{_short(automatic[f'rate/{unit}'])} {unit}/s"
    if "rate/mfu" in automatic:
        yield f"MFU {automatic['rate/mfu']:.1%}"
    if names.PEAK_MEMORY in automatic:
        size = automatic[names.PEAK_MEMORY]
        yield f"peak {size:.0f} MiB" if size < 1024 else f"peak {size / 1024:.1f} GiB"


def _standouts(automatic: Mapping[str, float]) -> Iterator[str]:
    step_time = automatic.get(names.STEP_TIME) or math.inf
    if (share := automatic.get(names.DATA_TIME, 0) / step_time) > _MUCH_OF_A_STEP:
        yield f"waiting for data {share:.0%}"
    if retries := automatic.get("memory/alloc_retries"):
        yield f"{retries:,.0f} allocator retries"
    for key, worst in automatic.items():
        if f"{key}_rank" not in automatic or (leader := names.leader(key, automatic)) == key:
            continue
        gap = abs(worst - automatic[leader])
        is_far = gap > _FAR_FROM_THE_MEAN * automatic[leader]
        where = f"on rank {automatic[f'{key}_rank']:.0f}"
        if names.is_timing(leader):
            if is_far and gap > _MUCH_OF_A_STEP * step_time:
                yield f"{one_line(leader)} {seconds(worst)} {where}"
        elif is_far or (leader.endswith(("ram_percent", "shm_percent")) and worst > _NEARLY_FULL):
            yield f"{one_line(leader)} {number(worst)} {where}"


def _short(value: float) -> str:
    """
    >>> [_short(value) for value in (0.5, 950.2, 15_042, 999_999, 2.5e9)]
    ['0.5', '950', '15k', '1M', '2.5G']
    """
    for power, letter in enumerate(("", "k", "M", "G")):
        if abs(value) < 999.5 * 1000**power:
            return f"{value / 1000**power:.3g}{letter}"
    return number(value)
