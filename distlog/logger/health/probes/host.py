"""The host's CPU, memory and shared memory."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from distlog.logger.health.probes.episodes import Episodes

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_SHARED_MEMORY = Path("/dev/shm")
_FIRST_CPU_SPAN = 0.05  # seconds: a few of the kernel's ticks
_NEARLY_FULL, _RECOVERED = 95, 85  # percent

# The files of a cgroup's limit and use, and the lines of memory.stat that the kernel can reclaim.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")


class Host:
    def __init__(self, episodes: Episodes) -> None:
        import psutil

        self._psutil, self._episodes = psutil, episodes
        self._cpu_before = self._cpu_seconds()
        time.sleep(_FIRST_CPU_SPAN)

    def sample(self) -> dict[str, float]:
        figures = {}
        before, self._cpu_before = self._cpu_before, self._cpu_seconds()
        busy, total = (now - then for now, then in zip(self._cpu_before, before, strict=True))
        if total > 0:
            figures["system/cpu_percent"] = min(max(100 * busy / total, 0.0), 100.0)

        ram = self._psutil.virtual_memory()
        limits = [(ram.total - ram.available, ram.total, "the host")]
        with contextlib.suppress(OSError):  # not Linux
            limits += [(used, limit, "the job's cgroup") for used, limit in _cgroup_memory()]
        fullest = max(limits, key=lambda limit: limit[0] / limit[1])
        figures["system/ram_percent"] = self._check("ram", *fullest)

        with contextlib.suppress(OSError, ZeroDivisionError):  # absent, or without a limit
            shared = shutil.disk_usage(_SHARED_MEMORY)
            figures["system/shm_percent"] = self._check(
                "shm", shared.used, shared.total, "/dev/shm"
            )
        return figures

    def _cpu_seconds(self) -> tuple[float, float]:
        """Busy and in all. `psutil.cpu_percent` keeps state that the script may rely on."""
        times = self._psutil.cpu_times()._asdict()
        total = sum(s for kind, s in times.items() if "guest" not in kind)  # `user` includes those
        return total - times["idle"] - times.get("iowait", 0), total

    def _check(self, topic: str, used: int, limit: int, what: str) -> float:
        percent = 100 * used / limit
        message = (
            f"{what} is nearly out of memory: "
            f"{used / 2**20:,.0f} of {limit / 2**20:,.0f} MiB in use ({percent:.0f}%)"
        )
        self._episodes.update(
            topic, message, begins=percent >= _NEARLY_FULL, ends=percent < _RECOVERED
        )
        return percent


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Bytes in use and allowed, for each cgroup with a limit, from this process's to the root."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, reclaimable = _V1 if controllers else _V2
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUP_ROOT / controllers / group
            # A container may see its own cgroup as the root, and "max" stands for no limit.
            with contextlib.suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                limit = min(limit, int(stat.get("hierarchical_memory_limit", limit)))
                cache = sum(int(stat.get(name, 0)) for name in reclaimable)
                if limit > 0:
                    yield max(int((folder / use_file).read_text()) - cache, 0), limit
