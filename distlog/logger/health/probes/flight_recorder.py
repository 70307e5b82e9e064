"""This rank's latest collectives, from PyTorch's Flight Recorder. Read it only on a stall."""

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from distlog.job.threads import start_thread

_MOST_PENDING = 3  # for each group. The host runs ahead of NCCL, so the first ones matter.
_MOST_SIZES = 8
_reading = threading.Lock()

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
        for dump in (_dump_gloo, _dump_nccl):
            # These functions are private to torch. A stall is reported without them if they fail.
            with contextlib.suppress(Exception):
                found.extend(_select(json.loads(dump()).get("entries", [])))
    finally:
        _reading.release()


def _dump_gloo() -> bytes:
    return _dump("_dump_fr_trace_json")


def _dump_nccl() -> bytes:
    if not torch.cuda.is_initialized():
        return b"{}"
    # The dump queries CUDA events. A new thread is on card 0, where that could open a context.
    has_context = vars(torch._C)["_cuda_hasPrimaryContext"]  # only a CUDA build has it
    torch.cuda.set_device(next(filter(has_context, range(torch.cuda.device_count()))))
    return _dump("_dump_nccl_trace_json")


def _dump(function: str) -> bytes:
    with_entries, only_active = True, False
    return bytes(getattr(torch._C._distributed_c10d, function)(with_entries, only_active))


def _select(entries: list[dict[str, Any]]) -> Iterator[Collective]:
    ranks = _ranks_by_group()
    last = {(entry["process_group"][0], entry["is_p2p"]): entry for entry in entries}
    pending_so_far: Counter[tuple[str, bool]] = Counter()
    for entry in entries:
        group, description = entry["process_group"]
        series = group, entry["is_p2p"]
        pending = not entry["retired"] and entry["state"] != "completed"
        pending_so_far[series] += pending
        if entry is last[series] or (pending and pending_so_far[series] <= _MOST_PENDING):
            yield Collective(
                group,
                description,
                ranks.get(group, ()),
                entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
                entry["profiling_name"],
                tuple(map(tuple, entry["input_sizes"][:_MOST_SIZES])),
                pending,
                entry["is_p2p"],
            )


def _ranks_by_group() -> dict[str, Ranges]:
    """From torch's own tables, because gloo's recorder lists no ranks."""
    world = torch.distributed.distributed_c10d._world
    return {
        name: _as_ranges(sorted(world.pg_group_ranks.get(group, ())))
        for group, name in world.pg_names.copy().items()
    }


def _as_ranges(ranks: list[int]) -> Ranges:
    runs: list[range] = []
    for rank in ranks:
        if runs and (len(runs[-1]) == 1 or rank == runs[-1][-1] + runs[-1].step):
            runs[-1] = range(runs[-1].start, rank + 1, rank - runs[-1][-1])
        else:
            runs.append(range(rank, rank + 1))
    return tuple((run.start, run.stop, run.step) for run in runs)
