"""The real client, on a local store and against a server on loopback."""

import contextlib
import http.server
import json
import math
import re
import sys
import threading
import time
from unittest import mock

import pytest
import torch

from distlog import sinks
from distlog.sinks.mlflow import valid_name
from tests.support.logs import alerts, own_steps, quiet, train
from tests.support.pictures import gif, pixels, sound
from tests.support.ranks import run, until
from tests.support.readers import mlflow_runs, replay

ODD = ["acc@1", "acc_1", "acc#1", "a//b", "/a", "a/", "a/../b", "..a", ".", "a\n", "样本:1"]
ODD += ["k" * 300, "k" * 301, "x" * 240 + "/" + "y" * 20]


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    """One store for all, since making one takes seconds. Artifacts go to the working directory."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield f"sqlite:///{folder}/mlflow.db"


@pytest.fixture
def store(uri, request):
    class Store:
        def sink(self):
            return sinks.Mlflow(tracking_uri=uri, experiment=request.node.name)

        def runs(self):
            return mlflow_runs(uri, request.node.name)

    return Store()


def test_a_resumed_job_continues_its_run_and_may_change_its_config(tmp_path, store):
    for start, lr in ((0, 0.1), (2, 0.2)):
        config = {"lr": lr, "a@b": {"c": [1]}, "api_key": "hunter2", "long": "x" * 7000}
        with quiet(
            tmp_path, sinks=store.sink(), start_step=start, config=config, timeout=120
        ) as log:
            train(log, 2)
            log.text("note", f"from {start}", step=1)
    [found] = store.runs()
    assert found.series("loss") == own_steps(1, 4)
    params = {"lr": "0.1", valid_name("a@b.c"): "[1]", "api_key": "***", "long": "x" * 6000}
    assert found.data.params == params
    assert {k: v for k, v in found.data.tags.items() if "config" in k} == {"config.lr": "0.2"}
    assert json.loads(found.files["config/attempt1.json"].read_text())["long"] == "x" * 7000
    notes = [
        path.read_text() for name, path in found.files.items() if name.startswith("text/note/")
    ]
    assert notes == ["from 2"]
    assert (found.info.status, found.info.run_name) == ("FINISHED", tmp_path.name)
    assert found.info.end_time >= found.info.start_time
    assert alerts(tmp_path) == []


def test_any_key_and_any_value(tmp_path, store):
    values = {key: place + 0.1 for place, key in enumerate(ODD)}
    values |= {f"class/{n}": n for n in range(1200)} | {"inf": -math.inf, "total": 2**53}
    again = [sinks.Row(1, {"val/loss": value}, "val") for value in (3.0, 1.5)]
    replay(store.sink(), tmp_path, [sinks.Row(1, values | {"nan": math.nan}), *again])
    metrics = store.runs()[0].data.metrics
    assert math.isnan(metrics.pop("nan"))
    assert (metrics.pop("val/loss"), metrics["acc_1"], metrics[valid_name("样本:1")]) == (
        1.5,
        1.1,
        10.1,
    )
    assert metrics == {valid_name(k): max(v, -sys.float_info.max) for k, v in values.items()}
    assert len(metrics) == len(values) and ":" not in "".join(metrics)


def test_media(tmp_path, store):
    with quiet(tmp_path, sinks=store.sink(), timeout=120) as log:
        for key in ("val/grey", "a:样本", "../x", "k" * 300):
            log.images(key, torch.full((3, 8, 8), 0.5), step=7)
        log.video("clip", torch.rand(2, 3, 8, 8), format="gif", captions=["<b>猫"])
        log.audio("sound", torch.zeros(800), sample_rate=8000)
    files = store.runs()[0].files
    images = [path for name, path in files.items() if name.endswith(".png")]
    assert [pixels(path).max() for path in images if re.search(r"step\W7\W", path.name)] == [
        128
    ] * 4
    assert len(gif(files["media/clip/00000000.gif"])[0]) == 2
    assert files["media/clip/00000000.captions.txt"].read_text() == "<b>猫"
    assert sound(files["media/sound/00000000.wav"])[1] == 8000
    assert alerts(tmp_path) == []


def test_tables_histograms_alerts_and_one_missing_file(tmp_path, store):
    columns = {"text": ("<b>", "猫"), "score": (0.123456789012345, math.inf)}
    sink = store.sink()
    sink.open(sinks.RunInfo(tmp_path, "id'", "main", 0, {}, 1))
    sink.write(sinks.Media(1, "gone", "video", tmp_path / "gone.gif"))
    sink.write(sinks.Table(2, "t", columns))
    sink.write(sinks.Histogram(3, "h", (9,), (0.0, 1.0)))
    sink.write(sinks.Histogram(3, "h", (1, 2), (0.0, 0.5, 4.0), 5))
    for text in ("first", "second"):
        sink.write(sinks.Alert("late", 4, (0,), text))
    with pytest.raises(RuntimeError, match=r"artifact store.*FileNotFoundError"):
        sink.close()
    [found] = store.runs()
    table = found.client.load_table(found.info.experiment_id, "tables/t/00000002.json")
    assert list(table["text"]) == ["<b>", "猫"]
    text = {name: path.read_text() for name, path in found.files.items()}
    assert json.loads(text["tables/t/00000002.json"])["data"][0][1] == columns["score"][0]
    bins = json.loads(text["histograms/h/00000003.json"])["data"]
    assert bins == [[0, 0.5, 1], [0.5, 4, 2], ["non-finite", None, 5]]
    assert [text[f"alerts/late/00000004{n}.txt"] for n in ("", "-1")] == ["first", "second"]


def test_the_status_tells_the_ending_and_a_deleted_run_is_replaced(tmp_path, store):
    endings = {"lost": "FAILED", "crash": "FAILED", "signal": "KILLED", "lost returned": "FINISHED"}
    for kinds, status in endings.items():
        replay(store.sink(), tmp_path, [sinks.Alert(kind, 1, (0,), "") for kind in kinds.split()])
        [found] = store.runs()
        assert found.info.status == status
        found.client.delete_run(found.info.run_id)


def test_only_what_stays_wrong_is_sent_with_a_mark_and_a_later_config_is_added(tmp_path, store):
    late = [sinks.Row(step, {"loss": 9.0}, missing=(1, 2)) for step in (2, 3)]
    whole = [sinks.Row(step, {"loss": float(step)}) for step in (2, 1)]
    replay(store.sink(), tmp_path, [*late, *whole, sinks.Config(3, {"lr": 1})])
    [found] = store.runs()
    points = found.client.get_metric_history(found.info.run_id, "loss")
    assert sorted((point.step, point.value) for point in points) == [(1, 1), (2, 2), (3, 9)]
    assert found.series("distlog/missing_ranks") == {3: 2}
    assert found.data.params == {"lr": "1"}


def test_a_resume_on_a_host_whose_clock_is_behind_still_comes_last(tmp_path, store):
    for attempt, (loss, lead) in enumerate([(9.0, 300), (1.0, 0)]):
        sink = store.sink()
        sink.open(sinks.RunInfo(tmp_path, "id", "main", attempt, {}, 1))
        sink.write(sinks.Row(5, {"loss": loss}, time=time.time() + lead))
        sink.close()
    assert store.runs()[0].data.metrics == {"loss": 1}


def test_the_default_experiment_is_mlflows_own(tmp_path, uri, monkeypatch):
    import mlflow
    from mlflow.tracking.default_experiment import registry

    notebook = mlflow.MlflowClient(uri).create_experiment("notebook")
    monkeypatch.setattr(mlflow, "get_tracking_uri", lambda: uri)
    monkeypatch.setattr(registry, "get_experiment_id", lambda: notebook)
    replay(sinks.Mlflow(), tmp_path, [])
    assert len(mlflow_runs(uri, "notebook")) == 1

    # Outside a notebook Databricks has none. The client is a stand-in, so nothing is contacted.
    monkeypatch.setattr(mlflow, "MlflowClient", mock.Mock())
    with pytest.raises(RuntimeError, match="Databricks has no default experiment"):
        replay(sinks.Mlflow(tracking_uri="databricks"), tmp_path, [])


def test_internals_that_move_cost_nothing_else(tmp_path, uri, monkeypatch):
    import mlflow

    real = mlflow.MlflowClient(uri)
    public = mock.Mock(wraps=real, spec=[name for name in dir(real) if name[0] != "_"])
    with monkeypatch.context() as patch:
        patch.setattr(mlflow, "MlflowClient", lambda uri: public)
        patch.setattr(mlflow, "get_tracking_uri", lambda: uri)
        patch.setitem(sys.modules, "mlflow.tracking.default_experiment.registry", None)
        replay(sinks.Mlflow(), tmp_path, [sinks.Row(1, {"loss": 0.5})])
    [found] = (run for run in mlflow_runs(uri) if run.info.run_name == tmp_path.name)
    assert (found.info.status, found.series("loss")) == ("FINISHED", {1: 0.5})


def test_a_wrong_address_is_reported_at_once(tmp_path):
    with pytest.raises(Exception, match="nonsense"):
        replay(sinks.Mlflow(tracking_uri="nonsense://x"), tmp_path, [])
    with pytest.raises(TypeError, match="pass a string"):
        sinks.Mlflow(tracking_uri=tmp_path)


SCRIPT = """
import os, sys, distlog
from pathlib import Path
before = dict(os.environ)
with distlog.Logger("own", sinks=distlog.sinks.Mlflow(tracking_uri=sys.argv[1]), timeout=120):
    pass
assert before == dict(os.environ), set(before.items()) ^ set(os.environ.items())
import mlflow
assert mlflow.active_run() is None and mlflow.get_tracking_uri() != sys.argv[1]
mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment("scripts")
with distlog.Logger("second", sinks=distlog.sinks.Mlflow(), timeout=120):
    pass
with mlflow.start_run(run_name="adopted") as own:
    mlflow.log_param("lr", 1)
    with distlog.Logger("run", sinks=distlog.sinks.Mlflow(), config={"lr": 2}, timeout=120) as log:
        log.scalar("loss", 0.5)
    assert mlflow.get_run(own.info.run_id).info.status == "RUNNING"
"""


@pytest.mark.ranks
def test_the_scripts_own_use_is_followed_and_left_alone(tmp_path, uri):
    # DO_NOT_TRACK stays set, so that nothing is sent even if the sink is wrong.
    script = "import os; del os.environ['MLFLOW_DISABLE_TELEMETRY']" + SCRIPT
    run([sys.executable, "-c", script, uri], cwd=tmp_path)
    runs = {found.info.run_name: found for found in mlflow_runs(uri, "scripts")}
    assert sorted(runs) == ["adopted", "second"]
    assert runs["adopted"].series("loss") == {0: 0.5}
    assert runs["adopted"].data.tags["config.lr"] == "2"


OWN_LOG_FILE = """
import logging, os, sys, distlog
del os.environ["MLFLOW_CONFIGURE_LOGGING"]
logging.basicConfig(filename="own.log", filemode="w", level="INFO", format="%(name)s %(message)s")
with distlog.Logger("run", sinks=distlog.sinks.Mlflow(tracking_uri=sys.argv[1])) as log:
    log.scalar("loss", 0.5)
logging.info("still open")
"""


@pytest.mark.ranks
def test_the_scripts_log_file_stays_open_and_its_own(tmp_path):
    run([sys.executable, "-c", OWN_LOG_FILE, f"sqlite:///{tmp_path}/new.db"], cwd=tmp_path)
    assert (tmp_path / "own.log").read_text() == "root still open\n"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.may_answer.wait(60)
        if server.status == 200:
            server.bodies.append(body)
        # MLflow remembers where each id keeps its files.
        info = {"run_id": f"r{server.server_port}", "artifact_uri": server.files}
        reply = json.dumps({"run": {"info": info}}).encode()
        self.send_response(server.status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def do_PUT(self):
        """The artifact store."""
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.may_refuse.wait(60)
        self.send_response(500)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.bodies, server.files = 200, [], str(tmp_path / "artifacts")
        server.may_answer = threading.Event()
        server.sink = sinks.Mlflow(tracking_uri=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def sent(server, what):
    return [item for body in server.bodies for item in json.loads(body or "{}").get(what, [])]


def test_nothing_is_lost_while_the_server_fails_and_no_request_is_too_large(
    tmp_path, server, capfd
):
    server.status = 503
    server.may_answer.set()
    config = {str(n): "猫" * 6000 for n in range(40)}
    server.sink.open(sinks.RunInfo(tmp_path, "id", "main", 0, config, 1))
    for step in (1, 2):
        server.sink.write(sinks.Row(step, {f"{'猫' * 200}{n}": n for n in range(900)}))
        with pytest.raises(RuntimeError, match="tracking store"):
            server.sink.flush()
    server.status = 200
    server.sink.close()
    assert (len(sent(server, "metrics")), len(sent(server, "params"))) == (1800, 40)
    assert max(map(len, server.bodies)) < 10**6
    assert b'"FINISHED"' in b"".join(server.bodies)
    assert capfd.readouterr().out == ""


def test_a_silent_server_is_waited_for_only_until_the_timeout(tmp_path, server):
    server.sink.open(sinks.RunInfo(tmp_path, "id", "main", 0, {}, 1, timeout=0.1))
    server.sink.write(sinks.Row(1, {"loss": 0.5}))
    with pytest.raises(TimeoutError, match=r"tracking store.*no answer in 0\.08 s"):
        server.sink.flush()
    server.may_answer.set()

    def flushed():
        try:
            server.sink.flush()
        except TimeoutError:
            return False
        return True

    until(flushed)
    assert [(point["key"], point["value"]) for point in sent(server, "metrics")] == [("loss", 0.5)]


def test_closing_on_a_silent_server_says_that_the_run_is_incomplete(tmp_path, server, capfd):
    server.sink.open(sinks.RunInfo(tmp_path, "id", "main", 0, {}, 1, timeout=0.1))
    server.sink.write(sinks.Row(1, {"loss": 0.5}))
    with pytest.raises(TimeoutError):
        server.sink.close()
    assert "unanswered, so its run is incomplete" in capfd.readouterr().err
    server.may_answer.set()
    until(lambda: not any("mlflow" in thread.name for thread in threading.enumerate()))


@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs, as while MLflow retries"])
def test_a_failing_artifact_store_costs_only_the_files(tmp_path, server, hangs):
    server.may_refuse = threading.Event()
    if not hangs:
        server.may_refuse.set()
    server.files = f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts/r"
    server.may_answer.set()
    server.sink.open(sinks.RunInfo(tmp_path, "id", "main", 0, {}, 1, timeout=2))
    for step in range(20):
        server.sink.write(sinks.Row(step, {"loss": 0.5}))
        server.sink.write(sinks.Text(step, "note", "text"))
        with contextlib.suppress(RuntimeError, TimeoutError):
            server.sink.flush()
    assert len(sent(server, "metrics")) == 20
    with pytest.raises((RuntimeError, TimeoutError), match="artifact store"):
        server.sink.close()
    assert b'"FINISHED"' in b"".join(server.bodies)
    server.may_refuse.set()
    until(lambda: not any("artifact" in thread.name for thread in threading.enumerate()))
