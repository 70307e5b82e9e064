import contextlib
import math
import os
import socket
import sys
from pathlib import Path

import pytest

import distlog
from distlog import sinks
from distlog.sinks import wandb as wandb_sink
from tests.support.logs import own_steps, quiet, train
from tests.support.ranks import TIMEOUT, Job, launch, until
from tests.support.readers import replay, wandb_runs


def test_resuming_continues_the_same_run_with_config_alerts_and_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "hunter2"])
    code = tmp_path / "code"
    for name in ("train.py", "pkg/model.py", "data.bin", ".env", "env/pyvenv.cfg", "env/lib.py"):
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        (code / name).write_text("x")
    for start in (0, 2):
        sink = sinks.Wandb(code=code, project="p")
        config = {"lr": 0.1, "api_key": "hunter2"}
        with quiet(tmp_path, start_step=start, sinks=sink, config=config, timeout=120) as log:
            log.scalar("broken", math.nan)
            train(log, 2)
        for folder in tmp_path.glob("wandb/offline-run-*"):  # named by the second, so keep apart
            folder.rename(folder.with_name(f"{folder.name}-{start}"))
    first, second = wandb_runs(tmp_path)
    assert first.id == second.id
    assert second.of_type("run")[0].resume  # without it, `wandb sync` refuses this attempt
    assert first.series("loss") | second.series("loss") == own_steps(1, 4)
    assert (first.config["lr"], first.config["api_key"]) == (0.1, "***")
    assert "'broken' is nan" in first.of_type("alert")[0].text
    assert any(
        m.glob_name == "*" and m.step_metric == "distlog/step" for m in first.of_type("metric")
    )
    saved = [entry.path for entry in first.of_type("artifact")[0].manifest.contents]
    assert sorted(saved) == ["pkg/model.py", "train.py"]
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_a_run_that_the_script_started_is_adopted_and_left_open(tmp_path):
    import wandb

    with wandb.init(dir=tmp_path, settings={"console": "off"}) as own:
        own.log({"own": 1}, step=500)
        with quiet(tmp_path / "run", sinks="wandb", timeout=120) as log:
            train(log, 2)
        own.log({"own": 2})
    [run] = wandb_runs(tmp_path)
    assert run.series("loss") == own_steps(1, 2)
    assert run.history[-1]["own"] == 2
    assert "*" not in [metric.glob_name for metric in run.of_type("metric")]


def log_without_a_login(rank, directory):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        os.environ.pop(name, None)
    # Were it to go online after all, it would find only a closed port on this machine.
    os.environ.update(NETRC=str(Path("none").absolute()), WANDB_BASE_URL="http://127.0.0.1:9")
    with quiet(directory, sinks="wandb", timeout=100) as log:
        train(log, 2)


@pytest.mark.ranks
def test_with_no_login_it_warns_and_goes_offline(tmp_path):
    with Job(2, log_without_a_login, tmp_path) as job:
        job.results()
    assert "".join(job.outputs).count("W&B has no login") == 1
    assert [run.series("loss") for run in wandb_runs(tmp_path)] == [own_steps(1, 2)]


def test_adopting_leaves_the_scripts_own_secrets_readable(tmp_path):
    import wandb

    with wandb.init(dir=tmp_path, settings={"console": "off"}, config={"hf_token": "mine"}) as own:
        quiet(tmp_path / "run", sinks="wandb", config=own.config, timeout=120).close()
        assert own.config.hf_token == "mine"
    assert distlog.read(tmp_path / "run").config == {"hf_token": "***"}


def training(step):
    return sinks.Row(step, {"loss": 1.0, "total/tokens": step * 100})


def test_every_item_has_the_totals_of_its_step_in_whatever_order_it_comes(tmp_path):
    records = [
        sinks.Row(0, {"val/loss": 0}, "val"),
        sinks.Text(10, "early", "before its row"),
        training(10),
        sinks.Row(15, {"val/loss": 9, "val/other": 1}, "val"),
        sinks.Row(15, {"val/loss": 15}, "val"),
        sinks.Row(20, {"val/loss": 20}, "val"),
        training(20),
        training(30),
        sinks.Histogram(25, "late", (1,) * 1025, tuple(n * n for n in range(1026))),
        sinks.Alert("lost", 30, (1,), "rank 1 vanished"),
    ]
    replay(sinks.Wandb(), tmp_path, records)
    [run] = wandb_runs(tmp_path)

    def against_tokens(key):
        return [(row.get("total/tokens"), row[key]) for row in run.history if key in row]

    assert against_tokens("val/loss") == [(None, 0), (1000, 15), (2000, 20)]
    assert against_tokens("val/other") == [(1000, 1)]
    assert against_tokens("early")[0][0] == 1000
    [(tokens, histogram)] = against_tokens("late")
    assert (tokens, histogram["values"]) == (2000, [3] * 341 + [2])
    assert histogram["bins"] == [n * n for n in (*range(0, 1025, 3), 1025)]
    updates = [item for summary in run.of_type("summary") for item in summary.update]
    assert [item.value_json for item in updates if item.key == "total/tokens"][-1] == "3000"
    assert (run.of_type("alert")[0].level, run.of_type("exit")[0].exit_code) == ("ERROR", 1)


def test_corrections_marks_a_later_config_and_a_rank_that_returns(tmp_path):
    records = [
        sinks.Row(2, {"loss": 9.0}, missing=(1,)),
        sinks.Alert("lost", 2, (1,), "gone"),
        sinks.Alert("returned", 2, (1,), "back"),
        sinks.Row(2, {"loss": 2.0}),
        sinks.Row(1, {"loss": 1.0}),
        sinks.Row(3, {"val/loss": 3.0}, "val", missing=(1, 2)),
        sinks.Config(3, {"lr": 1, "seed": 2}),
    ]
    replay(sinks.Wandb(), tmp_path, records, config={"lr": 1})
    [run] = wandb_runs(tmp_path)
    assert [row["loss"] for row in run.history if "loss" in row] == [2, 1]
    assert (run.series("val/loss"), run.series("distlog/missing_ranks")) == ({3: 3}, {3: 2})
    updates = [item for summary in run.of_type("summary") for item in summary.update]
    assert [float(item.value_json) for item in updates if item.key == "loss"][-1] == 2
    assert (run.config["seed"], run.of_type("exit")[0].exit_code) == (2, 0)


def test_a_held_item_is_sent_though_no_row_follows_and_a_resume_knows_the_totals(
    tmp_path, monkeypatch
):
    with quiet(tmp_path) as log:
        for step in (1, 2, 3):
            log.scalar("total/tokens", step * 100)
            log.step()
    monkeypatch.setattr(wandb_sink, "_LONGEST_WAIT", 0.01)
    info = sinks.RunInfo(tmp_path, "id", "main", 1, {}, 1, progress=lambda: sinks.Progress(2, 2))
    sent = []
    wandb_sink.WithTotals(info, lambda *item: sent.append(item)).add(2, {"val/loss": 1})
    assert until(lambda: sent) == [(2, {"total/tokens": 200, "val/loss": 1})]


FROZEN = """
import os, signal, sys, time, distlog

os.environ.pop("WANDB_SERVICE", None)  # so that the process which is frozen is its own

class Wandb(distlog.sinks.Wandb):
    is_open = False

    def open(self, info):
        super().open(info)
        self.is_open = True

log = distlog.Logger("run", every=1, sinks=(sink := Wandb()), timeout=1000)
log.step()
while not sink.is_open:
    time.sleep(0.01)
if sys.argv[1] == "exit hook":
    log.close()
core = sys.modules["wandb"].setup()._connection._proc._process
with open("core.pid", "w") as file:
    file.write(str(core.pid))
core.send_signal(signal.SIGSTOP)
if sys.argv[1] == "SIGTERM":
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1000)
raise KeyError
"""


@pytest.mark.ranks
@pytest.mark.parametrize(("stuck", "status"), [("finish", 1), ("exit hook", 1), ("SIGTERM", -15)])
def test_the_process_ends_though_wandbs_own_is_frozen(tmp_path, stuck, status):
    with launch([sys.executable, "-c", FROZEN, stuck], cwd=tmp_path) as script:
        try:
            script.wait(TIMEOUT)
        finally:
            script.kill()
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                os.kill(int((tmp_path / "core.pid").read_text()), 9)
        output = script.stdout.read()
    assert (script.returncode, (tmp_path / "core.pid").exists()) == (status, True), output


def log_to_a_silent_server(rank, directory, port):
    os.environ.pop("WANDB_MODE")
    os.environ.update(WANDB_BASE_URL=f"http://127.0.0.1:{port}", WANDB_API_KEY="0" * 40)
    os.environ.update(NETRC=str(Path("none").absolute()), no_proxy="127.0.0.1")
    replay(sinks.Wandb(), directory, [sinks.Row(1, {"loss": 1.0})], timeout=1)


@pytest.mark.ranks
def test_a_silent_server_is_given_up_on_within_our_timeout(tmp_path):
    server = socket.create_server(("127.0.0.1", 0))
    with server, Job(1, log_to_a_silent_server, tmp_path, server.getsockname()[1]) as job:
        assert job.wait(timeout=80) == [0]  # W&B's own limit is 90 s
    assert "W&B did not start online" in job.outputs[0]
    assert [run.series("loss") for run in wandb_runs(tmp_path)] == [{1: 1}]
