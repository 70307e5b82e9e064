"""The host for real, cgroups from files, and NVML at its boundary."""

import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from distlog.job.threads import own_threads
from distlog.logger.health.probes import system
from distlog.logger.health.probes.system import Card, Host, SystemSampler, Troubles
from tests.support.ranks import TIMEOUT, until

MIB = 2**20
FIGURES = {
    "system/gpu_percent": 97,
    "system/gpu_watts": 650.5,
    "system/gpu_celsius": 71,
    "system/gpu_mhz": 1200,
    "system/gpu_throttled": 0,
}


@pytest.fixture
def troubles():
    return []


@pytest.fixture
def episodes(troubles):
    return Troubles(lambda *trouble: troubles.append(trouble))


@pytest.fixture
def start(troubles):
    samplers, before = [], set(own_threads())

    def start(samples_host=False, interval=0.01):
        def note(*trouble):
            troubles.append(trouble)

        samplers.append(
            SystemSampler(
                samples_host=samples_host, on_trouble=note, on_warning=note, interval=interval
            )
        )
        return samplers[-1]

    yield start
    for sampler in samplers:
        sampler.stop()
    until(lambda: set(own_threads()) <= before)


@pytest.fixture
def nvml(monkeypatch):
    """What each call answers. A callable is called, and a missing call is not supported."""
    answers = {
        "HandleByUUID": {"GPU-abc": "card", "MIG-def": "slice"}.get,
        "DeviceHandleFromMigDeviceHandle": {"slice": "card"}.get,
        "UtilizationRates": SimpleNamespace(gpu=97),
        "PowerUsage": 650_500,
        "TemperatureV": 71,
        "Temperature": None,
        "ClockInfo": 1200,
        "MaxClockInfo": 1980,
        "CurrentClocksEventReasons": 0x4,
        "CurrentClocksThrottleReasons": None,
        "TotalEccErrors": 2,
    }

    def function(name):
        def call(handle, *_):
            assert "Handle" in name or handle == "card"
            answer = answers[name](handle) if callable(answers[name]) else answers[name]
            if answer is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer

        return call

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name in answers:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function(name), raising=False)
    return answers


def test_the_host_is_sampled_at_once_and_the_scripts_cpu_percent_is_left_alone(start, monkeypatch):
    monkeypatch.delattr(psutil, "cpu_percent")
    sampler = start(samples_host=True, interval=1000)
    figures = until(sampler.take)
    assert set(figures) == {f"system/{kind}_percent" for kind in ("cpu", "ram", "shm")}
    assert all(0 <= value <= 100 for value in figures.values())
    assert figures["system/ram_percent"] > psutil.virtual_memory().percent - 10
    assert sampler.take() == figures


def test_a_busy_core_shows(episodes):
    probe, began, cpu = Host(episodes), time.monotonic(), time.process_time()
    probe.sample()
    while time.process_time() < cpu + 0.2:
        pass
    percent = probe.sample()["system/cpu_percent"]
    assert percent > 0.5 * 100 * 0.2 / (time.monotonic() - began) / psutil.cpu_count()


@pytest.fixture(params=["v1", "v2"])
def cgroup(request, tmp_path, monkeypatch):
    """Writes a cgroup's files, in MiB. The process is in job/step, on a host that is 10% full."""
    v1 = request.param == "v1"
    (tmp_path / "own").write_text("5:cpu:/\n4:memory:/job/step\n0::/" if v1 else "0::/job/step\n")
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "_SHARED_MEMORY", tmp_path / "absent")
    ram = SimpleNamespace(total=10_000 * MIB, available=9_000 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)

    def write(path, limit, used, cache=0):
        folder = tmp_path / ("memory" if v1 else "") / path
        folder.mkdir(parents=True, exist_ok=True)
        names = ("limit_in_bytes", "usage_in_bytes") if v1 else ("max", "current")
        limit = limit * MIB if limit else (2**63 - 4096 if v1 else "max")
        for name, value in zip(names, (limit, used * MIB), strict=True):
            (folder / f"memory.{name}").write_text(f"{value}\n")
        prefix, half = "total_" if v1 else "", cache * MIB // 2
        stat = f"{prefix}shmem {MIB}\n{prefix}active_file {half}\n{prefix}inactive_file {half}\n"
        (folder / "memory.stat").write_text(stat)

    return write


def test_ram_is_of_the_tightest_limit_without_page_cache(cgroup, episodes, troubles):
    probe = Host(episodes)
    cgroup("job/step", None, 500)
    assert probe.sample()["system/ram_percent"] == 10
    cgroup("job/step", 2000, 500)
    assert probe.sample()["system/ram_percent"] == 25
    cgroup("job", 1000, 1000, cache=400)
    assert probe.sample()["system/ram_percent"] == 60
    assert troubles == []


def test_a_container_sees_its_own_cgroup_as_the_root(cgroup, episodes):
    cgroup("", 1000, 700)
    assert Host(episodes).sample()["system/ram_percent"] == 70


def test_nearly_full_memory_is_reported_once_for_each_episode(cgroup, episodes, troubles):
    probe = Host(episodes)
    for used in (900, 960, 940, 990, 500, 970):
        cgroup("job", 1000, used)
        probe.sample()
    text = "the job's cgroup is nearly out of memory: {}0 of 1,000 MiB in use ({}%)"
    assert troubles == [("ram", text.format(percent, percent)) for percent in (96, 97)]


def test_nearly_full_shared_memory_is_reported(monkeypatch, episodes, troubles):
    usage = SimpleNamespace(used=63 * MIB, total=64 * MIB)
    monkeypatch.setattr(system.shutil, "disk_usage", lambda path: usage)
    Host(episodes).sample()
    assert ("shm", "/dev/shm is nearly out of memory: 63 of 64 MiB in use (98%)") in troubles


def test_a_missing_psutil_is_named(start, troubles, monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    sampler = start(samples_host=True)
    assert "pip install psutil" in until(lambda: troubles)[0][0]
    assert sampler.take() == {}


@pytest.mark.parametrize("uuid", ["abc", "GPU-abc", "def"])
def test_a_card_or_a_slice_is_found_by_its_uuid(nvml, start, troubles, uuid):
    sampler = start()
    sampler.watch_card(uuid)
    assert (until(sampler.take), troubles) == (FIGURES, [])


def test_older_calls_stand_in_and_unsupported_figures_are_left_out(nvml, episodes, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperatureV")
    nvml.update(Temperature=71, CurrentClocksEventReasons=None, CurrentClocksThrottleReasons=0)
    nvml.update(UtilizationRates=None, TotalEccErrors=None)
    assert Card("abc", episodes).sample() | {"system/gpu_percent": 97} == FIGURES


@pytest.mark.filterwarnings("error")  # as which pytest reports an exception on a thread
@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("pynvml", "pip install nvidia-ml-py"),
        ("driver", "NVML Shared Library Not Found"),
        ("card", "NVML cannot read this card"),
        ("nvidia", "ROCm"),
    ],
)
def test_a_card_without_figures_gives_one_warning(
    nvml, start, troubles, monkeypatch, missing, cause
):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    if missing == "pynvml":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    if missing == "driver":
        monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    if missing == "nvidia":
        monkeypatch.setattr(torch.version, "hip", "6.4")
    before, sampler = set(own_threads()), start()
    for _ in range(2):
        sampler.watch_card("unknown" if missing == "card" else "abc")
    until(lambda: set(own_threads()) <= before)
    [[warning]] = troubles
    assert warning.startswith("system=True gives no GPU figures") and cause in warning
    assert sampler.take() == {}


def test_only_sustained_throttling_is_reported_and_once(nvml, episodes, troubles):
    card = Card("abc", episodes)

    def reports_after(masks):
        for nvml["CurrentClocksEventReasons"] in masks:
            card.sample()
        return len(troubles)

    assert reports_after([0x4] * 20 + [0x40, 0, 0, 0, 0] * 10) == 0
    assert reports_after(([0x48] * 10 + [0] * 20) * 3) == 1
    assert reports_after([0] * 60 + [0x80] * 5) == 2
    assert troubles[0] == (
        "throttled",
        "the GPU is throttled (hardware slowdown, hardware thermal slowdown): "
        "its clock is at 1200 of 1980 MHz",
    )


def test_only_new_ecc_errors_are_reported(nvml, episodes, troubles):
    card = Card("abc", episodes)
    for nvml["TotalEccErrors"] in [2, 2, 3, 4, 4, 5] + [5] * 60 + [7]:
        card.sample()
    text = "the GPU has new uncorrected ECC errors: {}, which makes {} in all"
    assert troubles == [("ecc", text.format(1, 3)), ("ecc", text.format(2, 7))]


def test_means_then_the_latest_sample_then_nothing_from_a_hung_card(nvml, start, monkeypatch):
    masks, hung, recovered = [0, 0, 0, 0x20], threading.Event(), threading.Event()
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=time.sleep)
    monkeypatch.setattr(system, "time", clock)

    def reasons(handle):
        if masks:
            return masks.pop(0)
        hung.set()
        return recovered.wait(TIMEOUT)

    nvml["CurrentClocksEventReasons"] = reasons
    sampler = start(samples_host=True)
    sampler.watch_card("abc")
    try:
        assert hung.wait(TIMEOUT)
        assert [sampler.take()["system/gpu_throttled"] for _ in range(2)] == [0.25, 1]
        clock.monotonic = lambda: 10
        assert not FIGURES.keys() & until(sampler.take).keys()  # the host carries on
        sampler.stop()
    finally:
        recovered.set()
