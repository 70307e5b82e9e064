"""Other processes that log into a run."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog import sinks
from distlog.run.reading.run import read_on
from distlog.view.main import main
from tests.support.logs import own_steps, quiet, train, written
from tests.support.ranks import ROOT, Job, processes, until
from tests.support.readers import tensorboard_events


def score(directory, key, value, step, name="eval"):
    with distlog.attach(directory, name, sinks=()) as other:
        other.scalar(key, value, step=step)


def sent(sink, key):
    rows = (record for record in list(sink.records) if isinstance(record, sinks.Row))
    return [(row.step, row.values[key]) for row in rows if key in row.values]


def test_before_during_and_after_training(tmp_path):
    score(tmp_path, "score", 0.1, 0)
    run = distlog.read(tmp_path)
    assert (run.status, run.series("score")) == ("waiting", {0: 0.1})
    first, second = sinks.Memory(), sinks.Memory()
    with quiet(tmp_path, sinks=[first], config={"lr": 1}) as log:
        train(log, 4)
        with distlog.attach(tmp_path, "eval", sinks=(), config={"lr": 2}) as other:
            other.scalar("score", 0.2, step=2)
            other.images("sample", torch.zeros(1, 3, 4, 4), step=2)
            other.table("answers", {"text": ["a"]}, step=2)
        until(lambda: {sinks.Media, sinks.Table} <= set(map(type, list(first.records))))
    score(tmp_path, "score", 0.4, 4)
    score(tmp_path, "score", 0.3, 2)  # scored again
    with quiet(tmp_path, sinks=[second], start_step=3) as log:
        train(log, 2)
    read_on(run)
    for found in (run, distlog.read(tmp_path)):
        assert (found.status, found.config, len(found.attempts)) == ("finished", {"lr": 1}, 2)
        assert found.series("score") == {0: 0.1, 2: 0.3, 4: 0.4}
        assert (found.series("loss"), found.alerts) == (own_steps(1, 5), [])
        assert found.media("sample")[2][0].read_bytes().startswith(b"\x89PNG")
        assert [event.key for event in found.events if type(event) is sinks.Table] == ["answers"]
    assert sent(first, "score") == [(0, 0.1), (2, 0.2)]
    assert sent(second, "score") == [(4, 0.4), (2, 0.3)]
    assert [one.path.is_file() for one in first.records if type(one) is sinks.Media] == [True]


def test_its_steps_times_and_crash_are_not_the_runs(tmp_path, capsys):
    with quiet(tmp_path) as log:
        for _ in range(3):
            log.scalar("loss", 1)
            log.step(tokens=10)
    before = distlog.read(tmp_path)
    with pytest.raises(ZeroDivisionError), distlog.attach(tmp_path, "a/b c", every=1) as other:
        for _ in range(5):
            with other.timer("generate"):
                other.scalar("reward", 2)
            other.step(tokens=999)
        raise ZeroDivisionError
    run = distlog.read(tmp_path)
    for key in before.keys:
        assert run.series(key) == before.series(key), key
    assert (list(run.series("reward")), "time/generate" in run.keys) == ([1, 2, 3, 4, 5], True)
    assert (run.status, run.time_spent) == ("finished", before.time_spent)
    assert [(one.kind, one.summary[:7]) for one in run.alerts] == [("attached", "a/b c: ")]
    capsys.readouterr()
    assert main(["show", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "finished" in shown and "step 3" in shown and "cause" not in shown


@pytest.mark.parametrize("has_trained", [False, True])
def test_show_report_and_export_see_its_values(tmp_path, capsys, has_trained):
    directory = tmp_path / "sweep/run"
    if has_trained:
        with quiet(directory) as log:
            train(log, 2)
    with distlog.attach(directory, "eval", sinks=()) as other:
        other.scalar("gsm8k", 0.625, step=7)
        other.images("sample", torch.zeros(1, 3, 4, 4), step=7)
    page = tmp_path / "report.html"
    assert main(["report", str(directory.parent), "--out", str(page)]) == 0
    assert "gsm8k" in page.read_text()
    for command in (["show"], ["show", "--json"], ["export", "--to=csv", "--out=-"]):
        capsys.readouterr()
        assert main([*command, str(directory)]) == 0
        assert "0.625" in capsys.readouterr().out
    assert main(["export", str(directory), "--to=tensorboard"]) == 0
    events = next(directory.glob("export/tensorboard/*tfevents*")).read_bytes()
    assert b"gsm8k" in events and b"PNG" in events


def test_a_wrong_name_raises_and_a_damaged_folder_costs_nothing(tmp_path):
    for name, error in ((3, TypeError), ("", ValueError), ("_x", ValueError)):
        with pytest.raises(error, match="attach: "):
            distlog.attach(tmp_path, name)
    score(tmp_path / "run", "kept", 1, 1, name="../../out")
    score(tmp_path / "run", "lost", 1, 1, name="bad")
    next(tmp_path.glob("run/attached/bad-*/run.json")).write_text(json.dumps([]))
    assert (distlog.read(tmp_path / "run").keys, os.listdir(tmp_path)) == (["kept"], ["run"])


def score_on(directory, number):
    other = distlog.attach(directory, "eval", sinks=())
    for step in range(20):
        other.scalar(f"score/{number}", step, step=step)
    if number == 0:
        until(lambda: len(written(directory, "score/0")) == 20)
        os.kill(os.getpid(), signal.SIGKILL)
    other.close()


def test_several_at_once_of_which_one_is_killed(tmp_path):
    memory = sinks.Memory()
    with quiet(tmp_path, sinks=[memory]) as log:
        train(log, 2)
        others = [processes.Process(target=score_on, args=(tmp_path, n)) for n in range(3)]
        for process in others:
            process.start()
        until(lambda: all(process.exitcode is not None for process in others))
        assert distlog.read(tmp_path).status == "running"
        train(log, 2)
    assert [process.exitcode for process in others] == [-signal.SIGKILL, 0, 0]
    run = distlog.read(tmp_path)
    assert (run.status, run.alerts, run.series("loss")) == ("finished", [], own_steps(1, 4))
    for number in range(3):
        assert run.series(f"score/{number}") == {step: step for step in range(20)}
        assert dict(sent(memory, f"score/{number}")) == run.series(f"score/{number}")


CHILD = """
import distlog
with distlog.attach("run", "eval") as other:
    other.scalar("from_subprocess", 7, step=1)
"""


def train_with_children(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    with quiet("run", timeout=100) as log:
        log.scalar("loss", 1 + 2 * rank)
        log.step()
        if rank == 1:
            environment = {**os.environ, "PYTHONPATH": str(ROOT)}
            subprocess.run([sys.executable, "-c", CHILD], env=environment, check=True, timeout=100)
            if (child := os.fork()) == 0:
                score("run", "from_fork", 8, 1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        dist.barrier()
        log.scalar("loss", 1 + 2 * rank)
        log.step()
    score("run", "from_job", 10 * rank, 2)
    dist.barrier()
    run = distlog.read("run")
    return {
        key: run.series(key) for key in run.keys if "/" not in key and "max" not in key
    }, run.alerts


@pytest.mark.ranks
def test_a_ranks_children_log_alone_and_a_jobs_ranks_are_merged():
    with Job(2, train_with_children) as job:
        series, alerts = job.results()[0]
    children = {"from_subprocess": {1: 7}, "from_fork": {1: 8}}
    assert (series, alerts) == ({"loss": {1: 2, 2: 2}, "from_job": {2: 5}, **children}, [])


def attach_on_some(rank, chosen):
    if rank in chosen:
        with distlog.attach("run", "eval", timeout=9, every=1, sinks=()) as other:
            other.scalar("score", rank + 1, step=5)
            other.scalar("samples", 10, op="sum", step=5)
            other.images("seen", torch.zeros(1, 3, 4, 4), step=5, from_ranks=[chosen[-1]])
            other.scalar("stepped", 1, op="sum")
            other.step()
    dist.barrier()
    run = distlog.read("run")
    series = {key: run.series(key) for key in ("score", "samples", "stepped")}
    return series, list(run.media(f"seen/rank{chosen[-1]}")), [row.missing for row in run.rows]


@pytest.mark.ranks
@pytest.mark.parametrize("chosen", [[0], [2], [1, 2]])
def test_any_of_a_jobs_ranks_may_attach_without_the_others(chosen):
    with Job(3, attach_on_some, chosen) as job:
        series, media, missing = job.results()[0]
    count = len(chosen)
    score = {5: sum(chosen) / count + 1}
    assert series == {"score": score, "samples": {5: 10 * count}, "stepped": {1: count}}
    assert media == [5] and not any(missing)
    assert "without delivering" not in "".join(job.outputs)


def test_a_rank_with_no_store_attaches_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    score(tmp_path, "score", 0.5, 7)
    assert (distlog.rank(), written(tmp_path, "score")) == (3, {7: 0.5})


def test_tensorboard_agrees_with_the_directory_over_a_resume(tmp_path):
    with quiet(tmp_path, sinks="tensorboard") as log:
        train(log, 4)
        score(tmp_path, "score", 1, 4)
    score(tmp_path, "score", 2, 2)
    with quiet(tmp_path, sinks="tensorboard", start_step=2) as log:
        train(log, 1)
        score(tmp_path, "score", 3, 3)
    events = tensorboard_events(tmp_path / "tensorboard")
    shown = {key: {p.step: p.value for p in events.Scalars(key)} for key in ("score", "loss")}
    assert shown == {"score": {2: 2, 3: 3, 4: 1}, "loss": own_steps(1, 3)}
    assert shown["score"] == written(tmp_path, "score")
