"""The accelerator path on real hardware. Needs only the required dependencies and pytest."""

import contextlib
import time
from pathlib import Path

import pytest
import torch

import distlog
from distlog.job.checks import is_installed
from distlog.job.threads import start_thread
from distlog.logger.ending.ending import Ending
from distlog.logger.health.probes.peak_flops import dense_bf16_flops
from distlog.primitives.stats import tables
from distlog.primitives.stats.accumulator import Accumulator
from tests.support.logs import alerts, quiet, written
from tests.support.pictures import pixels
from tests.support.ranks import Job, on_ranks, until

pytestmark = pytest.mark.gpu
CYCLES = 200_000_000  # about a tenth of a second
DTYPES = torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool
HAS_PSUTIL = is_installed("psutil")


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


def test_grad_stats_in_a_captured_graph():
    model = torch.nn.Sequential(torch.nn.Linear(3, 1, bias=False)).cuda()
    model[0].weight.grad = torch.zeros(1, 3, device="cuda")
    distlog.grad_stats(model, depth=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stats = distlog.grad_stats(model, depth=1)
    model[0].weight.grad.fill_(2)
    graph.replay()
    assert stats["grad_norm/layer/0"].item() == pytest.approx(12**0.5)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_statistics_match_the_hosts_and_never_synchronize(tmp_path, is_deterministic):
    torch.manual_seed(0)
    values, by = torch.randn(6, 300_000) * 9, torch.randint(-1, 50, (6, 300_000))
    samples = [(values.to(dtype), values > -4, by) for dtype in DTYPES]
    samples += [tuple(tensor[:, :20] for tensor in three) for three in samples]

    def record(log, samples):
        for place, (values, mask, by) in enumerate(samples):
            log.distribution(f"{place}/d", values, mask=mask)
            for op in ("mean", "sum", "min", "max", "last"):
                log.scalar(f"{place}/{op}", values, weight=mask[:, :1], op=op)
                log.scalar(f"{place}/by/{op}", values, weight=mask, op=op, by=by, names=range(50))
            log.scalar(f"{place}/names", values.T, names=range(6), op="sum")
        log.step(tokens=mask.sum())

    with quiet(tmp_path / "host") as log:
        record(log, samples)
    on_card = [tuple(tensor.cuda() for tensor in three) for three in samples]
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        with quiet(tmp_path / "card") as log, no_syncs():
            record(log, on_card)
    finally:
        torch.use_deterministic_algorithms(False)
    host, card = (distlog.read(tmp_path / name) for name in ("host", "card"))
    expected, got = (
        {k: v for k, v in run.rows[0].values.items() if k[0].isdigit() or k == "total/tokens"}
        for run in (host, card)
    )
    assert len(expected) > 2000 and got == pytest.approx(expected, rel=1e-9, abs=1e-9)
    assert ([e.counts for e in card.events], card.alerts) == ([e.counts for e in host.events], [])


def test_no_call_waits_behind_a_running_kernel(tmp_path):
    values, by = torch.rand(8, 4096, device="cuda"), torch.zeros(8, 1, device="cuda").long()

    def record(log):
        with log.timer("all"):
            log.scalars({"a": values[0, 0], "b": values[0, 1]})
            log.scalar("loss", values, weight=values > 0.5)
            log.scalar("by", values, by=by, names=["a"])
            log.distribution("d", values)
        log.step(tokens=by.sum())
        with log.phase("val"):
            log.scalar("loss", values[0, 0])
        log.flush()

    with quiet(tmp_path, system=HAS_PSUTIL, peak_flops="auto") as log:
        record(log)  # CUDA loads a kernel at its first use, and that alone waits
        torch.cuda._sleep(10 * CYCLES)
        for _ in range(3):
            record(log)
        assert not torch.cuda.current_stream().query()
    assert len(written(tmp_path)) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.bool])
def test_twenty_million_values_take_under_64_mib(dtype):
    values = torch.ones(4000, 5000, device="cuda", dtype=dtype).T
    weight, by = torch.ones_like(values, dtype=torch.int32), torch.zeros(5000, 1).long().cuda()
    accumulator = Accumulator()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    accumulator.add_distribution("d", values, weight, (0.5,))
    for op in ("mean", "max", "last"):
        accumulator.add_many({op: values}, weight, op)
        accumulator.add_many({op: values}, weight, op, by, range(1000))
    assert torch.cuda.max_memory_allocated() - before <= 64 * 2**20
    assert tables.finish(accumulator.tables()).values["d/count"] == 20_000_000


def test_a_flushed_window_and_a_phase_are_written_with_no_further_call(tmp_path):
    one = torch.ones((), device="cuda")
    with quiet(tmp_path, every=10) as log:
        for _ in log.iterate(range(3)):
            torch.cuda._sleep(CYCLES)
            log.scalar("loss", one)
            log.step()
        log.flush()
        with log.phase("val"):
            log.scalar("loss", one)
        until(lambda: written(tmp_path) == written(tmp_path, "val/loss") == {3: 1})
    assert list(written(tmp_path, "time/step")) == list(written(tmp_path, "val/time/total")) == [3]


def test_system_figures_memory_and_mfu(tmp_path):
    pytest.importorskip("psutil"), pytest.importorskip("pynvml")
    x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    with quiet(tmp_path, every=200, system=True, peak_flops="auto") as log:
        for _ in log.iterate(range(1000)):
            log.scalar("loss", (x @ x)[0, 0] * 0 + 1)
            log.step(flops=2 * 8192**3)
    row = distlog.read(tmp_path).rows[-1].values
    print({key: round(value, 2) for key, value in row.items()})
    assert row["system/gpu_watts"] > 10 and row["system/gpu_mhz_min_rank"] == 0
    assert row["memory/reserved_mib"] >= row["memory/peak_mib"] >= 256
    if dense_bf16_flops(torch.cuda.get_device_name()):
        assert 0.3 < row["rate/mfu"] < 1.15


def test_compiled_with_cuda_graphs(tmp_path):
    step = torch.compile(lambda x: (x * 2).sum(), mode="reduce-overhead")
    with quiet(tmp_path, every=2) as log:
        for value in log.iterate(range(8)):
            torch.compiler.cudagraph_mark_step_begin()
            with log.timer("forward"):
                loss = step(torch.full((4,), float(value), device="cuda"))
            log.scalar("loss", loss)  # the next replay overwrites it
            log.step()
    assert (written(tmp_path), alerts(tmp_path)) == ({2: 4, 4: 20, 6: 36, 8: 52}, [])


def get_stuck(rank, directory, floods):
    log = quiet(directory, every=1000)
    values = torch.arange(1.0, 51, device="cuda")
    torch.cuda._sleep(1)
    for step in range(50):
        if step == 49:
            torch.cuda._sleep(600 * CYCLES)
        log.scalar("loss", values[step])
        log.scalar("lr", step + 1.0, op="last")
        log.step()
    Path("stuck").touch()
    while floods:  # until the launch queue is full, and a Logger call is what blocks
        log.scalar("other", values[0])
    torch.cuda.synchronize()


@pytest.mark.ranks
@pytest.mark.parametrize("floods", [False, True], ids=["synchronize", "full launch queue"])
def test_sigterm_behind_a_stuck_kernel(tmp_path, floods):
    with Job(1, get_stuck, tmp_path, floods) as job:
        until((job.folder / "stuck").exists)
        time.sleep(1)  # for the 49 steps before the kernel
        job.ranks[0].terminate()
        until(lambda: distlog.read(tmp_path).status == "terminated", timeout=15)
        assert job.wait(timeout=90) == [-15]  # the driver may hold the process a while longer
    assert (written(tmp_path), written(tmp_path, "lr")) == ({50: 25}, {50: 50})


def list_contexts(rank, directory, own):
    value = 1.0
    if own is not None:
        torch.cuda.set_device(own)
        value = torch.ones((), device="cuda")
    log = quiet(directory, system=HAS_PSUTIL, peak_flops="auto")
    with log.timer("t"):
        log.scalar("loss", value)
    log.step()
    log.scalar("open", value)
    start_thread("ending", log._runtime.end_by_signal, Ending.by_signal(15, 4)).join()
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


@pytest.mark.ranks
@pytest.mark.parametrize("uses_a_card", [False, True], ids=["host only", "second card"])
def test_no_context_is_opened_on_another_card(tmp_path, uses_a_card):
    if uses_a_card and torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    assert on_ranks(1, list_contexts, tmp_path, 1 if uses_a_card else None) == [[1] * uses_a_card]
    assert written(tmp_path, "open") == {1: 1}
