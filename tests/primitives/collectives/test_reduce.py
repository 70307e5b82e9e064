import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import distlog
from distlog import Spread, reduce, spread
from tests.support.ranks import on_ranks


def check_two_ranks(rank):
    assert reduce([1.0, 11.0][rank], weight=[9, 1][rank]) == 2
    assert reduce([{"a": 1, "b": 10}, {"b": 30, "a": 3}][rank]) == {"a": 2, "b": 20}
    own = [{"loss": 1, "even": 0.5}, {"loss": 3, "odd": 0.7}][rank]
    assert reduce(own) == {"loss": 2, "even": 0.5, "odd": 0.7}
    whole = torch.tensor(rank + 1)
    assert (reduce(whole), whole.item()) == (1.5, rank + 1)
    assert reduce(torch.tensor([16777216, 1][rank]), op="sum") == 16777217
    assert reduce(2**70 + rank, op="sum") == 2**71 + 1
    assert reduce(torch.tensor(60000, dtype=torch.half)) == 60000
    assert [reduce(rank + 5, op=op) for op in ("min", "max", "last")] == [5, 6, 5]
    assert math.isnan(reduce([1.0, math.nan][rank], op="max"))
    assert reduce(torch.ones(rank)) == 1
    assert math.isnan(reduce(torch.ones(0)))

    means = distlog.StreamingMeans()
    for values, expected in (((1, 3), 2), ((5, 7), 4)):
        means.update({"x": values[rank]})
        assert means.reduce() == {"x": expected}
    assert means.compute() == {"x": [3, 5][rank]}


@pytest.mark.ranks
def test_means_on_two_ranks():
    on_ranks(2, check_two_ranks)


def check_four_ranks(rank):
    assert spread([1, 9, 2, 9][rank]) == Spread(1, 5.5, 5.25, 9, 1)
    assert spread({"late": 3.0} if rank == 3 else {}) == {"late": Spread(3, 3, 3, 3, 3)}
    assert spread(math.nan if rank == 2 else 1.0).max_rank == 2
    assert reduce([1e16, 1.0, -1e16, 1.0][rank], op="sum") == 2
    many = {f"{'k' * 240}{i}": rank for i in range(10_000)}  # together, past the store's 8 MiB
    assert reduce(many) == dict.fromkeys(many, 1.5)
    for size in (1, 2, 3, 4):
        members = list(range(4 - size, 4))
        group = dist.new_group(members)
        if rank not in members:
            with pytest.raises(ValueError, match="not a member"):
                reduce(1, group=group)
            continue
        assert spread(rank, group=group).max_rank == 3
        sampler = DistributedSampler(range(5), size, members.index(rank))
        means = distlog.StreamingMeans()
        for batch, n in distlog.unpadded(DataLoader(range(5), 2, sampler=sampler)):
            means.update({"x": batch[:n]})
        assert means.reduce(group=group) == {"x": 2}


@pytest.mark.ranks
def test_spread_subgroups_and_sampler_padding():
    on_ranks(4, check_four_ranks)


def test_spread_takes_one_number_per_rank():
    with pytest.raises(ValueError, match=r"'t' has shape \(2,\)"):
        spread({"t": torch.ones(2)})
