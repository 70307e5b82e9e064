import importlib
import json
import sys

import pytest
import torch

import distlog
from distlog import sinks
from distlog.sinks import event_file
from tests.support.logs import quiet, train
from tests.support.ranks import until
from tests.support.readers import replay, tensorboard_events, tensorboard_server


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("tensorboard")

    def attempt(name, start, steps, value):
        config = {"lr": 0.1, "model": {"layers": [1, 2]}}
        with quiet(
            root / name, every=10, start_step=start, sinks="tensorboard", config=config
        ) as log:
            with log.phase("val"):
                log.scalar("loss", value)
            for _ in range(steps):
                log.scalar("loss", value + log.global_step / 7)
                log.step()
            if steps:
                with log.phase("val"):
                    log.scalar("loss", value)
                log.images("image", torch.ones(3, 8, 8), step=log.global_step - 10)

    attempt("resumed", 0, 150, 1)
    attempt("resumed", 100, 20, 2)
    attempt("restarted", 0, 50, 1)
    attempt("restarted", 0, 20, 2)
    attempt("evaluated", 0, 50, 1)
    attempt("evaluated", 20, 0, 2)
    again = [sinks.Row(5, {"val/loss": value}, "val") for value in (3.0, 1.5)]
    uneven = sinks.Histogram(5, "reward", (1, 2, 3), (-8.0, 0.0, 0.25, 64.0))
    replay(sinks.TensorBoard(), root / "statistics", [*again, uneven])
    return root


@pytest.mark.ranks
@pytest.mark.parametrize("fast", [True, False], ids=["rust loader", "python loader"])
def test_a_real_server_serves_what_read_gives(runs, fast):
    with tensorboard_server(runs, fast=fast) as get:

        def check(run, key, series):
            expected = [[step, torch.tensor(value).item()] for step, value in series.items()]
            route = "plugin/scalars/scalars"
            until(lambda: [point[1:] for point in get(route, run=run, tag=key)] == expected)

        for name in ("resumed", "restarted"):
            for key in ("loss", "val/loss"):
                check(f"{name}/tensorboard", key, distlog.read(runs / name).series(key))
        check("evaluated/tensorboard", "val/loss", {0: 1, 50: 1})
        check("evaluated/tensorboard/attempt1", "val/loss", {20: 2})
        images = get("plugin/images/images", run="resumed/tensorboard", tag="image")
        assert [image["step"] for image in images] == [110]
        [(_, _, bins)] = get(
            "plugin/histograms/histograms", run="statistics/tensorboard", tag="reward"
        )
        assert bins == [[-8, 0, 1], [0, 0.25, 2], [0.25, 64, 3]]
        points = get("plugin/scalars/scalars", run="statistics/tensorboard", tag="val/loss")
        assert [point[2] for point in points] == ([1.5] if fast else [3, 1.5])
        experiment = get("plugin/hparams/experiment", request=json.dumps({"experimentName": ""}))
        assert {info["name"] for info in experiment["hparamInfos"]} == {"lr", "model.layers"}


def test_without_the_fast_checksum(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "google_crc32c", None)
        importlib.reload(event_file)
        assert event_file.crc32c.__module__.startswith("tensorboard")
        with quiet(tmp_path, sinks=distlog.sinks.TensorBoard(tmp_path / "elsewhere")) as log:
            train(log, 2)
    importlib.reload(event_file)
    assert len(tensorboard_events(tmp_path / "elsewhere").Scalars("loss")) == 2


def test_several_items_at_one_step_and_their_captions_all_show(tmp_path):
    with quiet(tmp_path, sinks="tensorboard") as log:
        for step in (1, 2):
            clips, captions = torch.zeros(2, 1, 80), ["第一", "*second*"]
            log.audio("speech", clips, sample_rate=8000, captions=captions, step=step)
    events = tensorboard_events(tmp_path / "tensorboard")
    for tag, caption in zip(("speech", "speech/2"), captions, strict=True):
        assert [clip.step for clip in events.Audio(tag)] == [1, 2]
        assert caption in events.Tensors(f"{tag}/captions")[1].tensor_proto.string_val[0].decode()
