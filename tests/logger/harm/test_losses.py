"""Troubles that must cost no row, and must be reported only if they do."""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.job import store
from distlog.logger.record.intake import Intake
from distlog.logger.send import partial
from distlog.run import lock
from distlog.run.writing import directory as run_directory
from distlog.run.writing.appender import Appender
from tests.support.logs import alerts, own_steps, quiet, train, written
from tests.support.ranks import Job, on_ranks, processes, until

pytestmark = pytest.mark.ranks


def test_a_disk_that_pauses_for_1200_wide_rows(tmp_path, monkeypatch):
    memory, resumed, flush = distlog.sinks.Memory(), threading.Event(), Appender.flush
    values = {f"key{number}": 1.0 for number in range(500)}
    with quiet(tmp_path, sinks=memory) as log:
        train(log, 1)
        until(lambda: written(tmp_path))
        monkeypatch.setattr(Appender, "flush", lambda self: resumed.wait() and flush(self))
        for _ in range(1199):
            log.scalars(values)
            train(log, 1)
        until(lambda: getattr(memory.records[-1], "step", 0) == 1200)
        resumed.set()
    assert written(tmp_path) == own_steps(1, 1200)
    assert len(written(tmp_path, "key499")) == 1199


class Flaky:
    """A connection to the store, whose next call fails while `failures` is not empty."""

    def __init__(self, connection, failures):
        self._connection, self._failures = connection, failures

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self._connection, name)(*args)  # it may well have taken effect
            if self._failures and self._failures[-1] in (name, "any"):
                raise dist.DistNetworkError(f"{self._failures.pop()} failed")
            return result

        return call


def use_a_flaky_store(rank, directory):
    failures, connect = [], store.own_connection
    store.own_connection = lambda *args: Flaky(connect(*args), failures)
    calls = [["multi_get"], ["multi_set"]] if rank == 0 else [["set"], ["compare_set"]]
    with quiet(directory) as log:
        for planted in [[], *calls, ["any"] * 2]:
            failures.extend(planted)
            for _ in range(5):
                log.scalar("ranks", 1, op="sum")
                train(log, 1)
            until(lambda: not failures and len(written(directory)) == log.global_step)
            dist.barrier()


def test_a_store_that_raises_and_then_works(tmp_path):
    on_ranks(3, use_a_flaky_store, tmp_path)
    assert (written(tmp_path), alerts(tmp_path)) == (own_steps(1, 20), [])
    assert written(tmp_path, "ranks") == dict.fromkeys(range(1, 21), 3)


def complain_then_die(rank, directory, how):
    log = quiet(directory, timeout=3)
    if rank == 1:
        log.error("no such data set")
        if how == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        raise ArithmeticError
    until(Path("over").exists)  # the writer has not started either


@pytest.mark.parametrize(("how", "code"), [("sigterm", -signal.SIGTERM), ("exception", 1)])
def test_a_message_before_any_recording_outlives_its_rank(tmp_path, how, code):
    with Job(2, complain_then_die, tmp_path, how) as job:
        assert job.wait([1]) == [code]
    assert "ERROR step 0: no such data set" in (tmp_path / "logs/rank1.log").read_text()


UNREADABLE = {
    "vmap": lambda log: torch.vmap(lambda x: log.scalar("bad", x) or x)(torch.ones(2, 3)),
    "vmap, 0-d": lambda log: torch.vmap(lambda x: log.scalar("bad", x) or x)(torch.ones(2)),
    "meta": lambda log: log.scalar("bad", torch.ones(3, device="meta")),
    "meta among others": lambda log: log.scalars({"a": 1, "bad": torch.ones((), device="meta")}),
    "meta weight": lambda log: log.scalar("bad", 1.0, weight=torch.ones((), device="meta")),
    "meta distribution": lambda log: log.distribution("bad", torch.ones(3, device="meta")),
    "meta amount": lambda log: log.step(tokens=torch.ones((), device="meta")),
    "huge weight": lambda log: log.scalar("bad", 1.0, weight=10**400),
    "huge amount": lambda log: log.step(tokens=10**400),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_value_that_could_not_be_read_later_raises_at_the_call(tmp_path, name):
    with quiet(tmp_path, every=2) as log:
        train(log, 1)
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            UNREADABLE[name](log)
        train(log, 1)
    assert (written(tmp_path), written(tmp_path, "bad"), alerts(tmp_path)) == ({2: 1.5}, {}, [])


def get_stopped(rank, directory):
    with quiet(directory, timeout=3) as log:
        train(log, 1)
        until(lambda: written(directory))
        train(log, 4)
        if rank == 1:  # with windows that have been sent, and have no receipt yet
            until(lambda: len(written(directory)) == 5)
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()
        train(log, 5)


def test_a_rank_that_is_stopped_and_continued_reports_no_loss(tmp_path):
    with Job(2, get_stopped, tmp_path) as job:
        stat = Path(f"/proc/{job.ranks[1].pid}/stat")
        until(lambda: ") T " in stat.read_text())
        time.sleep(4)  # at least its timeout
        os.kill(job.ranks[1].pid, signal.SIGCONT)
        job.results()
    assert [row.ranks for row in distlog.read(tmp_path).rows] == [2] * 10
    assert (job.outputs, alerts(tmp_path)) == (["", ""], [])
    assert "undelivered" not in (tmp_path / "logs/rank1.log").read_text()


def merge_badly(rank, directory):
    merge = partial.merge

    def faulty(parts, **options):
        merged = merge(parts, **options)
        if len(merged.senders) > 1 and any("poison" in table.keys for table in merged.tables):
            raise ValueError("a bug")
        return merged

    partial.merge = faulty
    for module in [m for name, m in sys.modules.items() if name.startswith("distlog.")]:
        if vars(module).get("merge") is merge:
            module.merge = faulty
    with quiet(directory) as log:
        train(log, 2)
        log.scalar("poison", 1)
        train(log, 3)


def test_a_bug_in_the_merge_is_called_a_bug_and_costs_only_its_row(tmp_path):
    on_ranks(2, merge_badly, tmp_path)
    [alert] = alerts(tmp_path)
    assert alert.kind == "internal" and "ValueError: a bug" in alert.message
    assert "Traceback" in alert.message and "in faulty" in alert.message
    assert written(tmp_path).keys() >= {1, 2, 4, 5}


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_no_directory(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="file system"):
        distlog.Logger(url)
    assert list(tmp_path.iterdir()) == []


def test_threads_that_drop_items_at_once_count_them_all():
    class Slow(int):
        def __add__(self, other):
            time.sleep(0)  # lets another thread in between the read and the write
            return Slow(int(self) + other)

    intake = Intake(lambda: 0)
    intake.dropped = Slow()
    count = lambda: [intake.count_dropped() for _ in range(200)]  # noqa: E731
    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert intake.dropped == 800


def hold_the_lock(directory, host):
    socket.gethostname = lambda: host
    log = quiet(directory)
    train(log, 2)
    time.sleep(120)


@pytest.fixture
def holder(tmp_path):
    """A job on another host, whose lock outlives it for as long as the test likes."""
    process = processes.Process(target=hold_the_lock, args=(tmp_path, "other-host"))
    process.start()
    until(lambda: len(written(tmp_path)) == 2)
    yield process
    process.kill()
    process.join()


def test_another_hosts_lock_is_waited_out_while_training_goes_on(tmp_path, holder):
    memory = distlog.sinks.Memory()
    with quiet(tmp_path, start_step=2, sinks=[memory, "tensorboard"]) as log:
        train(log, 3)
        until(lambda: "another host holds" in (tmp_path / "logs/rank0.log").read_text())
        assert len(distlog.read(tmp_path).attempts) == 1 and len(written(tmp_path)) == 2
        assert not (tmp_path / "tensorboard").exists()
        holder.kill()
    run = distlog.read(tmp_path)
    assert (run.series("loss"), run.alerts) == (own_steps(1, 5), [])
    assert [attempt["status"] for attempt in run.attempts] == ["killed", "finished"]
    assert [row.step for row in memory.records if isinstance(row, distlog.sinks.Row)] == [3, 4, 5]


def test_a_live_job_on_another_host_is_refused_at_a_later_call(tmp_path, holder, monkeypatch):
    monkeypatch.setattr(run_directory, "LONGEST_LEASE", 1)
    refused = pytest.raises(lock.DirectoryInUseError, match=r"other-host holds its \.lock")
    with refused, quiet(tmp_path, start_step=2) as log:
        until(lambda: train(log, 1))
    run = distlog.read(tmp_path)
    assert (run.series("loss"), run.status, len(run.attempts)) == (own_steps(1, 2), "running", 1)
