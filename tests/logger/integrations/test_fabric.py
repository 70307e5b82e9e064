import importlib

import pytest
import torch
from torch.utils.data import DataLoader

import distlog
from tests.support.logs import quiet, written


@pytest.fixture(params=["lightning_fabric", "lightning.fabric"])
def package(request):
    return importlib.import_module(request.param)


def test_fabrics_clock(tmp_path, package):
    with quiet(tmp_path, every=2) as log:
        fabric = package.Fabric(accelerator="cpu", loggers=distlog.FabricLogger(log))
        for step in range(4):
            for micro_batch in (0, 1):
                fabric.log("loss", torch.tensor(10.0 * step + micro_batch), step=step)
            if step == 2:
                fabric.log_dict({"a": {"b": 1}, "note": "hello"})
                fabric.log("smaller", 1, step=0)
                assert log.state_dict()["step"] == 2
                with log.phase("val"):
                    fabric.log("loss", 7, step=99)
    run = distlog.read(tmp_path)
    assert run.series("loss") == {0: 0.5, 1: 10.5, 2: 20.5, 3: 30.5}
    assert (run.series("a/b"), run.series("smaller")) == ({2: 1}, {0: 1})
    assert run.series("val/loss") == {99: 7}
    assert [(event.step, event.text) for event in run.events] == [(2, "hello")]


def test_the_loggers_clock_and_a_checkpoint(tmp_path, package):
    for value in (1, 2):
        with quiet(tmp_path) as log:
            logger = distlog.FabricLogger(log, clock="log")
            fabric, state = package.Fabric(accelerator="cpu", loggers=[logger]), {"log": log}
            if value == 2:
                fabric.load(tmp_path / "last.ckpt", state)
            fabric.log("loss", value, step=1000)
            log.step()
            fabric.save(tmp_path / "last.ckpt", state)
    assert written(tmp_path) == {1: 1, 2: 2}


def test_unpadded_knows_fabrics_sampler_wrapper(package):
    wrapper = importlib.import_module(f"{package.__name__}.utilities.distributed")
    sampler = wrapper.DistributedSamplerWrapper([4, 2, 0], num_replicas=2, rank=1, shuffle=False)
    loader = DataLoader(range(5), 2, sampler=sampler)
    loader = package.Fabric(accelerator="cpu").setup_dataloaders(loader)
    assert [batch[:n].tolist() for batch, n in distlog.unpadded(loader)] == [[2]]


def test_sample_logger_as_a_callback(tmp_path, package):
    class Model(torch.nn.Linear):
        def log_images(self, batch):
            return {"x": self(batch)}

    with quiet(tmp_path) as log:
        samples = distlog.SampleLogger(log, every=2, val_every=5)
        fabric = package.Fabric(accelerator="cpu", callbacks=samples)
        model, batch = fabric.setup(Model(8, 8)), torch.zeros(2, 3, 8, 8)
        for index in range(4):
            log.step()
            fabric.call("on_train_batch_end", batch=batch, batch_idx=index)
        for index in range(3):
            fabric.call("on_validation_batch_end", model=model, batch=batch, batch_idx=index)
        samples.on_train_batch_end(batch=batch, outputs=None)  # as Fabric 2.4 would call it
    run = distlog.read(tmp_path)
    assert (list(run.media("train/x")), len(run.media("val/x")[4])) == ([2, 4], 1)
