"""This rank's latest collectives, from PyTorch's Flight Recorder. Read it only on a stall."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from distlog.job import internals
from distlog.job.threads import start_thread

_MOST_PENDING = 3  # for each group. The host runs ahead of NCCL, so the first ones matter.
_MOST_SIZES = 8
_reading = threading.Lock()

Entry = dict[str, Any]
Ranges = tuple[tuple[int, int, int], ...]


class Collective(NamedTuple):
    group: str
    description: str
    # The group's global ranks as (start, stop, step), which stays short in a large job.
    # Empty if they are unknown.
    ranks: Ranges
    sequence: int
    name: str  # with its backend, as in "nccl:all_reduce"
    sizes: tuple[tuple[int, ...], ...]  # of the inputs
    pending: bool
    is_p2p: bool = False  # a send or receive, whose `sequence` is not the whole group's


def recent_collectives(seconds: float) -> list[Collective]:
    """Each group's first pending collectives and its last one, oldest first.

    Empty where the recorder is off or absent. A sick card can block the read, so this returns what
    it has after `seconds`, and nothing while an earlier read is still blocked.
    """
    found: list[Collective] = []
    if _reading.acquire(blocking=False):
        start_thread("flight-recorder", _read, found).join(seconds)
    return found.copy()


def _read(found: list[Collective]) -> None:
    try:
        # A stall is reported without collectives if a card is broken, or torch renames a field.
        with contextlib.suppress(RuntimeError, LookupError, TypeError, ValueError):
            ranks = _ranks_by_group()
            for entries in internals.recorded_collectives():
                found.extend(_select(_collectives(entries, ranks)))
    finally:
        _reading.release()


def _collectives(entries: list[Entry], ranks: dict[str, Ranges]) -> list[Collective]:
    """torch leaves some entries pending for good, so later entries decide what has finished."""
    found: list[Collective] = []
    batches: dict[tuple[str, int, int], Collective] = {}
    completed_later: set[str] = set()  # groups
    for entry in reversed(entries):
        one = _collective(entry, ranks)
        # The older NCCL retires only the "coalesced" entry that follows a batch of operations.
        numbers = one.group, entry["collective_seq_id"], entry["p2p_seq_id"]
        if one.name.endswith(":coalesced"):
            batches[numbers] = one
        elif batch := batches.get(numbers):
            one = one._replace(pending=batch.pending)
            if found[-1] is batch:  # its operations say more
                found.pop()
        # A call that raised is never retired. But NCCL runs a group's collectives in order.
        if one.name.startswith("nccl") and not one.is_p2p:
            if one.group in completed_later:
                one = one._replace(pending=False)
            elif entry["state"] == "completed" and numbers not in batches:
                completed_later.add(one.group)
        found.append(one)
    return found[::-1]


def _collective(entry: Entry, ranks: dict[str, Ranges]) -> Collective:
    group, description = entry["process_group"]
    sizes, outputs = entry["input_sizes"], entry.get("output_sizes", [])
    if entry["profiling_name"].endswith(":all_gather") and any(o != outputs[0] for o in outputs):
        sizes = outputs  # the inputs of an uneven one rightly differ between ranks
    return Collective(
        group,
        description,
        ranks.get(group, ()),
        sequence=entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        name=entry["profiling_name"],
        sizes=tuple(map(tuple, sizes[:_MOST_SIZES])),
        pending=not entry["retired"] and entry["state"] != "completed",
        is_p2p=entry["is_p2p"],
    )


def _select(collectives: list[Collective]) -> Iterator[Collective]:
    last = {(one.group, one.is_p2p): one for one in collectives}
    pending_so_far: Counter[tuple[str, bool]] = Counter()
    for one in collectives:
        series = one.group, one.is_p2p
        pending_so_far[series] += one.pending
        if one is last[series] or (one.pending and pending_so_far[series] <= _MOST_PENDING):
            yield one


def _ranks_by_group() -> dict[str, Ranges]:
    """From the groups themselves, because gloo's recorder lists no ranks."""
    ranks = {}
    for group in internals.process_groups():
        with contextlib.suppress(RuntimeError, KeyError):  # it has no name, or has just gone
            ranks[group.group_name] = _as_ranges(sorted(dist.get_process_group_ranks(group)))
    return ranks


def _as_ranges(ranks: list[int]) -> Ranges:
    runs: list[range] = []
    for rank in ranks:
        if runs and (len(runs[-1]) == 1 or rank == runs[-1][-1] + runs[-1].step):
            runs[-1] = range(runs[-1].start, rank + 1, rank - runs[-1][-1])
        else:
            runs.append(range(rank, rank + 1))
    return tuple((run.start, run.stop, run.step) for run in runs)
