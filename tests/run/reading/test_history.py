"""What counts, of all that the attempts wrote."""

import json
import socket
import threading
import time

import pytest

import distlog
from distlog.run import lock
from distlog.run.reading.run import history_of, read_on
from distlog.view.headline import Result, result
from tests.support.written_runs import alert, append, attempt, event, row, write_run

FOUR = {"world_size": 4, "hosts": ["a", "b"], "host_of_rank": [0, 0, 1, 1]}


def read(directory, *args, **more):
    return distlog.read(write_run(directory, *args, **more))


def text(step, words, **more):
    return event("text", step, key="notes", text=words, **more)


def test_the_mark_of_missing_ranks_belongs_to_a_lines_values(tmp_path):
    rows = [
        row(1, {"loss": 2.0}, ranks=4),
        row(2, {"loss": 0.1, "_missing": [2, 3]}, ranks=2),
        row(2, {"score": 5}, ranks=1),
        row(3, {"loss": 9.0, "_missing": [3]}, ranks=3),
        row(3, {"loss": 3.0}, ranks=4),
        row(4, {"loss": 7.0, "only": 1, "_missing": [1]}, ranks=3),
    ]
    run = read(tmp_path, rows, attempts=[attempt(**FOUR)])
    assert [(r.step, r.values, r.ranks, r.missing) for r in run.rows] == [
        (1, {"loss": 2.0}, 4, ()),
        (2, {"loss": 0.1}, 2, (2, 3)),
        (2, {"score": 5}, 1, ()),
        (3, {"loss": 3.0}, 4, ()),
        (4, {"loss": 7.0, "only": 1}, 3, (1,)),
    ]
    history = history_of(run)
    assert result(history, "loss") == Result(7.0, 4, True, 3.0, 2.0, 1, 3.0, 3)
    assert result(history, "only").lowest is None


def test_a_point_is_hidden_by_the_count_at_which_it_was_logged(tmp_path):
    rows = [
        row(10, {"loss": 1}),
        row(500, {"plan": 1, "_logged_at": 10}),
        row(600, {"plan": 2, "_logged_at": 20}),
        row(20, {"loss": 2}),
        row(900, {"score": 3, "_logged_at": 0}, attempt=1),  # it never trained, so it hides nothing
    ]
    events = [text(500, "kept", logged_at=10), text(600, "hidden", logged_at=20)]
    attempts = [attempt(0), attempt(1), attempt(2, start_step=10)]
    run = read(tmp_path, rows, attempts=attempts, events=events)
    assert (run.series("loss"), run.series("plan")) == ({10: 1, 20: 2}, {500: 1, 600: 2})
    append(tmp_path / "metrics.jsonl", [row(15, {"loss": 5}, attempt=2)])
    read_on(run)
    assert (run.series("loss"), run.series("plan")) == ({10: 1, 15: 5}, {500: 1})
    assert (run.series("score"), [one.text for one in run.events]) == ({900: 3}, ["kept"])
    assert [r.logged_at for r in run.rows] == [None, None, 10, 0]
    assert history_of(run).reached(history_of(run).attempts[0]) == 20


def test_an_inferred_start_hides_key_by_key(tmp_path):
    rows = [row(step, {"loss": step, "lr": 1}) for step in (10, 20, 30, 40)]
    rows += [row(epoch, {"accuracy": epoch}) for epoch in (1, 2, 3, 4)]
    rows += [row(3, {"accuracy": -3}, attempt=1), row(30, {"loss": -30}, attempt=1)]
    events = [
        text(40, "kept"),
        alert("spike", 20, "'loss' reached"),
        alert("spike", 40, "'loss' r"),
    ]
    events += [event("text", 50, key="plan", text="logged ahead", logged_at=0)]
    events += [event("text", 45, key="plan", text="new", attempt=1)]
    attempts = [attempt(0), attempt(1, start_step=2, start_is_inferred=True)]
    run = read(tmp_path, rows, attempts=attempts, events=events)
    assert run.series("loss") == {10: 10, 20: 20, 30: -30}
    assert run.series("accuracy") == {1: 1, 2: 2, 3: -3}
    assert list(run.series("lr")) == [10, 20, 30, 40]
    assert [one.text for one in run.events] == ["kept", "new"]
    assert run.rows[-1].values == {"lr": 1}
    assert list(map(history_of(run).hides, run.alerts)) == [False, True]


def test_a_later_attempts_item_replaces_the_earlier_ones_at_its_key_and_step(tmp_path):
    events = [text(5, "a"), text(10, "dead"), text(10, "dead too"), text(11, "the crash's")]
    events += [text(10, "b", attempt=1), text(10, "c", attempt=1)]
    rows = [row(10, {"loss": 1}), row(11, {"loss": "NaN"}), row(20, {"loss": 2}, attempt=1)]
    run = read(tmp_path, rows, attempts=[attempt(0), attempt(1, start_step=10)], events=events)
    assert [one.text for one in run.events] == ["a", "b", "c"]
    assert run.series("loss") == {10: 1, 20: 2}


def test_ranks_that_return_are_taken_out_of_the_lost_alert(tmp_path):
    events = [
        alert("lost", 5, "x", [1], summary="x"),
        alert("lost", 5, "x", [1, 2], summary="x", hosts=["a", "b"], attempt=1),
        alert("returned", 6, "y", [1], summary="y", attempt=1),
    ]
    run = read(tmp_path, attempts=[attempt(0, **FOUR), attempt(1, **FOUR)], events=events)
    first, second, _ = run.alerts
    assert (first.ranks, second.ranks, second.hosts) == ((1,), (2,), ("b",))
    assert second.summary.startswith("rank 2 on b ")
    append(tmp_path / "events.jsonl", [alert("returned", 7, "y", [2], summary="y", attempt=1)])
    read_on(run)
    assert [one.kind for one in run.alerts] == ["lost", "returned", "returned"]


def test_a_stall_is_told_once_and_a_full_disk_is_told_by_run_json(tmp_path):
    events = [alert("stall", 5, words, summary="stall") for words in ("stacks", "and collectives")]
    run = read(tmp_path, [row(7, {"a": 1})], attempts=[attempt(unwritten=1200)], events=events)
    assert [(one.kind, one.step, one.message[:15]) for one in run.alerts] == [
        ("stall", 5, "and collectives"),
        ("unwritten", 7, "1,200 records c"),
    ]


def test_the_releases_alerts_get_their_fields_and_its_short_rows_their_marks(tmp_path):
    steps = {10: 4, 20: 4, 30: 4, 40: 4, 50: 3, 60: 1}
    rows = [
        row(step, {"time/data": 1, "loss": ranks}, ranks=ranks) for step, ranks in steps.items()
    ]
    rows.append(row(50, {"val/loss": 1}, phase="val"))  # rank 0 always evaluates alone
    events = [
        alert("straggler", 40, "time/data has been high on rank 2 for 3 windows: 1 s", [2]),
        alert("non_finite", 41, "\"it's\" is nan, 'b' is inf at step 41, from rank 0"),
        alert("lost", 42, "rank 3 on b vanished without closing. A segfault or an abort", [3]),
        alert("signal", 60, "rank 0 on a got SIGTERM"),
    ]
    writer = {"rank": 0, "host": "a", "pid": 1}
    run = read(tmp_path, rows, attempts=[attempt(**FOUR, writer=writer)], events=events)
    assert [(one.key, one.since, one.signal, one.hosts) for one in run.alerts] == [
        ("time/data", 10, None, ("b",)),
        ("it's", None, None, ("a",)),
        (None, 42, None, ("b",)),
        (None, None, "SIGTERM", ("a",)),
    ]
    assert run.alerts[2].summary == "rank 3 on b vanished without closing"
    assert [r.missing for r in run.rows[3:]] == [(), (3,), (), (1, 2, 3)]
    assert result(history_of(run), "loss").lowest == 4


def test_the_releases_lost_rank_is_withdrawn_by_a_whole_row(tmp_path):
    rows = [row(10, {"loss": 1}, ranks=3), row(20, {"loss": 1}, ranks=4)]
    run = read(tmp_path, rows, attempts=[attempt(**FOUR)], events=[alert("lost", 5, "gone", [3])])
    assert (run.alerts, [r.missing for r in run.rows]) == ([], [(3,), ()])


def far_run(directory, host="elsewhere"):
    """A live attempt whose lock cannot be seen, and whose last line is a day old."""
    fields = attempt(ended=None, status="running", writer={"rank": 0, "host": host, "pid": 1})
    return write_run(directory, attempts=[fields | {"started": time.time() - 86_400}])


@pytest.mark.parametrize("skew", [0, -300, 300])
def test_a_job_on_another_host_runs_for_as_long_as_its_pulse_does(tmp_path, monkeypatch, skew):
    def writers_time():
        is_pulse = threading.current_thread().name == "distlog-pulse"
        return true_time() + skew * is_pulse

    true_time = time.time
    monkeypatch.setattr(time, "time", writers_time)
    monkeypatch.setattr(lock, "BEAT", 0.2)
    monkeypatch.setattr(lock, "is_held", lambda directory: False)
    lock.acquire(far_run(tmp_path))
    try:
        while not (tmp_path / ".pulse").exists() or not (tmp_path / ".pulse").read_text():
            time.sleep(0.01)
        assert distlog.read(tmp_path).status == "running"
    finally:
        lock.release(tmp_path)
    assert distlog.read(tmp_path).status == "killed"


@pytest.mark.parametrize(("is_far", "age"), [(False, 0), (True, 100), (True, -100), (True, 4000)])
def test_a_pulse_that_has_stopped_or_is_this_hosts_shows_no_life(
    tmp_path, monkeypatch, is_far, age
):
    monkeypatch.setattr(lock, "BEAT", 0.01)
    far_run(tmp_path, "elsewhere" if is_far else socket.gethostname())
    (tmp_path / ".pulse").write_text(json.dumps(time.time() - age))
    assert distlog.read(tmp_path).status == "killed"
