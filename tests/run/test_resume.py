import json
import shutil
from pathlib import Path

import pytest
import torch

import distlog
from tests.support.logs import alerts, own_steps, quiet, train, written
from tests.support.ranks import on_ranks
from tests.support.readers import tensorboard_events

FIXTURES = Path(__file__).parents[1] / "fixtures"


def log_constant(log, value, up_to):
    for step in range(max(log.global_step, 100 * (value == 2)) + 1, up_to + 1):
        log.scalar("loss", value)
        log.step(to=step)
        if step % 50 == 0:
            log.images("image", torch.ones(3, 8, 8))


@pytest.mark.parametrize("how", ["state_dict", "start_step", "step_to"])
def test_resuming_hides_the_steps_that_are_trained_again(tmp_path, how):
    with quiet(tmp_path, every=10) as log:
        log_constant(log, 1, 100)
        state = json.loads(json.dumps(log.state_dict()))
        log_constant(log, 1, 150)
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with quiet(tmp_path, every=10, start_step=100 if how == "start_step" else None) as log:
        log.text("note", "the Logger may have started already")
        if how == "state_dict":
            log.load_state_dict(state)
        log_constant(log, 2, 120)
        with pytest.raises(RuntimeError, match="before the first step"):
            log.load_state_dict(state)
    run = distlog.read(tmp_path)
    assert run.series("loss") == dict.fromkeys(range(10, 101, 10), 1) | {110: 2, 120: 2}
    assert list(run.media("image")) == [50, 100]
    assert [attempt["start_step"] for attempt in run.attempts] == [0, 100]
    assert (tmp_path / "metrics.jsonl").read_bytes().startswith(before)


def test_evaluating_before_the_start_step_is_known_gives_an_alert(tmp_path):
    for first in (10, 20):
        with quiet(tmp_path, sinks="tensorboard") as log:
            with log.phase("val"):
                log.scalar("loss", first)
            log.step(to=first)
        assert len(alerts(tmp_path, "step_mismatch")) == (first == 20)
    shown = tensorboard_events(tmp_path / "tensorboard").Scalars("val/loss")
    assert {p.step: p.value for p in shown} == distlog.read(tmp_path).series("val/loss")


def test_a_killed_attempt_is_marked_by_the_next(tmp_path):
    quiet(tmp_path).close()
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace('"finished"', '"running"'))
    quiet(tmp_path).close()
    assert [a["status"] for a in distlog.read(tmp_path).attempts] == ["killed", "finished"]


def test_only_training_hides_earlier_rows(tmp_path):
    with quiet(tmp_path, config={"lr": 1}) as log:
        train(log, 3)
    with quiet(tmp_path) as log:
        with log.phase("test"):
            log.scalar("score", 1)
        log.scalar("parameters", 5)
    assert (written(tmp_path), written(tmp_path, "test/score")) == (own_steps(1, 3), {0: 1})
    assert distlog.read(tmp_path).config == {"lr": 1}
    with quiet(tmp_path, config={"lr": 2}) as log:
        train(log, 1)
    run = distlog.read(tmp_path)
    assert (run.series("loss"), run.series("test/score")) == ({1: 1}, {})
    assert (run.config, run.attempts[0]["config"]) == ({"lr": 2}, {"lr": 1})


def test_a_torn_last_line_costs_no_whole_row(tmp_path):
    with quiet(tmp_path) as log:
        train(log, 2)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"_step": 3, "lo')
    assert (written(tmp_path), distlog.read(tmp_path).skipped) == (own_steps(1, 2), 0)
    with quiet(tmp_path, start_step=2) as log:
        train(log, 2, "new")
    assert (written(tmp_path), written(tmp_path, "new")) == (own_steps(1, 2), own_steps(3, 4))


def resume_from(rank, directory, state):
    with quiet(directory) as log:
        log.load_state_dict(state)
        train(log, 2)
    return log.state_dict()


@pytest.mark.ranks
def test_resuming_at_another_world_size(tmp_path):
    first, second = on_ranks(2, resume_from, tmp_path, {"format": 1, "step": 0})
    assert first == second
    on_ranks(3, resume_from, tmp_path, first)
    assert [row.ranks for row in distlog.read(tmp_path).rows] == [2, 2, 3, 3]


def test_format_1_still_opens_and_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "format1/run", tmp_path / "run")
    states = json.loads((FIXTURES / "format1/states.json").read_text())
    run = distlog.read(directory)
    assert run.series("loss") == {1: 1, 2: 2, 3: 30}
    assert str(run.series("odd")) == "{1: nan, 2: -inf}"
    assert (run.series("tokens"), run.series("val/accuracy")) == ({1: 2**60 + 1}, {2: 0.75})
    assert (run.config, run.status, run.skipped) == ({"lr": 0.1, "api_key": "***"}, "finished", 0)
    assert [(alert.kind, alert.step) for alert in run.alerts] == [("non_finite", 1)]
    events = {event.key: event for event in run.events}
    assert (events["val/note"].text, events["val/weights"].counts) == ("hello", (1, 2))
    assert all(run.media(f"val/{key}")[2][0].is_file() for key in ("image", "clip", "sound"))
    with quiet(directory) as log:
        log.load_state_dict(states["Logger"])
        train(log, 1)
    assert written(directory) == own_steps(1, 3)
    means = distlog.StreamingMeans()
    means.load_state_dict(states["StreamingMeans"])
    means.update({"loss": 11.0})
    assert means.compute() == {"loss": 2, "tokens": 2**60 + 1}


def test_a_run_with_every_newer_kind_of_record_still_opens_and_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "format1-additions/run", tmp_path / "run")
    run, tokens = distlog.read(directory), 2 * (2**55 + 1)
    assert (run.skipped, run.series("total/tokens")[70]) == (0, 70 * tokens)
    row = {key: run.series(key)[60] for key in ("accuracy/dog", "reward/count", "loss_max_step")}
    assert row == {"accuracy/dog": 0.25, "reward/count": 60, "loss_max_step": 57}
    assert run.by_rank("loss_max")[60] == {0: 2, 1: 20}
    assert list(run.by_rank("system/ram_percent")[10]) == [0]
    assert [alert.kind for alert in run.alerts] == ["derive", "spike", "resume", "lost"]
    events = {event.key: event for event in run.events}
    assert str(events["val/answers"].columns) == str(
        {"prompt": ("<b>a</b>", "NaN"), "score": (0.5, float("nan"))}
    )
    assert (sum(events["reward"].counts), events["val/speech"].captions) == (30, ("two",))
    assert [path.is_file() for path in run.media("val/speech")[60]] == [True, True]
    assert run.time_spent["phase/val"] == run.series("val/time/total")[60]
    with quiet(directory, start_step=70) as log:
        log.step(tokens=1)
    assert written(directory, "total/tokens")[71] == 70 * tokens + 1
