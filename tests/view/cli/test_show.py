import subprocess
import sys

import pytest

from distlog.view.main import main
from tests.support.logs import quiet, train
from tests.support.written_runs import alert, attempt, row, write_run

WRITER = {"writer": {"rank": 0, "host": "node0", "pid": 77}, "world_size": 4}
SEGFAULT = """Fatal Python error: Segmentation fault

Thread 0x01 (most recent call first):
  File "threading.py", line 331 in wait

Current thread 0x02 (most recent call first):
  File "train.py", line 12 in forward

Extension modules: numpy (total: 1)
"""


@pytest.fixture
def show(capsys):
    def shown(*arguments):
        assert main(["show", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return shown


def write_log(directory, rank, *endings):
    """One part for each attempt."""
    (directory / "logs").mkdir(exist_ok=True)
    begins = f"2026-01-01 10:00:00 DEBUG step 0: rank {rank} of 4 on node0, process 77\n"
    (directory / f"logs/rank{rank}.log").write_text("".join(begins + text for text in endings))


def test_config_best_steps_and_attempts(tmp_path, show):
    rows = [row(10 * n, {"val/loss": v}, phase="val") for n, v in enumerate([3, "NaN", 1, 2])]
    attempts = [attempt(0, 0, 60, status="terminated"), attempt(1, 100, 130, start_step=30)]
    rows += [row(30, {"a": 1}), row(40, {"a": 1}, attempt=1)]
    output = show(write_run(tmp_path, rows, attempts=attempts, config={"model": {"depth": 3}}))
    assert "model.depth=3" in output and "cause" not in output
    assert "val/loss: lowest 1 at step 20, highest 3 at step 0".replace(" at", ".000 at") in output
    assert "0: terminated, steps 0 to 30, 1 rank(s), 0:01:00" in output
    assert "1: finished, steps 30 to 40" in output


def test_a_best_step_says_when_ranks_are_missing_from_it(tmp_path, show):
    def losses(name, *rows):
        lines = [
            row(10 * n, {"loss": float(loss)}, attempt=number, ranks=ranks)
            for n, (loss, ranks, number) in enumerate(rows, 1)
        ]
        attempts = [attempt(0, 0, 60), attempt(1, 100, 130, start_step=30)]
        return show(write_run(tmp_path / name, lines, attempts=attempts))

    lost = losses("lost", (3, 4, 0), (2, 4, 0), (1, 3, 0))
    assert "lowest 1.000 at step 30 (only 3 of 4 ranks), highest 3.000 at step 10\n" in lost
    resized = losses("resized", (4, 4, 0), (3, 4, 0), (2, 4, 0), (1, 2, 1))
    assert "lowest 1.000 at step 40, highest 4.000 at step 10\n" in resized


def test_an_evaluation_does_not_hide_that_training_crashed(tmp_path, show):
    with pytest.raises(ZeroDivisionError), quiet(tmp_path / "a", total_steps=100) as log:
        train(log, 30)
        raise ZeroDivisionError
    with quiet(tmp_path / "a") as log, log.phase("test"):
        log.scalar("score", 1)
    both = "crashed; a later attempt finished without training"
    output = show(tmp_path / "a")
    assert f"{both}\nstep 30 of 100 (30%)" in output
    assert "ZeroDivisionError" in output.partition("cause: ")[2].splitlines()[0]
    write_run(tmp_path / "b")
    assert f"a: {both}" in show(tmp_path)


@pytest.mark.parametrize(
    ("endings", "has_stack"), [([SEGFAULT], True), ([SEGFAULT, ""], False), ([], False)]
)
def test_the_death_of_the_writer(tmp_path, show, endings, has_stack):
    attempts = [attempt(0, 0, None, status="running", **WRITER)]
    write_log(write_run(tmp_path, [row(50, {"loss": 1})], attempts=attempts), 0, *endings)
    output = show(tmp_path)
    assert "the writer, rank 0 on node0 (process 77), died without closing, after step 50" in output
    assert ("Segmentation fault" in output, "line 12 in forward" in output) == (has_stack,) * 2
    assert ("SIGKILL" in output, "threading.py" in output) == (not has_stack, False)


@pytest.mark.ranks
def test_a_real_segfault_of_the_writer(tmp_path, show):
    script = f"""
import ctypes, resource, time, distlog
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
log = distlog.Logger({str(tmp_path)!r}, every=1, sinks=())
log.scalar("loss", 1)
log.step()
while not (any(log.directory.glob("logs/*")) and distlog.read(log.directory).keys):
    time.sleep(0.05)
def bad_kernel():
    ctypes.string_at(0)
bad_kernel()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode < 0
    output = show(tmp_path)
    assert ": killed\n" in output and "in bad_kernel" in output
    assert "died without closing, after step 1: Segmentation fault" in output


def test_a_lost_rank_is_the_cause_and_not_its_echoes(tmp_path, show):
    events = [
        alert("stall", 5, "an early stall"),
        alert("stall", 50, "nothing for 600 s", at=60),
        alert("signal", 50, "rank 0 got SIGTERM", at=61),
        alert("crash", 50, "rank 3 raised RuntimeError: connection reset", [3], at=62),
        alert("lost", 50, "ranks 1-2 vanished. Look in their logs", [1, 2], at=63),
    ]
    attempts = [attempt(0, status="terminated", **WRITER), attempt(1, 200, 210, **WRITER)]
    write_run(tmp_path, [row(50, {"loss": 1}, at=64)], attempts=attempts, events=events)
    write_log(tmp_path, 2, SEGFAULT, "")
    head = show(tmp_path).partition("\nkey ")[0]
    assert (
        "cause: ranks 1-2 vanished: Segmentation fault\n    Fatal Python error: Segmentation fault"
        in head
    )
    assert "logs/rank2.log" in head and "also: nothing for 600 s" in head
    assert not any(echo in head for echo in ("SIGTERM", "reset", "early"))


STRAGGLING = {"time/data": 0.15, "time/data_max": 0.6, "time/data_max_rank": 2}


@pytest.mark.parametrize(
    ("values", "more", "says"),
    [
        ({"time/data": 0.01}, {}, None),
        ({"time/data": 0.4}, {}, "waiting for data took 40%"),
        ({"time/step": 0.5, "val/time/total": 30}, {}, "the phase 'val' took 30%"),
        ({}, {"attempts": [attempt(0), attempt(1, 100, 100, start_step=50)]}, "restart took 50%"),
        (STRAGGLING, {}, "waiting for data took 15%"),
        (
            STRAGGLING,
            {"events": [alert("straggler", 100, "time/data has been high on rank 2", [2])]},
            "rank 2 on node0, a straggler in time/data, took 60%",
        ),
    ],
)
def test_what_is_most_worth_fixing(tmp_path, show, values, more, says):
    values = {"time/step": 1.0} | values
    rows = [row(100, values, ranks=4), row(100, values, phase="val")]
    rows += [row(51, {}, attempt=1)] if "attempts" in more else []
    if "events" in more:
        del rows[1]
    output = show(write_run(tmp_path, rows, **more))
    assert "where the time went" in output
    assert says in output if says else "worth fixing" not in output


@pytest.fixture
def sweep(tmp_path):
    for name, lr, losses in (("10", 0.01, [3.0, 1.0, 2.0]), ("9", 0.1, [5.0, "NaN"])):
        rows = [row(step, {"loss": loss, "lr": lr}) for step, loss in enumerate(losses, 1)]
        write_run(tmp_path / name / "logs", rows, config={"optim": {"lr": lr}, "seed": 1})
    return tmp_path


def test_several_runs_give_one_table(sweep, show):
    output = show(sweep, "--keys", "lo*")
    assert [line.split() for line in output.splitlines()[1:]] == [
        ["run", "status", "steps", "optim.lr", "last", "lowest", "highest"],
        ["9/logs", "finished", "2", "0.1", "nan", "5.000", "5.000"],
        ["10/logs", "finished", "3", "0.01", "2.000", "1.000", "3.000"],
    ]
    assert show(sweep / "9", sweep / "10/logs", sweep / "9/logs", "--keys", "loss") == output
    assert " lr " in show(sweep) and "no key matches x" in show(sweep, "--keys=x")


def test_a_narrow_screen_loses_no_column(sweep, show, monkeypatch):
    monkeypatch.setattr("distlog.view.comparison.screen_width", lambda: 60)
    output = show(sweep)
    assert max(map(len, output.splitlines())) <= 60
    assert output.count("lowest") == 2 and output.count("10/logs") > 1


def test_a_damaged_run_does_not_hide_its_folder(sweep, capsys):
    (write_run(sweep / "bad") / "run.json").write_text("{")
    assert main(["show", str(sweep)]) == 0
    output, errors = capsys.readouterr()
    assert "10/logs" in output and "bad/run.json is damaged" in errors
    assert main(["show", str(sweep / "9"), str(sweep / "bad")]) == 1
