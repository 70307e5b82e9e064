"""Handing over what was recorded, batch by batch."""

import itertools

import pytest
import torch

from distlog import StreamingMeans
from distlog.primitives.stats import accumulator as limits
from distlog.primitives.stats import tables
from distlog.primitives.stats.accumulator import CAPACITY, Accumulator
from distlog.primitives.stats.batch import fold, means
from tests.support.interrupts import interrupted_at


def values_of(*batches):
    entries = [entry for batch in batches for entry in batch.delivered()]
    return tables.finish(tables.merge(fold(entries))).values


def test_a_batch_has_what_came_since_the_last_and_keys_keep_their_op():
    accumulator = Accumulator(prefix="val/")
    accumulator.add("a", 1, None, "sum")
    first = accumulator.take()
    assert accumulator.is_empty
    with pytest.raises(ValueError, match="already has op='sum'"):
        accumulator.add("a", 1, None, "max")
    accumulator.forget_keys()
    accumulator.add("a", 5, None, "max")
    assert (values_of(first), values_of(accumulator.take())) == ({"val/a": 1}, {"val/a": 5})


def test_only_what_the_device_has_finished_is_delivered(fake_device):
    accumulator = Accumulator()
    accumulator.add("host", 1.0, None, "sum")
    assert not accumulator.needs_fence
    accumulator.add("device", torch.tensor(2.0), None, "sum")
    assert accumulator.needs_fence
    fenced = accumulator.take()
    assert (fenced.has_arrived(), values_of(fenced)) == (False, {"host": 1})
    accumulator.add("device", torch.tensor(3.0), None, "sum")
    accumulator.add("host", 1.0, None, "sum")
    fake_device.capturing = True  # so that any device call fails
    unfenced = accumulator.batch
    fake_device.stream.run()
    assert fenced.has_arrived() and unfenced.has_arrived()
    assert values_of(fenced, unfenced) == {"host": 2, "device": 2}


def test_batches_share_pinned_memory_and_entries_keep_theirs(fake_device):
    accumulator, kept = Accumulator(), []
    for step in range(5000):
        accumulator.add("x", torch.tensor(step), None, "sum")
        batch = accumulator.take()
        fake_device.stream.run()
        kept += batch.delivered() if step < 100 else []
    assert fake_device.pinned < 2**19
    assert tables.finish(tables.merge(fold(kept))).values == {"x": sum(range(100))}


def test_very_many_calls_in_one_batch_are_folded_as_they_arrive(fake_device):
    accumulator, calls = Accumulator(), CAPACITY + 7
    for call in range(calls):
        accumulator.add("loss", torch.tensor(call), None, "mean")
        accumulator.add("by", torch.ones(2), None, "sum", None, ["a", "b"])
        accumulator.add("latest", call, None, "last")
        if call % 100 == 0:
            fake_device.stream.run()
    batch = accumulator.take()
    fake_device.stream.run()
    assert len(batch.entries) < 2 * CAPACITY
    expected = {"loss": (calls - 1) / 2, "by/a": calls, "by/b": calls, "latest": calls - 1}
    assert values_of(batch) == expected
    named = {key for lane, _, _ in batch.entries if lane.is_named for key in lane.keys}
    assert named & expected.keys() == {"by/a", "by/b"}
    _, totals, weights = zip(*means(batch.delivered(), bool), strict=True)
    assert (sum(totals), sum(weights)) == (sum(range(calls)), calls)


def test_means_are_those_of_the_wanted_keys_in_any_form():
    accumulator = Accumulator()
    accumulator.add_many({"loss": 2.0, "other": 1.0}, 3, "mean")
    accumulator.add("loss", 9.0, 0, "mean")
    accumulator.add("loss", torch.tensor([1.0, 5, 7]), torch.tensor([1, 1, 0]), "mean")
    accumulator.add("loss", torch.ones(2000), None, "mean")
    accumulator.add("losses", 1.0, None, "sum")
    found = means(accumulator.take().delivered(), lambda key: key.startswith("loss"))
    assert found == [("loss", 6, 3), ("loss", 6, 2), ("loss", 2000, 2000)]


def test_means_cover_the_batches_that_an_earlier_accumulator_absorbed(fake_device):
    current, earlier = Accumulator(), Accumulator()
    covering = StreamingMeans._over(current, earlier)
    covering.update({"loss": torch.ones(3)})
    covering.update({"latest": 1}, op="last")
    earlier.absorb(batch := current.take())
    covering.update({"loss": torch.tensor(5.0)})
    covering.update({"latest": 2}, op="last")
    fake_device.allows_waits = True
    assert covering.compute() == {"loss": 2, "latest": 2}
    assert values_of(batch) == {"loss": 1, "latest": 1}


@pytest.mark.parametrize(
    "call",
    [
        lambda accumulator: accumulator.take(),
        lambda accumulator: accumulator.tables(),
        lambda accumulator: accumulator.add("x", torch.tensor(100), None, "sum"),
        lambda accumulator: accumulator.add("x", torch.tensor([50, 50]), None, "sum"),
    ],
)
def test_an_interrupt_at_any_line_counts_nothing_twice_and_reads_no_garbage(call, fake_device):
    fake_device.allows_waits = True
    for line in itertools.count():
        accumulator = Accumulator()
        accumulator.add("x", torch.tensor(1), None, "sum")
        was_interrupted = interrupted_at(line, call, accumulator)
        accumulator.add("x", torch.tensor(10), None, "sum")
        batch = accumulator.take()
        assert values_of(batch).get("x") in (None, 1)
        fake_device.stream.run()
        assert values_of(batch)["x"] in (10, 11, 111)
        if not was_interrupted:
            break
    assert line > 3


def test_keys_past_a_limit_are_left_out_with_a_complaint(monkeypatch):
    monkeypatch.setattr(limits, "LIMITS", {"keys": 2, "names": 2, "distributions": 1})
    accumulator = Accumulator()
    for _ in range(2):
        accumulator.add_many({"a": 1, "b": 1, "c": 1, "d": 1}, None, "sum")
        for key in "ef":
            accumulator.add(key, torch.ones(2), None, "sum", None, range(2))
            accumulator.add_distribution(key + key, 1.0, None, ())
    merged = tables.merge(fold(accumulator.take().delivered()))
    finished = tables.finish(merged)
    kept = {key: value for key, value in finished.values.items() if key[0] in "abcdf"}
    assert (kept, finished.values["e/1"], [*finished.histograms]) == ({"a": 2, "b": 2}, 2, ["ee"])
    said = sorted(complaint.message.split(" in one")[0] for complaint in tables.complaints(merged))
    assert said == [
        "'c' and later new keys are left out, past the limit of 2 keys",
        "'f' and later new keys are left out, past the limit of 2 names",
        "'ff' and later new keys are left out, past the limit of 1 distributions",
    ]
    accumulator.forget_keys()
    accumulator.add("c", 1, None, "sum")
    assert values_of(accumulator.take()) == {"c": 1}
