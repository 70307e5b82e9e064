"""A rank dies in a real job, and the run names it ahead of what follows from it."""

import ctypes
import faulthandler
import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.logger import live
from distlog.view.demo import torchrun
from distlog.view.main import main
from tests.support.logs import alerts, own_steps, quiet, train, written
from tests.support.ranks import Job, run, until

pytestmark = pytest.mark.ranks
HOST = socket.gethostname()
DEATHS = {
    "segfault": (lambda: ctypes.string_at(0), -signal.SIGSEGV, "Segmentation fault"),
    "abort": (os.abort, -signal.SIGABRT, "Aborted"),
    "sigkill": (lambda: os.kill(os.getpid(), signal.SIGKILL), -signal.SIGKILL, None),
    "os._exit": (lambda: os._exit(3), 3, None),
}


class Subjects(distlog.sinks.Notify):
    """Notify, up to the call that would deliver."""

    def _send(self, what, body):
        with open(self._info.directory / "sent", "a") as file:
            print(what, file=file)


def die_in_a_step(rank, directory, victim, death, echo, setting=""):
    if setting == "own faulthandler":
        faulthandler.enable()
    if setting == "other hosts":
        live.machine_id = lambda: f"host{rank}"
    log = quiet(directory, sinks=[Subjects("json://127.0.0.1")] * (setting == "notify"))
    train(log, 5)
    own_log = directory / f"logs/rank{rank}.log"
    until(lambda: len(written(directory)) == 5 and own_log.exists() and own_log.stat().st_size)
    until(lambda: setting != "notify" or (directory / "sent").exists())
    dist.barrier()
    if rank == victim:
        DEATHS[death][0]()
    if echo == "gloo":
        dist.all_reduce(torch.ones(1))
    time.sleep(100)


def lose_a_rank(directory, victim, death, echo, setting=""):
    with Job(3, die_in_a_step, directory, victim, death, echo, setting) as job:
        assert job.wait([victim]) == [DEATHS[death][1]]
        others = [rank for rank in range(3) if rank != victim]
        for rank in others if echo == "sigterm" else ():
            job.ranks[rank].terminate()
        assert job.wait(others) == [1 if echo == "gloo" else -signal.SIGTERM] * 2
    return job


def shown(directory, capsys):
    capsys.readouterr()
    main(["show", str(directory)])
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("death", "echo", "setting"),
    [
        ("segfault", "sigterm", ""),
        ("segfault", "gloo", "other hosts"),
        ("abort", "gloo", "notify"),
        ("sigkill", "sigterm", "other hosts"),
        ("sigkill", "gloo", ""),
        ("os._exit", "sigterm", "notify"),
    ],
)
def test_the_lost_rank_is_named_first(tmp_path, capsys, death, echo, setting):
    lose_a_rank(tmp_path, 1, death, echo, setting)
    lost, *echoes = alerts(tmp_path)
    assert (lost.kind, lost.ranks, lost.step) == ("lost", (1,), 5)
    assert lost.message.startswith(f"rank 1 on {HOST} vanished without closing")
    assert echoes and {one.kind for one in echoes} == {"crash" if echo == "gloo" else "signal"}
    assert written(tmp_path) == own_steps(1, 5)
    own_log, summary = (tmp_path / "logs/rank1.log").read_text(), shown(tmp_path, capsys)
    assert "vanished" in summary
    for text in (own_log, summary):
        if error := DEATHS[death][2]:
            assert f"Fatal Python error: {error}" in text and "in die_in_a_step" in text
        else:
            assert "Fatal" not in text
    if setting == "notify":
        assert (tmp_path / "sent").read_text().splitlines() == ["started", "lost a rank"]


def test_a_script_that_uses_faulthandler_keeps_its_stack(tmp_path):
    job = lose_a_rank(tmp_path, 1, "segfault", "sigterm", "own faulthandler")
    assert "Fatal Python error" in job.outputs[1] and alerts(tmp_path)[0].kind == "lost"
    assert "Fatal" not in (tmp_path / "logs/rank1.log").read_text()


@pytest.mark.parametrize(
    ("death", "detail"), [("segfault", "in die_in_a_step"), ("sigkill", "It left no stack")]
)
def test_show_tells_of_the_writers_own_death(tmp_path, capsys, death, detail):
    job = lose_a_rank(tmp_path, 0, death, "sigterm")
    summary = shown(tmp_path, capsys)
    writer = f"the writer, rank 0 on {HOST} (process {job.ranks[0].pid}),"
    assert f"{writer} died without closing, after step 5" in summary and detail in summary


def train_until_stopped(rank, directory):
    log = quiet(directory)
    train(log, 5)
    time.sleep(100)


def test_pre_emption_loses_no_rank(tmp_path):
    with Job(4, train_until_stopped, tmp_path) as job:
        until(lambda: len(written(tmp_path)) == 5)
        for process in job.ranks:
            process.terminate()
        assert job.wait() == [-signal.SIGTERM] * 4
    found = sorted((alert.kind, alert.ranks) for alert in alerts(tmp_path))
    assert found == [("signal", (rank,)) for rank in range(4)]


def test_with_no_ending_to_follow_the_others_go_on(tmp_path):
    with Job(3, die_in_a_step, tmp_path, 1, "sigkill", "none") as job:
        [lost] = until(lambda: written(tmp_path) and alerts(tmp_path))
        assert (lost.kind, lost.ranks, job.ranks[0].exitcode) == ("lost", (1,), None)


SCRIPT = """
import ctypes, time
import distlog
from tests.support.logs import quiet, train, written
from tests.support.ranks import until

log = quiet("run")
train(log, 5)
its_log = log.directory / "logs/rank1.log"
until(lambda: len(written("run")) == 5 and its_log.exists() and its_log.stat().st_size)
if distlog.rank() == 1:
    ctypes.string_at(0)
time.sleep(100)
"""


def test_a_segfault_under_torchrun(tmp_path, capsys):
    (tmp_path / "script.py").write_text(SCRIPT)
    run(torchrun(3, "script.py"), 1, cwd=tmp_path)
    found = [(alert.kind, alert.ranks) for alert in alerts(tmp_path / "run")]
    assert found[0] == ("lost", (1,)) and sorted(found[1:]) == [("signal", (0,)), ("signal", (2,))]
    assert "Segmentation fault (in logs/rank1.log)" in shown(tmp_path / "run", capsys)
