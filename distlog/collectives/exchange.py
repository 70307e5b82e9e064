"""Moving each rank's bytes across the process group."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distlog.device import streams
from distlog.job.ranks import local_rank

_SMALL = 2**20
_DESTROYS_UNDER_GIL = torch.__version__ < "2.11"


class Received(NamedTuple):
    buffer: torch.Tensor
    starts: list[int]


def wire_device(group: Any, own_devices: list[torch.device], on_accelerator: bool) -> torch.device:
    """Where the bytes must be for the group's backend. All ranks choose the same type."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    kind = next((k for k, backend in backends.items() if k != "cpu" and backend != "gloo"), None)
    if kind is None or ("cpu" in backends and not on_accelerator):
        return torch.device("cpu")
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    for device in (bound, *own_devices, streams.active_device()):
        if device is not None and device.type == kind:
            return device
    return torch.device(kind, local_rank() % torch.get_device_module(kind).device_count())


def run(collective: Callable[..., object], *tensors: Any, **options: Any) -> None:
    """Call a collective, and on an older torch keep its tensors until gloo has let go of them.

    Otherwise gloo's thread may be the one to free them, for which it needs the GIL, while
    `destroy_process_group()` holds the GIL and waits for that thread.
    """
    counts = [(t, t._use_count()) for t in tensors if _DESTROYS_UNDER_GIL and t.is_cpu]
    collective(*tensors, **options)
    deadline = time.monotonic() + 1
    while any(t._use_count() > count for t, count in counts) and time.monotonic() < deadline:
        time.sleep(0.00005)


def exchange(
    parts: list[torch.Tensor],
    sizes: list[int],
    device: torch.device,
    group: Any,
    dst: int | None,
) -> Received:
    """Send this rank's flat uint8 `parts`, padded to its entry in `sizes`.

    `sizes` and `dst` go by rank within the group.
    """
    own, count = dist.get_rank(group), len(sizes)
    width = max(sizes)
    starts = [0, *itertools.accumulate(sizes[:-1])]

    def empty(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    def packed(size: int) -> torch.Tensor:
        spare = size - sum(part.numel() for part in parts)
        moved = [part if part.device == device else part.to(device) for part in parts]
        return moved[0] if len(moved) == 1 and not spare else torch.cat([*moved, empty(spare)])

    def all_to_all(into: torch.Tensor, sent: torch.Tensor, ins: list[int], outs: list[int]) -> None:
        splits = {"output_split_sizes": ins, "input_split_sizes": outs}
        run(dist.all_to_all_single, into, sent, group=group, **splits)

    if width == 0:
        return Received(empty(0), starts)
    if dst is not None:
        incoming = sizes if own == dst else [0] * count
        outgoing = [sizes[own] if rank == dst else 0 for rank in range(count)]
        buffer = empty(sum(incoming))
        all_to_all(buffer, packed(sizes[own]), incoming, outgoing)
        return Received(buffer, starts)
    if device.type == "cpu" and count <= 8 and width * count <= _SMALL:
        # Sending straight to each rank takes gloo two thirds of the time that its ring does.
        buffer, copies = empty(sum(sizes)), packed(sizes[own]).repeat(count)
        all_to_all(buffer, copies, sizes, [sizes[own]] * count)
        return Received(buffer, starts)
    if width * count > 2 * sum(sizes) + _SMALL:
        # Padding every rank to the largest batch would cost more memory than the result.
        buffer = empty(sum(sizes))
        buffer.narrow(0, starts[own], sizes[own]).copy_(packed(sizes[own]))
        for source, part in zip(
            dist.get_process_group_ranks(group or dist.group.WORLD),
            buffer.split(sizes),
            strict=True,
        ):
            if len(part):
                run(dist.broadcast, part, src=source, group=group)
        return Received(buffer, starts)
    buffer = empty(width * count)
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    run(all_gather, buffer, packed(width), group=group)
    return Received(buffer, list(range(0, width * count, width)))
