"""Noticing where NaN and infinity begin."""

from collections.abc import Iterator

from distlog.job.ranks import name_ranks
from distlog.logger.write.rows import DraftRow, Finding
from distlog.primitives.stats import tables


class NonFiniteWatch:
    """One alert for each episode, which lasts until its key is finite again."""

    def __init__(self) -> None:
        self._broken: set[str] = set()
        self._last_broken: dict[str, int] = {}  # so that a row written again is not news

    def __call__(self, row: DraftRow) -> Iterator[Finding]:
        found = tables.non_finite(row.tables)
        if self._broken and row.is_first:
            self._broken -= (row.own_keys | row.histograms.keys()) - found.keys()
        # Keys that break together share a message.
        begun: dict[tuple[int, tuple[int, ...]], list[str]] = {}
        for key, phrase in found.items():
            last = self._last_broken.get(key, -1)
            self._last_broken[key] = max(last, row.heading.step)
            is_news = row.is_first or row.heading.step > last
            if is_news and key not in self._broken and key[0] != "_":
                self._broken.add(key)
                origin = _origin(row, key)
                begun.setdefault(origin, []).append(f"{key!r} {phrase}")
        for (step, ranks), keys in begun.items():
            named = ", ".join(keys[:20]) + (f" and {len(keys) - 20} more" if len(keys) > 20 else "")
            message = f"{named} at step {step}, from {name_ranks(ranks)}"
            yield Finding("non_finite", message, ranks, step)


def _origin(row: DraftRow, key: str) -> tuple[int, tuple[int, ...]]:
    """The earliest step and its ranks: DDP spreads a NaN to all the others within a step."""
    began = {}
    for report in row.reports:
        if key in report.broken:
            watched = report.watched.get(key)
            is_known = watched is not None and watched.broken_at is not None
            began[report.rank] = (
                (watched.broken_at or 0) if watched and is_known else row.heading.step
            )
    if not began:  # the sum of finite values overflowed
        return row.heading.step, tuple(sorted(row.senders))
    first = min(began.values())
    return first, tuple(sorted(rank for rank, step in began.items() if step == first))
