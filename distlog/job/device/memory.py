"""Peak memory, on an accelerator or the host."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch

from distlog.job.device import streams


def peak_memory(device: torch.device | str | int | None = None, *, reset: bool = False) -> int:
    """Peak bytes allocated on the accelerator; on the CPU, the process's peak resident set.

    Local; never waits for the device. `device` defaults to the accelerator that this process
    uses, else the CPU. `reset` starts a new peak after reading this one (on the CPU, Linux only).
    """
    device = streams.active_device() if device is None else torch.device(device)
    if device.type == "cpu":
        return peak_resident_set(reset)
    runtime: Any = torch.get_device_module(device)
    if not hasattr(runtime, "memory_stats_as_nested_dict"):
        raise ValueError(f"peak_memory: torch keeps no peak for {device}; pass device='cpu'")
    # max_memory_allocated() flattens and sorts a hundred statistics to return this one.
    statistics = runtime.memory_stats_as_nested_dict(device)
    if not statistics:
        return 0
    if reset:
        runtime.reset_peak_memory_stats(device)
    return int(statistics["allocated_bytes"]["all"]["peak"])


def allocator_figures(device: torch.device) -> dict[str, float]:
    """The Logger's memory keys for an accelerator, or none if its allocator keeps no statistics."""
    try:
        found = torch.get_device_module(device).memory_stats_as_nested_dict(device)
        return {
            "memory/peak_mib": found["allocated_bytes"]["all"]["peak"] / 2**20,
            "memory/reserved_mib": found["reserved_bytes"]["all"]["peak"] / 2**20,
            "memory/alloc_retries": found.get("num_alloc_retries", 0),
        }
    except (RuntimeError, KeyError, AttributeError):
        return {}


def peak_resident_set(reset: bool = False) -> int:
    peak = _most_resident()
    # On Linux that survives exec, so until it has grown it may be the launcher's peak. VmHWM is
    # always this process's own, but is slower to read.
    if peak <= _INHERITED:
        with contextlib.suppress(OSError, IndexError):
            peak = int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    if reset:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    return peak


def _most_resident() -> int:
    import resource  # Unix only

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


_INHERITED = _most_resident() if sys.platform == "linux" else 0
