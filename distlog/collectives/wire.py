"""Where a group's backend needs its tensors, and calling it safely."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distlog.device import streams
from distlog.job.ranks import local_rank

HOST = torch.device("cpu")
# Host memory crosses a backend such as NCCL in pieces of this many bytes.
PIECE = 2**24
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
    counts = [(t, t._use_count()) for t in tensors if _DESTROYS_UNDER_GIL and t.is_cpu]
    collective(*tensors, **options)
    deadline = time.monotonic() + 1
    while any(t._use_count() > count for t, count in counts) and time.monotonic() < deadline:
        time.sleep(0.00005)


def all_reduce(flat: torch.Tensor, op: Any, wire: Wire) -> None:
    """Reduce a vector on `wire.home` in place."""
    if not wire.is_staged:
        run(dist.all_reduce, flat, op=op, group=wire.group)
        return
    for piece in flat.split(PIECE // flat.itemsize):
        staged = piece.to(wire.device, copy=True)
        run(dist.all_reduce, staged, op=op, group=wire.group)
        piece.copy_(staged)
