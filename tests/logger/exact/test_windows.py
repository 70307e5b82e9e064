"""Windows and phases on two real ranks. One launch runs every case, each with its own Logger."""

import math
import threading
import time

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog import sinks
from tests.support.logs import quiet, train, written
from tests.support.ranks import on_ranks, until

pytestmark = pytest.mark.ranks
CASES = {}


def case(**options):
    def register(function):
        CASES[function.__name__] = function, options

    return register


def validate(log, value, **options):
    with log.phase("val", **options):
        log.scalar("loss", value)


def count(log, steps):
    for _ in range(steps):
        log.scalar("n", 1, op="sum")
        log.step(tokens=1)


@case()
def text_first(log, rank):
    train(log, 1)
    if rank == 0:
        with log.phase("val"):
            log.text("sample", "hello")
    validate(log, rank)


@case()
def entered_twice(log, rank):
    train(log, 1)
    for value, weight in [(1.0, 3), (3.0, 1)]:
        with log.phase("val"):
            log.scalar("loss", value, weight=weight)
        until(lambda: written(log.directory, "val/loss"))


@case()
def uneven_epochs(log, rank):
    for _ in range(2):
        train(log, 10 - rank)
        validate(log, rank)


@case()
def uneven_epochs_with_step(log, rank):
    train(log, 10 - rank)
    with log.phase("val", step=10):
        log.scalar("loss", rank)
        log.text("sample", "hello", from_ranks="all")


@case()
def some_ranks_validate(log, rank):
    for step in range(1, 7):
        train(log, 1)
        if rank == 0:
            validate(log, 0)
        for name, enters in {"sometimes": rank or step % 3 == 0, "turns": step % 2 == rank}.items():
            if enters:
                with log.phase(name):
                    log.scalar("loss", rank)
        dist.barrier()


@case(every=50)
def early_close(log, rank):
    for value in [(0, 4), (8,)][rank]:
        log.scalar("loss", value)
        log.step()


@case(every=50)
def the_writer_closes_early(log, rank):
    CASES["early_close"][0](log, 1 - rank)


@case()
def uneven_and_a_final_score(log, rank):
    train(log, 3 - rank)
    log.scalar("score", rank)


@case(every=10)
def one_rank_flushes(log, rank):
    count(log, 15)
    if rank == 1:
        log.flush()
    count(log, 5)


@case(every=10)
def one_rank_flushes_at_a_row(log, rank):
    count(log, 10)
    log.scalar("score", rank)
    if rank == 1:
        log.flush()
    count(log, 10)


@case(every=10)
def a_score_after_the_last_checkpoint(log, rank):
    count(log, 15)
    log.flush()
    until(lambda: 15 in written(log.directory, "n"))
    time.sleep(rank)
    log.scalar("score", rank)


@case(every=10)
def a_thread_evaluates(log, rank):
    turns = threading.Barrier(2, timeout=60)

    def evaluate():
        with log.phase("val"):
            turns.wait()
            log.scalar("loss", 100)
            turns.wait()

    thread = threading.Thread(target=evaluate)
    thread.start()
    turns.wait()
    log.scalar("loss", 1)
    log.step()
    turns.wait()
    thread.join()


@case(every=5, watch=("loss", "part/*"))
def spike(log, rank):
    for step in range(1, 201):
        is_spike = rank == 1 and step in (133, 134, 137)
        loss = 20.0 + (step == 134) if is_spike else 2 + math.sin(step * (rank + 1)) / 10
        log.scalars({"loss": loss, "other": loss, "part/a": 1.0, "part/a_max": -1.0})
        log.scalar("part/b", math.nan if step >= 178 - rank else 1.0)
        log.step()


@case(every=2)
def by_rank(log, rank):
    for _ in log.iterate(range(4)):
        with log.timer("work"):
            time.sleep(0.001)
        log.scalar("loss", 10.0 * rank + log.global_step)
        log.step()


@case(every=2)
def amounts(log, rank):
    for _ in range(4):
        log.step(samples=torch.tensor([3]), tokens=2**53 + rank, flops=torch.tensor(2**62))


def run_cases(rank, root):
    records = {}
    for name, (function, options) in CASES.items():
        memory = sinks.Memory()
        with quiet(root / name, sinks=memory, **options) as log:
            function(log, rank)
        records[name] = [record for record in memory.records if isinstance(record, sinks.Row)]
    return records


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("windows")
    rows = on_ranks(2, run_cases, root)[0]
    return {name: (distlog.read(root / name), rows[name]) for name in CASES}


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("text_first", "val/loss", {1: 0.5}),
        ("entered_twice", "val/loss", {1: 1.5}),
        ("uneven_epochs_with_step", "val/loss", {10: 0.5}),
        ("some_ranks_validate", "sometimes/loss", {1: 1, 2: 1, 3: 0.5, 4: 1, 5: 1, 6: 0.5}),
        ("some_ranks_validate", "turns/loss", {step: step % 2 for step in range(1, 7)}),
        ("early_close", "loss", {2: 4}),
        ("the_writer_closes_early", "loss", {2: 4}),
        ("uneven_and_a_final_score", "score", {3: 0.5}),
        ("one_rank_flushes", "n", {10: 20, 20: 20}),
        ("one_rank_flushes", "total/tokens", {10: 20, 20: 40}),
        ("one_rank_flushes_at_a_row", "score", {10: 0.5}),
        ("a_score_after_the_last_checkpoint", "n", {10: 20, 15: 10}),
        ("a_score_after_the_last_checkpoint", "score", {15: 0.5}),
        ("a_thread_evaluates", "val/loss", {0: 100}),
        ("a_thread_evaluates", "loss", {1: 1}),
        ("amounts", "total/samples", {2: 12, 4: 24}),
        ("amounts", "total/tokens", {2: 2**55 + 2, 4: 2**56 + 4}),
        ("amounts", "total/flops", {2: 2**64, 4: 2**65}),
    ],
)
def test_the_directory_and_sinks_have_the_exact_value_and_no_alert(results, name, key, expected):
    run, rows = results[name]
    for_sinks = {row.step: row.values[key] for row in rows if key in row.values}
    assert (run.series(key), for_sinks, run.alerts) == (expected, expected, [])


def test_sinks_get_a_score_that_ranks_record_after_a_flush_once(results):
    _, rows = results["a_score_after_the_last_checkpoint"]
    assert [row.values["score"] for row in rows if "score" in row.values] == [0.5]


def test_a_phase_at_different_counts_gives_one_alert(results):
    [alert] = results["uneven_epochs"][0].alerts
    assert (alert.kind, alert.ranks) == ("step_mismatch", (0, 1))
    assert all(words in alert.message for words in ("10 on rank 0", "9 on rank 1", "step="))


def test_a_phases_step_holds_for_its_media(results):
    events = results["uneven_epochs_with_step"][0].events
    assert sorted((e.key, e.step) for e in events) == [(f"val/sample/rank{r}", 10) for r in (0, 1)]


def test_one_alert_names_a_spikes_rank_and_step_and_one_a_nans(results):
    run, _ = results["spike"]
    found = [(alert.kind, alert.ranks, alert.step) for alert in run.alerts]
    assert found == [("spike", (1,), 134), ("non_finite", (1,), 177)]
    assert [run.series(f"loss_max{end}")[135] for end in ("", "_rank", "_step")] == [21, 1, 134]


def test_globs_choose_the_watched_keys_and_the_callers_own_key_wins(results):
    run, _ = results["spike"]
    assert ("other_max" in run.keys, run.series("part/b_max")[5]) == (False, 1)
    assert set(run.series("part/a_max").values()) == {-1}


def test_values_by_rank(results):
    run, _ = results["by_rank"]
    assert run.by_rank("loss") == {2: {0: 0.5, 1: 10.5}, 4: {0: 2.5, 1: 12.5}}
    assert run.by_rank("loss_max") == {2: {0: 1, 1: 11}, 4: {0: 3, 1: 13}}
    for key in ("time/step", "time/data", "time/work", "memory/peak_mib"):
        highest = {step: max(own.values()) for step, own in run.by_rank(key).items()}
        assert highest == run.series(key if key.startswith("memory") else f"{key}_max")
        assert list(run.by_rank(key)[4]) == [0, 1]
