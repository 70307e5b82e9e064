"""Noticing where NaN and infinity begin."""

import math
from collections.abc import Iterator

from distlog.job.ranks import name_ranks
from distlog.logger.send.partial import Measure, Rule
from distlog.logger.write.rows import Draft, Finding
from distlog.primitives.stats import tables


class NonFiniteWatch:
    """One alert for each episode, which lasts until its key is finite again."""

    def __init__(self) -> None:
        self._broken: set[str] = set()
        self._last_broken: dict[str, int] = {}  # so that a row written again is not news

    def __call__(self, row: Draft) -> Iterator[Finding]:
        found = tables.non_finite(row.partial.shared)
        if self._broken and row.is_first:
            self._broken -= (row.own_keys | row.histograms.keys()) - found.keys()
        # Keys that break together share a message.
        begun: dict[tuple[int, tuple[int, ...]], list[str]] = {}
        for key, phrase in found.items():
            last = self._last_broken.get(key, -1)
            self._last_broken[key] = max(last, row.heading.id.step)
            is_news = row.is_first or row.heading.id.step > last
            if is_news and key not in self._broken and key[0] != "_":
                self._broken.add(key)
                origin = _origin(row, row.partial.by_rank.get((Rule.BROKEN, key)))
                begun.setdefault(origin, []).append(f"{key!r} {phrase}")
        for (step, ranks), keys in begun.items():
            named = ", ".join(keys[:20]) + (f" and {len(keys) - 20} more" if len(keys) > 20 else "")
            message = f"{named} at step {step}, from {name_ranks(ranks)}"
            yield Finding("non_finite", message, ranks, step)


def _origin(row: Draft, broken: Measure | None) -> tuple[int, tuple[int, ...]]:
    """The earliest step and its ranks: DDP spreads a NaN to all the others within a step."""
    if broken is None:  # the sum of finite values overflowed
        return row.heading.id.step, tuple(sorted(row.partial.senders))
    first = min(broken.first)
    ranks = sorted(r for r, step in zip(broken.ranks, broken.first, strict=True) if step == first)
    return int(first) if math.isfinite(first) else row.heading.id.step, tuple(ranks)
