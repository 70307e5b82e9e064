"""Noticing where NaN and infinity begin."""

import math

from distlog.job.ranks import name_ranks
from distlog.logger.merge import Merged


class NonFiniteWatch:
    def __init__(self) -> None:
        self._broken: set[str] = set()

    def see(self, step: int, merged: Merged) -> list[tuple[list[int], str]]:
        """The ranks and a message for each episode that begins in this row.

        An episode lasts until its key is finite again. Keys that break together share a message.
        """
        self._broken = {
            k for k in self._broken if not math.isfinite(merged.values.get(k, math.nan))
        }
        begun: dict[tuple[int, ...], list[str]] = {}
        for key, ranks in merged.non_finite.items():
            if key not in self._broken:
                self._broken.add(key)
                begun.setdefault(tuple(ranks), []).append(f"{key!r} is {merged.values[key]}")
        found = []
        for origin, keys in begun.items():
            named = ", ".join(keys[:20]) + (f" and {len(keys) - 20} more" if len(keys) > 20 else "")
            found.append((list(origin), f"{named} at step {step}, from {name_ranks(origin)}"))
        return found
