"""The Logger on real ranks. Each launch runs several Loggers, one for each case."""

import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import distlog
from distlog import sinks
from distlog.job.store import group_store
from distlog.logger.send import outbox
from tests.support.logs import alerts, own_steps, quiet, train, written
from tests.support.pictures import pixels
from tests.support.ranks import Job, on_ranks, until

pytestmark = pytest.mark.ranks


def log_means(rank, root):
    with quiet(root / "means") as log:
        log.scalar("weighted", [1.0, 11.0][rank], weight=[9, 1][rank])
        log.scalars([{"a": 1, "b": 10}, {"b": 30, "a": 3}][rank])
        log.scalars([{"loss": 1, "even": 0.5}, {"loss": 3, "odd": 0.7}][rank])
        for micro_batch in range(1, 5):
            log.scalar("micro", torch.tensor(4.0 * rank + micro_batch))
        log.scalar("integer", torch.tensor(rank + 1))
        log.scalar("sum", torch.tensor([16777216, 1][rank]), op="sum")
        log.scalar("huge", [2**70, 1][rank], op="sum")
        log.scalar("half", torch.tensor(60000, dtype=torch.half))
        log.scalar("last", rank + 7, op="last")
        log.scalar("clash", 1, op=["min", "max"][rank])
        log.scalar("broken", torch.tensor([[1, 3], [math.nan, 2]][rank]))
        log.step()
        log.scalar("broken", 1.0)
        log.step()
    with quiet(root / "uneven", every=2) as log:
        for _ in range(3 - rank):
            log.scalar("n", 1, op="sum")
            log.step()
    with quiet(root / "alone") as log:
        train(log, 2)
        if rank == 0:
            assert (log.due, log.global_step, log.state_dict()["step"]) == (True, 2, 2)
            for value in (1.0, 5.0):
                with log.phase("val"):
                    log.scalar("loss", value)
        dist.barrier()
        train(log, 1)
    with quiet(root / "tail") as log:
        train(log, 2)
        log.scalars({"test": 2.0 * rank + 1} | ({} if rank else {"loss": 9.0}))
    with quiet(root / "silent") as log:
        train(log, 2 * (rank == 0))
    with quiet(root / "one resumed", start_step=None if rank else 2) as log:
        train(log, 3)
    with quiet(root / "sparse") as log:
        log.step(to=[1, 5][rank])
    with quiet(root / "waiting", every=2) as log:
        for step in range(4):
            if (rank, step) == (0, 3):
                with log.phase("val"):
                    time.sleep(2)
            dist.barrier()
            log.step()
    with quiet(root / f"clock-{time.time_ns()}") as log:
        log.info("hello")
        train(log, 1)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    on_ranks(2, log_means, root)
    return root


def test_means_are_exact(two_ranks):
    row = distlog.read(two_ranks / "means").rows[0]
    expected = {"weighted": 2, "a": 2, "b": 20, "loss": 2, "even": 0.5, "odd": 0.7, "micro": 4.5}
    expected |= {"integer": 1.5, "sum": 16777217, "huge": 2**70 + 1, "half": 60000, "last": 7}
    assert ({key: row.values[key] for key in expected}, row.ranks) == (expected, 2)


def test_a_nan_names_its_rank_and_does_not_outlive_its_window(two_ranks):
    assert str(written(two_ranks / "means", "broken")) == "{1: nan, 2: 1.0}"
    [alert] = alerts(two_ranks / "means", "non_finite")
    assert (alert.step, alert.ranks) == (1, (1,))


def test_a_key_with_two_ops_is_dropped_with_an_alert(two_ranks):
    assert written(two_ranks / "means", "clash") == {}
    assert (
        "min on rank 0 but max on rank 1" in alerts(two_ranks / "means", "op_mismatch")[0].message
    )


def test_ranks_may_differ_in_steps_phases_and_silence(two_ranks):
    assert written(two_ranks / "uneven", "n") == {2: 4, 3: 1}
    assert written(two_ranks / "alone", "val/loss") == {2: 3}
    assert written(two_ranks / "tail", "test") == {2: 2}
    assert written(two_ranks / "tail") == {1: 1, 2: 2, 3: 9}
    assert written(two_ranks / "silent") == own_steps(1, 2)
    assert not any(alerts(two_ranks / name) for name in ("uneven", "alone", "silent"))


def test_ranks_that_count_from_different_steps_get_an_alert(two_ranks):
    [alert] = alerts(two_ranks / "one resumed")
    assert (alert.kind, alert.ranks) == ("step_mismatch", (0, 1))
    assert alerts(two_ranks / "sparse") == []


def test_one_ranks_phase_is_kept_out_of_the_step_time_of_those_that_wait(two_ranks):
    run = distlog.read(two_ranks / "waiting")
    assert 2 * run.series("time/step_max")[4] < run.series("val/time/total")[3]


def test_directories_named_by_each_clock_make_one_run(two_ranks):
    [directory] = two_ranks.glob("clock-*")
    assert "hello" in (directory / "logs/rank1.log").read_text()


def log_on_four(rank, root):
    memory = sinks.Memory()
    with quiet(root / "all", sinks=["console", memory]) as log:
        if rank == 3:
            log.scalar("loss", 2.5)
        log.info("info from %d", rank)
        if rank == 2:
            log.warning("disk is slow")
        log.step(samples=1)
    with quiet(root / "some", ranks=[2, 3]) as log:
        log.scalar("rank", rank)
        log.step()
        with log.phase("val") as val:
            log.scalar("rank", rank)
    assert (log.global_step, val.reduce()) == (1, {"val/rank": 1.5})
    first, second = quiet(root / "first", name="a"), quiet(root / "second", name="b")
    for log, value in [(first, 1), (second, 2)][:: 1 if rank % 2 else -1]:
        log.scalar("x", value * rank)
        log.step()
    first.close(), second.close()
    return memory.records


def test_four_ranks_with_piped_output_subsets_and_several_loggers(tmp_path):
    with Job(4, log_on_four, tmp_path) as job:
        records = job.results()
    assert [r.values["loss"] for r in records[0] if isinstance(r, sinks.Row)] == [2.5]
    assert records[1:] == [[], [], []]
    output = "".join(job.outputs)
    for text in ("info from", "WARNING [rank 2] disk is slow", "loss=2.500"):
        assert output.count(text) == 1
    assert "\x1b" not in output and "\r" not in output
    assert "info from 3" in (tmp_path / "all/logs/rank3.log").read_text()
    assert written(tmp_path / "some", "rank") == {1: 2.5}
    assert (written(tmp_path / "first", "x"), written(tmp_path / "second", "x")) == (
        {1: 1.5},
        {1: 3},
    )


def use_every_call(rank, directory):
    def operations():
        return dist.group.WORLD._get_sequence_number_for_group()

    before, keys = operations(), group_store().num_keys()
    with mock.patch.object(dist, "new_group", None), distlog.Logger(directory, every=1) as log:
        for _ in log.iterate(range(2)):
            with log.timer("t"):
                log.scalars({"a": 1.0})
            log.step(samples=1)
        with log.phase("val"):
            log.scalar("a", 1)
            log.images("i", torch.ones(3, 8, 8), from_ranks="all")
            log.histogram("h", torch.ones(2), from_ranks=[1])
            log.text("t", "text", from_ranks=[1])
        log.critical("message")
        log.state_dict()
    assert operations() == before
    dist.barrier()
    assert operations() == before + 1  # so the counter does count
    return group_store().num_keys() - keys


def test_no_logger_call_uses_the_process_group_or_leaves_a_key(tmp_path):
    assert max(on_ranks(2, use_every_call, tmp_path)) <= 1  # the harness's own last key
    keys = distlog.read(tmp_path).keys
    assert {"val/i/rank0", "val/i/rank1", "val/h/rank1", "val/t/rank1"} <= set(keys)


def come_late(rank, directory):
    memory = sinks.Memory()
    with quiet(directory, timeout=3, sinks=memory) as log:
        if rank == 1:
            until(lambda: len(written(directory)) == 2)
        for _ in log.iterate(range(2)):
            log.scalar("loss", 10.0 * rank)
            log.step(samples=1)
        until(lambda: written(directory) == {1: 5, 2: 5})
    return [record for record in memory.records if isinstance(record, sinks.Row)]


def test_a_late_rank_is_named_once_and_corrects_its_rows(tmp_path):
    rows, _ = on_ranks(2, come_late, tmp_path)
    expected = [(1, 0, 1), (2, 0, 1), (1, 5, 2), (2, 5, 2)]
    assert [(row.step, row.values["loss"], row.ranks) for row in rows] == expected
    assert "rate/samples" not in rows[1].values
    assert [alert.ranks for alert in alerts(tmp_path, "late")] == [(1,)]
    run = distlog.read(tmp_path)
    assert ([row.ranks for row in run.rows], list(run.series("rate/samples"))) == ([2, 2], [2])


def lose_a_rank(rank, directory):
    if rank != 1:
        with quiet(directory, timeout=4) as log:
            train(log, 2)
            until(lambda: len(written(directory)) == 2)


def test_an_absent_rank_holds_nothing_up(tmp_path):
    with Job(3, lose_a_rank, tmp_path) as job:
        job.results()
    assert [(row.step, row.ranks) for row in distlog.read(tmp_path).rows] == [(1, 2), (2, 2)]
    assert [alert.ranks for alert in alerts(tmp_path)] == [(1,)]
    assert "must make a Logger" in alerts(tmp_path)[0].message
    assert "whatever rank 1 had not sent" in job.outputs[0]


class LoggingDataset:
    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.log.warning("from a worker")
        train(self.log, 1, "worker")
        self.log.images("worker", torch.ones(3, 8, 8))
        self.log.close()
        distlog.rank_zero_print("from a worker")
        return index


def fork_workers_and_close_late(rank, directory):
    log = quiet(directory, sinks="console")
    train(log, 1)
    for _ in DataLoader(LoggingDataset(log), num_workers=2, multiprocessing_context="fork"):
        train(log, 1)
    unused = quiet(directory / "unused")
    dist.barrier()
    dist.destroy_process_group()
    log.close()
    unused.close()


def test_forked_workers_are_inert_and_closing_needs_no_process_group(tmp_path):
    with Job(2, fork_workers_and_close_late, tmp_path) as job:
        job.results()
    run = distlog.read(tmp_path)
    assert [(row.step, row.ranks) for row in run.rows] == [(1, 2), (2, 2), (3, 2)]
    assert "worker" not in run.keys and "from a worker" not in "".join(job.outputs)
    assert [a["world_size"] for a in distlog.read(tmp_path / "unused").attempts] == [2]


def straggle(rank, directory):
    with quiet(directory, every=2) as log:
        for _ in log.iterate(time.sleep(0.15 * rank) for _ in range(8)):
            with log.timer("backward"):
                dist.barrier()
            log.step()


def test_the_straggler_is_blamed_and_not_the_rank_that_waits_for_it(tmp_path):
    on_ranks(2, straggle, tmp_path)
    [alert] = alerts(tmp_path, "straggler")
    assert (alert.ranks, "time/data" in alert.message) == ((1,), True)
    assert set(written(tmp_path, "time/data_max_rank").values()) == {1}


def send_large_media(rank, root):
    outbox.MOST_QUEUED = 2**20
    with quiet(root / f"node{rank}") as log:
        torch.manual_seed(rank)
        log.images("noise", torch.randint(256, (3, 2000, 2000), dtype=torch.uint8), from_ranks=[1])
        log.images("writers", torch.full((3, 8, 8), float(rank)))
        until(lambda: not log._runtime.stage.media.is_encoding())
        train(log, 3)  # while the image crosses
        with pytest.raises(ValueError, match="fits no layout"):
            log.images("bad", torch.ones(2, 5, 8, 8))
        with pytest.raises(ValueError, match=r"from_ranks names \[2\]"):
            log.text("bad", "text", from_ranks=[2])


def test_media_from_another_rank_crosses_the_store_in_pieces(tmp_path):
    on_ranks(2, send_large_media, tmp_path)
    run = distlog.read(tmp_path / "node0")
    [path] = run.media("noise/rank1")[0]
    torch.manual_seed(1)
    expected = torch.randint(256, (3, 2000, 2000), dtype=torch.uint8).permute(1, 2, 0)
    assert path.stat().st_size > 8 * 2**20
    assert (pixels(path) == expected.numpy()).all()
    assert sorted(event.key for event in run.events) == ["noise/rank1", "writers"]
    assert [row.ranks for row in run.rows] == [2, 2, 2]
    assert pixels(run.media("writers")[0][0]).max() == 0
