"""Checkpoints, replicas, stages and a hang, on two ranks.

Each test runs with NCCL on one card, and also with gloo on the CPU, which keeps it working.
"""

import math
import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distlog
from tests.gpu.test_collectives import MIB, default_device, no_syncs
from tests.support.logs import alerts, quiet, written
from tests.support.ranks import Job, on_ranks, until

pytestmark = pytest.mark.ranks
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
CYCLES = 200_000_000  # about a tenth of a second


def own_device(rank):
    if dist.get_backend() == "gloo":
        return torch.device("cpu")
    # NCCL refuses two ranks on one card, unless each claims a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)
    return torch.device("cuda", 0)


def keep_busy(device, cycles):
    if device.type == "cuda":
        torch.cuda._sleep(cycles)


def save_while_the_other_rank_waits(rank, directory, device):
    value = torch.full((), rank + 1.0, device=device)
    dist.all_reduce(value.clone())  # the first collective connects the ranks, which is slow
    seen = None
    with quiet(directory, every=1000) as log:
        for _ in range(7):
            keep_busy(device, CYCLES // 4)
            log.scalar("loss", value)
            log.step(tokens=(10 * value).long())
        if rank == 0:
            seen = log.state_dict(), written(directory), written(directory, "total/tokens")
        dist.all_reduce(value)
        assert value.item() == 3
    return seen


def check_replicas(rank, directory, device):
    torch.manual_seed(0)
    rows = 8191 if device.type == "cuda" else 63
    weights = {
        "dense": torch.randn(rows, 4099).to(device, torch.bfloat16),
        "transposed": torch.randn(rows, 4099).to(device).T,
        "healthy": torch.randn(3).to(device),
    }
    with quiet(directory) as log:
        log.check_replicas(weights)  # CUDA loads a kernel at its first use, and that alone waits
        log.step()
        if rank == 1:
            weights["dense"].view(torch.int16)[-1, -1] ^= 1
            weights["transposed"][5, :2] = weights["transposed"][5, :2].flip(0)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        keep_busy(device, 10 * CYCLES)
        with no_syncs(device), default_device(device if device.type == "cuda" else "meta"):
            log.check_replicas(weights)
        weights["healthy"] += rank  # as an optimizer would, before the fingerprints have arrived
        if device.type == "cuda":
            assert not torch.cuda.current_stream().query()
            assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64 * MIB


def measure_two_stages(rank, device):
    stage = torch.nn.ModuleDict({f"stage{rank}": torch.nn.Linear(2, 1 + rank, device=device)})
    for parameter in stage.parameters():
        parameter.grad = torch.full_like(parameter, 1e25)
    distlog.grad_stats(stage, across=dist.group.WORLD)
    with no_syncs(device):
        found = distlog.grad_stats(stage, across=dist.group.WORLD, depth=1)
        alone = distlog.grad_stats([stage] * rank, across=dist.group.WORLD)
    assert {value.device for value in (found | alone).values()} == {device}
    keys = "total", "layer/stage0", "layer/stage1"
    return [found[f"grad_norm/{key}"].item() for key in keys] + [alone["grad_norm/total"].item()]


def run_all(rank, folder):
    device = own_device(rank)
    saved = save_while_the_other_rank_waits(rank, folder / "saved", device)
    check_replicas(rank, folder / "replicas", device)
    return saved, measure_two_stages(rank, device)


@pytest.fixture(scope="module", params=BACKENDS)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return folder, on_ranks(2, run_all, folder, backend=request.param)


def test_state_dict_on_one_rank_while_the_other_is_in_a_collective(job):
    state, loss, tokens = job[1][0][0]
    assert (state["step"], loss, tokens) == (7, {7: 1.5}, {7: 210})


def test_check_replicas_sees_a_bit_and_a_swap_without_waiting(job):
    [alert] = alerts(job[0] / "replicas")
    assert (alert.kind, alert.step, alert.ranks) == ("drift", 1, (0, 1))
    assert re.findall(r"'(\w+)'", alert.message) == ["dense", "transposed"]


def test_grad_stats_across_stages(job):
    expected = pytest.approx([1e25 * math.sqrt(count) for count in (9, 3, 6, 6)], rel=1e-6)
    assert [norms for _, norms in job[1]] == [expected] * 2


def hang(rank, directory):
    values = torch.ones(8, device=own_device(rank))
    dist.all_reduce(values)
    log = quiet(directory, stall_after=2)
    log.scalar("loss", values)
    log.step()
    while not Path("hang").exists():  # busy until both have started, however long that takes
        log.scalar("busy", 1)
        time.sleep(0.05)
    if rank == 0:
        dist.all_reduce(values)
        values.sum().item()
    time.sleep(100)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the recorder is off by default")
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_stall_alert_names_a_hung_collective(tmp_path, backend):
    env = {"TORCH_FR_BUFFER_SIZE": "100"}
    with Job(2, hang, tmp_path, backend=backend, env=env) as job:
        until(lambda: written(tmp_path) == {1: 2})
        (job.folder / "hang").touch()
        until(lambda: any("all_reduce of" in one.message for one in alerts(tmp_path, "stall")))
        alert = alerts(tmp_path, "stall")[-1]
    assert re.search(
        r"all_reduce of \[8\].*pending on rank 0\s+not reached by rank 1", alert.message
    )
    assert alert.ranks == (1,)
