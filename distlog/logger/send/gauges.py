"""What a rank adds to each window about its host and its card."""

import socket
import time

import torch

from distlog.job.device import streams
from distlog.job.device.memory import peak_resident_set
from distlog.logger.arguments import Options
from distlog.logger.health.probes.peak_flops import dense_bf16_flops
from distlog.logger.health.probes.system import SystemSampler
from distlog.logger.record.intake import Intake
from distlog.logger.send.partial import Report
from distlog.run.keys import PEAK_MEMORY

_WAIT_FOR_SYSTEM = 1.0  # seconds for the first sample, so that a short job has one too


class Gauges:
    """`note_device` is for a recording thread, which alone may ask about the device."""

    def __init__(self, options: Options, intake: Intake, *, samples_host: bool) -> None:
        self._options = options
        self._intake = intake
        self._peak_flops = None if options.peak_flops == "auto" else options.peak_flops
        self._began = time.monotonic()
        self._noted: torch.device | bool | None = False
        self._has_sample = False
        self._system = None
        if options.system:
            self._system = SystemSampler(
                samples_host=samples_host, on_trouble=self._on_trouble, on_warning=self._on_warning
            )

    def note_device(self, device: torch.device | None) -> None:
        """None is the CPU."""
        if device == self._noted:
            return
        self._noted, is_auto = device, self._options.peak_flops == "auto"
        name, uuid = streams.card(device) if device and (is_auto or self._system) else ("", "")
        if self._system and device:
            self._system.watch_card(uuid)
        if is_auto:
            self._peak_flops = dense_bf16_flops(name)
            if not self._peak_flops and self._intake.rank == self._options.writer_rank:
                self._intake.warn_once(
                    "peak_flops",
                    f"peak_flops='auto' does not know {name or 'this device'}, so there is no "
                    "rate/mfu; pass its dense BF16 FLOP/s as a number",
                )

    def is_ready(self) -> bool:
        if self._system is None or time.monotonic() - self._began > _WAIT_FOR_SYSTEM:
            return True
        self._has_sample = self._has_sample or bool(self._system.take())
        return self._has_sample

    def fill(self, report: Report, device_memory: dict[str, float] | None) -> None:
        report.peak_flops = self._peak_flops
        if device_memory is None:
            report.memory = {PEAK_MEMORY: peak_resident_set() / 2**20}
        else:
            report.memory = device_memory
        if self._system:
            report.system = self._system.take()

    def stop(self) -> None:
        if self._system:
            self._system.stop()

    def _on_warning(self, text: str) -> None:
        if self._intake.rank == self._options.writer_rank:  # the other ranks would say the same
            self._intake.warn_once(text, text)

    def _on_trouble(self, topic: str, message: str) -> None:
        where = f"rank {self._intake.rank} on {socket.gethostname()}"
        self._intake.alert("hardware", f"{where}: {message}")
