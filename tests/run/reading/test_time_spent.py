import pytest
from hypothesis import given
from hypothesis import strategies as st

import distlog
from tests.support.written_runs import alert, attempt, row, write_run

PACE = {"time/step": 2.0, "time/data": 0.5}


def validation(step, seconds, **more):
    return row(step, {"val/time/total": seconds}, phase="val", **more)


def spent(directory, rows, attempts, **more):
    found = distlog.read(write_run(directory, rows, attempts=attempts, **more)).time_spent
    return pytest.approx({name: seconds for name, seconds in found.items() if seconds > 1e-6})


def test_a_killed_and_resumed_run(tmp_path):
    rows = [row(10, {"time/step": 9.0}), row(10, PACE), validation(10, 5), row(20, PACE)]
    rows += [validation(20, 5), row(30, PACE, at=75)]
    rows += [row(20, PACE, attempt=1), validation(20, 3, attempt=1)]
    attempts = [attempt(0, 0, None, status="killed"), attempt(1, 100, 120, start_step=15)]
    found = spent(tmp_path, rows, attempts, events=[alert("stall", 30, "", at=80)])
    # Steps 16 to 30 and the validation at 20 are lost; the first attempt ends with its alert.
    expected = {"training": 30, "data": 10, "phase/val": 8, "repeated": 35, "down": 20}
    assert found == expected | {"other": 17}


def test_a_phase_beside_training_gets_only_the_time_that_it_added(tmp_path):
    found = spent(tmp_path, [row(10, PACE), validation(10, 18)], [attempt(0, 0, 22)])
    assert found == {"training": 15, "data": 5, "phase/val": 2}


def test_an_empty_run(tmp_path):
    assert spent(tmp_path, [], [attempt(0, 0, 7)]) == {"other": 7}
    assert spent(tmp_path, [], [attempt(0, 0, None, status="running")]) == {}


TIMES = st.integers(0, 100)
SECONDS = st.floats(-1, 50) | st.sampled_from(["NaN", "Infinity", 10**400])


@given(
    st.lists(st.tuples(TIMES, TIMES, st.integers(0, 20)), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2), SECONDS, SECONDS), max_size=6),
)
def test_it_adds_up_whatever_the_clocks_say(tmp_path_factory, spans, windows):
    attempts = [attempt(n, a, a + b, start_step=step) for n, (a, b, step) in enumerate(spans)]
    rows = [row(s, {"time/step": a, "time/data": b}, attempt=n) for s, n, a, b in windows]
    rows += [validation(s, b, attempt=n) for s, n, _, b in windows]
    found = distlog.read(write_run(tmp_path_factory.mktemp("run"), rows, attempts=attempts))
    whole = max(a + b for a, b, _ in spans) - min(a for a, _, _ in spans)
    assert min(found.time_spent.values()) >= 0
    assert sum(found.time_spent.values()) == pytest.approx(whole)
