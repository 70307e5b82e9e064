"""Jobs that end badly, on real processes."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import distlog
from distlog.logger.ending.signals import SignalWatch
from tests.support.logs import alerts, quiet, train, written
from tests.support.ranks import Job, finish, launch, run, until
from tests.support.readers import wandb_runs

pytestmark = pytest.mark.ranks
ALL_ROWS = {10: 5.5, 20: 15.5, 25: 23}  # the last is the open window


def train_then_hang(rank, directory, sinks=()):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore it
    log = quiet(directory, every=10, sinks=sinks)
    train(log, 25)
    other = dist.new_group()
    Path(f"waiting{rank}").touch()
    dist.barrier(group=other if rank else None)  # each waits for the other, inside C++


def signal_when_stuck(job, directory, number):
    until(lambda: len(list(job.folder.glob("waiting*"))) == len(job.ranks))
    until(lambda: len(written(directory)) == 2)
    for process in job.ranks:
        os.kill(process.pid, number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_signal_during_a_stuck_collective_loses_nothing(tmp_path, number):
    with Job(2, train_then_hang, tmp_path) as job:
        signal_when_stuck(job, tmp_path, number)
        assert job.wait(timeout=90) == [-number] * 2  # the collective would last 120 s
    run = distlog.read(tmp_path)
    assert f"got {number.name}" in alerts(tmp_path, "signal")[0].message
    assert (run.series("loss"), run.status) == (ALL_ROWS, "terminated")
    assert [row.ranks for row in run.rows] == [2, 2, 2]


def test_ctrl_c_during_a_stuck_collective_flushes_and_ends_nothing(tmp_path):
    with Job(2, train_then_hang, tmp_path) as job:
        signal_when_stuck(job, tmp_path, signal.SIGINT)
        until(lambda: written(tmp_path) == ALL_ROWS)
        assert [process.exitcode for process in job.ranks] == [None, None]
    assert [row.ranks for row in distlog.read(tmp_path).rows] == [2, 2, 2]
    assert "Ctrl-C is waiting for the call at" in (tmp_path / "logs/rank1.log").read_text()


def test_sigkill_loses_only_the_open_window(tmp_path):
    with Job(2, train_then_hang, tmp_path) as job:
        until(lambda: written(tmp_path))
        assert distlog.read(tmp_path).status == "running"
        with pytest.raises(RuntimeError, match="another live Logger"), quiet(tmp_path) as second:
            second.step()
        signal_when_stuck(job, tmp_path, signal.SIGKILL)
        job.wait()
    run = distlog.read(tmp_path)
    assert (run.series("loss"), run.status) == ({10: 5.5, 20: 15.5}, "killed")


def raise_on_rank_three(rank, directory):
    log = quiet(directory, every=10)
    train(log, 25)
    until(lambda: len(written(directory)) == 2)
    if rank == 3:
        raise ArithmeticError("out of cheese")
    until(lambda: alerts(directory, "crash"))
    log.close()


def test_a_crash_names_its_rank_and_host(tmp_path):
    with Job(4, raise_on_rank_three, tmp_path) as job:
        assert job.wait() == [0, 0, 0, 1]
    [alert] = alerts(tmp_path)
    assert alert.ranks == (3,)
    for text in (alert.message, (tmp_path / "logs/rank3.log").read_text()):
        assert f"rank 3 on {socket.gethostname()} raised ArithmeticError: out of cheese" in text
        assert "in raise_on_rank_three" in text
    assert [(row.step, row.ranks) for row in distlog.read(tmp_path).rows] == [
        (10, 4),
        (20, 4),
        (25, 4),
    ]


def keep_own_signal_handling(rank, directory, when):
    heard, (reading, writing) = [], os.pipe()
    os.set_blocking(writing, False)

    def install():
        signal.set_wakeup_fd(writing)
        previous = signal.getsignal(signal.SIGTERM)

        def handler(*args):
            heard.append(args[0])
            if callable(previous):
                previous(*args)

        signal.signal(signal.SIGTERM, handler)
        return handler

    checked, check = [], SignalWatch._check_interrupt
    SignalWatch._check_interrupt = lambda *args: checked.append(check(*args))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    handler = install() if when == "before" else None
    with quiet(directory, every=10) as log:
        train(log, 12)
        with pytest.raises(KeyboardInterrupt):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
        handler = handler or install()
        os.kill(os.getpid(), signal.SIGTERM)
        until(lambda: heard and checked)  # whether the main thread had answered SIGINT
        train(log, 13)
    assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (handler, writing)
    assert signal.SIGTERM in os.read(reading, 9)


def test_a_scripts_own_handlers_and_descriptor_are_left_alone(tmp_path):
    jobs = {
        when: Job(1, keep_own_signal_handling, tmp_path / when, when)
        for when in ("before", "after")
    }
    for when, job in jobs.items():
        with job:
            job.results()
        assert (written(tmp_path / when), alerts(tmp_path / when)) == (ALL_ROWS, [])


SCRIPT = """
import os, signal, sys, threading, time
import distlog
from tests.support.logs import train
from tests.support.ranks import until

class Opened(distlog.sinks.Wandb):
    ready = threading.Event()
    def write(self, record):
        super().write(record)
        self.ready.set()

signal.signal(signal.SIGINT, signal.default_int_handler)
log = distlog.Logger(sys.argv[1], every=10, sinks=[Opened()] * int(sys.argv[2]))
train(log, 25)
until(lambda: sys.argv[2] == "0" or Opened.ready.is_set())
"""
PUT_BACK_AFTER_CLOSE = """
saved = signal.getsignal(15)
log.close()
signal.signal(15, saved)
os.kill(os.getpid(), 15)
time.sleep(60)
"""


@pytest.mark.parametrize(
    ("ending", "code", "status", "with_wandb"),
    [
        ("", 0, "finished", 1),
        ("1 / 0", 1, "crashed", 1),
        ("os.kill(os.getpid(), 15)\nwhile True: log.due", -15, "terminated", 1),
        ("os.kill(os.getpid(), 2); time.sleep(60)", -2, "interrupted", 0),
        (PUT_BACK_AFTER_CLOSE, -15, "finished", 0),
        ("try: 1 / 0\nfinally: log.close()", 1, "crashed", 0),
    ],
)
def test_a_plain_script_with_no_close(tmp_path, ending, code, status, with_wandb):
    run([sys.executable, "-c", SCRIPT + ending, tmp_path, with_wandb], code)
    assert (written(tmp_path), distlog.read(tmp_path).status) == (ALL_ROWS, status)
    assert [found.series("loss") for found in wandb_runs(tmp_path)] == [ALL_ROWS] * with_wandb


def test_a_script_that_ends_while_wandb_is_still_starting(tmp_path):
    script = (
        "import distlog, sys; log = distlog.Logger(sys.argv[1], sinks='wandb'); log.scalar('x', 1)"
    )
    finish(launch([sys.executable, "-c", script, tmp_path]))
    assert wandb_runs(tmp_path)[0].series("x") == {0: 1}
