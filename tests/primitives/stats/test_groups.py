"""by= and names=, and masks that broadcast, against a loop over the samples."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distlog
from distlog import StreamingMeans
from distlog.primitives.stats import samples
from tests.support.fake_device import MemoryLimit
from tests.support.logs import alerts, quiet, written
from tests.support.ranks import on_ranks, raised

OPS = ["mean", "sum", "min", "max", "last"]


def by_hand(samples, op):
    counted = [(value, weight) for value, weight in samples if weight]
    values, total = [value for value, _ in counted], sum(v * w for v, w in counted)
    if op == "mean":
        return total / sum(weight for _, weight in counted)
    return +{"sum": total, "min": min(values), "max": max(values), "last": values[-1]}[op]


def computed(value, **options):
    means = StreamingMeans()
    means.update({"x": value}, **options)
    return means.compute()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_groups_match_a_loop(op, where, dtype, request, monkeypatch):
    monkeypatch.setattr(samples, "CHUNK", 1500)
    if where == "device":
        request.getfixturevalue("fake_device").allows_waits = True
    torch.manual_seed(0)
    means, seen = StreamingMeans(), {}
    for columns, weighs in [
        (1, None),
        (500, torch.bool),
        (3, torch.int64),
        (500, torch.float64),
    ] * 2:
        values = torch.randint(-(2**40), 2**40, (7, columns)).to(dtype)
        weights = weighs and torch.randint(3, (7, columns)).to(weighs)
        by = torch.randint(-2, 4, (7, 1))
        means.update({"x": values}, weight=weights, op=op, by=by, names=["a", "b", "c", 3, "none"])
        each = torch.ones_like(values) if weights is None else weights
        for position, row, own in zip(
            by[:, 0].tolist(), values.tolist(), each.tolist(), strict=True
        ):
            seen.setdefault(position, []).extend(zip(row, own, strict=True))
    expected = {f"x/{name}": by_hand(seen[place], op) for place, name in enumerate("abc3")}
    assert means.compute() == pytest.approx(expected, rel=1e-12)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=4), st.integers(1, 2**20))
def test_integer_sums_by_name_are_exact_past_int64(values, weight):
    for copies in (1, 600):
        tensor = torch.tensor(values * copies).view(-1, 1).expand(-1, 2)
        got = computed(tensor, weight=torch.tensor([[weight, 1]]), op="sum", names="a b".split())
        assert got == {"x/a": sum(values) * copies * weight, "x/b": sum(values) * copies}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("rows", [1, 1000])
def test_a_nan_stays_in_its_own_group_unless_it_is_left_out(op, rows):
    values = torch.tensor([[1, math.nan, math.nan, 2, math.nan]]).expand(rows, -1)
    by, mask = torch.tensor([[0, 1, -1, 2, 2]]), torch.tensor([[1, 1, 1, 1, 0]])
    got, times = computed(values, weight=mask, by=by, names=range(3), op=op), rows * (op == "sum")
    assert str(got) == str({"x/0": 1.0 * (times or 1), "x/1": math.nan, "x/2": 2.0 * (times or 1)})


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (torch.tensor([[1, 2], [3, 4]]), {"op": "sum"}, {"x/a": 4, "x/b": 6}),
        (np.array([1.0, 2]), {"weight": 3, "op": "sum"}, {"x/a": 3, "x/b": 6}),
        (torch.tensor([1.0, 2]), {"weight": torch.tensor(0)}, {}),
        (2.5, {"by": 1}, {"x/b": 2.5}),
        (2.5, {"by": np.int64(1), "weight": 2, "op": "sum"}, {"x/b": 5}),
        (torch.tensor([1.0, 3]), {"by": torch.tensor(0)}, {"x/a": 2}),
        (torch.tensor([1.0, 3]), {"by": [1, 0]}, {"x/a": 3, "x/b": 1}),
        (torch.tensor([1.0, 3]), {"by": torch.tensor([True, False])}, {"x/a": 3, "x/b": 1}),
        (np.array([1, 3], np.uint64), {"by": np.array([1, 1], np.uint16)}, {"x/b": 2}),
        (torch.tensor([1.0, 3]), {"by": [9, 0], "weight": torch.tensor([0, 1])}, {"x/a": 3}),
        (torch.ones(0), {"by": []}, {}),
    ],
)
def test_forms_of_the_call(value, options, expected):
    assert computed(value, names=("a", "b"), **options) == expected


def test_names_are_keys_like_any_other():
    means = StreamingMeans()
    means.update({"x": torch.tensor([1.0, 2])}, names=["a", "b"])
    means.update({"x": torch.tensor([6.0, 7])}, names={"b": 0, "c": 1}.keys())
    means.update({"x/a": 3.0, "x": 9.0})
    restored = StreamingMeans()
    restored.load_state_dict(means.state_dict())
    assert (restored + means).compute() == {"x/a": 2, "x/b": 4, "x/c": 7, "x": 9}


@pytest.mark.parametrize("columns", [3, 3000])
def test_a_mask_may_have_size_one_on_any_axis(columns):
    values = torch.tensor([[1.0], [math.nan], [4.0]]).repeat(1, columns)
    assert computed(values, weight=torch.tensor([[2], [0], [1]])) == {"x": 2}
    assert computed(values[:1], weight=torch.ones(1, 1), op="sum") == {"x": columns}


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"by": [0, 2], "names": range(2)}, "by holds 2, but names has only 2"),
        ({"by": [0, 1]}, "pass those too"),
        ({"by": [0.0, 1.0], "names": range(2)}, "as integers"),
        ({"by": ["a", "b"], "names": ["a", "b"]}, "by is a str"),
        ({"by": [0, 1, 1], "names": range(2)}, r"its by has shape \(3,\)"),
        ({"by": [[0, 1]], "names": range(2)}, r"its by has shape \(1, 2\)"),
        ({"weight": torch.ones(1, 2)}, r"its weight has shape \(1, 2\)"),
        ({"names": range(3)}, "one entry for each of the 3 names"),
        ({"names": "ab"}, "pass a list or a range"),
        ({"names": {"a", "b"}}, "an order that all ranks share"),
        ({"names": ["a", ""]}, "position 1 is empty"),
        ({"names": ["a", None]}, "neither a word nor an integer"),
        ({"names": [["a"], ["b"]]}, "neither a word nor an integer"),
        ({"names": range(10**12)}, "the limit is 100,000"),
        ({"names": []}, "each of the 0 names"),
        ({"names": ["kept", "b"], "op": "max"}, "'x/kept' already has op='mean'"),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(options, says):
    means = StreamingMeans()
    means.update({"x/kept": 1.0})
    with pytest.raises((TypeError, ValueError), match=says):
        means.update({"x": torch.ones(2)}, **options)
    means.update({"x/b": 2}, op="sum")
    assert means.compute() == {"x/kept": 1, "x/b": 2}


def test_repeated_names_get_their_position():
    found = computed([1, 2, 3, 4, 5], names=["crane", "dog", "crane", 7, "7"])
    assert found == {"x/crane_0": 1, "x/dog": 2, "x/crane_2": 3, "x/7_3": 4, "x/7_4": 5}
    assert sorted(computed([1, 2, 3], names=["a", "a", "a_1"]).values()) == [1, 2, 3]


def test_names_that_come_from_an_empty_batch():
    assert computed([], by=[], names=[]) == computed([], names=[]) == {}


@pytest.mark.parametrize("size", [2, 2000])
def test_on_a_device_a_position_past_the_end_is_left_out_with_an_alert(tmp_path, fake_device, size):
    values, by = torch.arange(size) % 2 * 8.0 + 1, torch.arange(size) % 2 * 5
    with quiet(tmp_path) as log:
        for _ in range(2):
            log.scalar("x", values, by=by, names=["a"])
            log.step()
        fake_device.stream.run()
    [alert] = alerts(tmp_path)
    assert (written(tmp_path, "x/a"), alert.kind) == ({1: 1, 2: 1}, "by")
    assert not [key for key in distlog.read(tmp_path).keys if key.startswith("_")]
    fake_device.allows_waits = True
    with pytest.warns(UserWarning, match="'x' had samples whose `by` is past the end"):
        assert computed(values, by=by, names=["a"]) == {"x/a": 1}


@pytest.mark.parametrize("op", OPS)
def test_the_number_of_kernels_does_not_depend_on_the_names(op):
    def kernels(names):
        values = torch.ones(5000, device="meta")
        with MemoryLimit() as counter:
            StreamingMeans().update({"x": values}, op=op, by=values.long(), names=range(names))
        return counter.ops

    assert kernels(2) == kernels(5000) > 3


def reduce_by_name(rank):
    values, names = torch.tensor([1.0, 5]) + rank, ["a", "b", "c"]
    return (
        distlog.reduce(values, by=[0, rank + 1], names=names),
        distlog.reduce({"n": torch.tensor([2**60, rank])}, names=names[rank:][:2], op="sum"),
        distlog.reduce(torch.eye(2, dtype=torch.long), op="sum", elementwise=True).tolist(),
        type(raised(distlog.reduce, values, names=names[:2] if rank else None)),
        type(raised(distlog.reduce, values, names=names[:2], elementwise=True)),
    )


@pytest.mark.ranks
def test_reduce_by_name_on_two_ranks():
    sums = {"n/a": 2**60, "n/b": 2**60, "n/c": 1}
    errors = distlog.RankMismatchError, ValueError
    expected = {"a": 1.5, "b": 5, "c": 6}, sums, [[2, 0], [0, 2]], *errors
    assert on_ranks(2, reduce_by_name) == [expected] * 2


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.bool, torch.float8_e4m3fn])
def test_repeated_calls_with_a_rare_dtype(dtype):
    means = StreamingMeans()
    for _ in range(2):
        means.update({"x": torch.ones(2).to(dtype)}, by=torch.arange(2), names=["a", "b"], op="sum")
    assert means.compute() == {"x/a": 2, "x/b": 2}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_repeated_calls_on_the_host_give_what_first_calls_do(op, dtype):
    torch.manual_seed(0)
    repeated, apart = StreamingMeans(), StreamingMeans()
    for call in range(4):
        values, by = (torch.randn(40, 50) * 99).to(dtype).T, torch.randint(-1, 3, (50,))
        mask = values > 0
        if call == 2 and dtype != torch.int64:
            values = values.masked_fill(~mask, math.nan).requires_grad_()
        for means in (repeated, first := StreamingMeans()):
            means.update({"masked": values}, weight=mask, op=op)
            means.update({"by": values[:, 0].nan_to_num()}, by=by, names=["a", "b", "c"], op=op)
        apart += first
    with pytest.raises(ValueError, match="by holds 3"):
        repeated.update({"by": values[:, 0]}, by=by + 1, names=["a", "b", "c"], op=op)
    assert repeated.compute() == pytest.approx(apart.compute(), rel=1e-12)
