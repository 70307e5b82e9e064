"""NVML, the card's peak speed and NCCL's Flight Recorder, on real hardware."""

import pytest
import torch
import torch.distributed as dist

from distlog.logger.health.probes.flight_recorder import recent_collectives
from distlog.logger.health.probes.peak_flops import dense_bf16_flops
from distlog.logger.health.probes.system import SystemSampler
from tests.support.ranks import until

pytestmark = pytest.mark.gpu


def test_nvml_sees_the_card_at_work():
    pytest.importorskip("pynvml")
    x = torch.randn(4096, 4096, device="cuda")
    sampler = SystemSampler(samples_host=False, on_trouble=print, interval=0.05)
    sampler.watch_card(str(torch.cuda.get_device_properties(x.device).uuid))

    def figures_when_busy():
        for _ in range(20):
            x @ x
        torch.cuda.synchronize()
        figures = sampler.take()
        return figures if figures.get("system/gpu_percent", 0) > 20 else None

    try:
        figures = until(figures_when_busy, timeout=8)
    finally:
        sampler.stop()
    print(figures)
    assert figures["system/gpu_percent"] <= 100
    assert 10 < figures["system/gpu_watts"] < 2000
    assert 5 < figures["system/gpu_celsius"] < 110
    assert 100 < figures["system/gpu_mhz"] < 4000
    assert 0 <= figures["system/gpu_throttled"] <= 1


def test_a_large_product_comes_near_the_peak_and_not_past_it():
    name = torch.cuda.get_device_name()
    if (peak := dense_bf16_flops(name)) is None:
        pytest.skip(f"no figure for {name}")
    x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for mark in marks:
        x @ x
        mark.record()
    torch.cuda.synchronize()
    seconds = min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1000
    share = 2 * 8192**3 / seconds / peak
    print(f"{name}: {share:.0%} of {peak / 1e12:.0f} TFLOP/s")
    assert 0.5 < share < 1.15  # a card may boost past the clock that its peak is stated for


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the recorder is off by default")
def test_nccls_recorder_is_read():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(4, device="cuda"))
        torch.cuda.synchronize()
        last = recent_collectives(5)[-1]
    finally:
        dist.destroy_process_group()
    assert (last.name, last.sizes, last.pending) == ("nccl:all_reduce", ((4,),), False)
    assert (last.description, last.ranks) == ("default_pg", ((0, 1, 1),))
