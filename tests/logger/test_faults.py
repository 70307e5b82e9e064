"""Broken disks, sinks, stores and writers. Training goes on through each."""

import errno
import json
import os
import pickle
import re
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog import sinks
from distlog.job.store import group_store
from distlog.logger import output_queue
from distlog.logger.send import mailbox, outbox
from distlog.logger.send.mailbox import Position
from distlog.run import manifest
from distlog.run.writing.directory import RunDirectory
from tests.support.logs import alerts, own_steps, quiet, train, written
from tests.support.ranks import Job, on_ranks, until
from tests.support.readers import tensorboard_events

pytestmark = pytest.mark.ranks


def kinds(memory):
    return [record.kind for record in memory.records if isinstance(record, sinks.Alert)]


def rows(memory):
    return [record for record in memory.records if isinstance(record, sinks.Row)]


def fill_the_disk(rank, directory, recovers):
    memory, (soft, hard) = sinks.Memory(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with quiet(directory, sinks=[memory, "tensorboard"]) as log:
        train(log, 5)
        until(lambda: len(written(directory)) == 5)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, hard))  # cuts a line in two
        train(log, 95)
        until(lambda: kinds(memory) and len(rows(memory)) == 100)
        assert len(written(directory)) < 100
        if recovers:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
            until(lambda: len(written(directory)) == 100)
    return kinds(memory)


def test_a_full_disk_warns_once_and_writing_resumes(tmp_path):
    assert on_ranks(1, fill_the_disk, tmp_path, True) == [["disk"]]
    assert (written(tmp_path), distlog.read(tmp_path).skipped) == (own_steps(1, 100), 0)
    assert len(tensorboard_events(tmp_path / "tensorboard").Scalars("loss")) == 100


def test_close_says_what_a_full_disk_cost(tmp_path):
    with Job(1, fill_the_disk, tmp_path, False) as job:
        job.results()
    lost = int(re.search(r"(\d+) record\(s\) for the run directory", job.outputs[0])[1])
    assert lost - 1 <= 100 - len(written(tmp_path)) <= lost  # the alert may be among them


def remove_the_directory(rank, directory):
    with quiet(directory, sinks="tensorboard") as log:
        train(log, 3)
        until(lambda: len(written(directory)) == 3)
        dist.barrier()
        if rank == 0:
            directory.rename(directory.with_name("removed"))
            shutil.rmtree(directory.with_name("removed"), ignore_errors=True)
        dist.barrier()
        train(log, 3)


def test_a_removed_directory_is_made_again(tmp_path):
    on_ranks(2, remove_the_directory, tmp_path / "run")
    assert written(tmp_path / "run") == own_steps(4, 6)
    assert [alert.kind for alert in alerts(tmp_path / "run")] == ["disk"]
    assert tensorboard_events(tmp_path / "run/tensorboard").Scalars("loss")[-1].step == 6


def test_trouble_that_a_slow_disk_finds_while_closing_is_reported(tmp_path, monkeypatch):
    flush = RunDirectory.flush
    with quiet(tmp_path / "run") as log:
        train(log, 1)
        until(lambda: written(tmp_path / "run"))
        monkeypatch.setattr(RunDirectory, "flush", lambda self: time.sleep(0.2) or flush(self))
        (tmp_path / "run").rename(tmp_path / "moved")
        train(log, 1)
    assert [alert.kind for alert in alerts(tmp_path / "run")] == ["disk"]


def test_a_directory_that_cannot_be_made_is_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    memory = sinks.Memory()
    with quiet(tmp_path / "file/run", sinks=memory) as log:
        train(log, 3)
        until(lambda: kinds(memory))
    assert (len(rows(memory)), kinds(memory)) == (3, ["disk"])


def test_a_disk_that_hangs_or_fails_at_the_start_loses_no_attempt(tmp_path, monkeypatch):
    with quiet(tmp_path) as log:
        train(log, 1)
    recovered, load = threading.Event(), manifest.load

    def stale(directory):
        recovered.wait()
        monkeypatch.setattr(manifest, "load", load)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(manifest, "load", stale)
    with quiet(tmp_path, start_step=1, timeout=2) as log:
        train(log, 2)
        recovered.set()
        until(lambda: manifest.load is load and len(written(tmp_path)) == 3)
    assert [row.attempt for row in distlog.read(tmp_path).rows] == [0, 1, 1]


def test_a_healthy_sink_takes_a_burst_whole(monkeypatch):
    monkeypatch.setattr(output_queue, "CAPACITY", 100)
    memory = sinks.Memory()
    queue = output_queue.OutputQueue("memory", memory, pytest.fail)
    queue.put([sinks.Row(step, {"loss": 1}) for step in range(1000)])
    queue.put([sinks.Row(1000, {"loss": 1})])
    queue.close()
    queue.join(60)
    assert (len(memory.records), queue.dropped) == (1001, 0)


def test_a_sink_that_is_waited_for_takes_what_was_already_on_its_way(monkeypatch):
    monkeypatch.setattr(output_queue, "CAPACITY", 100)
    memory, may_open = sinks.Memory(), threading.Event()
    queue = output_queue.OutputQueue("memory", memory, pytest.fail, may_open.wait)
    for step in range(1000):
        queue.put([sinks.Row(step, {"loss": 1})])
    may_open.set()
    queue.close()
    queue.join(60)
    assert (len(memory.records), queue.dropped) == (1000, 0)


class Raising(sinks.Memory):
    def write(self, record):
        raise ConnectionError("no route")


class Unopenable(sinks.Memory):
    def open(self, info):
        raise SystemExit


class Stuck(sinks.Memory):
    def write(self, record):
        threading.Event().wait()


def use_broken_sinks(rank, directory):
    output_queue.CAPACITY, output_queue._GIVE_UP_AFTER = 700, 0
    memory = sinks.Memory()
    with quiet(directory, timeout=3, sinks=[Stuck(), Raising(), Unopenable(), memory]) as log:
        for done in range(1, 5):
            train(log, 50)
            until(lambda: len(rows(memory)) == len(written(directory)) == 50 * done)  # noqa: B023
        until(lambda: len(kinds(memory)) == 3)


def test_broken_sinks_hold_up_no_other(tmp_path):
    with Job(1, use_broken_sinks, tmp_path) as job:
        job.results()
    assert written(tmp_path) == own_steps(1, 200)
    said = sorted(alert.message.split()[2:4] for alert in alerts(tmp_path))
    assert said == [["Raising", "raised"], ["Stuck", "is"], ["Unopenable", "raised"]]
    assert re.search(r"20\d record\(s\) for the sink Stuck, which is stuck", job.outputs[0])


def train_through_a_fault(rank, directory):
    outbox.MOST_QUEUED = 20_000
    with quiet(directory, timeout=4) as log:
        train(log, 5)
        until(Path("broken").exists)
        train(log, 195)
        if rank == 0:
            until(lambda: len(written(directory)) == 200)


def undelivered(directory, rank):
    text = (directory / f"logs/rank{rank}.log").read_text()
    windows = map(json.loads, re.findall("undelivered window (.*)", text))
    return {window["step"]: window["values"]["loss"] for window in windows}


@pytest.mark.parametrize(
    ("victim", "number"),
    [("store", signal.SIGKILL), ("store", signal.SIGSTOP), ("writer", signal.SIGKILL)],
)
def test_windows_that_cannot_be_delivered_go_to_the_ranks_own_log(tmp_path, victim, number):
    with Job(2, train_through_a_fault, tmp_path) as job:
        until(lambda: len(written(tmp_path)) == 5 and (tmp_path / "logs/rank1.log").exists())
        os.kill((job.store if victim == "store" else job.ranks[0]).pid, number)
        (job.folder / "broken").touch()
        job.results([0, 1] if victim == "store" else [1])
    assert undelivered(tmp_path, 1).items() >= own_steps(6, 200).items()
    assert job.outputs[1].count("cannot reach the writer") == 1
    assert "window(s), which are in this rank's log file" in job.outputs[1]
    if victim == "store":
        assert written(tmp_path) == own_steps(1, 200)
        assert [alert.kind for alert in alerts(tmp_path)] == ["store"]


class Explosive:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def send_garbage(rank, directory):
    with quiet(directory) as log:
        train(log, 1)
        until(lambda: written(directory))
        if rank == 1:
            store = dist.PrefixStore(f"distlog/{log._runtime.options.store_prefix}", group_store())
            frames = mailbox.framed(pickle.dumps(Explosive()))
            box = mailbox.pack_box(
                1, mailbox.Box(b"12345678", mailbox.BEHIND, Position(), 0, frames)
            )
            until(lambda: store.set("box/1", box) or alerts(directory, "malformed"))
            store.set("box/1", b"not even a box")
        train(log, 2)
    assert not Path("unpickled").exists()


def test_a_malformed_message_is_skipped_with_an_alert(tmp_path):
    on_ranks(2, send_garbage, tmp_path)
    assert [(alert.kind, alert.ranks) for alert in alerts(tmp_path)] == [("malformed", (1,))]
    assert [row.ranks for row in distlog.read(tmp_path).rows] == [2, 2, 2]


def stuck_in_the_loader(directory):
    while not os.path.exists("go"):
        time.sleep(0.3)


def test_a_notebook_that_waits_for_its_user_has_not_stalled(tmp_path, monkeypatch):
    with quiet(tmp_path / "notebook", stall_after=0.1) as notebook:
        with monkeypatch.context() as patch:
            patch.setattr("sys.ps1", ">>> ", raising=False)
            notebook.step()
        with quiet(tmp_path / "script", stall_after=1, name="script") as script:
            script.step()
            until(lambda: alerts(tmp_path / "script", "stall"))
    assert alerts(tmp_path / "notebook") == []


def stall(rank, directory):
    with quiet(directory, stall_after=2) as log:
        train(log, 3)
        if rank == 0:  # the stall begins when the test has stopped a rank
            until(lambda: log.scalar("busy", 1) or Path("stopped").exists())
        if rank == 1:
            stuck_in_the_loader(directory)
        dist.all_reduce(torch.ones(1))
        train(log, 1)


def test_a_stall_report_shows_where_each_rank_is_and_only_reports(tmp_path):
    with Job(4, stall, tmp_path) as job:
        until(lambda: len(written(tmp_path)) == 3)
        os.kill(job.ranks[3].pid, signal.SIGSTOP)
        (job.folder / "stopped").touch()
        [alert] = until(lambda: alerts(tmp_path, "stall"))
        os.kill(job.ranks[3].pid, signal.SIGCONT)
        (job.folder / "go").touch()
        job.results()
    assert alert.ranks == (1, 3)
    order = r"rank 3 on \S+: no answer\nrank 1 on \S+, at step 3:.*stuck_in_the_loader"
    order += ".*ranks 0, 2 on.*all_reduce"
    assert re.search(order, alert.message, re.DOTALL)
    assert (written(tmp_path), len(alerts(tmp_path))) == (own_steps(1, 4), 1)
