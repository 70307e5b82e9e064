"""One card's load, power, temperature and clock, from NVML. It opens no CUDA context."""

import contextlib
from collections import deque
from typing import Any

from distlog.logger.health.probes.episodes import Episodes

# The software power cap is left out: it is normal at full load.
_THROTTLE_REASONS = {
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_SUSTAINED, _AMONG = 5, 10  # throttled samples, among the latest
_QUIET = 60  # samples without a trouble that end its episode


class NoCardError(Exception):
    """There is no driver, or it does not know the card."""


class Card:
    def __init__(self, uuid: str, episodes: Episodes) -> None:
        self._episodes = episodes
        self._throttled: deque[bool] = deque(maxlen=_QUIET)
        self._ecc_counts: deque[int] = deque(maxlen=_QUIET)
        try:
            import pynvml
        except ImportError as error:
            raise NoCardError from error
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            self._handle = self._find(uuid.removeprefix("GPU-").removeprefix("MIG-"))
        except pynvml.NVMLError as error:
            raise NoCardError from error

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
        load, milliwatts = self._get("UtilizationRates"), self._get("PowerUsage")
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
