"""The two halves of check_replicas, with no Logger between them."""

import itertools
import math
import pickle
import random

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

from distlog.job.mesh import Place
from distlog.logger.health.drift import PATIENCE, DriftDetector
from distlog.logger.health.fingerprints import Fingerprinter, Fingerprints
from tests.support.fake_device import MemoryLimit
from tests.support.no_reads import no_reads


@pytest.fixture(params=["host", "device"])
def fingerprint(request):
    device = request.getfixturevalue("fake_device") if request.param == "device" else None
    fingerprinter = Fingerprinter(None, world_size=2)

    def digests(value):
        pending = fingerprinter.take({"w": value}, step=0)
        if device:
            device.stream.run()
        assert pending.has_arrived()
        return pending.finish().sections[0].digests

    return digests


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("size", [3, 4099, 600_001])
def test_one_changed_bit_or_two_swapped_elements_show(fingerprint, dtype, size):
    draw = random.Random(size)
    values = torch.randn(size, generator=torch.Generator().manual_seed(0)).mul(20).to(dtype)
    healthy = fingerprint(values)
    data = values.view(torch.uint8)
    for byte in (0, len(data) - 1, *(draw.randrange(len(data)) for _ in range(6))):
        bit = 1 << draw.randrange(8)
        data[byte] ^= bit
        assert fingerprint(values) != healthy
        data[byte] ^= bit
    assert fingerprint(values) == healthy
    word = 8 // values.itemsize
    for gap in (1, word, 256 * word, 256 * 256 * word, size - 1):
        if gap < size:
            first = draw.randrange(size - gap)
            values[first], values[first + gap] = 5, -5  # in floats, they differ in the sign alone
            before = fingerprint(values)
            values[first], values[first + gap] = -5, 5
            assert fingerprint(values) != before


def test_every_swap_within_a_small_tensor_shows(fingerprint):
    values = torch.arange(6.0) - 2.5
    orders = list(itertools.permutations(range(6)))[::7]
    assert len({fingerprint(values[list(order)]) for order in orders}) == len(orders)


class Scaled(torch.Tensor):
    """A wrapper with no memory of its own, as quantized weights are."""

    def __new__(cls, values, scale):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, values.shape)
        wrapper.inner, wrapper.scale = values, torch.tensor(scale)
        return wrapper

    def __tensor_flatten__(self):
        return ["inner", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(op)


def test_only_the_values_count_and_not_their_memory(fingerprint):
    values = torch.randn(6, 10, 7, 5)
    misaligned = torch.cat([torch.zeros(1), values.flatten()])[1:].view_as(values)
    others = values.to(memory_format=torch.channels_last), misaligned, nn.Parameter(values)
    assert {fingerprint(one) for one in (*others, values.numpy())} == {fingerprint(values)}
    unlike = values.view(60, 35), values.view(torch.int32), torch.zeros(0), torch.tensor(True)
    assert len({fingerprint(one) for one in (values, *unlike)}) == 5
    assert fingerprint(Scaled(values, 1.0)) != fingerprint(Scaled(values, 2.0))
    assert fingerprint(2) == fingerprint(2.0) == fingerprint(np.float32(2)) != fingerprint("2")
    assert fingerprint(math.nan) == fingerprint(math.nan)
    assert fingerprint(3e-4) != fingerprint(math.nextafter(3e-4, 1))


def test_a_device_is_never_waited_for_and_needs_little_memory(fake_device):
    large = torch.zeros(1).expand(3, 2**13 + 1, 2**10 + 1).mT  # 100 MB, neither dense nor aligned
    small = torch.ones(1000)
    fingerprinter = Fingerprinter(None, world_size=2)
    with no_reads(), MemoryLimit(64 * 2**20):
        pending = fingerprinter.take({"large": large, "small": small}, step=0)
    assert sum(fake_device.copied) < large.nbytes / 1000
    later = fingerprinter.take({"small": small}, step=0)
    small.add_(1)  # as the optimizer does, while the device is still behind
    assert not pending.has_arrived()
    fake_device.stream.run()
    again = fingerprinter.take({"small": small - 1}, step=0)
    fake_device.stream.run()
    assert later.finish().sections == again.finish().sections
    fake_device.capturing = True
    with pytest.raises(RuntimeError, match="graph capture"):
        fingerprinter.take({"small": small}, step=0)


def test_names_leave_out_wrappers_and_buffers():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.LazyLinear(2))
    optimizer = torch.optim.SGD(model[0].parameters())
    fingerprinter = Fingerprinter(None, world_size=2)

    def names(what):
        return fingerprinter.take(what, step=0).finish().sections[0].names()

    assert names(nn.DataParallel(model)) == ["0.weight", "0.bias"]
    assert names(model[0].named_parameters()) == ["weight", "bias"]
    assert names([model[0]]) == ["0.weight", "0.bias"]
    assert names({"ema": model, "lr": 0.1}) == ["ema.0.weight", "ema.0.bias", "lr"]
    assert "param_groups.0.lr" in names(optimizer.state_dict())
    for wrong, words in (
        (torch.ones(1), "got a Tensor"),
        ({"optimizer": optimizer}, "'optimizer' is a SGD"),
        (nn.Linear(1, 1, device="meta"), "'weight' is on the meta device"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            names(wrong)


def sent(what, step=0, **mesh):
    place = Place(tuple(mesh), tuple(mesh.values()), ()) if mesh else None
    fingerprints = Fingerprinter(place, world_size=2).take(what, step).finish()
    return msgspec.msgpack.decode(msgspec.msgpack.encode(fingerprints), type=Fingerprints)


def drifts(detector, *messages):
    return [drift for rank, one in enumerate(messages) for drift in detector.add(rank, one, 0.0)]


def test_the_minority_is_named_once():
    detector = DriftDetector(4)
    good = dict.fromkeys("abcdef", 1)
    assert drifts(detector, *[sent(good, 6)] * 4) == []
    odd = good | dict.fromkeys("bcde", 2)
    (drift,) = drifts(detector, sent(odd, 7), *[sent(good, 7)] * 3)
    assert (
        drift.message(str) == "at step 7, [0] differs from its replicas in 'b', 'c', 'd' and 1 more"
    )
    assert drifts(detector, sent(odd | {"f": 2}, 8), *[sent(good, 8)] * 3) == []
    (drift,) = drifts(detector, *(sent({"lr": rank // 2}, 9) for rank in range(4)))
    assert (drift.ranks, drift.has_majority) == ([0, 1, 2, 3], False)
    assert "pass mesh=" in drift.message(str)


def test_only_the_same_part_of_the_model_is_compared():
    places = [{"pp": pp, "dp": dp} for pp in range(2) for dp in range(3)]
    detector = DriftDetector(6)
    assert drifts(detector, *(sent({"w": at["pp"]}, **at) for at in places)) == []
    weights = [0, 0, 0, 1, 0, 1]
    (drift,) = drifts(
        detector, *(sent({"w": w}, **at) for w, at in zip(weights, places, strict=True))
    )
    assert (drift.ranks, drift.names) == ([4], ["w"])


def test_names_that_only_some_ranks_have():
    held = [{"w": 1, "extra": 5}, {"w": 1}, {"other": 3}, {"w": 1}]
    assert drifts(DriftDetector(4), *map(sent, held)) == []
    held[3] = {"w": 2}
    assert [(d.ranks, d.names) for d in drifts(DriftDetector(4), *map(sent, held))] == [
        ([3], ["w"])
    ]


def test_ranks_that_never_send_delay_the_answer_and_take_bounded_memory(monkeypatch):
    detector = DriftDetector(4)
    assert drifts(detector, sent({"w": 1}), sent({"w": 1})) == detector.overdue(PATIENCE) == []
    assert detector.add(2, sent({"w": 2}), 100.0) == detector.overdue(101.0) == []
    assert [drift.ranks for drift in detector.overdue(100.0 + PATIENCE)] == [[2]]

    monkeypatch.setattr("distlog.logger.health.drift._MOST_BYTES", 50_000)
    found = []
    for step in range(1, 500):
        found += drifts(detector, sent({"v": step}, step), sent({"v": step + (step == 9)}, step))
    assert [(drift.step, drift.ranks) for drift in found] == [(9, [0, 1])]
    assert len(pickle.dumps(detector)) < 50_000
