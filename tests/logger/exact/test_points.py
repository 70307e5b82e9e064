"""Every value at its own step, in one process."""

import csv
import math

import pytest
import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger
from torch.utils.checkpoint import checkpoint

import distlog
from distlog import sinks
from distlog.logger.write import points
from tests.support.logs import alerts, quiet, rows_of, train, written
from tests.support.ranks import until


def fabric_for(log):
    return Fabric(accelerator="cpu", loggers=distlog.FabricLogger(log))


def in_sink(memory, key):
    return {row.step: row.values[key] for row in rows_of(memory) if key in row.values}


def test_a_point_merges_calls_and_never_steps_and_leaves_the_count(tmp_path):
    memory = sinks.Memory()
    with quiet(tmp_path, every=50, sinks=memory) as log:
        train(log, 10)
        for step, value in [(20, 1), (1000, 5), (3, 7), (20, 3)]:
            log.scalar("score", value, step=step)
            until(lambda: step in written(tmp_path, "score"))  # noqa: B023
        log.scalars({"n": 2}, op="sum", step=3)
        log.distribution("d", torch.arange(4.0), step=7)
        with log.phase("val") as val:
            log.scalar("loss", 1, step=4), log.scalar("loss", 2, step=10), log.scalar("loss", 4)
        with pytest.raises(ValueError, match="at least 0"):
            log.scalar("score", 1, step=-1)
        assert (log.global_step, val.compute()) == (10, {"val/loss": 3})
    assert written(tmp_path, "score") == in_sink(memory, "score") == {3: 7, 20: 2, 1000: 5}
    assert (written(tmp_path, "n"), written(tmp_path, "d/count")) == ({3: 2}, {7: 4})
    assert (written(tmp_path, "val/loss"), written(tmp_path)) == ({4: 1, 10: 3}, {10: 5.5})


def test_a_point_for_a_later_step_neither_hides_rows_nor_is_hidden(tmp_path):
    with quiet(tmp_path, every=10) as log:
        train(log, 10)
        log.scalar("by tokens", 1, step=10**6)
        state = log.state_dict()
        train(log, 10)
    with quiet(tmp_path) as evaluation:
        evaluation.scalar("score", 1, step=20)
    assert list(written(tmp_path)) == [10, 20]
    with quiet(tmp_path, every=10) as log:
        log.load_state_dict(state)
        train(log, 5)
    assert (written(tmp_path, "by tokens"), list(written(tmp_path))) == ({10**6: 1}, [10, 15])


def test_a_key_from_one_count_stands_at_that_count(tmp_path):
    with quiet(tmp_path, every=50) as log:
        for _ in range(250):
            if log.due:
                log.scalar("when due", 1)
            if log.global_step == 110:
                log.scalar("named", torch.ones(2), names=["a", "b"])
            if log.global_step in (149, 150):
                log.scalar("again", log.global_step)
            train(log, 1)
            if log.global_step % 100 == 0:
                log.scalar("fid", log.global_step)
                log.text("sample", "text")
            if log.global_step in (10, 20):
                log.scalar("twice", log.global_step)
    run = distlog.read(tmp_path)
    assert run.series("fid") == {100: 100, 200: 200} == {e.step: e.step for e in run.events}
    assert list(run.series("when due")) == [50, 100, 150, 200, 250]
    assert (run.series("named/a"), run.series("twice")) == ({150: 1}, {50: 15})
    assert run.series("again") == {150: 149, 200: 150}


def test_a_phases_means_cover_every_entry_at_its_step(tmp_path):
    with quiet(tmp_path) as log:
        for step in (1, 2):
            train(log, 1)
            for losses in ([1.0, 1.0, 1.0], [5.0 * step]):
                with log.phase("val") as val:
                    log.scalar("loss", torch.tensor(losses))
                    inside = val.compute()
            assert inside == val.reduce() == {"val/loss": (3 + 5 * step) / 4}
    assert written(tmp_path, "val/loss") == {1: 2, 2: 3.25}


def test_sinks_get_a_phase_at_an_earlier_step(tmp_path, monkeypatch):
    monkeypatch.setattr(points, "QUIET", 0)
    memory = sinks.Memory()
    with quiet(tmp_path, sinks=memory) as log:
        for step in (20, 10, 30):
            with log.phase("val", step=step):
                log.scalar("loss", step)
            until(lambda: step in in_sink(memory, "val/loss"))  # noqa: B023


def test_the_first_step_gives_no_time_and_no_rate(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def take(seconds):
        now[0] += seconds

    for every, expected in [(1, {102: 500, 103: 500}), (103, {103: 500})]:
        with quiet(tmp_path / str(every), every=every, start_step=100, peak_flops=1) as log:
            with log.timer("load"):
                take(60)
            for batch, _ in enumerate(log.iterate(take(1) for _ in range(103))):
                if batch >= 100:
                    with log.timer("forward"):
                        take(50 if batch == 100 else 1)
                    log.step(tokens=1000, flops=1)
                    with log._pause():
                        take(2)
        run = distlog.read(tmp_path / str(every))
        assert run.series("rate/tokens") == expected
        for key, value in {
            "time/step": 2,
            "time/data": 1,
            "time/forward": 1,
            "rate/mfu": 0.5,
        }.items():
            assert run.series(key) == dict.fromkeys(expected, value)
        assert len(run.series("time/load")) == 1


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_forward_pass_that_runs_again_records_nothing(tmp_path, is_reentrant):
    def block(x):
        log.scalar("tokens", 10, op="sum")
        log.text("note", "once")
        return x.sin()

    with quiet(tmp_path) as log:
        x = torch.ones(2, requires_grad=True)
        x.register_hook(lambda grad: log.scalar("hooked", 1, op="sum"))
        checkpoint(block, block(x), use_reentrant=is_reentrant).sum().backward()
        log.step()
    run = distlog.read(tmp_path)
    assert (run.series("tokens"), run.series("hooked"), len(run.events)) == ({1: 20}, {1: 1}, 2)


def test_a_derived_key_that_overflows_is_infinite(tmp_path):
    with quiet(tmp_path) as log:
        log.derive("perplexity", lambda row: math.exp(row["loss"]))
        log.scalar("loss", 900)
        log.step()
    assert written(tmp_path, "perplexity") == {1: math.inf}


def test_a_sink_that_changes_its_row_changes_no_others(tmp_path):
    class Popping(sinks.Memory):
        def write(self, record):
            getattr(record, "values", {}).clear()
            getattr(record, "columns", {}).clear()

    before, after = sinks.Memory(), sinks.Memory()
    with quiet(tmp_path, sinks=[before, Popping(), after]) as log:
        train(log, 50)
        log.table("t", {"a": [1]})
    assert written(tmp_path) == in_sink(before, "loss") == in_sink(after, "loss") != {}
    assert [e.columns for e in after.records if isinstance(e, sinks.Table)] == [{"a": (1,)}]


# Fabric


def epochs(fabric, first, last, *, accuracy_first=False):
    for epoch in range(first, last):
        if accuracy_first:
            fabric.log("accuracy", epoch / 10, step=epoch)
        for step in range(100 * epoch, 100 * epoch + 100):
            fabric.log_dict({"loss": 1 / (1 + step), "tokens": 1000 * step}, step=step)
        if not accuracy_first:
            fabric.log("accuracy", epoch / 10, step=epoch)


def without_steps(fabric):
    for number in range(200):
        fabric.log("loss", number)


@pytest.mark.parametrize("loop", [lambda fabric: epochs(fabric, 0, 10), without_steps])
def test_the_curves_are_those_of_fabrics_own_logger(tmp_path, loop):
    peer = CSVLogger(tmp_path / "csv", flush_logs_every_n_steps=10**6)
    loop(Fabric(accelerator="cpu", loggers=peer))
    peer.save()
    with quiet(tmp_path / "run", every=50) as log:
        loop(fabric_for(log))
    with open(peer.experiment.metrics_file_path) as file:
        lines = list(csv.DictReader(file))
    for key in lines[0].keys() - {"step"}:
        expected = {int(line["step"]): float(line[key]) for line in lines if line[key]}
        assert written(tmp_path / "run", key) == expected
    assert (log.global_step, alerts(tmp_path / "run")) == (max(written(tmp_path / "run")), [])


def test_a_resume_that_logs_accuracy_first_keeps_the_losss_history(tmp_path):
    for first, last in [(0, 7), (5, 6)]:
        with quiet(tmp_path, every=50) as log:
            epochs(fabric_for(log), first, last, accuracy_first=True)
    run = distlog.read(tmp_path)
    assert (list(run.series("loss")), list(run.series("accuracy"))) == ([*range(600)], [*range(6)])
    assert (run.alerts, run.attempts[1]["start_step"]) == ([], 499)


def test_sparse_steps_resume_with_no_alert(tmp_path):
    for steps in ([100, 200, 300], [400, 500]):
        with quiet(tmp_path, every=50) as log:
            for step in steps:
                fabric_for(log).log("loss", step, step=step)
    assert (list(written(tmp_path)), alerts(tmp_path)) == ([100, 200, 300, 400, 500], [])


def test_steps_inside_a_phase_and_no_step(tmp_path):
    with quiet(tmp_path, every=50) as log:
        fabric = fabric_for(log)
        fabric.log("loss", 1, step=10)
        with log.phase("val"):
            for step in (13, 17):
                fabric.log("acc", step, step=step)
            fabric.log("loss", 2)
        fabric.log_dict({"a": {"b": 3}, "note": "hello"})
    run = distlog.read(tmp_path)
    assert (run.series("val/acc"), run.series("val/loss")) == ({13: 13, 17: 17}, {10: 2})
    assert (run.series("a/b"), [(e.step, e.text) for e in run.events]) == ({10: 3}, [(10, "hello")])


@pytest.mark.parametrize("first", [0, 1])
def test_step_goes_with_fabrics_steps(tmp_path, first):
    with quiet(tmp_path, every=5) as log:
        fabric = fabric_for(log)
        for step in range(first, first + 10):
            fabric.log("loss", step, step=step)
            log.step(tokens=10)
    assert (log.global_step, written(tmp_path, "total/tokens")) == (10, {5: 50, 10: 100})
    assert written(tmp_path) == {step: step for step in range(first, first + 10)}


def test_a_key_that_goes_back_replaces_its_points_with_one_alert(tmp_path):
    memory = sinks.Memory()
    with quiet(tmp_path, every=50, sinks=memory) as log:
        fabric = fabric_for(log)
        for epoch in range(3):
            for batch in range(4):
                fabric.log("loss", 10 * epoch + batch, step=batch)
            log.state_dict()
    assert written(tmp_path) == in_sink(memory, "loss") == {0: 20, 1: 21, 2: 22, 3: 23}
    assert [(alert.kind, alert.key) for alert in alerts(tmp_path)] == [("step_mismatch", "loss")]


def test_watched_keys_are_still_watched(tmp_path):
    with quiet(tmp_path, every=10) as log:
        fabric = fabric_for(log)
        for step in range(1, 301):
            loss = 30 if step == 250 else math.nan if step == 293 else 2 + math.sin(step) / 10
            fabric.log("train/loss", loss, step=step)
    found = sorted((alert.kind, alert.step) for alert in alerts(tmp_path))
    assert found == [("non_finite", 293), ("spike", 250)]


def test_hyperparameters_add_to_the_config(tmp_path):
    memory = sinks.Memory()
    with quiet(tmp_path, config={"lr": 1, "seed": 2}, sinks=memory) as log:
        distlog.FabricLogger(log).log_hyperparams({"lr": 3, "password": "correct horse"})
    config = distlog.read(tmp_path).config
    assert config == {"lr": 3, "seed": 2, "password": "***"}
    assert [record.config for record in memory.records] == [config]


def test_a_resume_hides_only_what_was_added_to_a_point_after_its_checkpoint(tmp_path):
    with quiet(tmp_path) as log:
        log.scalar("planned", 1, step=9)
        train(log, 2)
        state = log.state_dict()
        train(log, 7)
        log.scalar("score", 2, step=9)
    with quiet(tmp_path) as log:
        log.load_state_dict(state)
        train(log, 1)
    assert (written(tmp_path, "planned"), "score" in distlog.read(tmp_path).keys) == ({9: 1}, False)
