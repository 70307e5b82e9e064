"""Moving data across the process group, on the device that its backend needs."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distlog.job.device import streams
from distlog.job.internals import use_count
from distlog.job.ranks import local_rank

HOST = torch.device("cpu")
# Host memory crosses a backend such as NCCL in pieces of this many bytes.
_PIECE = 2**23
_SMALL = 2**20
_WIDEST_DTYPE = 16
_DESTROYS_UNDER_GIL = torch.__version__ < "2.11"


class Wire(NamedTuple):
    """How some data crosses a group. With `is_staged`, it is host data that passes a device."""

    group: Any
    device: torch.device
    is_host: bool
    is_staged: bool

    @property
    def home(self) -> torch.device:
        """Where the whole of the data is kept."""
        return HOST if self.is_staged else self.device


class Received(NamedTuple):
    """Rank r's bytes begin at `starts[r]`."""

    buffer: torch.Tensor
    starts: list[int]


def wire_for(group: Any, own_devices: Iterable[torch.device], on_accelerator: bool) -> Wire:
    """All ranks must agree on `on_accelerator`, and then choose the same type of device."""
    device = _accelerator(group, own_devices, on_accelerator)
    if device is None:
        return Wire(group, HOST, is_host=True, is_staged=False)
    return Wire(group, device, is_host=False, is_staged=not on_accelerator)


def _accelerator(
    group: Any, own_devices: Iterable[torch.device], on_accelerator: bool
) -> torch.device | None:
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    kind = next((k for k, backend in backends.items() if k != "cpu" and backend != "gloo"), None)
    if kind is None or ("cpu" in backends and not on_accelerator):
        return None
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
    counts = [(t, use_count(t)) for t in tensors if _DESTROYS_UNDER_GIL and t.is_cpu]
    collective(*tensors, **options)
    deadline = time.monotonic() + 1
    while any(use_count(t) > count for t, count in counts) and time.monotonic() < deadline:
        time.sleep(0.00005)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A small tensor on `device`. From the host, that does not wait for the device."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def all_reduce(flat: torch.Tensor, op: Any, wire: Wire) -> None:
    """Reduce a vector on `wire.home` in place."""
    if not wire.is_staged:
        run(dist.all_reduce, flat, op=op, group=wire.group)
        return
    for piece in flat.split(_PIECE // flat.itemsize):
        staged = piece.to(wire.device, copy=True)
        run(dist.all_reduce, staged, op=op, group=wire.group)
        piece.copy_(staged)


def exchange(parts: list[torch.Tensor], sizes: list[int], wire: Wire, dst: int | None) -> Received:
    """Send this rank's flat uint8 `parts`, padded to its entry in `sizes`.

    `sizes` and `dst` go by rank within the group. The buffer is on `wire.home`.
    """
    if not wire.is_staged:
        return _exchange_whole(parts, sizes, wire, dst)
    own = dist.get_rank(wire.group)
    starts = starts_of(sizes)
    sent = _packed(parts, sizes[own], HOST)
    is_receiver = dst in (None, own)
    buffer = _empty(sum(sizes) if is_receiver else 0, HOST)
    for low in range(0, sum(sizes), _PIECE):
        # Each round brings one stretch of the result, from the ranks whose bytes lie in it.
        firsts = [max(low, start) for start in starts]
        shares = [
            max(min(low + _PIECE, start + size) - first, 0)
            for start, size, first in zip(starts, sizes, firsts, strict=True)
        ]
        piece = sent[firsts[own] - starts[own] :][: shares[own]]
        staged, places = _exchange_whole([piece], shares, wire, dst)
        if is_receiver:
            arrived = staged.cpu()
            for first, place, share in zip(firsts, places, shares, strict=True):
                if share:
                    buffer[first : first + share] = arrived[place : place + share]
        del staged
    return Received(buffer, starts)


def _exchange_whole(
    parts: list[torch.Tensor], sizes: list[int], wire: Wire, dst: int | None
) -> Received:
    group = wire.group
    device = wire.device
    own = dist.get_rank(group)
    count = len(sizes)
    width = max(sizes)
    if width == 0:
        return Received(_empty(0, device), starts_of(sizes))
    if dst is not None and not wire.is_host:
        return _send_in_pairs(parts, sizes, wire, dst)
    if dst is not None or (wire.is_host and count <= 8 and width * count <= _SMALL):
        # Sending straight to each rank takes gloo two thirds of the time that its ring does.
        incoming = sizes if dst in (None, own) else [0] * count
        outgoing = [sizes[own] if dst in (None, rank) else 0 for rank in range(count)]
        buffer = _empty(sum(incoming), device)
        sent = _packed(parts, sizes[own], device)
        copies = sent.repeat(count) if dst is None else sent
        splits = {"output_split_sizes": incoming, "input_split_sizes": outgoing}
        run(dist.all_to_all_single, buffer, copies, group=group, **splits)
        return Received(buffer, starts_of(sizes))
    if width * count > 2 * sum(sizes) + _SMALL:
        # Padding every rank to the largest batch would cost more memory than the result.
        buffer = _empty(sum(sizes), device)
        shares = buffer.split(sizes)
        shares[own].copy_(_packed(parts, sizes[own], device))
        for source, share in zip(_global_ranks(group), shares, strict=True):
            if len(share):
                run(dist.broadcast, share, src=source, group=group)
        return Received(buffer, starts_of(sizes))
    buffer = _empty(width * count, device)
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    run(all_gather, buffer, _packed(parts, width, device), group=group)
    return Received(buffer, list(range(0, width * count, width)))


def _send_in_pairs(parts: list[torch.Tensor], sizes: list[int], wire: Wire, dst: int) -> Received:
    """NCCL's all-to-all would connect every pair of ranks, even those with nothing to send."""
    # Empty ranks send too: if this is the group's first call, NCCL needs every rank in it.
    sizes = [size or _WIDEST_DTYPE for size in sizes]
    own = dist.get_rank(wire.group)
    ranks = _global_ranks(wire.group)
    sent = _packed(parts, sizes[own], wire.device)
    buffer = _empty(sum(sizes) if own == dst else 0, wire.device)
    if own == dst:
        shares = dict(zip(ranks, buffer.split(sizes), strict=True))
        shares.pop(ranks[own]).copy_(sent)
        calls = [dist.P2POp(dist.irecv, share, rank, wire.group) for rank, share in shares.items()]
    else:
        calls = [dist.P2POp(dist.isend, sent, ranks[dst], wire.group)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()  # on an accelerator only the stream waits
    return Received(buffer, starts_of(sizes))


def _global_ranks(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def starts_of(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


def _empty(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _packed(parts: list[torch.Tensor], size: int, device: torch.device) -> torch.Tensor:
    spare = size - sum(part.numel() for part in parts)
    moved = [part.to(device) for part in parts]
    return moved[0] if len(moved) == 1 and not spare else torch.cat([*moved, _empty(spare, device)])
