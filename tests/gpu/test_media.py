"""Media on real hardware. tests/media/test_on_a_device.py makes the same calls without it."""

import numpy as np
import pytest
import torch

from tests.support.logs import alerts, quiet
from tests.support.media_calls import Unencoded, large_calls, log_everything, make_inputs, stored

pytestmark = pytest.mark.gpu


def test_no_media_call_synchronizes_and_the_files_are_those_of_the_cpu(tmp_path):
    inputs = make_inputs("cuda")
    with quiet(tmp_path / "cuda", timeout=60) as log:
        torch.cuda.set_sync_debug_mode("error")
        try:
            log_everything(log, **inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for tensor in inputs.values():
            tensor.zero_()
    with quiet(tmp_path / "cpu", timeout=60) as log:
        log_everything(log, **make_inputs("cpu"))
    found, expected = stored(tmp_path / "cuda"), stored(tmp_path / "cpu")
    assert (alerts(tmp_path / "cuda"), found.keys()) == ([], expected.keys())
    for key in ("batch", "rows", "table", "scalars", "map", "bars"):
        np.testing.assert_equal(found[key], expected[key], key)
    for key in ("normalised", "ranges", "latents", "list", "strips", "train/x"):
        [(picture, captions)], [(reference, texts)] = found[key], expected[key]
        # A value on the edge between two levels may round either way.
        assert (captions, (picture != reference).mean() < 0.001) == (texts, True), key


def test_a_call_takes_under_64_mib_result_and_all():
    peaks = {}
    for name, call in large_calls("cuda").items():
        log = Unencoded()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call(log)
        peaks[name] = (torch.cuda.max_memory_allocated() - before) / 2**20
        torch.cuda.synchronize()
        assert not log.intake.dropped
    assert all(1 < peak <= 64 for peak in peaks.values()), peaks


def test_running_out_of_memory_drops_only_that_item(tmp_path):
    image, taken = torch.ones(3, 1024, 1024, device="cuda"), []
    with quiet(tmp_path) as log:
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + 64 * 2**20
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(torch.OutOfMemoryError):  # fills what the allocator holds, too
                while True:
                    taken.append(torch.empty(2**21, dtype=torch.uint8, device="cuda"))
            log.images("lost", image)
            log.histogram("lost", image)
        finally:
            taken.clear()
            torch.cuda.set_per_process_memory_fraction(1.0)
        log.images("kept", image)
    [alert] = alerts(tmp_path)
    assert alert.kind == "media" and "'lost'" in alert.message and "out of memory" in alert.message
    assert list(stored(tmp_path)) == ["kept"]
