"""Comparing runs, for `show` and the report: their groups, their main keys, and which is best."""

import difflib
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distlog.run.reading.run import Run
from distlog.sinks.formatting import number
from distlog.view.findings import Findings
from distlog.view.headline import MAIN_KEYS, better, main_keys, result
from distlog.view.several import by_value, is_live


class SeedSummary(NamedTuple):
    """Of the last whole values of some runs. `runs` counts those that have a finite one."""

    mean: float
    std: float | None  # the sample's, which one run does not have
    lowest: float
    highest: float
    runs: int


@dataclass(eq=False)
class RunGroup:
    """One line of a comparison, and one curve. Without `--group-by`, each run is a group."""

    name: str
    members: dict[str, Findings]  # by the runs' names

    @property
    def runs(self) -> list[Findings]:
        return list(self.members.values())

    @property
    def has_diverged(self) -> bool:
        return any(found.divergence for found in self.runs)

    def spread(self, key: str) -> SeedSummary | None:
        results = (result(found.history, key) for found in self.runs)
        finals = [one.final for one in results if one and one.final is not None]
        values = [value for value in finals if math.isfinite(value)]
        if not values:
            return None
        # Of halves, so that the widest spread does not overflow.
        std = 2 * statistics.stdev(value / 2 for value in values) if len(values) > 1 else None
        return SeedSummary(statistics.mean(values), std, min(values), max(values), len(values))

    def cells(self, key: str) -> tuple[str, str, str]:
        """The mean with its spread, the lowest and the highest."""
        spread = self.spread(key)
        if spread is None:
            return "-", "-", "-"
        text = number(spread.mean)
        if spread.std is not None:
            text += f" ± {number(spread.std)}"
        if spread.runs < len(self.members):
            text += f" ({spread.runs} of {len(self.members)})"
        return text, number(spread.lowest), number(spread.highest)


class Sweep:
    """One snapshot of the runs.

    Attributes:
        runs: What was found in each, by its name.
        keys: The main keys, or those that match the `patterns`.
    """

    def __init__(
        self, runs: Mapping[str, Run], patterns: Sequence[str], group_by: Sequence[str]
    ) -> None:
        self.runs = {name: Findings(run) for name, run in runs.items()}
        self.patterns = patterns
        self.keys = main_keys([found.history for found in self.runs.values()], MAIN_KEYS, patterns)
        self.is_grouped = bool(group_by)
        self.groups = [RunGroup(name, {name: found}) for name, found in self.runs.items()]
        if group_by:
            self.groups = self._grouped(self._settings(group_by, may_grow=is_live(runs)))

    def best(self, key: str) -> RunGroup | None:
        """The group whose last value is best, where the key's name says which end that is."""
        rivals = [one for one in self.groups if any(key in run.history.keys for run in one.runs)]
        if len(rivals) < 2 or not better(key):
            return None
        sound = (group for group in rivals if not group.has_diverged)
        means = {group: spread.mean for group in sound if (spread := group.spread(key))}
        top = (min if better(key) == "lowest" else max)(means.values(), default=None)
        leaders = [group for group, mean in means.items() if mean == top]
        return leaders[0] if len(leaders) == 1 else None

    def _settings(self, group_by: Sequence[str], *, may_grow: bool) -> list[str]:
        """The config's dotted names for what `--group-by` was given: names, "a,b", or a section."""
        known = dict.fromkeys(name for found in self.runs.values() for name in found.config)
        names = []
        for given in group_by:
            for key in [given] if given in known else given.split(","):
                found = [name for name in known if name == key or name.startswith(f"{key}.")]
                if not (found or may_grow):  # a live run may yet add to its config
                    hint = suggestion(key, known)
                    raise ValueError(f"--group-by: no run's config has {key!r}{hint}")
                names += found or [key]
        return list(dict.fromkeys(names))

    def _grouped(self, settings: Sequence[str]) -> list[RunGroup]:
        """The runs that have equal values of these settings, under names such as "lr=0.1"."""
        members: dict[str, dict[str, Findings]] = {}
        for name, found in self.runs.items():
            label = ", ".join(f"{one}={found.config.get(one, '-')}" for one in settings)
            members.setdefault(label, {})[name] = found
        return [RunGroup(label, members[label]) for label in sorted(members, key=by_value)]


def differing(runs: Iterable[Findings]) -> dict[str, list[str]]:
    """Each run's value of each setting in which they differ."""
    configs = [found.config for found in runs]
    return {
        name: [config.get(name, "-") for config in configs]
        for name in dict.fromkeys(name for config in configs for name in config)
        if len({config.get(name) for config in configs}) > 1
    }


def suggestion(given: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [name for name in known if re.search(f"[./]{re.escape(given)}$", name)]
    close = close[:3] or difflib.get_close_matches(given, known)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
