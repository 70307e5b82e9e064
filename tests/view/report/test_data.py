"""What goes into the page, without a browser."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distlog
from distlog.run.reading.run import history_of
from distlog.view.main import main
from distlog.view.report.blocks import Blocks, compact
from distlog.view.report.heat_maps import heat_maps
from distlog.view.report.thinning import thin
from tests.support.written_runs import attempt, event, row, write_run


@given(st.lists(st.floats(-1e9, 1e9) | st.just(np.nan), min_size=1), st.integers(1, 5))
def test_thinning_keeps_the_ends_the_extremes_and_the_first_nan(listed, stretches):
    values = np.array(listed)
    kept, is_odd = thin(values, stretches), np.isnan(values)
    assert {0, len(values) - 1, *np.flatnonzero(is_odd)[:1]} <= set(kept)
    assert len(kept) <= 5 * stretches + 2
    for extreme in (np.fmin, np.fmax):
        assert str(extreme.reduce(values[kept]) + 0) == str(extreme.reduce(values) + 0)


@np.errstate(over="ignore")
def test_float32_is_used_only_where_it_shows_the_same():
    assert compact(np.array([0.1, np.nan, 3])).dtype == np.float32
    for values in ([1e300, 1], [1e-60, 1], [1e9, 1e9 + 1]):
        assert compact(np.array(values, float)).tolist() == values


def test_heat_maps_know_which_side_is_bad(tmp_path):
    by_rank = {
        "system/gpu_mhz": [1900, 1100, 1900, 1900],
        "system/ram_percent": [20, None, 90, None],
        "memory/peak_mib": [100, 101, 102, 103],
        "loss": [1, 1, 1, "NaN"],
        "time/never": [None] * 4,
    }
    rows = [row(1, {"system/gpu_mhz_min_rank": 1})]
    run = write_run(tmp_path, rows, ranks=[row(1, by_rank, ranks=[0, 1, 2, 3])])
    with np.errstate(all="ignore"):
        maps = heat_maps(history_of(distlog.read(run)), 1, Blocks())
    assert [(one["key"], one["standsOut"]) for one in maps] == [
        ("loss", [3, None]),
        ("system/gpu_mhz", [1, 800]),
        ("system/ram_percent", [2, 70]),
        ("memory/peak_mib", None),
    ]


@pytest.mark.parametrize("size", [2, 8])
def test_a_lasting_slowdown_is_named_and_neither_a_hiccup_nor_noise(tmp_path, size):
    late, hiccup, noise = np.random.default_rng(0).normal(
        1, [[[0.01]], [[0.01]], [[0.3]]], (3, 100, size)
    )
    late[80:, 1] += 0.5
    hiccup[50, 1] += 50
    keys = {"late": late.tolist(), "hiccup": hiccup.tolist(), "noise": noise.tolist()}
    ranks = [row(s, {k: v[s] for k, v in keys.items()}, ranks=[*range(size)]) for s in range(100)]
    maps = heat_maps(history_of(distlog.read(write_run(tmp_path, ranks=ranks))), 1, Blocks())
    assert [one["standsOut"] for one in maps] == [[1, pytest.approx(0.5, abs=0.02)], None, None]
    assert maps[0]["scale"] == pytest.approx(0.5, abs=0.02)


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
