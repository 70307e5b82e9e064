"""What the page says of failures in real jobs. One launch of four ranks makes all the runs."""

import ctypes
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.view.main import main
from tests.support.browser import OpenReport
from tests.support.logs import quiet
from tests.support.ranks import Job, until


def nan_in_ddp(rank, folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with quiet(folder / "nan", every=10) as log:
        for step in range(1, 61):
            x = torch.randn(8, 4) * (torch.nan if (rank, step) == (1, 34) else 1)
            loss = (model(x) - 1).square().mean() + 1
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.scalar("loss", loss)
            log.step()


def timed_steps(log, steps, delay):
    for _ in range(steps):
        with log.timer("forward"):
            time.sleep(delay(log.global_step))
        with log.timer("backward"):
            dist.barrier()
        log.scalar("loss", 2 - log.global_step / 100)
        log.step()


def slow_then_moved(rank, folder):
    with quiet(folder / "moved", every=5, config={"lr": 0.1}) as log:
        timed_steps(log, 30, lambda step: 0.06 * (rank == 2))
    dist.barrier()
    socket.gethostname = lambda: f"node{7 + rank // 2}"
    with quiet(folder / "moved", every=5, start_step=30, config={"lr": 0.01}) as log:
        timed_steps(log, 30, lambda step: 0)


def slow_host(rank, folder):
    with quiet(folder / "host", every=5, mesh={"dp": rank // 2, "tp": rank % 2}) as log:
        timed_steps(log, 25, lambda step: 0.06 * (rank >= 2))


def slow_start(rank, folder):
    with quiet(folder / "healthy", every=5) as log:
        timed_steps(log, 15, lambda step: 0.3 * (rank == 3 and step == 0))


def segfault(rank, folder):
    """The steps are so fast that the rank's last news is from long before its death."""
    log = quiet(folder / "segfault", every=50)
    for step in range(1, 124):
        log.scalar("loss", torch.nan if (rank, step) == (0, 117) else 2 - step / 100)
        log.scalar("lr", 0.5)
        log.step(tokens=10)
        if step == 100:
            until(lambda: (folder / "segfault/metrics.jsonl").exists())
            until(lambda: 100 in distlog.read(folder / "segfault").series("loss"))
    dist.barrier()
    if rank == 3:
        ctypes.string_at(0)
    time.sleep(100)  # until the launcher ends it


def make_runs(rank, folder):
    for job in (nan_in_ddp, slow_then_moved, slow_host, slow_start, segfault):
        socket.gethostname = lambda: f"node{rank // 2}"
        job(rank, folder)
        dist.barrier()


def launch(folder):
    with Job(4, make_runs, folder) as job:
        assert job.wait([3]) == [-11]
        for process in job.ranks[:3]:
            os.kill(process.pid, 15)
        job.wait()
    return folder


@pytest.fixture(scope="module")
def alone(browser, tmp_path_factory):
    """Gives the report of all the runs, with one of them shown alone."""
    runs = launch(tmp_path_factory.mktemp("runs"))
    assert main(["report", str(runs), "--out", str(runs)]) == 0
    report = OpenReport(browser, runs / "report.html")

    def show(name):
        report.page.locator("#legend").get_by_role("button", name=name).dblclick()
        return report

    yield show
    report.page.close()
    assert report.problems == []


def test_a_nan_that_ddp_spread_is_placed_on_the_rank_that_had_it_first(alone):
    report = alone("nan")
    assert "diverged" in report.text("#overview") and "rank 1 on node0" in report.text(".cause")
    chart = report.chart("ranks", "loss")
    assert "at step 34, from rank 1 on node0" in chart.card.inner_text()
    assert chart.line("first not finite") == {34: 1}
    assert "median rank: not finite" in chart.hover(55, 3)


def test_a_slow_rank_is_blamed_on_the_host_that_it_had_then(alone):
    report = alone("moved")
    chart = report.chart("ranks", "time/forward")
    assert "rank 2 on node1" in chart.hover(12, 2) and "rank 2 on node8" in chart.hover(52, 2)
    for section in ("#overview", "#ranks"):
        text = report.text(section)
        assert "rank 2 on node1 was slow in time/forward" in text and "node8" not in text
        assert "to 30 of attempt 0" in text
    assert report.page.locator("#ranks h3").first.inner_text() == "time/forward"
    assert "node8" not in report.text("#time") and "lr: 0.1 → 0.01" in report.text("#runs")


def test_one_slow_host_of_two_is_named_with_its_coordinates(alone):
    report = alone("host")
    who = "ranks 2-3 on node1 (dp=1)"
    assert who in report.text("#overview") and "4 ranks (mesh dp=2, tp=2)" in report.page.content()
    chart = report.chart("ranks", "time/forward")
    assert who in chart.card.inner_text() and "rank 3 on node1 (dp=1, tp=1)" in chart.hover(12, 3)
    [frame] = chart.layout("shapes")
    assert (frame["y0"], frame["y1"], frame["x1"]) == (1.5, 3.5, 25)
    assert report.page.locator("#ranks h3").first.inner_text() == "time/forward"


def test_a_slow_first_step_accuses_no_rank(alone):
    report = alone("healthy")
    assert "node1 · 3" in report.chart("ranks", "time/forward").plot.text_content()
    assert report.page.locator(".warning, .warnings, .cause").count() == 0


def test_a_segfault_is_a_failure_at_the_step_where_the_others_stopped(alone):
    report = alone("segfault")
    assert report.page.locator("#overview .status").first.inner_text() == "1 failed"
    assert "rank 3 on node1" in report.text(".cause") and "Segmentation" in report.text(".cause")
    chart = report.chart("overview", "loss")
    assert list(chart.line("failure")) == [123] and 117 in chart.line("alert")
    chart = report.chart("curves", "lr")
    assert chart.line("segfault, lacks ranks") == {123: 0.5} and "lacks rank 3" in chart.hover(
        123, 0.5
    )
