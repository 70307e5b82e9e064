import sys
import time

import pytest
import torch

import distlog


def test_timer_spans_its_block():
    before = time.perf_counter()
    with distlog.Timer() as timer:
        time.sleep(0.02)
    assert 0.02 <= timer.seconds <= time.perf_counter() - before
    assert timer.seconds == timer.seconds


def test_timer_misuse_says_what_to_do():
    with pytest.raises(RuntimeError, match="call start"):
        distlog.Timer().stop()
    with pytest.raises(RuntimeError, match="call start"):
        _ = distlog.Timer().seconds


def test_only_reading_seconds_waits_for_the_device(fake_device):
    fake_device.stream.kernel(9)
    with distlog.Timer() as timer:
        fake_device.stream.kernel(2)
    assert fake_device.waits == 0
    with pytest.raises(AssertionError, match="hidden wait"):
        _ = timer.seconds
    fake_device.allows_waits = True
    assert timer.seconds == 2
    assert fake_device.waits == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_peak_memory_outlives_an_allocation_until_reset():
    distlog.peak_memory("cpu", reset=True)
    before = distlog.peak_memory("cpu")
    torch.ones(2**28, dtype=torch.uint8)
    assert distlog.peak_memory("cpu", reset=True) > before + 2**27
    assert distlog.peak_memory("cpu") < before + 2**27
