"""Media on the simulated device: what it waits for, and how much memory it takes."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distlog
from distlog.job.device import streams
from distlog.media import tensors
from tests.support.logs import alerts, quiet
from tests.support.media_calls import Unencoded, large_calls, log_everything, make_inputs, stored
from tests.support.no_reads import no_reads
from tests.support.pictures import pixels


class Memory(TorchDispatchMode):
    """Counts the storage that ops return, for as long as it lives."""

    def __init__(self, limit=float("inf")):
        super().__init__()
        self.live, self.peak, self.limit = {}, 0, limit

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if not any(storage is other for other in given):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        if sum(self.live.values()) > self.limit:
            raise torch.OutOfMemoryError("tried to allocate too much")
        return result


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    directory = tmp_path_factory.mktemp("host")
    with quiet(directory, timeout=120) as log:
        log_everything(log, **make_inputs("cpu"))
    assert alerts(directory) == []
    return stored(directory)


def test_no_option_is_read_back_and_the_files_are_the_same(on_the_host, tmp_path, fake_device):
    inputs = make_inputs("cpu")
    with quiet(tmp_path, timeout=120) as log:
        with no_reads():
            log_everything(log, **inputs)
        for tensor in inputs.values():
            tensor.zero_()
        fake_device.stream.run()
    assert (fake_device.waits, alerts(tmp_path)) == (0, [])
    assert "distlog-media" not in fake_device.threads
    assert on_the_host["normalised"][0][1] == ("7", "1", "2", "1000")
    np.testing.assert_equal(stored(tmp_path), on_the_host)


def test_the_size_of_a_chunk_changes_nothing(on_the_host, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_HOST_BYTES", 1100)
    with quiet(tmp_path, timeout=120) as log:
        log_everything(log, **make_inputs("cpu"))
    np.testing.assert_equal(stored(tmp_path), on_the_host)


def test_the_meter_sees_temporaries():
    with Memory() as memory:
        for _ in range(3):
            torch.ones(1000).double()
    assert memory.peak == 12_000


@pytest.mark.parametrize("name", large_calls("cpu"))
def test_a_call_takes_under_64_mib_result_and_all(name, fake_device, monkeypatch):
    sent, log, call = [], Unencoded(), large_calls("cpu")[name]
    monkeypatch.setattr(fake_device.stream, "copy_to_host", lambda t: sent.append(t.nbytes))
    with Memory() as memory:
        call(log)
    assert 2**20 < memory.peak < 56 * 2**20  # the rest is for what kernels take unseen
    assert sent and not log.intake.dropped


def test_an_item_that_is_too_large_is_dropped_before_any_conversion(tmp_path, fake_device):
    clips = torch.zeros(()).expand(16, 49, 3, 480, 720)
    with quiet(tmp_path) as log, Memory() as memory:
        log.video("clips", clips)
    assert memory.peak < 1000
    assert "dropped 'clips' (775 MiB): the limit" in alerts(tmp_path, "media")[0].message


@pytest.mark.parametrize("limit", [0, 20_000])
def test_running_out_of_memory_drops_only_that_item(tmp_path, fake_device, limit):
    image, mean = torch.ones(3, 32, 32), torch.zeros(3)
    with quiet(tmp_path) as log:
        with Memory(limit):
            log.images("lost", image, mean=mean, std=1)
            log.video("lost", [image, image], value_range=(mean[0], 1))
            log.histogram("lost", [image, image])
        log.images("kept", image)
        fake_device.stream.run()
    [alert] = alerts(tmp_path)
    assert (alert.kind, "'lost'" in alert.message, "out of memory" in alert.message) == (
        "media",
        True,
        True,
    )
    assert list(stored(tmp_path)) == ["kept"]


def test_a_range_on_the_device_serves_data_on_the_host(tmp_path, fake_device, monkeypatch):
    image, bounds = np.ones((3, 8, 8), np.float32), torch.tensor([0.0, 5.0])
    address = bounds.untyped_storage().data_ptr()
    monkeypatch.setattr(
        streams,
        "of",
        lambda t: fake_device.stream if t.untyped_storage().data_ptr() == address else None,
    )
    with quiet(tmp_path) as log:
        with no_reads():
            log.images("x", image, value_range=bounds)
        image[:] = 0
        fake_device.stream.run()
    assert (pixels(distlog.read(tmp_path).media("x")[0][0]) == 51).all()


def test_a_wrong_range_on_the_device_gives_an_alert(tmp_path, fake_device):
    with quiet(tmp_path) as log:
        log.images("x", torch.ones(3, 8, 8), value_range=torch.tensor([1.0, 0.0]))
        fake_device.stream.run()
    assert "value_range is (1, 0); pass (low, high)" in alerts(tmp_path, "media")[0].message
    assert stored(tmp_path) == {}


def test_a_meta_tensor_raises_at_the_call(tmp_path):
    meta, image = torch.ones(3, 8, 8, device="meta"), torch.ones(3, 8, 8)
    with quiet(tmp_path) as log:
        for call in (
            lambda: log.images("x", meta),
            lambda: log.video("x", [image, meta]),
            lambda: log.images("x", image, mean=meta[:, 0, 0], std=1),
            lambda: log.images("x", image, captions=meta[0, 0, :1]),
            lambda: log.audio("x", meta[0, 0], sample_rate=8000),
            lambda: log.heatmap("x", meta[0]),
            lambda: log.histogram("x", list(meta)),
            lambda: log.table("x", {"a": meta[0, 0]}),
        ):
            with pytest.raises((TypeError, ValueError), match="meta"):
                call()
    assert alerts(tmp_path) == []
