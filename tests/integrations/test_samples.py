import pytest
import torch
from torch import nn

import distlog
from distlog import Every, SampleLogger
from tests.support.logs import quiet
from tests.support.pictures import pixels
from tests.support.ranks import on_ranks

BATCH = torch.zeros(20, 3, 8, 8)


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Dropout().eval())
        self.seen = []

    def log_images(self, batch, scale=None):
        self.seen.append((scale, self.training, torch.is_grad_enabled(), self(batch).dtype))
        return {"grey": batch, "bytes": batch.byte() + 7, "map": batch[0, 0], "prompts": ["a", "b"]}

    def log_videos(self, batch, frames=2):
        return {"clip": batch[:, :, None].expand(-1, -1, frames, -1, -1)}


def test_schedule_and_what_is_logged(tmp_path):
    model = Model()
    options = {"images_kwargs": {"scale": 3}, "videos_kwargs": {"frames": 3}, "limit": 1}
    with quiet(tmp_path, timeout=120) as log:
        every = Every(6, warmup=True, first=True)
        samples = SampleLogger(log, every=every, autocast=torch.bfloat16, **options)
        for _ in range(8):
            for _ in range(2):  # micro-batches
                samples(model, BATCH)
            log.step()
        with log.phase("val"):
            assert not samples(model, BATCH, split="val")
            assert samples(model, BATCH, split="val", force=True)
    run = distlog.read(tmp_path)
    for key in ("grey", "map", "clip"):
        assert list(run.media(f"train/{key}")) == [0, 1, 2, 4, 6]
    assert model.seen == [(3, False, False, torch.bfloat16)] * 6
    assert [module.training for module in model.modules()] == [True, True, False]
    assert pixels(run.media("val/grey")[8][0]).tolist() == [[[128] * 3] * 8] * 8
    assert pixels(run.media("val/bytes")[8][0]).max() == 7
    assert [event.text for event in run.events if event.key == "val/prompts"] == ["a"]


def test_a_model_with_no_hooks_is_refused(tmp_path):
    with quiet(tmp_path) as log, pytest.raises(TypeError, match="neither log_images"):
        SampleLogger(log, every=1)(nn.Linear(1, 1), BATCH)


def sample_through_ddp(rank, directory):
    model, calls = Model(), []
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    with quiet(directory) as log:
        for writer_only in (True, False):
            SampleLogger(log, every=1, writer_only=writer_only)(wrapped, BATCH)
            calls.append(len(model.seen))
    return calls


@pytest.mark.ranks
def test_the_model_runs_on_every_rank_unless_writer_only(tmp_path):
    assert on_ranks(2, sample_through_ddp, tmp_path) == [[1, 2], [0, 1]]
    assert len(distlog.read(tmp_path).media("train/grey")[0]) == 2
