"""`system=True`: the host's CPU and memory, and the card's load, power, temperature and clock."""

import contextlib
import math
import shutil
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from distlog.job.notice import describe, notice
from distlog.job.threads import start_thread

_MOST_SAMPLES = 3600  # a longer window's means are of its end

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_SHARED_MEMORY = Path("/dev/shm")
_FIRST_CPU_SPAN = 0.05  # seconds: a few of the kernel's ticks
_NEARLY_FULL = 95  # percent
_RECOVERED = 85

# The files of a cgroup's limit and use, and the lines of memory.stat that the kernel can reclaim.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")

# The software power cap is left out: it is normal at full load.
_THROTTLE_REASONS = {
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_SUSTAINED = 5  # throttled samples among the latest `_AMONG`
_AMONG = 10
_QUIET = 60  # samples without a trouble that end its episode

OnTrouble = Callable[[str, str], None]  # takes a topic and a message


class UnavailableError(Exception):
    """A source of figures cannot be used. The message is for the user."""


class SystemSampler:
    """Samples the host and the card, each on a thread that it may block without harm.

    Those threads call `on_trouble(topic, message)` once for each episode, and `on_warning(text)`
    once for each source that gives no figures.
    """

    def __init__(
        self,
        *,
        samples_host: bool,
        on_trouble: OnTrouble,
        on_warning: Callable[[str], None] = notice,
        interval: float = 1.0,
    ) -> None:
        self._episodes = Troubles(on_trouble)
        self._on_warning = on_warning
        self._interval = interval
        self._stopped = threading.Event()
        self._host = _Readings(stale_after=3 * interval + 1)
        self._card = _Readings(stale_after=3 * interval + 1)
        self._has_card = False
        if samples_host:
            start_thread("host", self._sample, lambda: Host(self._episodes), self._host)

    def watch_card(self, uuid: str) -> None:
        """Start on the card with torch's `uuid`. Only the first call counts."""
        if not self._has_card:
            self._has_card = True
            start_thread("card", self._sample, lambda: Card(uuid, self._episodes), self._card)

    def take(self) -> dict[str, float]:
        """The means since the last call, or else the latest sample again. It never blocks.

        A source that has stopped answering is left out.
        """
        return self._host.take() | self._card.take()

    def stop(self) -> None:
        """It does not wait for the threads, as a sick card may never let one go."""
        self._stopped.set()

    def _sample(self, open_source: Callable[[], "Host | Card"], samples: "_Readings") -> None:
        try:
            source = open_source()
        except UnavailableError as error:
            self._on_warning(f"system=True gives no {error}")
            return
        while not self._stopped.is_set():
            with contextlib.suppress(OSError):  # such as too many open files, which can pass
                samples.add(source.sample())
            self._stopped.wait(self._interval)


class _Readings:
    """One thread adds and another takes. There is no lock, so neither can hold the other up."""

    def __init__(self, stale_after: float) -> None:
        self._stale_after = stale_after
        self._new: deque[dict[str, float]] = deque(maxlen=_MOST_SAMPLES)
        self._latest: tuple[float, dict[str, float]] = -math.inf, {}

    def add(self, sample: dict[str, float]) -> None:
        self._latest = time.monotonic(), sample
        self._new.append(sample)

    def take(self) -> dict[str, float]:
        values = defaultdict(list)
        with contextlib.suppress(IndexError):
            while True:
                for key, value in self._new.popleft().items():
                    values[key].append(value)
        when, latest = self._latest
        if time.monotonic() - when > self._stale_after:
            return {}
        return {key: sum(some) / len(some) for key, some in values.items()} or latest


class Troubles:
    """Reports a lasting trouble once."""

    def __init__(self, on_trouble: OnTrouble) -> None:
        self._on_trouble = on_trouble
        self._open: set[str] = set()

    def update(self, topic: str, message: str, *, begins: bool, ends: bool) -> None:
        """Leave a gap between the two conditions, so that a figure at the edge is reported once."""
        if begins and topic not in self._open:
            self._open.add(topic)
            self._on_trouble(topic, message)
        elif ends:
            self._open.discard(topic)


class Host:
    def __init__(self, episodes: Troubles) -> None:
        try:
            import psutil
        except ImportError as error:
            raise UnavailableError("figures of the host: pip install psutil") from error
        self._psutil = psutil
        self._episodes = episodes
        self._cpu_before = self._cpu_seconds()
        time.sleep(_FIRST_CPU_SPAN)

    def sample(self) -> dict[str, float]:
        figures = {}
        before = self._cpu_before
        self._cpu_before = self._cpu_seconds()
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


class Card:
    """One card, through NVML, which opens no CUDA context."""

    def __init__(self, uuid: str, episodes: Troubles) -> None:
        self._episodes = episodes
        self._throttled: deque[bool] = deque(maxlen=_QUIET)
        self._ecc_counts: deque[int] = deque(maxlen=_QUIET)
        if torch.version.hip:
            raise UnavailableError("GPU figures on ROCm: it reads only NVIDIA's cards")
        try:
            import pynvml
        except ImportError as error:
            raise UnavailableError("GPU figures: pip install nvidia-ml-py") from error
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            self._handle = self._find(uuid.removeprefix("GPU-").removeprefix("MIG-"))
        except pynvml.NVMLError as error:
            why = f"NVML cannot read this card ({describe(error)})"
            raise UnavailableError(f"GPU figures: {why}") from error

    def _find(self, uuid: str) -> Any:
        """By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES."""
        try:
            return self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except self._nvml.NVMLError:  # a MIG slice has the power and clock of its whole card
            part = self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            return self._nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part)

    def _get(self, names: str, *args: int) -> Any:
        """From the first of these calls that the bindings, driver and card support, else None."""
        for name in names.split():
            with contextlib.suppress(AttributeError, self._nvml.NVMLError):
                return getattr(self._nvml, f"nvmlDeviceGet{name}")(self._handle, *args)
        return None

    def sample(self) -> dict[str, float]:
        nvml = self._nvml
        load = self._get("UtilizationRates")
        milliwatts = self._get("PowerUsage")
        mhz = self._get("ClockInfo", nvml.NVML_CLOCK_SM)
        figures = {
            "system/gpu_percent": None if load is None else load.gpu,
            "system/gpu_watts": None if milliwatts is None else milliwatts / 1000,
            "system/gpu_celsius": self._get("TemperatureV Temperature", nvml.NVML_TEMPERATURE_GPU),
            "system/gpu_mhz": mhz,
            "system/gpu_throttled": self._check_throttling(mhz),
        }
        self._check_ecc()
        return {key: float(value) for key, value in figures.items() if value is not None}

    def _check_throttling(self, mhz: int | None) -> bool | None:
        mask = self._get("CurrentClocksEventReasons CurrentClocksThrottleReasons")
        if mask is None:
            return None
        reasons = [reason for bit, reason in _THROTTLE_REASONS.items() if mask & bit]
        self._throttled.append(bool(reasons))
        message = f"the GPU is throttled ({', '.join(reasons)})"
        if reasons and mhz is not None:
            fastest = self._get("MaxClockInfo", self._nvml.NVML_CLOCK_SM)
            message += f": its clock is at {mhz}{f' of {fastest}' if fastest else ''} MHz"
        sustained = bool(reasons) and sum(list(self._throttled)[-_AMONG:]) >= _SUSTAINED
        self._episodes.update("throttled", message, begins=sustained, ends=not any(self._throttled))
        return bool(reasons)

    def _check_ecc(self) -> None:
        kind = self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC
        count = self._get("TotalEccErrors", *kind)
        if count is None:
            return
        new = count - self._ecc_counts[-1] if self._ecc_counts else 0
        self._ecc_counts.append(count)
        message = f"the GPU has new uncorrected ECC errors: {new}, which makes {count} in all"
        self._episodes.update("ecc", message, begins=new > 0, ends=count == self._ecc_counts[0])
