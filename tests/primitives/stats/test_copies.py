"""Samples that several ranks hold count once."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import distlog
from distlog.primitives.stats.accumulator import Accumulator
from tests.support.logs import quiet
from tests.support.ranks import on_ranks


def record_copies(rank, directory):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    everywhere = DTensor.from_local(torch.tensor(5), mesh, [Replicate()] * 2)
    pair = DTensor.from_local(torch.tensor([1, 10]) * (1 + rank // 2), mesh["tp"], [Replicate()])
    means = distlog.StreamingMeans()
    means.update({"all": everywhere, "pairs": pair, "list": [everywhere] * 2}, op="sum")
    means.update({"all": 100}, op="sum")
    if rank == 3:
        means.update({"guarded": everywhere}, op="sum")
    restored = distlog.StreamingMeans()
    restored.load_state_dict(means.state_dict())
    of_replica = distlog.StreamingMeans._over(Accumulator(), replica=(rank // 2,))
    of_replica.update({"plain": 1 + rank // 2, "pairs": pair}, op="sum")
    with quiet(directory) as log:
        log.scalar("all", everywhere, op="sum")
        log.distribution("pairs", pair)
        log.step(tokens=everywhere)
    return {
        "own": means.compute()["all"],
        "means": restored.reduce(),
        "replicas": of_replica.reduce(),
        "reduce": distlog.reduce(everywhere, op="sum"),
        "group": distlog.reduce(pair, op="sum", group=mesh["dp"]),
        "mean": distlog.reduce(pair),
        "elementwise": distlog.reduce(pair, op="sum", elementwise=True).tolist(),
        "elementwise list": distlog.reduce([1, rank], op="sum", elementwise=True),
    }


@pytest.mark.ranks
def test_a_replicated_dtensor_counts_once(tmp_path):
    expected = {
        "own": 105,
        "means": {"all": 405, "pairs": 33, "list": 10, "guarded": 5},
        "replicas": {"plain": 3, "pairs": 33},
        "reduce": 5,
        "group": 33,
        "mean": 33 / 4,
        "elementwise": [3, 30],
        "elementwise list": [4, 6],
    }
    assert on_ranks(4, record_copies, tmp_path) == [expected] * 4
    [row] = distlog.read(tmp_path).rows
    assert [row.values[key] for key in ("all", "pairs/count", "total/tokens")] == [5, 4, 5]
