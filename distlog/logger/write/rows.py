"""Finishing a merged partial result as a row, which then passes through the stages."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from distlog.job.notice import internal_error
from distlog.logger.send.partial import Heading, Partial, Report
from distlog.logger.write.automatic import Automatic, summarise
from distlog.logger.write.copies import Copies, Doubt
from distlog.primitives.collectives.rollcall import contrast
from distlog.primitives.stats import tables
from distlog.primitives.stats.sketch import Bins
from distlog.primitives.stats.tables import StateTable


class Finding(NamedTuple):
    """An alert to be. With `once`, it is not repeated while that trouble lasts."""

    kind: str
    message: str
    ranks: Sequence[int] | None = None
    step: int | None = None
    once: Hashable = None
    key: str | None = None
    since: int | None = None
    summary: str = ""

    @classmethod
    def of_a_fault(cls, error: Exception) -> "Finding":
        return cls("internal", internal_error(error), once=repr(type(error)))


@dataclasses.dataclass(slots=True)
class DraftRow:
    """A row on its way through the stages, which may add to `values`."""

    heading: Heading
    is_first: bool  # False when it is written again
    missing: frozenset[int]
    senders: frozenset[int]
    reports: list[Report]
    tables: list[StateTable]  # merged
    values: dict[str, float]
    own_keys: frozenset[str]  # the caller's, which win over automatic ones
    histograms: dict[str, Bins]
    automatic: Automatic
    mistakes: list[Finding]  # the caller's, which no single call could see


Stage: TypeAlias = Callable[[DraftRow], Iterable[Finding]]


def finish(
    heading: Heading,
    partial: Partial,
    copies: Copies,
    missing: frozenset[int] = frozenset(),
    is_first: bool = True,
) -> DraftRow:
    merged, mistakes = _checked(partial.tables, copies)
    values, histograms = tables.finish(merged)
    if reserved := [key for key in values if key[0] == "_"]:
        values = {key: value for key, value in values.items() if key not in reserved}
        for kind, key, rank, message in tables.complaints(merged):
            mistakes.append(Finding(kind, f"on rank {rank}, {message}", [rank], once=key, key=key))
    own = frozenset(values)
    for key in tables.additive_keys(merged) if missing else ():  # they would be too low
        values.pop(key, None)
    automatic = summarise(partial.reports, heading.phase, copies, is_whole=not missing)
    for key, value in automatic.values.items():
        values.setdefault(key, value)
    return DraftRow(
        heading=heading,
        is_first=is_first,
        missing=missing,
        senders=partial.senders,
        reports=partial.reports,
        tables=merged,
        values=values,
        own_keys=own,
        histograms=histograms,
        automatic=automatic,
        mistakes=mistakes,
    )


def _checked(parts: list[StateTable], copies: Copies) -> tuple[list[StateTable], list[Finding]]:
    merged, doubt = copies.merge(parts)
    mistakes = mesh_findings(doubt)
    if conflicts := tables.conflicts(merged):
        merged = tables.select(merged, lambda key: key not in conflicts)
        for key, ops in conflicts.items():
            message = f"key {key!r} has op {contrast(ops)}, so it is dropped; use one op per key"
            ranks = [rank for rank, _ in ops]
            mistakes.append(Finding("op_mismatch", message, ranks, once=key, key=key))
    return merged, mistakes


def mesh_findings(doubt: Doubt | None) -> list[Finding]:
    """One cause often shows in many keys, so they all share one alert."""
    return [Finding("mesh", doubt.message, doubt.ranks, once="copies")] if doubt else []
