"""Real jobs go wrong, and the alert, the findings and `show` name the same culprit."""

import ctypes
import json
import math
import resource
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.view.findings import Findings
from distlog.view.main import main
from tests.support.logs import alerts, quiet, written
from tests.support.ranks import Job, on_ranks, until

pytestmark = pytest.mark.ranks


def move_to(host):
    socket.gethostname = lambda: host


def ddp_with_a_nan(rank, directory):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with quiet(directory, every=20) as log:
        for step in range(1, 61):
            x = torch.full((4, 2), math.nan if (rank, step) == (1, 37) else 1.0)
            error = model(x)
            loss = error.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.scalars({"abs_error": error.abs().mean(), "loss": loss})
            log.step()


def load_slowly(directory, first, last, delay, *, is_timed=True, **options):
    with quiet(directory, every=2, start_step=first, **options) as log:
        for step in log.iterate(range(first + 1, last + 1)):
            if is_timed:
                with log.timer("forward"):
                    time.sleep(delay(step))
            else:
                time.sleep(delay(step))
            with log.timer("backward"):
                dist.barrier()
            log.step()


def jobs_that_finish(rank, root):
    move_to(f"node{rank // 2}")
    ddp_with_a_nan(rank, root / "nan")
    load_slowly(root / "host", 0, 8, lambda step: 0.15 * (rank >= 2))
    load_slowly(root / "untimed", 0, 8, lambda step: 0.15 * (rank == 1), is_timed=False)
    load_slowly(root / "first", 0, 8, lambda step: 0.5 if (rank, step) == (3, 1) else 0.08)
    mesh = {"pp": rank // 2, "dp": rank % 2}
    load_slowly(root / "stages", 0, 8, lambda step: (0, 0.1, 0.2, 0.2)[rank], mesh=mesh)
    load_slowly(root / "moved", 0, 10, lambda step: 0.2 * (rank == 2 and step > 2))
    move_to(f"other{rank // 2}")
    load_slowly(root / "moved", 10, 12, lambda step: 0.01)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    on_ranks(4, jobs_that_finish, root)
    return root


@pytest.fixture
def shown(capsys):
    def show(directory, *options):
        capsys.readouterr()
        assert main(["show", str(directory), *options]) == 0
        return capsys.readouterr().out

    return show


def test_a_nan_that_ddp_spreads_is_traced_to_its_rank_and_step(root, shown):
    [alert] = alerts(root / "nan", "non_finite")
    assert (alert.key, alert.step, alert.ranks, alert.hosts) == ("loss", 37, (1,), ("node0",))
    output = shown(root / "nan")
    assert "first not finite: 'loss', at step 37, from rank 1 on node0\n" in output
    assert "diverged: 'loss' has been nan since step 37\n" in output


@pytest.mark.parametrize(
    ("name", "key", "who", "steps"),
    [
        ("host", "time/forward", "ranks 2-3 on node1", (1, 8)),
        ("untimed", "time/step", "rank 1 on node0", (1, 8)),
        ("stages", "time/forward", "rank 1 on node0 (pp=0, dp=1)", (1, 8)),
        ("moved", "time/forward", "rank 2 on node1", (3, 10)),
    ],
)
def test_the_alert_and_show_blame_the_same_straggler(root, shown, name, key, who, steps):
    [alert] = alerts(root / name, "straggler")
    [one] = Findings(distlog.read(root / name)).stragglers
    assert (alert.key, alert.since, alert.hosts) == (key, steps[0], one.hosts)
    assert (one.key, one.who, one.attempt, (one.first_step, one.last_step)) == (key, who, 0, steps)
    assert who in alert.summary and one.is_sure == (name != "untimed")
    output = shown(root / name)
    assert f"straggler: {one.line}\n" in output and "other1" not in output
    assert f"most worth fixing: waiting for {who}" in output


def test_a_slow_first_step_accuses_no_one(root, shown):
    assert "straggler" not in shown(root / "first")


def segfault_at_step_123(rank, directory):
    log = quiet(directory, every=50)
    for step in range(1, 200):
        log.scalar("loss", math.nan if (rank, step) == (0, 117) else 1.0)
        if step == 67:  # every rank has been heard, and the rest is over too soon for that
            until(lambda: written(directory) and (directory / f"logs/rank{rank}.log").exists())
        if (rank, step) == (1, 124):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        dist.barrier()
        log.step()


def test_a_lost_rank_is_a_failure_where_the_others_stopped(tmp_path, shown):
    with Job(2, segfault_at_step_123, tmp_path) as job:
        assert job.wait() == [1, -signal.SIGSEGV]
    [run] = json.loads(shown(tmp_path, "--json"))["runs"]
    [lost] = [alert for alert in run["alerts"] if alert["kind"] == "lost"]
    assert (lost["step"], lost["ranks"], run["step"], run["trouble"]) == (123, [1], 123, "crashed")
    assert run["causes"][0]["line"].endswith("Segmentation fault")
    assert run["keys"]["loss"]["last_lacks_ranks"]
    assert "SIGKILL" not in shown(tmp_path)


def end_badly(rank, directory, how):
    log = quiet(directory, timeout=2)
    log.scalar("loss", 1.0)
    log.step()
    until(lambda: written(directory))
    if how == "SIGUSR1":
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(60)
    # No file may grow past what run.json has now, which is how a full disk looks to a writer.
    resource.setrlimit(resource.RLIMIT_FSIZE, ((directory / "run.json").stat().st_size, -1))
    for _ in range(100):
        log.scalar("loss", 1.0)
        log.step()
    log.close()


@pytest.mark.parametrize(("how", "says"), [("SIGUSR1", "got SIGUSR1"), ("full disk", "written")])
def test_another_ending_is_not_taken_for_sigkill(tmp_path, shown, how, says):
    with Job(1, end_badly, tmp_path, how) as job:
        job.wait()
    output = shown(tmp_path)
    assert says in output.partition("cause: ")[2].partition("\n")[0] and "SIGKILL" not in output
