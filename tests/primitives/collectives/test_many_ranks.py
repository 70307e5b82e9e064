"""Every collective once on 16 processes, where gloo's ring takes over from direct sends."""

import statistics

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import distlog
from distlog import RankMismatchError, gather
from distlog.primitives.collectives.elementwise import reduce_elementwise
from tests.support.ranks import on_ranks, raised

SIZE = 16


def check_gather(rank):
    for rows in (range(SIZE), [200] * SIZE, range(0, 50 * SIZE, 50), [1] * 15 + [20_000]):
        whole = torch.arange(sum(rows) * 3.0).view(-1, 3)
        own = whole.split(list(rows))[rank]
        assert gather(own).equal(whole)
        got = gather(own.T, dim=1, dst=11)
        assert got.equal(whole.T) if rank == 11 else got is None
    records = [{"id": n, "tokens": list(range(n % 5))} for n in range(40)]
    ids = list(DistributedSampler(records, seed=1))
    assert gather([records[n] for n in ids], lists="batch", index=ids) == records
    ids = list(DistributedSampler(records, shuffle=False))
    assert gather(ids, order="interleave", length=40) == list(range(40))
    assert gather(torch.ones(1, rank + 1), pad=0).equal(torch.ones(SIZE, SIZE).tril())
    thirds = [dist.new_group(list(range(first, SIZE, 3))) for first in range(3)]
    assert gather(rank, group=thirds[rank % 3]) == list(range(rank % 3, SIZE, 3))
    error = raised(gather, torch.ones(1, 2 + (rank in (3, 12))))
    assert type(error) is RankMismatchError
    assert "(*, 2) on ranks 0-2, 4-11, 13-15 but (*, 3) on ranks 3, 12" in str(error)


def check_reductions(rank):
    whole = torch.randn(SIZE, 4, 5, dtype=torch.float64, generator=torch.manual_seed(0))
    expected = {"mean": whole.mean(0), "sum": whole.sum(0), "last": whole[0]}
    for op, result in (expected | {"min": whole.amin(0), "max": whole.amax(0)}).items():
        got = reduce_elementwise(whole[rank], op=op, weight=None, group=None, timeout=None)
        torch.testing.assert_close(got, result)
    assert distlog.reduce(whole[rank]) == pytest.approx(whole.mean().item())
    firsts = whole[:, 0, 0].tolist()
    middles = statistics.median(firsts), statistics.mean(firsts)
    assert distlog.spread(firsts[rank]) == pytest.approx(
        (min(firsts), *middles, max(firsts), firsts.index(max(firsts)))
    )
    means = distlog.StreamingMeans()
    means.update({"rank": rank}, weight=rank)
    assert means.reduce() == {"rank": pytest.approx(1240 / 120)}


def check_grad_stats(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, whole = init_device_mesh("cpu", (SIZE,)), torch.arange(40.0)
    model = torch.nn.ParameterList([distribute_tensor(whole, mesh, [Shard(0)])])
    model[0].grad = distribute_tensor(2 * whole, mesh, [Shard(0)])
    found = [distlog.grad_stats(model)[key].item() for key in ("grad_norm/total", "grad_ratio/max")]
    assert found == pytest.approx([2 * whole.norm().item(), 2])


def check_all(rank):
    for check in (check_gather, check_reductions, check_grad_stats):
        check(rank)


@pytest.mark.ranks
def test_sixteen_ranks_match_one_process():
    on_ranks(SIZE, check_all)
