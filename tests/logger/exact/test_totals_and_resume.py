"""What a resume keeps, misses and says, and the keys that the writer computes."""

import math
import shutil

import pytest

import distlog
from distlog import sinks
from distlog.logger.send.partial import Heading
from distlog.logger.write.by_rank import ByRank
from distlog.logger.write.rank_values import RankValueLog
from distlog.run import codec
from tests.support.logs import alerts, quiet, written
from tests.support.ranks import ROOT, on_ranks, until


def run_to(log, last, flush_at=None):
    while log.global_step < last:
        log.scalar("n", 100, op="sum")
        log.scalar("loss", 1.0 + log.global_step % 7 / 8 + distlog.rank())
        log.step(tokens=100)
        if log.global_step == flush_at:
            log.flush()


def stop_and_resume(directory, flush_at, start=15):
    with quiet(directory, every=10) as log:
        run_to(log, 22, flush_at)
    with quiet(directory, every=10, start_step=start) as log:
        run_to(log, 30)
    return distlog.read(directory)


def test_a_flushed_checkpoint_resumes_exactly_and_quietly(tmp_path):
    run = stop_and_resume(tmp_path, 15)
    assert (run.series("n"), run.alerts) == ({10: 1000, 15: 500, 20: 500, 30: 1000}, [])
    assert run.series("total/tokens") == {10: 1000, 15: 1500, 20: 2000, 30: 3000}


def test_a_checkpoint_between_rows_gives_one_alert_and_totals_go_on(tmp_path):
    run = stop_and_resume(tmp_path, None)
    [alert] = run.alerts
    assert (alert.kind, run.series("n")) == ("resume", {10: 1000, 20: 500, 30: 1000})
    assert all(words in alert.message for words in ("steps 11-15", "state_dict()", "nearest row"))
    assert run.series("total/tokens") == {10: 1000, 20: 2000, 30: 3000}


@pytest.mark.parametrize("start", [0, 20, 22])
def test_a_start_at_a_row_or_afresh_on_purpose_gives_no_alert(tmp_path, start):
    run = stop_and_resume(tmp_path, None, start)
    assert (run.alerts, run.series("total/tokens")[30]) == ([], 3000)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("is_notebook", [False, True])
def test_hiding_rows_with_no_start_step_gives_one_alert(tmp_path, monkeypatch, first, is_notebook):
    monkeypatch.setattr("distlog.logger.write.writer.is_interactive", lambda: is_notebook)
    for value in (1, 2):
        with quiet(tmp_path) as log:
            for step in range(first, 2):
                log.scalar("loss", value)
                log.step(to=step)
                log.flush()
                until(lambda: [r for r in distlog.read(tmp_path).rows if r.values["loss"] == value])  # noqa: B023
    said = [(alert.kind, "Nothing is deleted" in alert.message) for alert in alerts(tmp_path)]
    assert said == [("resume", True)] * (not is_notebook)


def test_a_job_that_only_evaluates_gives_no_alert(tmp_path):
    with quiet(tmp_path, every=10) as log:
        run_to(log, 22)
    for start in (None, 15):
        with quiet(tmp_path, start_step=start) as log:
            with log.phase("test"):
                log.scalar("score", 1)
            log.flush()
    assert (alerts(tmp_path), list(written(tmp_path))) == ([], [10, 20, 22])


def test_a_row_that_was_corrected_last_is_not_taken_for_the_last_row(tmp_path):
    with quiet(tmp_path, every=10) as log:
        run_to(log, 30)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines + lines[:1]))
    with quiet(tmp_path, every=10, start_step=30) as log:
        run_to(log, 40)
    assert (alerts(tmp_path), written(tmp_path, "total/tokens")[40]) == ([], 4000)


def test_totals_are_all_that_step_was_given_however_it_counts(tmp_path):
    with quiet(tmp_path / "sparse", every=50) as log:
        for step in (50, 100):
            log.step(to=step, tokens=5000)
    assert written(tmp_path / "sparse", "total/tokens") == {50: 5000, 100: 10_000}
    with quiet(tmp_path / "repeated") as log:
        for micro_batch in range(2, 6):
            log.step(to=micro_batch // 2, tokens=1)
            log.flush()
    assert max(written(tmp_path / "repeated", "total/tokens").values()) == 4
    assert alerts(tmp_path / "sparse") == alerts(tmp_path / "repeated") == []


def test_totals_go_on_from_a_run_that_has_none(tmp_path):
    directory = shutil.copytree(ROOT / "tests/fixtures/format1/run", tmp_path / "run")
    with quiet(directory, start_step=3) as log:
        run_to(log, 5)
    [alert] = alerts(directory, "resume")
    assert "steps 1-3 at the nearest row's amount" in alert.message
    assert written(directory, "total/tokens") == {4: 400, 5: 500}


def test_derived_keys(tmp_path):
    memory = sinks.Memory()
    with quiet(tmp_path, sinks=memory) as log:
        log.derive("too early", lambda row: row["double"])
        log.derive("double", lambda row: 2 * row["loss"])
        log.derive("per token", lambda row: row["double"] / row["total/tokens"])
        log.derive("broken", lambda row: row["loss"] / 0)
        log.derive("n", lambda row: -row["loss"])
        log.derive("val/perplexity", lambda row: math.exp(row["val/loss"]))
        run_to(log, 2)
        for value in (1, 3):
            with log.phase("val"):
                log.scalar("loss", value)
    run = distlog.read(tmp_path)
    assert run.series("per token") == {1: 0.02, 2: 2.25 / 200}
    assert (run.series("n"), run.series("val/perplexity")) == ({1: 100, 2: 100}, {2: math.exp(2)})
    assert not {"too early", "broken"} & set(run.keys)
    [alert] = run.alerts
    assert (alert.kind, "ZeroDivisionError" in alert.message) == ("derive", True)
    assert memory.records[-1].values["val/perplexity"] == math.exp(2)


def resume_to(rank, directory, start, last):
    with quiet(directory, every=10, start_step=start) as log:
        run_to(log, last, 15)


@pytest.mark.ranks
def test_totals_and_time_go_on_at_another_world_size(tmp_path):
    on_ranks(2, resume_to, tmp_path, 0, 20)
    on_ranks(3, resume_to, tmp_path, 15, 30)
    run = distlog.read(tmp_path)
    assert (run.series("total/tokens"), run.alerts) == (
        {10: 2000, 15: 3000, 20: 4500, 30: 7500},
        [],
    )
    spent, (first, second) = run.time_spent, run.attempts
    assert sum(spent.values()) == pytest.approx(second["ended"] - first["started"])
    assert spent["down"] == pytest.approx(second["started"] - first["ended"], abs=1e-3)
    assert spent["training"] > 0 < spent["repeated"]


def come_late(rank, directory):
    with quiet(directory, every=10, timeout=2) as log:
        if rank == 1:
            until(lambda: len(written(directory)) == 3)
        for step in [(10, 20, 30), (10, 25, 30)][rank]:
            log.scalar("loss", math.nan if (rank, step) == (0, 10) else 1)
            log.step(to=step, tokens=100)
        until(lambda: written(directory, "total/tokens").get(30) == 600)


@pytest.mark.ranks
def test_a_late_rank_corrects_every_total_and_repeats_no_alert(tmp_path):
    on_ranks(2, come_late, tmp_path)
    assert written(tmp_path, "total/tokens") == {10: 200, 20: 300, 30: 600}
    assert len(alerts(tmp_path, "non_finite")) == 1


def test_values_by_rank_take_at_most_100_mb_a_day_at_4096_ranks(tmp_path):
    ranks = list(range(4096))
    own = ByRank(ranks, [-(1 + rank) / 7e9 for rank in ranks])  # as long as a number can print
    by_rank = dict.fromkeys(["time/step", "time/data", "memory/peak_mib", "loss"], own)
    log, hours = RankValueLog(len(ranks), ranks[-1], 0), [[], []]
    for step, now in enumerate(range(0, 7200, 60)):
        hours[now // 3600] += log.add(Heading(step), by_rank, True) + log.due(now)
    lines = [*hours[0], *hours[1], *log.due(7200, final=True)]
    assert sum(line.windows for line in lines) == 120 > len(lines)
    assert lines[-1].columns["loss"] == pytest.approx(own.values, rel=1e-4)
    one_line = len(codec.line(lines[-1]._asdict()))
    assert 50e6 < one_line * (len(hours[0]) + 23 * len(hours[1])) < 100e6
