"""The collectives on NCCL, with two ranks on one card. Needs only torch, NumPy and pytest.

Each check takes its device, so that test_devices.py can run it on the CPU too.
"""

import contextlib
import copy
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog import gather
from distlog.primitives.collectives.elementwise import reduce_elementwise
from tests.support.ranks import on_ranks

MIB = 2**20


@contextlib.contextmanager
def no_syncs(device):
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")
        yield


@contextlib.contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@contextlib.contextmanager
def calls_made():
    """Yields a set, which afterwards holds the names of the torch.distributed calls made."""
    all_gather = "all_gather_single" if hasattr(dist, "all_gather_single") else None
    names = {name: name for name in ("broadcast", "all_to_all_single", "batch_isend_irecv")}
    names["all_gather"] = all_gather or "all_gather_into_tensor"
    spies = {name: mock.Mock(wraps=getattr(dist, real)) for name, real in names.items()}
    made = set()
    with mock.patch.multiple(dist, **{names[name]: spy for name, spy in spies.items()}):
        yield made
    made.update(name for name, spy in spies.items() if spy.called)


def same(got, expected, device):
    assert (got.device, got.dtype) == (device, expected.dtype)
    assert torch.equal(got.cpu(), expected)


def each(values, op, weight=None):
    return reduce_elementwise(values, op=op, weight=weight, group=None, timeout=None)


def check_routes(rank, device):
    """Returns the calls that each size of batch took, without and with `dst`."""
    routes = []
    for sizes in ([1000, 1000], [1000, 700], [0, 1000], [MIB, 1]):
        whole = torch.arange(sum(sizes) * 2).view(-1, 2)
        own = whole.split(sizes)[rank].to(device)
        for dst in (None, 0, 1):
            with calls_made() as made, no_syncs(device):
                got = gather({"x": own, "odd": own % 2 == 1, "t": own.bfloat16()}, dst=dst)
            routes.append((dst, made))
            if dst not in (None, rank):
                assert got is None
                continue
            for key, expected in {"x": whole, "odd": whole % 2 == 1, "t": whole.bfloat16()}.items():
                same(got[key], expected, device)
    # Two ranks are never uneven enough for broadcasts, unless the threshold is lowered.
    whole = torch.arange(1000)
    own = whole.split([990, 10])[rank].to(device)
    lowered = mock.patch("distlog.primitives.collectives.exchange._SMALL", -MIB)
    with lowered, calls_made() as made, no_syncs(device):
        got = gather(own)
    same(got, whole, device)
    assert made == {"broadcast"}
    return routes


def check_options(rank, device):
    rows = torch.full((2, 3 + rank), rank).to(device)
    boxes = [torch.full((n, 4), n / 2) for n in range(4)]
    items = [
        {"boxes": boxes[n].to(device), "keep": boxes[n].to(device) > 0.5, "size": torch.tensor(n)}
        for n in (rank, rank + 2)
    ]
    with no_syncs(device):
        padded = gather({"x": rows, "name": ["ab"[rank]] * 2}, pad=-100, index=[rank, rank + 2])
        whole = gather(items, lists="batch", order="interleave", length=3)
        lone = gather(items[: 2 * rank], lists="batch", dst=0)
    same(padded["x"], torch.tensor([[0, 0, 0, -100], [1, 1, 1, 1]] * 2), device)
    assert padded["name"] == ["a", "b", "a", "b"]
    for got, expected in ((whole, [0, 1, 2]), (lone or [], [] if rank else [1, 3])):
        for item, n in zip(got, expected, strict=True):
            same(item["boxes"], boxes[n], device)
            same(item["keep"], boxes[n] > 0.5, device)
            same(item["size"], torch.tensor(n), torch.device("cpu"))
    mixed = torch.tensor([rank]).to(device if rank else "cpu")
    same(gather(mixed), torch.arange(2), mixed.device)


def check_host_leaves(rank, device, mib):
    """Returns the most bytes that the device held meanwhile."""
    whole = torch.arange(mib * MIB // 4, dtype=torch.int32)
    own = whole.tensor_split([len(whole) // 3])[rank]
    host, names = torch.device("cpu"), [f"{rank}/{n}" for n in range(1000)]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for dst in (None, 1):
        got = gather({"host": own, "device": own[:1].to(device), "names": names}, dst=dst)
        if dst in (None, rank):
            same(got["host"], whole, host)
            same(got["device"], whole[[0, len(whole) // 3]], device)
            assert got["names"] == [f"{r}/{n}" for r in range(2) for n in range(1000)]
    part = whole[: len(whole) // 3]
    same(each(part, "sum"), 2 * part.long(), host)
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else 0


def check_subgroups(rank, device):
    both, alone = dist.new_group([0, 1]), [dist.new_group([r]) for r in range(2)][rank]
    own = torch.ones(1000 * (1 - rank)).to(device)
    got = gather(own, dst=0, group=both)  # the group's first call, and rank 1 has nothing to send
    assert got is None if rank else got.tolist() == [1] * 1000
    same(gather(own, group=both), torch.ones(1000), device)
    same(gather(own, group=alone), own.cpu(), device)


def check_reductions(rank, device):
    counts = torch.tensor([[200, rank], [0, 7]], dtype=torch.uint8).to(device)
    same(each(counts, "sum"), torch.tensor([[400, 1], [0, 14]]), device)
    same(each(counts, "last"), torch.tensor([[200, 0], [0, 7]], dtype=torch.uint8), device)
    values = torch.tensor([[1, -2, math.nan], [3, -4, 5]][rank]).bfloat16().to(device)
    same(each(values, "mean", ~values.isnan()), torch.tensor([2.0, -3, 5]), device)
    assert str(each(values, "min").tolist()) == "[1.0, -4.0, nan]"
    got = each({"n": rank} | ({"late": counts} if rank else {}), "max")
    same(got["late"], torch.tensor([[200, 1], [0, 7]], dtype=torch.uint8), device)
    assert (got["n"], distlog.reduce(counts, op="sum")) == (1, 415)


def check_default_device(rank, device, default):
    own, host = torch.full((1, 1 + rank), rank).to(device), torch.full((1, 2000), rank)
    with default_device(default):
        got = gather((own, host, [host]), index=[1 - rank], pad=7, lists="batch")
        small, total = gather(rank), each({"host": host, "n": 1}, "sum")
    same(got[0], torch.tensor([[1, 1], [0, 7]]), device)
    same(got[1][:, 0], torch.tensor([1, 0]), host.device)
    same(got[2][0], torch.ones_like(host), host.device)
    same(total["host"], torch.ones_like(host), host.device)
    assert (small, total["n"]) == ([0, 1], 2)


def check_grad_stats(rank, device, default):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    plain, x = plain.to(device), torch.rand(4, 5).to(device)
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh(device.type, (2,)))
    for scale in (1, 1e25, 1e-25):
        for model in (plain, sharded):
            model.zero_grad()
            (model(x).sum() * scale).backward()
        squares = [p.grad.cpu().double().square().sum().item() for p in plain.parameters()]
        expected = [sum(squares) ** 0.5, sum(squares[:2]) ** 0.5, max(squares) ** 0.5]
        for model in (plain, sharded):
            for context in (contextlib.nullcontext(), default_device(default)):
                with context, no_syncs(device):
                    found = distlog.grad_stats(model, depth=1)
                got = [found[f"grad_norm/{key}"].item() for key in ("total", "layer/0", "max")]
                assert got == pytest.approx(expected, rel=1e-4, abs=0)
                assert {value.device for value in found.values()} == {device}


def check_that_norms_copy_nothing(device):
    layer = torch.nn.Linear(4096, 4096, bias=False, device=device, dtype=torch.bfloat16)
    layer.weight.grad = torch.full_like(layer.weight, 2.0**70)
    torch.cuda.reset_peak_memory_stats()
    assert distlog.grad_stats(layer)["grad_norm/total"].item() == pytest.approx(2.0**82)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 4 * MIB


def check_on_nccl(rank):
    # NCCL refuses two ranks on one card, unless each claims a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    assert check_host_leaves(rank, device, mib=120) < 48 * MIB
    for dst, made in check_routes(rank, device):
        assert made == {"all_gather" if dst is None else "batch_isend_irecv"}
    check_options(rank, device)
    check_subgroups(rank, device)
    check_reductions(rank, device)
    check_default_device(rank, device, "cuda")
    check_grad_stats(rank, device, "cuda")
    check_that_norms_copy_nothing(device)
    used = [i for i in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(i)]
    assert used == [0]


@pytest.mark.gpu
@pytest.mark.ranks
def test_collectives_on_nccl_with_two_ranks_on_one_card():
    on_ranks(2, check_on_nccl, backend="nccl")
