"""What is found in runs written by hand. test_real_failures.py has runs that real jobs made."""

import numpy as np
import pytest

import distlog
from distlog.run.reading.run import read_on
from distlog.view.findings import Findings
from tests.support.written_runs import alert, append, attempt, row, write_run

TWO_HOSTS = {"world_size": 4, "hosts": ["node0", "node1"], "host_of_rank": [0, 0, 1, 1]}
WRITER = {"writer": {"rank": 0, "host": "node0", "pid": 77}}


def found_in(directory, *rows, **more):
    return Findings(distlog.read(write_run(directory, *rows, **more)))


def said(kind, step, ranks=(0,), **fields):
    """An alert whose wording says nothing."""
    return alert(kind, step, "...", ranks, summary=f"a {kind}", **fields)


def timed(steps, is_slow, number=0):
    """Lines of metrics.jsonl and ranks.jsonl. A step takes 1 s, and a slow rank's data 1 s more."""
    rows, ranks = [], []
    for step in steps:
        data = [float(is_slow(rank, step)) for rank in range(4)]
        times = {"time/step": [1 + max(data)] * 4, "time/data": data}
        ranks.append(row(step, times, attempt=number, ranks=[0, 1, 2, 3]))
        means = {key: sum(values) / 4 for key, values in times.items()}
        rows.append(row(step, means, attempt=number, ranks=4))
    return rows, ranks


@pytest.mark.parametrize(
    ("slow", "since", "until"), [([2, 3], 1, 1000), ([1], 961, 1000), ([2], 301, 500)]
)
def test_a_straggler_has_its_steps_and_the_time_that_the_others_waited(
    tmp_path, slow, since, until
):
    rows, ranks = timed(range(10, 1001, 10), lambda r, step: r in slow and since <= step <= until)
    # The ranks of one host are blamed one window apart.
    events = [
        said("straggler", since + 29 + 10 * n, [rank], key="time/data", since=since + 10 * n)
        for n, rank in enumerate(slow)
    ]
    waited = until - since + 1
    attempts = [attempt(0, 0, 1000 + waited, **TWO_HOSTS)]
    found = found_in(tmp_path, rows, ranks=ranks, events=events, attempts=attempts)
    [one] = found.stragglers
    assert (one.ranks, one.first_step, one.last_step) == (tuple(slow), since, until)
    assert (one.hosts, one.seconds) == ((f"node{slow[0] // 2}",), waited)
    assert one.share == pytest.approx(waited / (1000 + waited))
    if one.share > 0.1:
        assert one.who in found.advice and f"{one.share:.0%}" in found.advice


def test_a_live_straggler_is_measured_from_new_lines_alone(tmp_path):
    rows, ranks = timed(range(10, 101, 10), lambda rank, step: rank == 2)
    events = [said("straggler", 30, [2], key="time/data", since=1)]
    attempts = [attempt(0, 0, 200, **TWO_HOSTS)]
    found = found_in(tmp_path, rows, ranks=ranks[:5], events=events, attempts=attempts)
    assert found.stragglers[0].seconds == 50
    path = tmp_path / "ranks.jsonl"
    path.write_bytes(b"\n" * path.stat().st_size)
    append(path, ranks[5:])
    read_on(found.run)
    assert Findings(found.run).stragglers[0].seconds == 100


OLD_STRAGGLER = alert("straggler", 100, "time/data has been high on rank 2 for 3 windows", [2])
STRAGGLING = {"time/data": 0.15, "time/data_max": 0.6, "time/data_max_rank": 2}


@pytest.mark.parametrize(
    ("values", "events", "says"),
    [
        ({"time/data": 0.01}, [], None),
        ({"time/data": 0.4}, [], "waiting for data took 40%"),
        ({"time/step": 0.5, "val/time/total": 30}, [], "the phase 'val' took 30%"),
        (STRAGGLING, [], "waiting for data took 15%"),
        (STRAGGLING, [OLD_STRAGGLER], "rank 2 on node0, a straggler in time/data, took 60%"),
    ],
)
def test_what_is_most_worth_fixing(tmp_path, values, events, says):
    values = {"time/step": 1.0} | values
    in_phase = {key: values.pop(key) for key in list(values) if key.startswith("val/")}
    rows = [row(100, values, ranks=4), row(100, in_phase, phase="val")]
    advice = found_in(tmp_path, rows, events=events).advice
    assert says in advice if says else advice is None


@pytest.mark.parametrize(
    ("status", "start", "events", "is_advised"),
    [
        ("terminated", 50, [], True),
        ("terminated", 50, [said("spike", 40, key="loss")], True),
        ("terminated", 50, [said("non_finite", 60, key="loss")], False),
        ("terminated", 0, [], False),
        ("finished", 50, [], False),
    ],
)
def test_more_checkpoints_are_advised_only_where_they_would_have_saved_steps(
    tmp_path, status, start, events, is_advised
):
    rows = [row(100, {"time/step": 1.0}), row(start + 1, {"loss": 1}, attempt=1)]
    attempts = [attempt(0, status=status), attempt(1, 100, 100, start_step=start)]
    found = found_in(tmp_path, rows, attempts=attempts, events=events)
    assert ("restart took 50%" in found.advice) if is_advised else found.advice is None
    assert [one.is_hidden for one in found.alerts] == [one["step"] > start for one in events]


def test_both_configs_are_known(tmp_path):
    attempts = [attempt(0, config={"lr": 0.1, "seed": 1}), attempt(1), attempt(2)]
    found = found_in(tmp_path, attempts=attempts, config={"lr": 0.01, "seed": 1})
    assert found.config_changes == [(1, {"lr": ("0.1", "0.01")})]


def test_a_death_that_the_release_recorded_is_drawn_where_the_others_stopped(tmp_path):
    events = [alert("lost", 66, "rank 1 vanished", [1]), alert("signal", 123, "got SIGTERM")]
    attempts = [attempt(status="terminated", **TWO_HOSTS)]
    found = found_in(tmp_path, [row(100, {"loss": 1})], attempts=attempts, events=events)
    assert (found.outcome.step, found.outcome.status, found.trouble) == (123, "failed", "failed")
    assert [(one.step, one.is_echo) for one in found.alerts] == [(123, False), (123, True)]


@pytest.mark.parametrize(
    ("fields", "events", "cause"),
    [
        ({"status": "running"}, [], "SIGKILL"),
        ({"status": "running"}, [said("disk", 5)], "SIGKILL"),  # it recovered
        ({"status": "running"}, [said("disk", 20)], "a disk"),
        ({"status": "running"}, [said("signal", 20, signal="SIGUSR1")], "a signal"),
        ({"status": "finished", "unwritten": 7}, [], "the disk was full"),
        ({"status": "finished"}, [said("lost", 5, [1]), said("returned", 9, [1])], ""),
    ],
)
def test_sigkill_is_suggested_only_where_nothing_else_explains_the_end(
    tmp_path, fields, events, cause
):
    attempts = [attempt(**fields, **WRITER)]
    found = found_in(tmp_path, [row(10, {"loss": 1})], attempts=attempts, events=events)
    text = " ".join(one.line + one.detail for one in found.outcome.causes)
    assert cause in text and bool(text) == bool(cause)
    assert ("SIGKILL" in text) == (cause == "SIGKILL")


CALM = [2.0, 2.1] * 10
SPIKE = [said("spike", 22, key="loss", since=21)]


@pytest.mark.parametrize(
    ("losses", "events", "step"),
    [
        ([*CALM, 9, 30, 7, 7, 7], SPIKE, 21),
        ([*CALM, 9, 30, 7, 2, 2], SPIKE, None),
        ([*CALM, "NaN", 2, "Infinity", "NaN"], [], 23),
        ([*CALM, "NaN", 2], [], None),
        ([2.3, 50, 900, 1e6, 1e9], [], 1),
        (np.linspace(0.7, 3, 20).tolist(), [], None),
        ([0.001, -0.02, 0.3, 0.2, 0.4], [], None),
    ],
)
def test_a_run_has_diverged_if_its_loss_has_not_come_back(tmp_path, losses, events, step):
    rows = [row(n, {"loss": loss, "grad_norm": "Infinity"}) for n, loss in enumerate(losses, 1)]
    found = found_in(tmp_path, rows, events=events)
    assert (found.divergence and found.divergence.step) == step
    assert found.trouble == ("diverged" if step else None)
