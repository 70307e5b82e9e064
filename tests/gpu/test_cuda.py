"""The accelerator path on real hardware. Needs only the required dependencies and pytest."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist

import distlog
from tests.support.logs import alerts, quiet, written
from tests.support.pictures import pixels
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.gpu
CYCLES = 200_000_000  # about a tenth of a second


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_debug_mode_sees_a_sync():
    one = torch.ones((), device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"), no_syncs():
        one.item()


def test_nothing_synchronizes(tmp_path):
    model = torch.nn.Linear(1000, 1).cuda()
    ones, grey = torch.ones(1000, device="cuda"), torch.full((4, 3, 16, 16), 0.5, device="cuda")
    with quiet(tmp_path, every=2) as log, no_syncs():
        for _ in log.iterate(range(4)):
            with log.timer("backward"):
                model(ones).sum().backward()
            log.scalars({"a": ones[0], "b": ones[1].long(), "c": 1.0}, weight=ones.sum())
            for op in ("mean", "sum", "min", "max", "last"):
                log.scalar(op, ones, weight=ones > 0, op=op)
                log.scalar(f"few/{op}", ones[:5].bfloat16(), weight=ones[:5], op=op)
            log.scalars(distlog.grad_stats(model))
            model.zero_grad()
            log.step(tokens=ones.sum())
        with log.phase("val"):
            log.images("image", grey, mean=[0] * 3, std=[1] * 3, limit=1)
            log.video("video", grey, format="gif")
            log.audio("audio", ones / 2, sample_rate=8000)
            log.histogram("histogram", ones)
    run = distlog.read(tmp_path)
    assert (run.series("sum"), run.series("few/mean")) == ({2: 2000, 4: 2000}, {2: 1, 4: 1})
    assert run.series("grad_norm/total")[4] == pytest.approx(1001**0.5)
    assert 0 < run.series("memory/peak_mib")[4] <= torch.cuda.max_memory_allocated() / 2**20
    assert (pixels(run.media("val/image")[4][0]) == 128).all()
    assert (len(run.events), run.alerts) == (4, [])


def test_timers_measure_a_known_kernel_without_waiting_for_it(tmp_path):
    torch.ones(1, device="cuda")
    torch.cuda._sleep(CYCLES)
    torch.cuda.synchronize()
    with quiet(tmp_path) as log:
        log.text("note", "the Logger has started")
        began = time.perf_counter()
        with distlog.Timer() as timer, log.timer("kernel"):
            torch.cuda._sleep(5 * CYCLES)
        log.step()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        wall = time.perf_counter() - began
    assert timer.seconds == pytest.approx(wall, rel=0.2)
    assert written(tmp_path, "time/kernel")[1] == pytest.approx(timer.seconds, rel=0.05)


def test_a_value_from_a_slow_side_stream(tmp_path):
    side, value = torch.cuda.Stream(), torch.zeros((), device="cuda")
    torch.cuda.synchronize()
    with quiet(tmp_path) as log:
        log.scalar("loss", value + 1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(CYCLES)
            log.scalar("loss", value.fill_(3))
        log.step()
    assert written(tmp_path) == {1: 2}


def test_graph_capture_and_replay_with_a_live_logger(tmp_path):
    counter, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with quiet(tmp_path, every=1) as log:
        log.scalar("loss", counter)
        log.images("image", torch.ones(3, 8, 8, device="cuda"))
        log.step()
        with torch.cuda.graph(graph):
            with log.timer("captured"):
                counter += 1
            with pytest.raises(RuntimeError, match="after each replay"):
                log.scalar("loss", counter)
            time.sleep(1)  # the Logger's threads run meanwhile
        for _ in range(3):
            graph.replay()
            log.scalar("loss", counter)
            log.step()
    assert (written(tmp_path), alerts(tmp_path)) == ({1: 0, 2: 1, 3: 2, 4: 3}, [])


def use_collectives(rank, directory, is_shared):
    size, own = dist.get_world_size(), 0 if is_shared else rank
    torch.cuda.set_device(own)
    rows = torch.full((rank + 1, 2), rank, device="cuda")
    expected = torch.cat([torch.full((r + 1, 2), r) for r in range(size)])
    got = distlog.gather({"device": rows, "host": rows.cpu(), "names": [str(rank)]})
    assert (got["device"].device, got["host"].is_cpu) == (rows.device, True)
    assert got["device"].tolist() == got["host"].tolist() == expected.tolist()
    assert got["names"] == [str(r) for r in range(size)]
    assert (distlog.gather(rows.cpu(), dst=0) is None) == (rank > 0)
    assert distlog.reduce(rows) == expected.double().mean().item()
    with quiet(directory) as log:
        log.scalar("loss", rows)
        log.step()
    devices = range(torch.cuda.device_count())
    assert [i for i in devices if torch.cuda.max_memory_allocated(i)] == [own]
    return expected.double().mean().item()


@pytest.mark.ranks
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_collectives_over_nccl_and_with_two_gloo_ranks_on_one_card(tmp_path, backend):
    size = 2 if backend == "gloo" else min(torch.cuda.device_count(), 2)
    mean, *_ = on_ranks(size, use_collectives, tmp_path, backend == "gloo", backend=backend)
    assert written(tmp_path) == {1: mean}
