import gc
import math
import pickle
import tracemalloc
import weakref
from collections import deque
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from distlog import StreamingMeans, reduce

NAN = math.nan


def result(*updates, op="mean"):
    means = StreamingMeans()
    for value, weight in updates:
        means.update({"x": value}, weight=weight, op=op)
    return means.compute().get("x")


FORMS = {
    "number": lambda xs, ws: list(zip(xs, ws, strict=True)),
    "0-d": lambda xs, ws: [(torch.tensor(x), torch.tensor(w)) for x, w in zip(xs, ws, strict=True)],
    "array": lambda xs, ws: [(np.array(xs)[::-1][::-1], np.array(ws))],
    "reduced": lambda xs, ws: [(torch.tensor(xs + [7] * 1100), torch.tensor(ws + [0] * 1100))],
}


@given(
    st.lists(
        st.tuples(st.integers(-(2**58), 2**58), st.integers(0, 5), st.sampled_from(list(FORMS))),
        max_size=12,
    ),
    st.sampled_from(["mean", "sum", "min", "max", "last"]),
)
def test_any_mix_of_forms_matches_exact_arithmetic(samples, op):
    updates = [update for x, w, form in samples for update in FORMS[form]([x], [w])]
    counted = [(x, w) for x, w, _ in samples if w]
    got = result(*updates, op=op)
    if not counted:
        assert got is None
        return
    total, values = sum(x * w for x, w in counted), [x for x, _ in counted]
    if op == "mean":
        assert got == pytest.approx(Fraction(total, sum(w for _, w in counted)), rel=1e-15)
    else:
        assert got == {"sum": total, "min": min(values), "max": max(values), "last": values[-1]}[op]
        assert type(got) is int


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("op", "expected"), [("mean", 2.5), ("sum", 10), ("min", 1), ("max", 3), ("last", 3)]
)
def test_weight_zero_hides_a_nan_and_nothing_else_does(form, op, expected):
    assert result(*FORMS[form]([NAN, 1.0, 3.0, NAN], [0, 1, 3, 0]), op=op) == expected
    assert math.isnan(result(*FORMS[form]([1.0, 3.0, NAN], [1, 1, 1]), op=op))


@pytest.mark.parametrize(
    "value",
    [True, np.bool_(True), np.float16(1), np.ones(3, ">f4"), np.ones((2, 600), np.longdouble)]
    + [np.broadcast_to(np.uint64(1), size) for size in (2, 1500)]
    + [torch.nn.Parameter(torch.ones(1, 1))]
    + [
        torch.ones(shape).to(dtype)
        for shape in ((), (3,), (1500,))
        for dtype in (torch.bool, torch.int8, torch.uint16, torch.half, torch.float8_e4m3fn)
    ],
)
def test_every_real_dtype(value):
    for op in ("mean", "min", "last"):
        means = StreamingMeans()
        for _ in range(2):
            means.update({"a": value, "b": value}, op=op)
        assert means.compute() == {"a": 1, "b": 1}


def test_low_precision_never_accumulates_in_its_own_dtype():
    one = torch.ones((), dtype=torch.bfloat16)
    assert result(*[(one, None)] * 5000) == 1
    assert result((one.expand(100_000), None), op="sum") == 100_000
    assert result((torch.full((2000,), 60000, dtype=torch.half), None)) == 60000


def test_integers_stay_exact_beside_floats_and_past_int64():
    means = StreamingMeans()
    for _ in range(2):
        means.update({"n": torch.tensor(2**24 + 1), "x": torch.tensor(0.5)}, op="sum")
    assert means.compute() == {"n": 2**25 + 2, "x": 1}
    assert result((torch.full((2000,), 2**62 + 1), None), op="sum") == 2000 * (2**62 + 1)


def test_last_follows_call_order_across_kinds_of_call():
    means = StreamingMeans()
    both = {"a": torch.tensor(1.0), "b": torch.tensor(1.0)}
    for values in (both, {"a": 2.0}, both, {"b": 3.0}):
        means.update(values, op="last")
    assert means.compute() == {"a": 1, "b": 3}


@pytest.mark.parametrize(
    "buffer", [torch.zeros(()), torch.zeros(4), torch.zeros(1400), np.zeros(4)]
)
def test_values_and_weights_are_copied_at_the_call(buffer):
    means = StreamingMeans()
    for fill in (1, 2, 3):
        buffer[...] = fill
        means.update({"plain": buffer})
        means.update({"weighted": buffer}, weight=buffer)
    assert means.compute() == {"plain": 2, "weighted": 14 / 6}


def test_a_recorded_loss_does_not_keep_its_graph():
    means, activation = StreamingMeans(), torch.ones(8)
    alive = weakref.ref(activation)
    loss = (torch.ones(8, requires_grad=True) * activation).sum()
    for _ in range(2):
        means.update({"a": loss, "b": loss})
        means.update({"c": loss})
    del loss, activation
    assert alive() is None
    assert means.compute() == {"a": 8, "b": 8, "c": 8}


def test_memory_is_flat_over_many_updates():
    means, values = StreamingMeans(), {"a": torch.ones(()), "b": torch.ones(())}
    gc.collect()
    tracemalloc.start()
    for _ in range(30_000):
        means.update(values, weight=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21  # keeping each snapshot would take over twice that


def test_across_inference_mode():
    means = StreamingMeans()
    for value, inference in ((1.0, True), (2.0, False), (6.0, True)):
        with torch.inference_mode(inference):
            means.update({"x": torch.tensor(value)})
    assert means.compute() == {"x": 3}


@pytest.mark.parametrize(
    ("value", "options", "error", "says"),
    [
        ("0.5", {}, TypeError, "'bad' is a str.*log.text"),
        (None, {}, TypeError, "'bad' is a NoneType"),
        ([1, None], {}, TypeError, "an item of the value of 'bad' is a NoneType"),
        ([torch.ones(2), torch.ones(3)], {}, ValueError, r"shapes \[\(2,\), \(3,\)\]"),
        ({"a": 1}, {}, TypeError, "'bad' is a dict"),
        (torch.tensor(1j), {}, TypeError, "'bad' is complex"),
        (np.array(["a"]), {}, TypeError, "'bad' is an array of"),
        (10**400, {}, ValueError, "'bad' is too large"),
        (1.0, {"weight": -1}, ValueError, "not negative"),
        (1.0, {"weight": NAN}, ValueError, "must be finite"),
        (1.0, {"weight": torch.tensor(-1)}, ValueError, "not negative"),
        (torch.ones(2), {"weight": torch.tensor([1, -1])}, ValueError, "negative"),
        (1.0, {"op": "median"}, ValueError, "unknown op 'median'; use one of mean"),
        (1.0, {"op": "max"}, ValueError, "'good' already has op='mean'"),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(value, options, error, says):
    means = StreamingMeans()
    means.update({"good": 1.0})
    with pytest.raises(error, match=says):
        means.update({"good": torch.tensor(5.0), "bad": value}, **options)
    assert means.compute() == {"good": 1}
    means.update({"bad": 2}, op="sum")  # the failed call did not claim the key either


@pytest.mark.parametrize("key", ["_step", "", "k" * 1025])
def test_reserved_empty_and_long_keys(key):
    with pytest.raises(ValueError, match=r"reserved|empty|limit"):
        StreamingMeans().update({key: 1})


def test_any_number_of_keys():
    means, counts = StreamingMeans(), {str(word): word for word in range(10_001)}
    means.update(counts, op="sum")
    assert means.compute() == reduce(counts, op="sum") == counts


@pytest.mark.parametrize("size", [4, 4000])
def test_a_wrong_call_is_not_taken_for_an_earlier_one_with_the_same_tensors(size):
    means, values, mask = StreamingMeans(), torch.ones(size), torch.ones(size, dtype=torch.bool)
    for _ in range(2):
        means.update({"a": values}, weight=mask)
        means.update({"b": values}, by=mask.long(), names=["0", "1"])
    with pytest.raises(ValueError, match="by= gives positions in names="):
        means.update({"a": values * 0}, by=mask)
    with pytest.raises(ValueError, match="by= gives positions in names="):
        means.update({"b": values * 0}, by=mask.long())
    with pytest.raises(TypeError, match="neither a word nor an integer"):
        means.update({"b": values * 0}, by=mask.long(), names=[["0"], ["1"]])
    with pytest.raises(ValueError, match="last axis"):
        means.update({"a": values * 0}, weight=mask, names=["0", "1"])
    assert means.compute() == {"a": 1, "b/1": 1}


def test_numbers_that_only_compare_equal_are_kept_apart():
    means = StreamingMeans()
    means.update({"float": 2}, weight=1.0, op="sum")
    means.update({"whole": 2**60 + 1}, weight=1, op="sum")
    means.update({"whole": torch.ones(2000)}, weight=torch.zeros(2000), op="sum")
    for names in ([0, 1], [False, True]):
        means.update({"by": [1, 2]}, names=names)
    with pytest.raises(TypeError, match=r"the name 0\.0"):
        means.update({"by": [1, 2]}, names=[0.0, 1.0])
    named = {"by/0": 1, "by/1": 2, "by/False": 1, "by/True": 2}
    assert means.compute() == {"float": 2, "whole": 2**60 + 1, **named}


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize(
    ("values", "total", "count"),
    [
        ([0.1, 0.2, 0.3], 0.6, 3),
        ((2**60 + 1, True), 2**60 + 2, 2),
        ([2**63, 1], 2.0**63, 2),
        ([torch.tensor(1.0, requires_grad=True), torch.tensor(2.0)], 3.0, 2),
        ([torch.tensor(0.5).bfloat16(), torch.tensor(1001), np.float32(2)], 1003.5, 3),
        ([[1, 2], [3, 4]], 10, 4),
        (deque([1.5, 2]), 3.5, 2),
        (torch.full((3000,), 2**61 + 1), 3000 * (2**61 + 1), 3000),
        (torch.ones(2, 3), 6.0, 6),
    ],
)
def test_a_list_is_samples_and_a_number_is_the_weight_of_each(values, total, count, where, request):
    if where == "device":
        request.getfixturevalue("fake_device").allows_waits = True
    found = result((values, 3), op="sum")
    assert type(found) is type(total)
    assert found == (3 * total if type(total) is int else pytest.approx(3 * total, rel=1e-15))
    assert result((values, 0.5), (0, count / 2)) == pytest.approx(total / count / 2, rel=1e-15)
    assert reduce(values) == pytest.approx(total / count, rel=1e-15)
    assert result((values, 0), ([], None)) is None


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, means):
        ctx.means = means
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.means.update({"backward": 1}, op="sum")
        return gradient, None


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner", [None, True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_forward_pass_that_is_run_again_records_once_and_hooks_record(reentrant, inner):
    means, runs = StreamingMeans(), []

    def block(x):
        runs.append(1)
        means.update({"forward": 10}, op="sum")
        means.update({"elements": torch.ones(3)}, op="sum")
        y = Logged.apply(x.sin(), means)
        if y.requires_grad:
            y.register_hook(lambda _: means.update({"hook": 1}, op="sum"))
        return y.sin()

    def nested(x):
        return checkpoint(block, x.sin(), use_reentrant=inner).sin()

    x = torch.ones(2, requires_grad=True)
    output = checkpoint(block if inner is None else nested, x, use_reentrant=reentrant)
    output.register_hook(lambda _: means.update({"output": 1}, op="sum"))
    output.sum().backward()
    assert len(runs) > 1
    assert means.compute() == {"forward": 10, "elements": 3, "backward": 1, "hook": 1, "output": 1}


def test_adding_saving_printing_and_resetting():
    a, b = StreamingMeans(), StreamingMeans()
    a.update({"loss": 1.0}, weight=9)
    a.update({"empty": torch.ones(0)})
    b.update({"loss": 11.0})
    b.update({"n": 2**60 + 1}, op="sum")
    both = a + b
    assert str(both) == f"StreamingMeans(loss=2, n={2**60 + 1})"
    assert a.compute() == {"loss": 1}
    restored = StreamingMeans()
    restored.load_state_dict(pickle.loads(pickle.dumps(both)).state_dict())
    restored.update({"loss": 13.0})
    assert restored.compute() == {"loss": 3, "n": 2**60 + 1}
    restored.reset()
    assert restored.compute() == {}
    with pytest.raises(ValueError, match="upgrade distlog"):
        restored.load_state_dict({"format": 2})
