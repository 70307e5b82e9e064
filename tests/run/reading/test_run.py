import math
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distlog
from distlog.run import codec, lock, manifest
from distlog.run.reading import columns, files
from distlog.run.reading.run import read_on
from tests.support.ranks import run
from tests.support.written_runs import append, attempt, event, row, write_run

FIXTURES = Path(__file__).parents[2] / "fixtures"
VALUES = st.floats() | st.integers(-5, 5) | st.sampled_from([2**53 + 1, 2**64 + 1, -(10**400)])
LINES = st.tuples(
    st.integers(0, 4),
    st.sampled_from([None, "val"]),
    st.integers(0, 1),
    st.dictionaries(st.sampled_from(["a", "b", "c\ud800"]), VALUES),
)


@given(st.lists(LINES, max_size=12), st.sampled_from([0, 2]))
def test_columns_hold_what_dicts_would(tmp_path_factory, given_lines, start):
    is_resumed = any(n == 1 and phase is None and step > start for step, phase, n, _ in given_lines)
    series, phases, rows = {}, {}, {}
    for step, phase, number, values in given_lines:
        if not (is_resumed and number == 0 and step > (start or -1)):
            for key, value in values.items():
                series.setdefault(key, {})[step] = value
                phases[key, step] = phase
    for (key, step), phase in phases.items():
        rows.setdefault((step, phase), {})[key] = series[key][step]
    written = [
        row(
            step,
            {k: v if type(v) is int else codec.strict(v) for k, v in values.items()},
            phase=phase,
            attempt=number,
        )
        for step, phase, number, values in given_lines
    ]
    attempts = [attempt(0), attempt(1, start_step=start)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "_BATCH_VALUES", 12)
        patch.setattr(files, "_CHUNK_BYTES", 50)
        found = distlog.read(write_run(tmp_path_factory.mktemp("run"), written, attempts=attempts))

    def exactly(values):  # as text, which tells 1 from 1.0 and makes NaN equal itself
        return repr(sorted(values.items()))

    assert (found.keys, found.skipped) == (sorted(series), 0)
    assert [repr([*found.series(key).items()]) for key in series] == [
        *map(exactly, series.values())
    ]
    assert {(r.step, r.phase): exactly(r.values) for r in found.rows} == {
        where: exactly(values) for where, values in rows.items()
    }


@pytest.mark.parametrize("end", [b"\r\n", b"\r", b"\n\n"])
def test_any_line_end(tmp_path, end):
    directory = shutil.copytree(FIXTURES / "format1/run", tmp_path / "run")
    before = distlog.read(directory)
    for path in directory.glob("*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().rstrip().replace(b"\n", end))
    after = distlog.read(directory)
    assert (str(after.rows), after.events, after.skipped) == (str(before.rows), before.events, 0)


@pytest.mark.parametrize(
    "damage",
    [
        {"a": None},
        {"a": True},
        {"a": "1"},
        {"a": [1]},
        {"_step": 1.5},
        {"_step": 2**70},
        {"_time": -1},
    ],
)
def test_a_damaged_line_is_skipped_whole(tmp_path, damage):
    found = distlog.read(write_run(tmp_path, [row(1, {"b": 1}), row(2, {"b": 2} | damage)]))
    assert (found.series("b"), found.keys, found.skipped) == ({1: 1}, ["b"], 1)


def test_reading_on_parses_only_new_lines(tmp_path, monkeypatch):
    found = distlog.read(write_run(tmp_path, [row(step, {"a": step}) for step in (1, 2)]))
    assert len(found.rows) == 2
    parsed, parse_line = [], codec.parse_line
    monkeypatch.setattr(codec, "parse_line", lambda text: parsed.append(text) or parse_line(text))
    line = codec.line(row(3, {"a": 3}))
    for piece, steps in ((line[:20], [1, 2]), (line[20:], [1, 2, 3])):
        with (tmp_path / "metrics.jsonl").open("ab") as file:
            file.write(piece)
        read_on(found)
        assert ([r.step for r in found.rows], found.skipped) == (steps, 0)
    assert parsed == [line[:20], line]
    (tmp_path / "metrics.jsonl").write_bytes(line)  # removed, and made again by the job
    read_on(found)
    assert found.series("a") == {3: 3}


def test_a_job_that_ends_while_it_is_read_has_its_last_row(tmp_path, monkeypatch):
    def end_and_load(directory):
        monkeypatch.setattr(manifest, "load", load)
        return load(write_run(directory, [row(2, {"a": 2})]))

    load = manifest.load
    monkeypatch.setattr(lock, "is_held", lambda directory: True)
    write_run(tmp_path, [row(1, {"a": 1})], attempts=[attempt(ended=None, status="running")])
    found = distlog.read(tmp_path)
    monkeypatch.setattr(manifest, "load", end_and_load)
    read_on(found)
    assert (found.status, found.series("a")) == ("finished", {1: 1, 2: 2})


def test_keys_are_sorted_naturally(tmp_path):
    found = distlog.read(write_run(tmp_path, [row(1, {"l/10": 1, "l/9": 1, "_new": "field"})]))
    assert found.keys == ["l/9", "l/10"]


def test_only_a_distribution_replaces_its_histogram(tmp_path):
    events = [
        event("histogram", 1, key=key, counts=[count], edges=[0, 1], non_finite=0)
        for count in (1, 2)
        for key in ("reward", "weights")
    ]
    found = distlog.read(write_run(tmp_path, [row(1, {"reward/count": 2})], events=events))
    assert sorted((e.key, *e.counts) for e in found.events) == [
        ("reward", 2),
        ("weights", 1),
        ("weights", 2),
    ]


def test_by_rank(tmp_path):
    ranks = [
        row(10, {"time/step": [0.1, 0.2]}, ranks=[0, 1]),
        row(
            10,
            {"time/step": [0.1, 0.2, None, 0.4], "loss": [1, "-Infinity", 3, 4]},
            ranks=[0, 1, 2, 5],
        ),
        row(10, {"val/time/total": [7]}, ranks=[1], phase="val"),
        row(5, {"time/step": [0.5]}, ranks=[0]),
        row(6, {"time/step": [0.5]}, ranks=[0, 1]),  # damaged
        row(30, {"time/step": [9]}, ranks=[0]),  # hidden
        row(20, {"time/step": [0.3]}, ranks=[0], attempt=1),
    ]
    attempts = [attempt(0), attempt(1, start_step=10)]
    found = distlog.read(
        write_run(tmp_path, [row(20, {}, attempt=1)], attempts=attempts, ranks=ranks)
    )
    append(
        tmp_path / "ranks.jsonl", [row(21, {"time/step": [1]}, ranks=[0], attempt=1)]
    )  # too late
    expected = [(5, {0: 0.5}), (10, {0: 0.1, 1: 0.2, 5: 0.4}), (20, {0: 0.3})]
    for snapshot in (found, pickle.loads(pickle.dumps(found))):
        assert list(snapshot.by_rank("time/step").items()) == expected
    assert found.by_rank("loss") == {10: {0: 1, 1: -math.inf, 2: 3, 5: 4}}
    assert (found.by_rank("val/time/total"), found.by_rank("other")) == ({10: {1: 7}}, {})


def test_released_runs_and_pickles_have_the_new_calls():
    fresh = distlog.read(FIXTURES / "format1/run")
    pickled = pickle.loads((FIXTURES / "release-0.1.0/pickles/Run.pickle").read_bytes())
    for found in (fresh, pickled):
        assert found.by_rank("time/step") == {}
        assert found.time_spent["phase/val"] == pytest.approx(0.19679040299979533)
        assert found.to_pandas()["loss"].to_dict() == {1: 1, 2: 2, 3: 30}


def test_to_pandas(tmp_path):
    rows = [
        row(2, {"loss": 0.5, "count": 2, "tokens": 2**60 + 1, "mixed": 1}),
        row(2, {"val/loss": "Infinity"}, phase="val"),
        row(1, {"loss": 1.0, "count": 1, "mixed": 0.5}),
    ]
    frame = distlog.read(write_run(tmp_path / "run", rows)).to_pandas()
    assert (frame.index.name, list(frame.index)) == ("step", [1, 2])
    kinds = {"count": "int64", "loss": "float64", "mixed": "float64", "tokens": "object"}
    assert frame.dtypes.astype(str).to_dict() == kinds | {"val/loss": "float64"}
    assert (frame.at[2, "tokens"], frame.at[2, "val/loss"]) == (2**60 + 1, math.inf)
    assert frame.loc[1].isna().tolist() == [False, False, False, True, True]
    assert distlog.read(write_run(tmp_path / "empty")).to_pandas().shape == (0, 0)


def test_reading_does_not_import_torch(tmp_path):
    script = f"""
import sys, distlog
from distlog.view.main import main
fixture = {str(FIXTURES / "format1/run")!r}
assert isinstance(distlog.read(fixture), distlog.Run) and "Logger" in dir(distlog)
assert not hasattr(distlog, "Loger")
page = {str(tmp_path / "report.html")!r}
for command in (["show"], ["export", "--to=csv", "--out=-"], ["report", "--out", page]):
    assert main([*command, fixture]) == 0
assert "torch" not in sys.modules
from distlog import Logger
assert "torch" in sys.modules and set(distlog.__all__) <= set(vars(distlog))
"""
    assert "finished" in run([sys.executable, "-c", script])
