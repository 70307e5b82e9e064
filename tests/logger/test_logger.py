"""The Logger in one process."""

import copy
import io
import logging
import math
import pickle
import signal
import threading
import time

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import distlog
from distlog import Every, sinks
from tests.support.logs import alerts, own_steps, quiet, train, written
from tests.support.ranks import until


def test_windows_close_on_schedule_and_at_close(tmp_path):
    with quiet(tmp_path, every=4) as log:
        due = []
        for _ in range(6):
            due.append(log.due)
            train(log, 1)
    assert due == [False, False, False, True, False, False]
    assert written(tmp_path) == {4: 2.5, 6: 5.5}
    assert (log.global_step, log.directory) == (6, tmp_path)


@pytest.mark.parametrize(
    ("every", "targets", "rows"),
    [
        (10, [3, 12, 12, 35, 40], [12, 35, 40]),
        (10, [0, 1, 10], [0, 10]),
        (10, [95, 96], [96]),
        (Every(8, warmup=True), range(1, 10), [1, 2, 4, 8, 9]),
        (0, [1, 2, 3], [3]),
    ],
)
def test_reaching_or_passing_a_due_step_closes_the_window(tmp_path, every, targets, rows):
    with quiet(tmp_path, every=every) as log:
        for target in targets:
            log.scalar("n", 1, op="sum")
            log.step(to=target)
    assert list(written(tmp_path, "n")) == rows
    assert sum(written(tmp_path, "n").values()) == len(targets)


def test_values_after_the_last_step_never_overwrite_its_row(tmp_path):
    for name, key in (("again", "loss"), ("new", "test_score")):
        with quiet(tmp_path / name) as log:
            train(log, 2)
            log.scalar(key, 9.0)
    assert written(tmp_path / "again") == {1: 1, 2: 2, 3: 9}
    assert written(tmp_path / "new", "test_score") == {2: 9}


def test_a_phase_has_its_own_window_and_means(tmp_path):
    with quiet(tmp_path, every=2) as log:
        train(log, 1)
        with log.phase("val") as val:
            for value in log.iterate([10.0, 30.0]):
                log.scalar("loss", value)
            with pytest.raises(RuntimeError, match="inside phase 'val'"):
                log.step()
            with pytest.raises(RuntimeError, match="inside phase 'val'"), log.phase("test"):
                pass
        train(log, 1)
    run = distlog.read(tmp_path)
    assert val.compute() == val.reduce() == {"val/loss": 20}
    assert (run.series("loss"), run.series("val/loss")) == ({2: 1.5}, {1: 20})
    assert {"val/time/total", "val/time/data"} <= set(run.keys)


def test_times_and_rates_against_a_scripted_clock(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def take(seconds):
        now[0] += seconds

    with quiet(tmp_path, every=2, peak_flops=10) as log:
        take(100)  # before the first recording call
        for _ in log.iterate(take(1) for _ in range(3)):
            for _ in range(2):
                with log.timer("forward"):
                    take(1.5)
            log.step(samples=8, tokens=torch.tensor(80), flops=20)
            with log.phase("val"):
                for _ in log.iterate(take(2) for _ in range(3)):
                    with log.timer("forward"):
                        take(5)
        take(100)  # after the last step
    run = distlog.read(tmp_path)
    expected = {"time/data": 1, "time/forward": 3, "time/step": 4, "time/step_max": 4}
    expected |= {"rate/samples": 2, "rate/tokens": 20, "rate/mfu": 0.5, "time/step_max_rank": 0}
    for key, value in expected.items():
        assert run.series(key) == {2: value, 3: value}, key
    for key, value in {"val/time/data": 2, "val/time/forward": 5, "val/time/total": 21}.items():
        assert run.series(key) == dict.fromkeys((1, 2, 3), value)
    assert run.series("memory/peak_mib")[3] == pytest.approx(distlog.peak_memory() / 2**20, 0.1)

    with quiet(tmp_path / "untimed", every=3) as log:  # the clock misses most of the first step
        for _ in range(3):
            take(2)
            log.scalar("loss", 1.0)
            log.step(samples=8)
    assert written(tmp_path / "untimed", "rate/samples") == {3: 4}


def test_iterate_behaves_like_its_loader(tmp_path):
    with quiet(tmp_path) as log:
        batches = log.iterate([1, 2, 3])
        assert (len(batches), list(batches), list(batches)) == (3, [1, 2, 3], [1, 2, 3])
        assert (next(batches), next(batches), list(batches)) == (1, 2, [3])
        assert list(log.iterate(x for x in "ab")) == ["a", "b"]


def test_bad_input_raises_at_the_call_and_leaves_the_window(tmp_path):
    with quiet(tmp_path, start_step=4) as log:
        log.scalar("loss", 1.0)
        for call, error, says in [
            (lambda: log.scalar("loss", "1"), TypeError, "'loss' is a str"),
            (lambda: log.scalar("loss", 5.0, weight=-1), ValueError, "weight of 'loss'"),
            (lambda: log.scalar("loss", 5.0, op="avg"), ValueError, "unknown op"),
            (lambda: log.scalars({"loss": 5.0, "_step": 1}), ValueError, "reserved"),
            (lambda: log.step(to=3), ValueError, "goes back from step 4"),
            (lambda: log.step(samples=-1), ValueError, "samples"),
            (lambda: log.timer("step"), ValueError, "another name"),
        ]:
            with pytest.raises(error, match=says):
                call()
        log.step()
    assert written(tmp_path) == {5: 1}


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"sinks": ["csv"]}, "unknown sink 'csv'; use console"),
        ({"sinks": [object()]}, "not a sink"),
        ({"sinks": "notify"}, "needs URLs"),
        ({"every": -1}, "every must be at least 0"),
        ({"config": "lr=1"}, "pass a mapping"),
        ({"ranks": []}, "at least one rank"),
        ({"timeout": 0}, "positive"),
    ],
)
def test_bad_options(tmp_path, options, says):
    with pytest.raises((TypeError, ValueError), match=says):
        distlog.Logger(tmp_path, **options)


def test_life_from_first_call_to_close(tmp_path):
    threads = set(threading.enumerate())
    log = distlog.Logger(tmp_path / "run", every=1)
    log.info("hello")
    log.load_state_dict({"format": 1, "step": 0})
    assert not (tmp_path / "run").exists()
    train(log, 1)
    log.images("x", torch.ones(3, 8, 8))
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(log)
    assert copy.deepcopy(log) is copy.copy(log) is log
    log.close()
    log.close()
    for call in (log.step, lambda: log.scalar("a", 1), lambda: log.text("a", "b")):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert distlog.read(tmp_path / "run").status == "finished"
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.set_wakeup_fd(-1) == -1
    until(lambda: set(threading.enumerate()) <= threads)


def test_a_notebook_cell_run_again_takes_over(tmp_path):
    train(quiet(tmp_path), 3)
    with quiet(tmp_path) as again:
        train(again, 2)
        with (
            pytest.raises(RuntimeError, match="another live Logger"),
            quiet(tmp_path, name="b") as b,
        ):
            b.step()
    assert written(tmp_path) == own_steps(1, 2)


def test_messages(tmp_path):
    stream, memory, root_handlers = io.StringIO(), sinks.Memory(), logging.root.handlers[:]
    other = logging.Logger("library")
    with quiet(tmp_path, sinks=[sinks.Console(stream), memory]) as log:
        log.info("before the start")
        assert "before the start" in stream.getvalue()
        log.step()
        log.debug("%d%% done", 5)
        other.addHandler(log.handler)
        other.error("from %s", "elsewhere")
    other.error("after close")
    texts = [record.text for record in memory.records if isinstance(record, sinks.Message)]
    assert texts == ["before the start", "from elsewhere"]
    assert stream.getvalue().count("before the start") == 1
    assert "ERROR [rank 0] from elsewhere" in stream.getvalue()
    assert "DEBUG step 1: 5% done" in (tmp_path / "logs/rank0.log").read_text()
    assert logging.root.handlers == root_handlers


def test_non_finite_values_alert_once_per_episode(tmp_path):
    with quiet(tmp_path) as log:
        for value in (1, math.nan, math.inf, 2, -math.inf):
            log.scalar("loss", value)
            log.step()
    assert str(list(written(tmp_path).values())) == "[1.0, nan, inf, 2.0, -inf]"
    assert [alert.step for alert in alerts(tmp_path, "non_finite")] == [2, 5]


def test_recording_inside_a_compiled_function(tmp_path):
    counter, means = CompileCounter(), distlog.StreamingMeans()
    with quiet(tmp_path, every=5) as log:

        @torch.compile(backend=counter)
        def step(x):
            loss = (x * 2).sum()
            log.scalar("loss", loss, weight=2)
            log.scalars({"a": loss + 1, "b": loss})
            means.update({"loss": loss})
            log.step(samples=1)
            with log.timer("rest"):
                return loss - 1

        step(torch.tensor([0.0]))
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled = counter.frame_count
            for value in range(1, 10):
                step(torch.tensor([float(value)]))
    assert counter.frame_count == compiled > 0
    assert (written(tmp_path), means.compute()) == ({5: 4, 10: 14}, {"loss": 9})


def test_single_tensors_of_changing_kinds_over_many_windows(tmp_path):
    buffer = torch.zeros(())
    with quiet(tmp_path, every=3000) as log:  # more than fits on the device at once
        for step in range(1, 6001):
            with torch.inference_mode(step % 7 == 1):
                forms = [buffer.fill_(step), torch.tensor(step), float(step)]
                log.scalar("sum", forms[step // 5 % 3], weight=2 if step % 2 else None, op="sum")
                log.scalar("last", forms[step // 4 % 3], op="last")
                if step % 3 == 1:
                    log.scalars({"last": buffer * 0, "other": buffer}, op="last")
            log.step()
    assert written(tmp_path, "sum") == {3000: 6_751_500, 6000: 20_251_500}
    assert written(tmp_path, "last") == {3000: 3000, 6000: 6000}


def test_threads_may_record_at_once(tmp_path):
    with quiet(tmp_path) as log:

        def record():
            for _ in range(2000):
                log.scalar("n", torch.tensor(1), weight=1, op="sum")

        threads = [threading.Thread(target=record) for _ in range(3)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            log.step()
            time.sleep(0.001)
    assert sum(written(tmp_path, "n").values()) == 6000


def test_the_eta_counts_validation_but_not_resumed_steps(tmp_path, monkeypatch):
    now, memory = [0.0], sinks.Memory()
    clock = dict.fromkeys(("monotonic", "time"), lambda: now[0])
    monkeypatch.setattr("distlog.logger.record.recorder.time", type("", (), clock))
    with quiet(tmp_path, sinks=memory, start_step=900, total_steps=1000) as log:
        for seconds in (500, *[1] * 9):  # the first step compiles
            now[0] += seconds
            log.step()
        with log.phase("val"):
            now[0] += 9
    assert memory.info.progress() == sinks.Progress(900, 910, None, 180)
