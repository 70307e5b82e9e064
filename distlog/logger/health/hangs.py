"""Naming the collective that a stalled job waits in, and the ranks that hold it up."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from distlog.job.naming import name_ranks
from distlog.logger.health.probes.flight_recorder import Collective, Ranges

_MOST_GROUPS = 4
_MOST_VARIANTS = 3
_LONGEST_SIZES = 60
# In these, ranks may rightly give inputs of different sizes.
_UNEVEN = (":all_to_all", ":alltoall", ":scatter", ":sparse", ":coalesced", ":send", ":recv")


class _Lineage(NamedTuple):
    """Collectives that share one count. Sibling groups can have one name, so ranks count too."""

    group: str
    ranks: Ranges
    backend: str
    is_p2p: bool


class _HoldUp(NamedTuple):
    causes: list[int]  # ranks that hold the collective up, and wait for nothing else
    suspects: list[int]  # ranks that wait in another group, or left no record
    lines: list[str]


def explain_hang(
    recent: Mapping[int, Sequence[Collective]], silent: Collection[int]
) -> tuple[list[int], list[str]]:
    """The ranks to blame and lines that say why. Both are empty if nothing is pending.

    `recent` has an entry for each rank that answered, and `silent` has the others. A rank that is
    itself waiting in another group is blamed only if no rank is a plainer cause.
    """
    by_series: dict[_Lineage, dict[int, list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for rank, collectives in sorted(recent.items()):
        for one in collectives:
            series = _Lineage(one.group, one.ranks, one.name.partition(":")[0], one.is_p2p)
            by_series[series][rank].append(one)
    silent = set(silent)
    findings = [
        _explain_transfers(records) if series.is_p2p else _explain(series, records, recent, silent)
        for series, records in by_series.items()
        if any(one.pending for some in records.values() for one in some)
    ]
    findings.sort(key=lambda finding: (not finding.causes, not finding.suspects))
    lines = [line for finding in findings[:_MOST_GROUPS] for line in finding.lines]
    if others := findings[_MOST_GROUPS:]:
        lines.append(f"other groups with a pending collective: {len(others)}")
    causes = {rank for finding in findings for rank in finding.causes}
    return sorted(causes or {rank for finding in findings for rank in finding.suspects}), lines


def _explain(
    series: _Lineage,
    records: Mapping[int, Sequence[Collective]],
    recent: Mapping[int, Sequence[Collective]],
    silent: Collection[int],
) -> _HoldUp:
    """What each member of a group is doing about the group's first pending collective."""
    pending = (one for some in records.values() for one in some if one.pending)
    first = min(pending, key=lambda one: one.sequence)
    members = [rank for run in series.ranks for rank in range(*run)] or list(records)
    calls: dict[str, list[int]] = defaultdict(list)
    elsewhere: dict[str, list[int]] = defaultdict(list)
    absent, unheard, unrecorded, finished = [], [], [], []
    for rank in members:
        own = records.get(rank, ())
        if call := next((c for c in own if c.sequence == first.sequence and c.pending), None):
            calls[_name_call(call)].append(rank)
        elif any(one.sequence >= first.sequence for one in own):
            finished.append(rank)
        elif rank in silent:
            unheard.append(rank)
        elif rank not in recent or (not recent[rank] and first.sequence > 1):
            unrecorded.append(rank)
        elif other := next((one for one in recent[rank] if one.pending), None):
            elsewhere[f"{other.name} of {_name_group(other)}"].append(rank)
        else:
            absent.append(rank)

    (usual, waiting), *variants = sorted(calls.items(), key=lambda call: -len(call[1]))
    odd = [rank for _, ranks in variants for rank in ranks]
    if variants and len(variants[0][1]) == len(waiting):  # no majority says which call is right
        odd += waiting
    lines = [
        f"{usual}, collective {first.sequence} of {_name_group(first)}, "
        f"is pending on {name_ranks(waiting)}",
        *_list("a different collective on {ranks}: {what}", dict(variants)),
        *_list("not reached by {ranks}, waiting in {what}", elsewhere),
    ]
    for label, ranks in (
        ("not reached by", absent),
        ("no answer from", unheard),
        ("no record from", unrecorded),
        ("already finished on", finished),
    ):
        if ranks:
            lines.append(f"  {label} {name_ranks(ranks)}")
    if series.ranks and len(waiting) == len(members):
        lines.append("  every rank of the group has called it")
    blocked = [rank for ranks in elsewhere.values() for rank in ranks]
    return _HoldUp(absent + unheard + odd, blocked + unrecorded, lines)


def _explain_transfers(records: Mapping[int, Sequence[Collective]]) -> _HoldUp:
    """Sends and receives involve two ranks only, so the rest of the group is not to blame."""
    calls: dict[str, list[int]] = defaultdict(list)
    for rank, own in records.items():
        if call := next((one for one in own if one.pending), None):
            calls[f"{call.name} of {_name_group(call)}"].append(rank)
    return _HoldUp([], [], ["sends or receives are pending", *_list("on {ranks}: {what}", calls)])


def _list(template: str, ranks_by_call: Mapping[str, list[int]]) -> list[str]:
    listed = list(ranks_by_call.items())
    if rest := [rank for _, ranks in listed[_MOST_VARIANTS:] for rank in ranks]:
        listed[_MOST_VARIANTS:] = [("others", sorted(rest))]
    return ["  " + template.format(ranks=name_ranks(ranks), what=what) for what, ranks in listed]


def _name_call(call: Collective) -> str:
    """Equal for calls that match."""
    if not call.sizes or call.name.endswith("barrier") or any(op in call.name for op in _UNEVEN):
        return call.name
    sizes = ", ".join(str(list(size)) for size in call.sizes)
    if len(sizes) > _LONGEST_SIZES:
        sizes = f"{sizes[:_LONGEST_SIZES]}... ({sum(map(math.prod, call.sizes))} values)"
    return f"{call.name} of {sizes}"


def _name_group(call: Collective) -> str:
    described = call.description not in ("", "undefined")
    return f"group {call.group}" + (f" ({call.description})" if described else "")
