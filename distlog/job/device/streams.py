"""The one place that calls an accelerator's runtime.

Only the thread that records may call into this file: a device call from another thread can break
a CUDA graph capture. That includes dropping the last reference to an event or to pinned memory.
"""

import contextlib
from typing import Any, Protocol

import torch

from distlog.job.internals import cuda_stream_handle, has_cuda_context

_ALREADY_THERE = contextlib.nullcontext()


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end_event: Any) -> float: ...


class Stream:
    """One ordered queue of device work."""

    def __init__(self, device: torch.device, handle: int) -> None:
        self.device = device
        self._can_capture = device.type == "cuda" and handle != 0  # the default stream cannot
        self._runtime: Any = getattr(torch, device.type, None)
        current = getattr(self._runtime, "current_stream", None)
        self._native = current(device) if current else None
        self._pins = self._native is not None and hasattr(self._runtime, "Event")

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        # Leaving a stream's context selects the current device, which opens a context on it. So
        # a new thread calls `select` first.
        if self._native is None or current(self.device) is self:
            return _ALREADY_THERE
        return self._runtime.stream(self._native)  # type: ignore[no-any-return]

    def is_capturing(self) -> bool:
        return self._can_capture and torch.cuda.is_current_stream_capturing()

    def record(self, *, timed: bool, again: Event | None = None) -> Event | None:
        """An event behind the work queued so far, or None on a device without events.

        Moving an event that is no longer needed, `again`, costs less than making one.
        """
        if again is None and not hasattr(self._runtime, "Event"):
            return None
        event: Any = again or self._runtime.Event(enable_timing=timed)
        event.record(*(() if self._native is None else (self._native,)))
        return event  # type: ignore[no-any-return]

    def copy_to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Queue a copy into pinned memory. It holds garbage until a later event has passed."""
        return tensor.to("cpu", non_blocking=self._pins)

    def host_memory(self, size: int) -> tuple[torch.Tensor, Any]:
        """Zeroed bytes that `copy_into` can fill without waiting, as a tensor and as an array."""
        memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=self._pins)
        return memory, memory.numpy()

    def copy_into(self, host_memory: torch.Tensor, tensor: torch.Tensor) -> None:
        host_memory.copy_(tensor, self._pins)

    def upload(self, host_memory: torch.Tensor) -> torch.Tensor:
        return host_memory.to(self.device, non_blocking=self._pins)


_known: dict[tuple[torch.device, int], Stream] = {}


def current(device: torch.device) -> Stream | None:
    """The device's current stream, or None for the CPU."""
    if (kind := device.type) == "cpu":
        return None
    runtime: Any = getattr(torch, kind, None)
    if device.index is None and hasattr(runtime, "current_device"):
        device = torch.device(kind, runtime.current_device())
    handle = 0
    if kind == "cuda":
        handle = cuda_stream_handle(device.index)
    elif hasattr(runtime, "current_stream"):
        handle = runtime.current_stream(device).stream_id
    if (device, handle) not in _known:
        _known[device, handle] = Stream(device, handle)
    return _known[device, handle]


def of(tensor: torch.Tensor) -> Stream | None:
    return None if tensor.is_cpu else current(tensor.device)


def is_capturing(device: torch.device | None) -> bool:
    stream = None if device is None else current(device)
    return stream is not None and stream.is_capturing()


def refuse_capture(stream: Stream | None, what: str) -> None:
    if stream is not None and stream.is_capturing():
        raise RuntimeError(
            f"{what} was recorded during CUDA graph capture, where it would count once and not "
            "once per replay; record the graph's output after each replay"
        )


def select(device: torch.device | None) -> None:
    """Make `device` this thread's own. Every new thread starts on device 0, another rank's."""
    if device is not None:
        torch.get_device_module(device).set_device(device)


def card(device: torch.device) -> tuple[str, str]:
    """The card's name and UUID."""
    properties = torch.get_device_module(device).get_device_properties(device)
    return properties.name, str(getattr(properties, "uuid", ""))


def active_device() -> torch.device:
    return active_accelerator() or torch.device("cpu")


def active_accelerator() -> torch.device | None:
    """The accelerator that this process already uses, if any. Never opens a context."""
    if torch.cuda.is_initialized():
        index = torch.cuda.current_device()
        # A script that never calls set_device leaves this at 0, which is another rank's GPU.
        if index == 0:
            index = next((i for i in range(torch.cuda.device_count()) if _in_use(i)), -1)
        if index >= 0:
            return torch.device("cuda", index)
    elif torch.xpu.is_initialized():
        return torch.device("xpu", torch.xpu.current_device())
    return None


_used_gpus: set[int] = set()


def _in_use(index: int) -> bool:
    if index in _used_gpus:
        return True
    has_context = has_cuda_context(index)
    with contextlib.suppress(RuntimeError):  # a pluggable allocator keeps no statistics
        has_context = has_context and torch.cuda.max_memory_reserved(index) > 0
    if has_context:
        _used_gpus.add(index)
    return has_context


def has_float64(tensor: torch.Tensor) -> bool:
    return not tensor.is_mps
