"""No finished row is dropped, however fast rows come and however the job ends."""

import errno
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import distlog
from distlog.run import manifest
from distlog.run.writing.appender import Appender
from tests.support.logs import alerts, own_steps, quiet, rows_of, train, written
from tests.support.ranks import Job, until

pytestmark = pytest.mark.ranks


def make_slow_rows(rank, directory, steps, ending):
    """The writer needs far longer for each row than the loop does."""
    with quiet(directory, sinks="tensorboard", timeout=10) as log:
        log.derive("slow", lambda row: time.sleep(0.01))  # a busy loop would slow the caller too
        for _ in range(steps):
            for key in range(20):
                log.distribution(f"d{key}", torch.rand(256))
            train(log, 1)
        if ending == "terminated":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)


@pytest.mark.parametrize("ending", ["finished", "terminated"])
def test_the_caller_is_held_to_the_pace_at_which_rows_are_written(tmp_path, ending):
    with Job(1, make_slow_rows, tmp_path, 400, ending) as job:
        job.wait()
    run = distlog.read(tmp_path)
    assert (run.series("loss"), run.status) == (own_steps(1, 400), ending)
    assert [alert.kind for alert in run.alerts if alert.kind != "signal"] == ["backlog"]


def test_a_dispatcher_that_is_stuck_holds_no_one_for_long(tmp_path, monkeypatch):
    monkeypatch.setattr("distlog.logger.record.events._STUCK_AFTER", 0.1)
    may_go_on = threading.Event()
    with quiet(tmp_path) as log:
        log.derive("stuck", lambda row: may_go_on.wait() and None)
        train(log, 5000)
        may_go_on.set()
    assert written(tmp_path) == own_steps(1, 5000)


def block_stdout(rank, directory):
    sys.stdout = os.fdopen(os.pipe()[1], "w")  # which no one reads
    with quiet(directory, sinks="console", timeout=10) as log:
        for step in range(3000):
            log.info("%d %s", step, "x" * 100)
            train(log, 1)
    os._exit(0)


def test_a_blocked_stdout_costs_the_directory_nothing(tmp_path):
    with Job(1, block_stdout, tmp_path) as job:
        job.wait()
    assert (written(tmp_path), distlog.read(tmp_path).status) == (own_steps(1, 3000), "finished")
    assert "for the sink Console, which is stuck" in (tmp_path / "logs/rank0.log").read_text()


def test_a_disk_that_is_still_full_at_the_end_is_named_on_it(tmp_path, monkeypatch, capfd):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with quiet(tmp_path, config={"status": "running", "unwritten": 0}) as log:
        train(log, 2)
        log.state_dict()
        until(lambda: json.loads(Path(tmp_path / "run.json").read_text())["attempts"][0]["hosts"])
        monkeypatch.setattr(Appender, "_write", full)
        monkeypatch.setattr(manifest, "save", full)
        train(log, 5)
    run = distlog.read(tmp_path)
    assert (run.status, run.config["status"], list(written(tmp_path))) == (
        "finished",
        "running",
        [1, 2],
    )
    assert run.attempts[0]["unwritten"] >= 5 and alerts(tmp_path, "unwritten")
    assert "record(s) for the run directory" in capfd.readouterr().err


def test_a_slow_sink_holds_the_caller_but_never_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("distlog.logger.output_queue._SECONDS_ALLOWED", 0.05)
    monkeypatch.setattr("distlog.logger.record.events._LONGEST_HOLD", 60)

    class Slow(distlog.sinks.Memory):
        def write(self, record):
            time.sleep(0.005)
            super().write(record)

    slow = Slow()
    with quiet(tmp_path, sinks=slow) as log:
        train(log, 300)
        log.state_dict()
        assert len(written(tmp_path)) == 300
        until(lambda: len(slow.records) > 32)
        log.state_dict()  # by which time the dispatcher has seen the sink's pace
        train(log, 1)
        assert len(slow.records) > 250
    assert len(rows_of(slow)) == 301


def test_a_sink_that_is_slow_to_open_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("distlog.logger.output_queue.CAPACITY", 10_000)

    class Late(distlog.sinks.Memory):
        def open(self, info):
            until(lambda: log.global_step == 6000 or alerts(tmp_path, "backlog"))
            super().open(info)

    late = Late()
    with quiet(tmp_path, sinks=late) as log:
        train(log, 6000)
    assert {row.step: row.values["loss"] for row in rows_of(late)} == own_steps(1, 6000)


def test_the_backlog_alert_names_the_sink_that_holds_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr("distlog.logger.output_queue.CAPACITY", 100)

    class Late(distlog.sinks.Memory):
        def open(self, info):
            until(lambda: alerts(tmp_path, "backlog"))

    with quiet(tmp_path, sinks=Late()) as log:
        train(log, 50)
        log.state_dict()
        until(lambda: train(log, 1) or alerts(tmp_path, "backlog"))
    [alert] = alerts(tmp_path)
    assert "faster than the sink Late takes them" in alert.message
