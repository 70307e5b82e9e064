"""What goes into the page, without a browser."""

import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distlog
from distlog.run.reading.run import read_on
from distlog.view.main import main
from distlog.view.report.blocks import compact
from distlog.view.report.page import Page
from distlog.view.report.thinning import thin
from tests.support.written_runs import alert, append, attempt, event, row, write_run


@given(st.lists(st.floats(-1e9, 1e9) | st.just(np.nan), min_size=1), st.integers(1, 5))
def test_thinning_keeps_the_ends_the_extremes_and_the_first_nan(listed, stretches):
    values = np.array(listed)
    kept, is_odd = thin(values, stretches), np.isnan(values)
    assert {0, len(values) - 1, *np.flatnonzero(is_odd)[:1]} <= set(kept)
    assert len(kept) <= 5 * stretches + 18
    for extreme in (np.fmin, np.fmax):
        assert str(extreme.reduce(values[kept]) + 0) == str(extreme.reduce(values) + 0)


@np.errstate(over="ignore")
def test_float32_is_used_only_where_it_shows_the_same():
    assert compact(np.array([0.1, np.nan, 3])).dtype == np.float32
    for values in ([1e300, 1], [1e-60, 1], [1e9, 1e9 + 1], [0, 1e9 + 1]):
        assert compact(np.array(values, float)).tolist() == values


def test_following_reads_no_line_and_no_picture_twice(tmp_path):
    events = [event("media", 1, key="x", kind="image", path="x.png", preview=None, captions=[])]
    lines = [row(step, {"loss": [step, 2 * step]}, ranks=[0, 1]) for step in (1, 2)]
    attempts = [attempt(world_size=2)]
    write_run(tmp_path, [row(1, {"loss": 1})], attempts=attempts, events=events, ranks=lines[:1])
    (tmp_path / "x.png").write_bytes(b"first")
    run = distlog.read(tmp_path)
    page = Page(1, (), ())
    page.html({"run": run}, is_live=True)
    append(tmp_path / "ranks.jsonl", lines[1:])
    append(tmp_path / "metrics.jsonl", [row(2, {"loss": 2})])
    expected = Page(1, (), ()).html({"run": distlog.read(tmp_path)}, is_live=True)
    for name in ("x.png", "metrics.jsonl", "events.jsonl", "ranks.jsonl"):
        with (tmp_path / name).open("r+b") as file:
            file.write(b"spoil")
    read_on(run)
    html = page.html({"run": run}, is_live=True)
    data = re.compile('<script type="application/json">(.*)</script>')
    assert data.findall(html)[:-1] == data.findall(expected)[:-1] and "Zmlyc3Q=" in html


@pytest.mark.parametrize(
    ("first", "events", "is_awaited"),
    [
        ("running", [], True),
        ("running", [alert("crash", 1, "rank 1 raised", [1])], False),
        ("terminated", [], False),
    ],
)
def test_following_waits_for_a_run_that_is_preempted_meanwhile(
    tmp_path, monkeypatch, capsys, first, events, is_awaited
):
    stopped = attempt(status="terminated")
    resumed = attempt(1, 200, 300, start_step=1)
    changes = [{"attempts": [stopped], "events": events}, {"attempts": [stopped]}]
    changes.append({"attempts": [stopped, resumed], "rows": [row(2, {"late": 2}, attempt=1)]})
    run = write_run(tmp_path / "run", [row(1, {"loss": 1})], attempts=[attempt(status=first)])
    monkeypatch.setattr("time.sleep", lambda seconds: write_run(run, **changes.pop(0)))
    monkeypatch.setattr("distlog.run.lock.is_held", lambda directory: True)
    monkeypatch.setattr("plotly.offline.get_plotlyjs", str)
    assert main(["report", str(run), "--follow", "--out", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    assert ('"key":"late"' in page, '"isLive":false' in page) == (is_awaited, True)
    assert capsys.readouterr().out.count("until it resumes") == is_awaited


ANY = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from(
    ["NaN", "-Infinity", 10**400]
)


@given(st.lists(st.tuples(st.integers(0, 3), ANY, ANY), max_size=4))
def test_any_numbers_can_be_shown_and_reported(tmp_path_factory, lines):
    keys = "loss loss_max loss_max_rank time/step time/step_max time/step_max_rank total/tokens"
    rows = [row(step, dict.fromkeys(keys.split(), a), ranks=2) for step, a, _ in lines]
    ranks = [
        row(step, {"time/step": [a, b], "loss_max": [b, None]}, ranks=[0, 1])
        for step, a, b in lines
    ]
    events = [
        event("histogram", s, key="h", counts=[s], edges=[a, b], non_finite=0) for s, a, b in lines
    ]
    run = write_run(
        tmp_path_factory.mktemp("run"),
        rows,
        attempts=[attempt(world_size=2)],
        events=events,
        ranks=ranks,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plotly.offline.get_plotlyjs", str)
        assert main(["report", str(run), "--out", str(run)]) == 0
    assert main(["show", str(run), "--keys=*"]) == main(["export", str(run), "--to=csv"]) == 0


def test_mistakes_give_one_line(tmp_path, capsys, monkeypatch):
    run = str(write_run(tmp_path, [row(1, {"loss": 1})]))
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    for option, says in (
        (f"--out={run}/metrics.jsonl", "not replaced"),
        ("--media-mb=nan", "0 or more"),
        (f"--out={run}", "pip install plotly"),
    ):
        assert main(["report", run, option]) == 1
        assert says in capsys.readouterr().err
