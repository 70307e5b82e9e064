import contextlib
import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import distlog
from tests.support.fake_device import FakeDevice
from tests.support.no_reads import no_reads
from tests.support.ranks import needs_fsdp2_on_cpu, on_ranks, raised


def numbers(model, **options):
    return {key: value.item() for key, value in distlog.grad_stats(model, **options).items()}


def layers(model, depth):
    found = numbers(model, depth=depth).items()
    return {key.split("/", 2)[2]: value for key, value in found if "/layer/" in key}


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


def extreme_model(dtype, sizes):
    """Runs of ordinary, huge and tiny gradients, on parameters of each of those sizes."""
    scales = [1, 1e20, 1e-30, 3e37, 0]
    return holding(
        *(
            tuple(torch.linspace(0.5, 1, size).mul(scale).to(dtype) for scale in pair)
            for pair in [(scales[n % 5], scales[n // 14]) for n in range(70)]
            for size in sizes
        )
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("on_device", [False, True])
def test_squares_that_float32_cannot_hold(request, dtype, on_device):
    if on_device:
        request.getfixturevalue("fake_device")
    for scale in (1e20, 1e-22, 1e-30):
        for repeats in (1, 2**17):
            vector = torch.tensor([3 * scale, 4 * scale], dtype=dtype).repeat(repeats)
            for model in (holding((vector, vector)), holding((vector, torch.ones_like(vector)))):
                assert numbers(model) == pytest.approx(reference(model), rel=1e-5, abs=0)
    model = extreme_model(dtype, sizes=(2, 3000))
    with no_reads() if on_device else contextlib.nullcontext():  # host memory is read at once
        found = distlog.grad_stats(model, depth=1)
    expected = reference(model) | {
        f"grad_norm/layer/{n}": p.grad.double().norm().item() for n, p in enumerate(model)
    }
    assert {key: value.item() for key, value in found.items()} == pytest.approx(
        expected, rel=1e-5, abs=0
    )


def test_nothing_is_read_from_a_device():
    model = small_model().to("meta")
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    found = distlog.grad_stats(nn.Sequential(model, backward(small_model())), depth=2)
    assert (len(found), {value.device.type for value in found.values()}) == (17, {"meta"})
    with torch._subclasses.FakeTensorMode():
        assert len(distlog.grad_stats(backward(small_model()))) == 11


def layered_model():
    model = nn.Module()
    model.scale = nn.Parameter(torch.ones(1))
    model.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3)) for _ in range(3))
    model.module, model.tied = nn.Linear(1, 2), nn.Linear(1, 2, bias=False)
    model.tied.weight = model.module.weight
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model.blocks[1].zero_grad()
    return model


def test_norms_by_layer():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = layered_model()
    assert layers(model, None) == {}
    assert layers(model, 1) == pytest.approx({"scale": 1, "blocks": 24**0.5, "module": 2})
    expected = {"scale": 1, "blocks.0": 12**0.5, "blocks.2": 12**0.5, "module": 2}
    assert layers(model, 2) == pytest.approx(expected)
    deepest = ["scale", "blocks.0.0", "blocks.2.0", "module"]
    assert list(layers(model, 9)) == deepest
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assert (layers(wrapped, 2), list(layers(wrapped, 3))) == (pytest.approx(expected), deepest)
    with pytest.raises(ValueError, match="depth must be at least 1"):
        distlog.grad_stats(model, depth=0)


def test_lists_of_modules_and_named_parameters():
    model = layered_model()
    expected = numbers(model, depth=2)
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    for given in (
        [model, model],
        model.named_parameters(remove_duplicate=False),
        dict(wrapped.named_parameters()),
        {"scale": model.scale, "blocks": model.blocks, "module": model.module},
    ):
        assert numbers(given, depth=2) == pytest.approx(expected)
    assert numbers(model.parameters()) == numbers(model)
    used = model.named_parameters()
    list(used)
    for wrong, words in (
        (used, "used up"),
        (model.parameters(), "depth= needs names"),
        (model.state_dict(), "state_dict"),
        (torch.optim.SGD(model.parameters()), "got a SGD"),
        ([model, None], "got a NoneType"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            distlog.grad_stats(wrong, depth=1)
    with pytest.raises(TypeError, match="across is a str"):
        distlog.grad_stats(model, across="pp")


def test_layers_need_no_upload_so_a_graph_can_capture_them(fake_device):
    model = layered_model().to("meta")
    fake_device.capturing = True
    with Uploads() as uploads:
        assert "grad_norm/layer/blocks" in distlog.grad_stats(model, depth=1)
    assert uploads.seen == []


class Uploads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in args):
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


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
            found[name] = numbers(model, depth=1)
        found[f"{name}, collectives"] = all_reduce.call_count
    return found


def with_layers(model, **modules):
    by_layer = {name: reference(module)["grad_norm/total"] for name, module in modules.items()}
    by_layer = {f"grad_norm/layer/{name}": norm for name, norm in by_layer.items()}
    return pytest.approx(reference(model) | by_layer, rel=1e-5)


def all_cases(rank):
    found = sharded_cases(rank) | across_cases(rank)
    return found if needs_fsdp2_on_cpu.args[0] else found | fsdp2_cases(rank)


@pytest.fixture(scope="module")
def four_ranks():
    return on_ranks(4, all_cases)


@pytest.mark.ranks
@needs_fsdp2_on_cpu
def test_fsdp2_matches_one_process(four_ranks):
    model = backward(small_model())
    expected = with_layers(model, **{str(n): model[n] for n in (0, 2, 4)})
    for found in four_ranks:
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
    tiny, huge = (
        value * scale for value, scale in zip(placed(line, Shard(0)), (1e-30, 1e20), strict=True)
    )
    found["extreme"] = numbers(holding((tiny, huge)))
    found["ddp layers"] = layers(nn.parallel.DistributedDataParallel(layered_model()), 1)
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
def test_ddp_and_any_placement_match_one_process(four_ranks):
    expected = pytest.approx(reference(backward(small_model())), rel=1e-5)
    for found in four_ranks:
        assert found["ddp"] == expected
        extremes = [
            found["placements"][f"grad_{key}"] for key in ("norm/min", "norm/max", "ratio/mean")
        ]
        assert extremes == pytest.approx([5, 5, 1])
        extremes = [found["extreme"][f"grad_{key}"] for key in ("norm/total", "ratio/max")]
        assert extremes == pytest.approx([5e20, 1e50])
        assert list(found["ddp layers"]) == ["scale", "blocks", "module"]
        assert isinstance(found["mismatch"], distlog.RankMismatchError)
        assert "full_tensor()" in str(found["partial value"])
        assert found["replicated value"] == {"replicated": 3.5}
        assert all("FSDP1" in str(error) for error in found["fsdp1"])


def expert(number):
    weight = torch.full((2, 3), number + 1.0)
    return holding((weight, weight * (number + 2)))


def across_cases(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    (line, square), found = meshes(), {}
    stages, is_last = square["outer"], rank >= 2
    model = backward(small_model())
    stage = model[2:] if is_last else model[:2]  # a slice keeps its layers' names
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        found["stages"] = numbers(stage, across=stages, depth=1)
    found["stages, collectives"] = all_reduce.call_count
    found["equal names"] = numbers(nn.Sequential(*stage), across=stages.get_group(), depth=1)
    interleaved = [model[2:3]] if is_last else [model[:2], model[3:]]
    found["interleaved"] = numbers(interleaved, across=stages, depth=1)
    found["empty stage"] = numbers([] if is_last else model, across=stages, depth=1)
    found["no gradients"] = numbers(small_model(), across=stages)

    def spread(mesh, placement, parameters):
        for name, parameter in parameters:
            shard = nn.Parameter(distribute_tensor(parameter.detach(), mesh, [placement]))
            shard.grad = distribute_tensor(parameter.grad, mesh, [placement])
            yield name, shard

    sharded = spread(square["inner"], Shard(0), stage.named_parameters())
    found["sharded stages"] = numbers(sharded, across=stages, depth=1)
    for placement in (Shard(0), Replicate()):
        dense = spread(line, placement, model.named_parameters("dense"))
        found[f"experts, {placement}"] = numbers(
            [*dense, ("experts", expert(rank))], across=line, depth=1
        )

    with pytest.MonkeyPatch.context() as patch:
        device = FakeDevice(patch)
        with no_reads():
            on_device = distlog.grad_stats(stage, across=dist.group.WORLD, depth=1)
        found["on a device"] = on_device["grad_norm/total"].item()
        device.capturing = True
        found["capture"] = raised(distlog.grad_stats, stage, across=stages)
    found["wrong"] = [
        raised(distlog.grad_stats, stage, across=square),
        raised(distlog.grad_stats, stage, across=line, depth=1 + is_last),
        raised(distlog.grad_stats, stage if rank else None, across=line),
    ]
    return found


@pytest.mark.ranks
def test_across_stages_and_experts_matches_one_process(four_ranks):
    model = backward(small_model())
    expected = with_layers(model, **{str(n): model[n] for n in (0, 2, 4)})
    merged = with_layers(model, **{"0": nn.ModuleList([model[0], model[2]]), "2": model[4]})
    experts = nn.ModuleList(map(expert, range(4)))
    mixture = with_layers(nn.ModuleList([model, experts]), dense=model, experts=experts)
    for found in four_ranks:
        for name in ("stages", "interleaved", "empty stage", "sharded stages"):
            assert found[name] == expected, name
        assert (found["equal names"], found["no gradients"]) == (merged, {})
        assert found["stages, collectives"] == 1
        assert found["experts, S(0)"] == mixture
        assert found["experts, R"] == mixture
        assert found["on a device"] == pytest.approx(2**0.5 * found["stages"]["grad_norm/total"])


@pytest.mark.ranks
def test_a_wrong_across_raises_on_every_rank(four_ranks):
    for found in four_ranks:
        mesh, depth, model = map(str, found["wrong"])
        assert "across is a mesh of shape (2, 2)" in mesh
        assert "depth is 1 on ranks 0-1 but 2 on ranks 2-3" in depth
        assert "got a NoneType" in model and "on rank 0" in model
        assert "CUDA graph" in str(found["capture"])
