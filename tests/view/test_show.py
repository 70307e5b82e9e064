import json
import os
import subprocess
import sys

import pytest
from rich.cells import cell_len

from distlog.view import several
from distlog.view.main import main
from distlog.view.text import short_names
from tests.support.logs import quiet, train
from tests.support.written_runs import alert, append, attempt, row, write_run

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


def cells(output, name):
    """The other words of the first line that begins with this one."""
    return next(line.split()[1:] for line in output.splitlines() if line.split()[:1] == [name])


def write_log(directory, rank, *endings):
    """One part for each attempt."""
    (directory / "logs").mkdir(exist_ok=True)
    begins = f"2026-01-01 10:00:00 DEBUG step 0: rank {rank} of 4 on node0, process 77\n"
    (directory / f"logs/rank{rank}.log").write_text("".join(begins + text for text in endings))


def test_config_extremes_and_attempts(tmp_path, show):
    rows = [row(10 * n, {"val/loss": v}, phase="val") for n, v in enumerate([3, "NaN", 1, 2])]
    attempts = [attempt(0, 0, 60, status="terminated"), attempt(1, 100, 130, start_step=30)]
    rows += [row(30, {"a": 1}), row(40, {"a": 1}, attempt=1)]
    output = show(write_run(tmp_path, rows, attempts=attempts, config={"model": {"depth": 3}}))
    assert "model.depth=3" in output and "cause" not in output
    assert "val/loss:  lowest 1.000 at step 20, highest 3.000 at step 0" in output
    assert "0: terminated, steps 0 to 30, 1 rank, 0:01:00" in output
    assert "1: finished, steps 30 to 40" in output


def test_a_row_that_lacks_ranks_is_marked_and_is_never_the_lowest(tmp_path, show):
    rows = [row(10, {"loss": 3.0}, ranks=4), row(20, {"loss": 2.0}, ranks=4)]
    write_run(tmp_path / "a", [*rows, row(30, {"loss": 1.0, "_missing": [3]}, ranks=3)])
    output = show(tmp_path / "a")
    assert cells(output, "loss")[:3] == ["~1.000", "2.000", "3.000"]
    assert "lowest 2.000 at step 20" in output and "~ from a row that lacks ranks" in output
    write_run(tmp_path / "b", [row(10, {"loss": 1.5})])
    output = show(tmp_path)
    assert (cells(output, "a")[2], cells(output, "b")[2]) == ("~1.000", "*1.500")


def test_the_callers_keys_come_first_and_a_rank_is_no_curve(tmp_path, show):
    def values(n):
        return {"memory/peak_rank": n % 3, "zeal": n, "[red]猫": n, "lora_rank": n}

    write_run(tmp_path, [row(n, values(n)) for n in range(1, 9)])
    output = show(tmp_path)
    assert cells(output, "memory/peak_rank") == ["2"] and len(cells(output, "lora_rank")) == 4
    assert output.index("zeal") < output.index("memory/")
    extremes = output.partition("steps of the extremes\n")[2].splitlines()[:3]
    assert "[red]猫" in extremes[0] and "best" not in output  # no name says which end that is
    assert len({cell_len(line.partition("lowest")[0]) for line in extremes}) == 1


def test_a_mesh_gives_coordinates(tmp_path, show):
    places = [[0, 0], [0, 1], [1, 0], [1, 1]]
    mesh = {"dims": ["dp", "tp"], "same_data": ["tp"], "coordinates": places}
    times = {"time/step": 1.0, "time/step_max": 1.5, "time/step_max_rank": 2}
    events = [alert("non_finite", 1, "...", [2, 3], key="loss", summary="...")]
    attempts = [attempt(world_size=4, mesh=mesh)]
    output = show(write_run(tmp_path, [row(1, times)], attempts=attempts, events=events))
    assert "4 ranks (mesh dp=2, tp=2)" in output and "2 (dp=1, tp=0)" in output
    assert "'loss', at step 1, from ranks 2-3 on node0 (dp=1)" in output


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
        alert("lost", 50, "...", [1, 2], at=63, summary="ranks 1-2 vanished"),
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


@pytest.fixture
def sweep(tmp_path):
    for name, lr, losses in (("10", 0.01, [3.0, 1.0, 2.0]), ("9", 0.1, [5.0, "NaN"])):
        rows = [row(step, {"loss": loss, "lr": lr}) for step, loss in enumerate(losses, 1)]
        write_run(tmp_path / name / "logs", rows, config={"optim": {"lr": lr}, "seed": 1})
    return tmp_path


def test_several_runs_give_one_table_with_the_best_and_the_broken(sweep, show):
    output = show(sweep, "--keys", "lo*")
    assert [line.split() for line in output.splitlines()[1:4]] == [
        ["run", "status", "steps", "optim.lr", "last", "lowest", "highest"],
        ["9/logs", "diverged", "2", "0.1", "nan", "5.000", "5.000"],
        ["10/logs", "finished", "3", "0.01", "*2.000", "1.000", "3.000"],
    ]
    assert "9/logs: diverged: 'loss' has been nan since step 2" in output
    assert show(sweep / "9", sweep / "10/logs", sweep / "9/logs", "--keys", "loss") == output
    assert " lr" in show(sweep) and "no key matches x" in show(sweep, "--keys=x")


@pytest.fixture
def terminal(monkeypatch):
    def of_size(columns, rows):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setattr("shutil.get_terminal_size", lambda: os.terminal_size((columns, rows)))

    return of_size


def test_a_narrow_screen_loses_no_column(sweep, show, terminal):
    terminal(60, 24)
    output = show(sweep)
    assert max(map(len, output.splitlines())) <= 60
    assert output.count("lowest") == 2 and output.count("10/logs") > 1


@pytest.mark.parametrize(("columns", "rows"), [(80, 30), (200, 60), (40, 12), (20, 3)])
def test_following_fits_the_screen(tmp_path, show, terminal, columns, rows):
    values = {"loss": 1.0} | {f"layer/{n}/猫": 1.0 for n in range(99)}
    events = [alert("sink", n, f"trouble {n} " + "long " * 99) for n in range(20)]
    events += [alert("crash", 20, "rank 0 raised Oops\n" + "\tstack\n" * 99)]
    write_run(tmp_path / "a", [row(1, values)], attempts=[attempt(status="crashed")], events=events)
    terminal(columns, rows)
    lines = show(tmp_path / "a", "--follow").removeprefix("\x1b[H\x1b[J").splitlines()
    assert len(lines) < rows and max(map(cell_len, lines)) <= columns
    assert lines[1].startswith("step 20")
    if rows >= 30:
        screen = "\n".join(lines)
        assert all(part in screen for part in ("cause: rank 0 raised", "\nloss ", "trouble 19"))


def test_following_a_sweep_finds_the_runs_that_start_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(several.time, "sleep", lambda seconds: None)
    monkeypatch.setattr("distlog.run.lock.is_held", lambda directory: True)
    write_run(tmp_path / "a", attempts=[attempt(status="running")])
    snapshots = several.follow([tmp_path])
    assert list(next(snapshots)) == ["a"]
    write_run(tmp_path / "b")
    assert list(next(snapshots)) == ["a", "b"]
    append(tmp_path / "a/metrics.jsonl", [row(1, {"loss": 1})])
    write_run(tmp_path / "a")
    assert [runs["a"].series("loss") for runs in snapshots] == [{1: 1}]


def test_a_damaged_run_does_not_hide_its_folder(sweep, capsys):
    (write_run(sweep / "bad") / "run.json").write_text("{")
    assert main(["show", str(sweep)]) == 0
    output, errors = capsys.readouterr()
    assert "10/logs" in output and "bad/run.json is damaged" in errors
    assert main(["show", str(sweep / "9"), str(sweep / "bad")]) == 1


@pytest.fixture
def seeds(tmp_path):
    finals = {0.1: [4.0, "NaN", 6.0], 0.003: [2.0, 3.0, 7.0], 1e-4: [5.0, 5.0, 5.0]}
    for lr, losses in finals.items():
        for seed, loss in enumerate(losses):
            rows = [row(1, {"loss": 9.0}), row(2, {"loss": loss, "acc": seed + lr})]
            write_run(tmp_path / f"{lr}-{seed}", rows, config={"optim": {"lr": lr}, "seed": seed})
    return tmp_path


def test_groups_have_the_mean_and_spread_of_their_last_values(seeds, show):
    output = show(seeds, "--group-by", "optim.lr", "--keys", "loss", "--sort", "loss")
    assert [" ".join(line.split()) for line in output.splitlines()[2:5]] == [
        "optim.lr=0.003 3 finished 2 *4.000 ± 2.646 2.000 7.000",
        "optim.lr=0.0001 3 finished 2 5.000 ± 0 5.000 5.000",
        "optim.lr=0.1 2 finished, 1 diverged 2 5.000 ± 1.414 (2 of 3) 4.000 6.000",
    ]
    assert "within a group, runs differ in seed" in output
    assert show(seeds, "--group-by=optim,seed").count("1 finished") == 8


@pytest.mark.parametrize(
    ("key", "first", "last"),
    [
        ("loss", "0.003-0", "0.1-1"),
        ("-loss", "0.003-2", "0.1-1"),
        ("acc", "0.1-2", "0.0001-0"),
        ("-optim.lr", "0.1-0", "0.0001-2"),
        ("status", "0.1-1", "0.1-2"),
    ],
)
def test_sorting_puts_the_best_first_and_runs_without_a_value_last(seeds, show, key, first, last):
    lines = show(seeds, f"--sort={key}").splitlines()[2:11]
    assert (lines[0].split()[0], lines[-1].split()[0]) == (first, last)


@pytest.mark.parametrize("option", ["--sort", "--group-by"])
def test_an_unknown_name_is_refused_with_a_suggestion(seeds, capsys, option):
    assert main(["show", str(seeds), option, "lr"]) == 1
    assert "did you mean 'optim.lr'?" in capsys.readouterr().err


def test_json_is_strict_and_agrees_with_the_text(seeds, show):
    output = show(seeds, "--json", "--group-by=optim.lr", "--sort=loss")
    described = json.loads(output, parse_constant=pytest.fail)
    assert described["best"]["loss"] == "optim.lr=0.003"
    assert described["groups"][0]["keys"]["loss"]["std"] == pytest.approx(7**0.5)
    [broken] = [run for run in described["runs"] if run["trouble"]]
    assert (broken["name"], broken["keys"]["loss"]["last"]) == ("0.1-1", "NaN")
    assert broken["divergence"]["line"] in show(seeds / "0.1-1")
    assert json.loads(show(seeds / "0.1-1", "--json"))["runs"] == [broken]


@pytest.mark.parametrize(
    "names",
    [
        [f"model=vit_large_patch16,data=imagenet_21k,optim=adamw,seed={n}" for n in range(8)],
        [f"model=vit_large_patch16,wd={n},data=imagenet_21k,optim=adamw/logs" for n in (1, 10)],
        [f"2027-01-15/{'a' * 40}{end}" for end in ("", "_ema", "/again")],
        [f"{'猫' * 30}{n}{'犬' * 30}" for n in range(3)],
        [f"ip-10-0-{n}-17.eu-central-1.compute.internal" for n in (3, 31, 4)],
    ],
)
def test_short_names_keep_what_differs(names):
    short = short_names(names, 24)
    assert len(set(short)) == len(names) and max(map(cell_len, short)) <= 24
