"""What recording takes from the device and from the host."""

import sys

import pytest
import torch

import distlog
from distlog.primitives.stats.accumulator import Accumulator
from tests.support.fake_device import MemoryLimit
from tests.support.logs import quiet, written
from tests.support.ranks import on_ranks

MIB = 2**20
DTYPES = [torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.uint32, torch.float8_e4m3fn]


def on_a_device(dtype):
    """Not contiguous, so that flattening it whole would copy it."""
    return torch.empty(2, 2_100_000, dtype=dtype, device="meta").T


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", ["mean", "min", "last", "distribution"])
def test_temporaries_stay_under_64_mib(dtype, op):
    values, by = on_a_device(dtype), on_a_device(torch.int32)
    for weight in (
        None,
        on_a_device(torch.bool),
        on_a_device(torch.int64),
        on_a_device(torch.half),
    ):
        accumulator = Accumulator(takes_meta=True)
        with MemoryLimit(64 * MIB) as memory:
            if op == "distribution":
                accumulator.add_distribution("x", values, weight, (0.5,))
            else:
                accumulator.add_many({"x": values}, weight, op)
                accumulator.add_many({"y": values}, weight, op, by, range(50_000))
        assert memory.peak > MIB


def test_the_limit_can_be_hit():
    with pytest.raises(torch.OutOfMemoryError), MemoryLimit(64 * MIB):
        on_a_device(torch.float64).repeat(1, 2)


def test_running_out_of_device_memory_raises_at_the_call_and_changes_nothing(tmp_path, fake_device):
    with quiet(tmp_path) as log:
        log.scalar("loss", torch.tensor(1.0))
        values = torch.ones(3 * MIB)
        with pytest.raises(torch.OutOfMemoryError), MemoryLimit(MIB):
            log.scalar("loss", values * 0, weight=values)
        log.step()
        fake_device.stream.run()
    assert written(tmp_path) == {1: 1}


def test_pinned_memory_is_used_again(fake_device):
    means, values = distlog.StreamingMeans(), torch.ones(1000)
    for _ in range(3000):
        means.update({"x": values})
        fake_device.stream.run()
    fake_device.allows_waits = True
    assert (means.compute(), fake_device.pinned < 4 * MIB) == ({"x": 1}, True)  # of 11 MiB


def record_for_long(rank, directory):
    with quiet(directory, every=0) as log:
        for call in range(1500):
            if call == 100:
                distlog.peak_memory("cpu", reset=True)
                before = distlog.peak_memory("cpu")
            losses = torch.rand(8, 4096)
            log.scalar("loss", losses, weight=losses > 0.2)
            if call % 4 == 0:
                log.distribution("losses", losses)
                log.scalar("by", losses, by=torch.arange(8)[:, None], names=range(8))
        return distlog.peak_memory("cpu") - before


@pytest.mark.ranks
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_host_memory_is_flat_over_a_long_window(tmp_path):
    assert on_ranks(1, record_for_long, tmp_path)[0] < 32 * MIB
    assert written(tmp_path)[0] == pytest.approx(0.6, abs=1e-3)
