import csv
import json
import math
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch

import distlog
from distlog.view.main import main, parser
from tests.support.logs import quiet, train, written
from tests.support.ranks import run, until
from tests.support.readers import mlflow_runs
from tests.support.written_runs import attempt, row, write_run

FIXTURE = Path(__file__).parents[1] / "fixtures/format1/run"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


@pytest.mark.ranks
def test_demo(tmp_path):
    output = run([sys.executable, "-m", "distlog", "demo", "--out", tmp_path, "--ranks", "2"])
    found = distlog.read(tmp_path)
    for key in ("loss", "val/loss"):
        first, *_, last = found.series(key).values()
        assert last < first / 2
    assert {event.kind for event in found.events} == {"image", "video"}
    assert f"distlog show {tmp_path}" in output


def test_the_demo_will_not_hide_a_real_run(directory, capsys):
    assert main(["demo", "--out", str(directory)]) == 1
    assert "choose another --out" in capsys.readouterr().err


def test_show(directory, capsys):
    assert main(["show", str(directory)]) == 0
    output = capsys.readouterr().out
    lines = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    assert output.startswith(f"{directory}: finished\nstep 3, 1 rank, 2 attempts")
    assert lines["loss"] == ["30.00", "1.000", "30.00", "▁▁█"]
    assert lines["odd"] == ["-inf", "-inf", "-inf", "!!"]
    assert (lines["time/step"][4], lines["val/clip"]) == ("0", ["video", "1", "2"])
    assert "non_finite: 'odd' is nan" in output and "\x1b" not in output
    main(["show", str(directory), "--keys", "val/a*"])
    output = capsys.readouterr().out
    assert "val/accuracy" in output and "loss" not in output


def test_follow_ends_with_the_run(tmp_path, capsys):
    with quiet(tmp_path, total_steps=4) as log:
        train(log, 2, "a\x1b[2Jb")
        until(lambda: len(written(tmp_path, "a\x1b[2Jb")) == 2)
        follower = threading.Thread(target=main, args=(["show", str(tmp_path), "--follow"],))
        follower.start()
        until(lambda: "running\nstep 2 of 4 (50%)" in capsys.readouterr().out)
        train(log, 2)
    follower.join(60)
    output = capsys.readouterr().out
    assert "finished\nstep 4 of 4" in output and r"a\x1b[2Jb" in output


def test_csv(tmp_path):
    with quiet(tmp_path) as log:
        log.scalars({"=SUM(A1)": 0.1, "'=SUM(A1)": 2, " @x": math.nan, 'a,"b";猫': -1})
        log.step()
        with log.phase("val"):
            log.scalar("n", 2**60 + 1, op="sum")
        train(log, 1)
    assert main(["export", str(tmp_path), "--to", "csv"]) == 0
    with (tmp_path / "export/metrics.csv").open(newline="", encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    expected = {"_step": "1", "'=SUM(A1)": "0.1", "''=SUM(A1)": "2.0", "' @x": "NaN", "loss": ""}
    assert first.items() > (expected | {'a,"b";猫': "-1.0", "val/n": str(2**60 + 1)}).items()
    assert second["loss"] == "2.0"
    assert main(["export", str(tmp_path), "--to=csv", f"--out={tmp_path}/metrics.jsonl"]) == 1
    assert written(tmp_path) == {2: 2}


@pytest.mark.parametrize("command", [["show"], ["report"], ["export", "--to=csv"]])
@pytest.mark.parametrize(
    ("text", "says"),
    [
        (None, "does not exist"),
        (False, "has no run.json"),
        ("[1]", "not written by distlog"),
        ('{"format": 1, "id"', "damaged"),
        ('{"format": 1}', "damaged"),
        ('{"format": 9}', "has format 9"),
    ],
)
def test_a_directory_that_is_no_run_gives_one_line(tmp_path, capsys, command, text, says):
    if text is not None:
        (tmp_path / "run").mkdir()
    if text:
        (tmp_path / "run/run.json").write_text(text)
    assert main([*command, str(tmp_path / "run")]) == 1
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n"), says in errors) == ("", 1, True)


def test_paths_in_a_run_never_lead_outside_it(directory, capsys):
    outside = distlog.save_images(directory.parent / "private.png", torch.ones(8, 8))
    (directory / "link.png").symlink_to(outside)
    event = {"type": "media", "step": 1, "key": "stolen", "kind": "image", "preview": None}
    event |= {"captions": [], "time": 0, "attempt": 0}
    with (directory / "events.jsonl").open("a") as file:
        for path in ("../private.png", str(outside), "link.png"):
            print(json.dumps(event | {"path": path}), file=file)
    assert (distlog.read(directory).media("stolen"), distlog.read(directory).skipped) == ({}, 3)
    (directory / "export").symlink_to(directory.parent)
    assert main(["export", str(directory), "--to=csv"]) == 1
    assert "leads outside" in capsys.readouterr().err


def test_export_says_which_media_is_missing(directory, capsys):
    shutil.rmtree(directory / "media/val/image")
    assert main(["export", str(directory), "--to=tensorboard"]) == 1
    assert "without 1 item(s)" in capsys.readouterr().err
    assert main(["export", str(directory), "--to=tensorboard"]) == 1
    assert "already holds event files" in capsys.readouterr().err


def test_each_export_to_mlflow_is_a_new_run(directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # MLflow puts artifacts in the working directory
    uri = f"sqlite:///{tmp_path}/store/mlflow.db"
    for out in ("store", uri):
        assert main(["export", str(directory), "--to=mlflow", "--out", out]) == 0
    first, second = mlflow_runs(uri)
    assert first.series("loss") == second.series("loss") == {1: 1, 2: 2, 3: 30}
    assert (first.data.params["lr"], first.info.status) == ("0.1", "FINISHED")
    assert any(name.endswith(".mp4") for name in first.files)
    assert main(["export", str(directory), "--to=mlflow", "--out=unknown://me:hunter2@store"]) == 1
    errors = capsys.readouterr().err
    assert "unknown://" in errors and "hunter2" not in errors


def test_the_export_of_a_killed_run_has_failed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row(1, {"loss": 1}), row(2, {"loss": 2}, attempt=1)]
    attempts = [attempt(), attempt(1, 200, None, status="running", start_step=1)]
    write_run(tmp_path / "run", rows, attempts=attempts)
    assert main(["export", "run", "--to=mlflow", "--out=store"]) == 0
    [exported] = mlflow_runs(f"sqlite:///{tmp_path}/store/mlflow.db")
    assert (exported.info.status, exported.series("loss")) == ("FAILED", {1: 1, 2: 2})
    [told] = (tmp_path / "mlruns").rglob("alerts/**/*.txt")
    assert "died without closing, after step 2" in told.read_text()


def test_the_commands_in_the_report_page_parse():
    page = (Path(__file__).parents[2] / "docs/report.md").read_text()
    lines = [shlex.split(line, comments=True) for line in re.findall("^distlog (.*)", page, re.M)]
    assert {parser().parse_args(words).command for words in lines} == {"report"}
