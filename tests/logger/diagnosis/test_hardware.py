"""Hosts and cards in real jobs. The host is real, NVML is a mock and the device is simulated."""

import time
from types import SimpleNamespace

import pynvml
import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.job.device import streams
from distlog.logger.health.probes.system import SystemSampler
from distlog.logger.send import gauges
from tests.support.fake_device import FakeDevice
from tests.support.logs import alerts, quiet, written
from tests.support.ranks import Job, on_ranks, until

pytestmark = pytest.mark.ranks


def mock_nvml(patch, is_hot):
    answers = {
        "HandleByUUID": "card",
        "UtilizationRates": SimpleNamespace(gpu=97),
        "PowerUsage": 650_000,
        "TemperatureV": 91 if is_hot else 60,
        "ClockInfo": 705 if is_hot else 1980,
        "MaxClockInfo": 1980,
        "CurrentClocksEventReasons": 0x40 if is_hot else 0x4,
        "TotalEccErrors": 0,
    }
    patch.setattr(pynvml, "nvmlInit", lambda: None)
    for name, answer in answers.items():
        patch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *args, answer=answer: answer, False)


def step_on(device, log, seconds):
    with log.timer("forward"):
        device.stream.kernel(seconds)
    device.stream.kernel(1 - seconds)  # waiting for the slowest
    log.scalar("loss", 1.0)
    log.step(flops=10**14)
    device.stream.run()


def train_on_cards(rank, directory, hot_rank):
    patch = pytest.MonkeyPatch()
    device = FakeDevice(patch)
    mock_nvml(patch, rank == hot_rank)
    patch.setattr(streams, "card", lambda device: ("NVIDIA H100 80GB HBM3", f"uuid{rank}"))
    patch.setattr(gauges, "SystemSampler", lambda **o: SystemSampler(**o, interval=0.02))
    with quiet(directory, system=True, peak_flops="auto") as log:

        def has_all_cards():
            step_on(device, log, 0.3)
            time.sleep(0.1)
            clocks = written(directory) and distlog.read(directory).by_rank("system/gpu_mhz")
            done = torch.tensor(bool(clocks) and len(clocks[max(clocks)]) == 4)
            dist.broadcast(done, 0)
            return done

        until(has_all_cards)
        for _ in range(4):
            step_on(device, log, 0.8 if rank == hot_rank else 0.3)
        until(lambda: hot_rank is None or log.scalar("x", 1) or len(alerts(directory)) == 2)


def two_hosts(rank, *args):
    pytest.MonkeyPatch().setenv("LOCAL_RANK", str(rank % 2))
    train_on_cards(rank, *args)


def test_a_throttled_card_is_named_and_its_straggler_alert_quotes_its_clock(tmp_path):
    on_ranks(4, two_hosts, tmp_path, 3)
    hardware, straggler = sorted(alerts(tmp_path), key=lambda alert: alert.kind)
    assert [(one.kind, one.ranks) for one in (hardware, straggler)] == [
        ("hardware", (3,)),
        ("straggler", (3,)),
    ]
    assert hardware.message.endswith("(hardware thermal slowdown): its clock is at 705 of 1980 MHz")
    assert "Rank 3's card ran at 705 MHz (the others' median is 1,980)" in straggler.message
    run = distlog.read(tmp_path)
    last = run.rows[-2].values
    assert (last["system/gpu_mhz_min"], last["system/gpu_mhz_min_rank"]) == (705, 3)
    assert (last["system/gpu_celsius_max"], last["system/gpu_celsius_max_rank"]) == (91, 3)
    assert last["rate/mfu"] == pytest.approx(10**14 / 989e12)
    for key in ("cpu", "ram", "shm"):
        by_rank = run.by_rank(f"system/{key}_percent")
        assert {rank for ranks in by_rank.values() for rank in ranks} == {0, 2}
        assert all(0 <= value <= 100 for ranks in by_rank.values() for value in ranks.values())


def test_a_healthy_job_names_nothing(tmp_path):
    with Job(4, train_on_cards, tmp_path, None) as job:
        job.results()
    run = distlog.read(tmp_path)
    assert (run.alerts, run.status, job.outputs) == ([], "finished", [""] * 4)
    assert {rank for ranks in run.by_rank("system/ram_percent").values() for rank in ranks} == {0}


def test_an_unknown_card_gives_one_warning_and_no_mfu(tmp_path, fake_device, monkeypatch):
    monkeypatch.setattr(streams, "card", lambda device: ("Abacus 9000", "uuid"))
    memory = distlog.sinks.Memory()
    with quiet(tmp_path, peak_flops="auto", sinks=memory) as log:
        for _ in range(4):
            step_on(fake_device, log, 0.5)
    [warning] = [one for one in memory.records if isinstance(one, distlog.sinks.Message)]
    assert warning.level == "warning" and "does not know Abacus 9000" in warning.text
    assert (written(tmp_path, "rate/mfu"), len(written(tmp_path, "time/step"))) == ({}, 3)
