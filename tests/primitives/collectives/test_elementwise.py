import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from distlog import RankMismatchError, reduce
from distlog.primitives.collectives.elementwise import reduce_elementwise
from tests.support.ranks import on_ranks, raised

NAN, INF = math.nan, math.inf
OPS = ("mean", "sum", "min", "max", "last")
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half, torch.float, torch.double]


def each(values, op="mean", weight=None, group=None):
    return reduce_elementwise(values, op=op, weight=weight, group=group, timeout=None)


def same(got, expected, dtype):
    assert_close(got, torch.tensor(expected, dtype=dtype), rtol=0, atol=0, equal_nan=True)


def by_hand(op, samples):
    """One element's result, from each rank's (value, weight)."""
    values = [value for value, weight in samples if weight]
    total = sum(value * weight for value, weight in samples if weight)
    if op == "sum":
        return total
    if not values or (op != "last" and any(map(math.isnan, values))):
        return NAN
    mean = total / sum(weight for _, weight in samples)
    return {"mean": mean, "min": min(values), "max": max(values), "last": values[0]}[op]


def random_share(rng, dtype):
    pool = [0, 1, 100, 127] + [-3, -128] * dtype.is_signed
    pool += [0.5, -0.25, NAN, -NAN, INF, -INF] * dtype.is_floating_point
    value = torch.tensor(rng.choices(pool, k=6)).view(3, 2).to(dtype).T
    mask = torch.tensor(rng.choices([0, 1, 3], k=6)).view(2, 3)
    return value, rng.choice([None, 0, 2, 0.5, mask, mask[:1] > 0, mask[:, :1] / 4])


def check_random_cases(rank):
    for size in (1, 2, 3):
        members = list(range(3 - size, 3))
        group = dist.new_group(members)
        for seed in range(70 if rank in members else 0):
            rng, op = random.Random(seed), OPS[seed % 5]
            shares = [random_share(rng, DTYPES[seed % 7]) for _ in members]
            value, weight = shares[members.index(rank)]
            before = value.clone()
            got = each(value, op, weight, group)
            columns = [
                zip(v.flatten().tolist(), w.expand(2, 3).flatten().tolist(), strict=True)
                for v, w in ((v, torch.as_tensor(1 if w is None else w)) for v, w in shares)
            ]
            expected = [float(by_hand(op, samples)) for samples in zip(*columns, strict=True)]
            assert got.shape == (2, 3)
            assert got.double().flatten().tolist() == pytest.approx(expected, nan_ok=True), seed
            assert_close(value, before, equal_nan=True)


def check_exactness(rank):
    same(each(torch.tensor([200, 1], dtype=torch.uint8), "sum"), [600, 3], torch.int64)
    same(each(torch.tensor([True, rank == 1]), "sum"), [3, 1], torch.int64)
    same(each(torch.tensor([True, rank == 1]), "min"), [True, False], torch.bool)
    same(each(torch.tensor([60000], dtype=torch.half), "sum"), [180000], torch.float32)
    same(each(torch.tensor([2**60 + rank]), "sum"), [3 * 2**60 + 3], torch.int64)
    same(each(torch.tensor([2**62, 2**62, 1 - 2**62][rank]), "sum"), 2**62 + 1, torch.int64)
    same(each(torch.tensor([2**62])), [2**62], torch.float64)
    same(each(torch.tensor([-(2**63), 2**62 + rank]), "max"), [-(2**63), 2**62 + 2], torch.int64)
    same(each(torch.tensor([[1e8, 1.0, -1e8][rank]]), "sum"), [1], torch.float32)
    same(each(torch.tensor([0.5 if rank else 2**40 + 1]), "sum"), [2**40 + 2], torch.float64)
    assert type(raised(each, torch.tensor([2**62]), "sum")) is OverflowError


def check_forms(rank):
    values = {"array": np.full((1, 2), rank, np.uint16), "number": rank, "none": torch.ones(0, 2)}
    values |= {"some": torch.full((2,), float(rank), requires_grad=True)} if rank else {}
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        got = each(dict(reversed(values.items())) if rank == 1 else values, "sum")
    assert [call.args[0].numel() for call in all_reduce.call_args_list] == [3, 2]
    assert (got["array"].dtype, got["array"].tolist()) == (np.int64, [[3, 3]])
    assert (type(got["number"]), got["number"], got["none"].shape) == (int, 3, (0, 2))
    assert (got["some"].tolist(), got["some"].requires_grad) == ([3, 3], False)
    for op, expected in zip(OPS, (1.5, 3, 1, 2, 1), strict=True):
        assert each({"late": rank} if rank else {}, op) == {"late": expected}
    assert each({}) == {}
    with torch.device("meta"):
        assert each({"late": 0.5} if rank else {}, "max", 2) == {"late": 0.5}


def check_mismatches(rank):
    odd, ones = rank == 2, torch.ones(2)
    for says, call in {
        "shape (2,) on ranks 0-1 but (3,) on rank 2": lambda: each(torch.ones(2 + odd)),
        "op is sum on ranks 0-1 but max on rank 2": lambda: each(ones, "max" if odd else "sum"),
        "a lone value on ranks 0-1 but a dict": lambda: each({"a": ones} if odd else ones),
        "=True) on ranks 0-1 but reduce on rank 2": lambda: (reduce if odd else each)(ones),
        "valid input on ranks 0-1 but [ValueError": lambda: each(ones, weight=1 - 2 * odd),
    }.items():
        error = raised(call)
        assert (type(error), says in str(error)) == (RankMismatchError, True), error
        assert each(rank) == 1


def check_all(rank):
    for check in (check_random_cases, check_exactness, check_forms, check_mismatches):
        check(rank)


@pytest.mark.ranks
def test_one_to_three_ranks_match_a_plain_loop():
    on_ranks(3, check_all)


@pytest.mark.parametrize("op", OPS)
def test_one_process_never_aliases_its_input(op):
    for source in (torch.ones(2, dtype=torch.int64), torch.ones(2, dtype=torch.float64)):
        assert each(source, op).zero_().shape == (2,)
        assert source.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ((torch.ones(2), "median"), "unknown op"),
        ((torch.ones(2, 2), "sum", torch.ones(2)), r"its weight has shape \(2,\)"),
        ((torch.ones(2), "sum", torch.tensor([1, NAN])), "non-finite"),
        ((2**63,), "does not fit in int64"),
        ((np.array([2**63], np.uint64),), "does not fit in int64"),
        ((torch.ones(2, device="meta"),), "meta device"),
        (([1, "2"],), "is a str"),
    ],
)
def test_bad_input(arguments, says):
    with pytest.raises((TypeError, ValueError), match=says):
        each(*arguments)
