import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distlog
from tests.support.ranks import needs_fsdp2_on_cpu, on_ranks, raised


def numbers(model):
    return {key: value.item() for key, value in distlog.grad_stats(model).items()}


def reference(model):
    def norm(tensor):
        return tensor.detach().to_dense().abs().double().square().sum().sqrt().item()

    pairs = [(norm(p.grad), norm(p)) for p in model.parameters() if p.grad is not None]
    norms, ratios = [g for g, _ in pairs], [g / p for g, p in pairs if p] or [0]
    found = {"grad_norm/total": math.hypot(*norms)}
    for name, values in (("norm", norms), ("ratio", ratios)):
        for statistic in (np.min, np.max, np.mean, np.std, np.median):
            found[f"grad_{name}/{statistic.__name__.removeprefix('a')}"] = statistic(values)
    return found


def holding(*pairs):
    model = nn.ParameterList(value for value, _ in pairs)
    for parameter, (_, gradient) in zip(model, pairs, strict=True):
        parameter.grad = gradient
    return model


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def backward(model):
    model(torch.linspace(-1, 1, 20).view(4, 5)).sum().backward()
    return model


def mixed_model():
    embedding = nn.Embedding(5, 3, sparse=True)
    embedding(torch.tensor([1, 1, 4])).sum().backward()
    tied = backward(small_model())
    frozen = nn.Linear(2, 2).requires_grad_(False)
    odd = holding(
        *(
            (torch.ones(3, dtype=d), torch.ones(3, dtype=d))
            for d in (torch.bfloat16, torch.double, torch.cfloat)
        )
    )
    return nn.ModuleList([embedding, tied, tied, frozen, odd])


@pytest.mark.parametrize(
    "make",
    [
        lambda: backward(small_model()),
        mixed_model,
        lambda: holding(
            *(
                (torch.full((3, 2), n).half(), torch.full((3, 2), 6e4 / n).half())
                for n in range(1, 7)
            )
        ),
        lambda: holding(*((torch.tensor(n + 1j), torch.tensor(2j)) for n in range(5))),
        lambda: holding((torch.ones(100).half(), torch.full((100,), 60000).half())),
        lambda: holding((torch.zeros(2), torch.ones(2)), (torch.ones(2), torch.ones(2))),
        lambda: holding((torch.zeros(2), torch.ones(2))),
    ],
)
def test_matches_a_plain_loop(make):
    model = make()
    assert numbers(model) == pytest.approx(reference(model), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2**24, 2**24 + 5])
def test_a_large_gradient_loses_no_precision(size, dtype):
    large = torch.rand(size, generator=torch.Generator().manual_seed(0)).to(dtype)
    small = torch.ones(5000, dtype=dtype)
    found = numbers(holding((large, large), (small, small)))["grad_norm/max"]
    assert found == pytest.approx(large.double().norm().item(), rel=1e-5)


def test_no_gradients_and_broken_gradients():
    assert distlog.grad_stats(small_model()) == {}
    good, broken = (torch.ones(1), torch.ones(1)), (torch.ones(1), torch.tensor([math.nan]))
    assert all(map(math.isnan, numbers(holding(good, broken, copy.deepcopy(good))).values()))


def meshes():
    from torch.distributed.device_mesh import init_device_mesh

    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    return init_device_mesh("cpu", (4,)), square


def fsdp2_cases(rank):
    from torch.distributed.fsdp import fully_shard

    (line, square), found = meshes(), {}
    for name, mesh in (("fsdp", line), ("hsdp", square), ("pipeline stage", square["inner"])):
        model = fully_shard(small_model(), mesh=mesh)
        found[f"{name}, before backward"] = numbers(model)
        backward(model)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            found[name] = numbers(model)
        found[f"{name}, collectives"] = all_reduce.call_count
    return found


@pytest.mark.ranks
@needs_fsdp2_on_cpu
def test_fsdp2_matches_one_process():
    expected = pytest.approx(reference(backward(small_model())), rel=1e-5)
    for found in on_ranks(4, fsdp2_cases):
        for name in ("fsdp", "hsdp", "pipeline stage"):
            assert found[name] == expected
            assert (found[f"{name}, before backward"], found[f"{name}, collectives"]) == ({}, 1)


def sharded_cases(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    (line, square), found = meshes(), {}
    found["ddp"] = numbers(backward(nn.parallel.DistributedDataParallel(small_model())))

    def placed(mesh, *placements):
        return [distribute_tensor(torch.tensor([3.0, 4.0]), mesh, placements) for _ in range(2)]

    quarter = DTensor.from_local(torch.tensor([0.75, 1.0]), line, [Partial()])
    found["placements"] = numbers(
        holding(
            placed(line, Shard(0)),  # two of the four shards are empty
            placed(line, Replicate()),
            placed(square, Replicate(), Shard(0)),
            placed(square["inner"], Shard(0)),
            (placed(line, Replicate())[0], quarter),
            (torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0])),
        )
    )
    value, gradient = placed(line, Shard(0))
    found["mismatch"] = raised(distlog.grad_stats, holding((value, gradient if rank else None)))
    means = distlog.StreamingMeans()
    found["partial value"] = raised(means.update, {"a": quarter, "b": quarter})
    means.update({"replicated": placed(line, Replicate())[0]})
    found["replicated value"] = means.compute()
    old = FullyShardedDataParallel(small_model(), device_id=torch.device("cpu"))
    found["fsdp1"] = raised(distlog.grad_stats, old), raised(distlog.grad_stats, old.module)
    return found


@pytest.mark.ranks
def test_ddp_and_any_placement_match_one_process():
    expected = pytest.approx(reference(backward(small_model())), rel=1e-5)
    for found in on_ranks(4, sharded_cases):
        assert found["ddp"] == expected
        extremes = [
            found["placements"][f"grad_{key}"] for key in ("norm/min", "norm/max", "ratio/mean")
        ]
        assert extremes == pytest.approx([5, 5, 1])
        assert isinstance(found["mismatch"], distlog.RankMismatchError)
        assert "full_tensor()" in str(found["partial value"])
        assert found["replicated value"] == {"replicated": 3.5}
        assert all("FSDP1" in str(error) for error in found["fsdp1"])
