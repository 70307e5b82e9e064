import pytest
import torch
from torch import nn

import distlog
from distlog import Every, SampleLogger
from tests.support.logs import quiet
from tests.support.pictures import gif, pixels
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


@pytest.mark.parametrize("samples_first", [False, True])
def test_sampling_is_not_training_time(tmp_path, monkeypatch, samples_first):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    class Slow(nn.Module):
        def log_images(self, batch):
            now[0] += 60
            return {"note": "slow"}

    model = Slow()
    with quiet(tmp_path, every=4) as log:
        samples = SampleLogger(log, every=3)
        for _ in range(12):
            if samples_first:
                samples(model, None)
            now[0] += 2
            log.step(tokens=100)
            samples(model, None)
    run = distlog.read(tmp_path)
    assert run.series("time/step") == {4: 2, 8: 2, 12: 2}
    assert run.series("rate/tokens") == {4: 50, 8: 50, 12: 50}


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


class Echo(nn.Module):
    def log_images(self, batch):
        return {"x": torch.full((3, 8, 8), batch, dtype=torch.uint8)}


def levels(directory, key):
    return [
        pixels(path).max()
        for paths in distlog.read(directory).media(key).values()
        for path in paths
    ]


def test_a_second_validation_set_or_model_at_one_step_is_logged(tmp_path):
    model = Echo()
    with quiet(tmp_path) as log:
        samples = SampleLogger(log, every=100)
        for first in (10, 20):
            for index in range(3):
                samples(model, first + index, split="sets", index=index)
            with log.phase(f"set{first}"):
                for index in range(3):
                    samples(model, first + index, split="val")
        for loader in range(2):
            samples.on_validation_batch_end(loader, model, batch_idx=0, dataloader_idx=loader)
        average = torch.optim.swa_utils.AveragedModel(model)
        for micro_batch in (0, 10):
            samples(model, micro_batch + 1)
            samples(average, micro_batch + 2)
    keys = ("sets/x", "set10/val/x", "set20/val/x", "val/x", "train/x")
    assert [levels(tmp_path, key) for key in keys] == [[10, 20], [10], [20], [0, 1], [1, 2]]


def test_split_is_passed_to_a_hook_that_takes_it_and_plain_data_is_skipped(tmp_path):
    class Named(nn.Module):
        def log_images(self, batch, split):
            extras = {"loss": batch.sum(), "lr": 0.1, "labels": torch.arange(4), "ids": [1, 2]}
            return {"named": split, **extras}

    class Any(nn.Module):
        def log_images(self, batch, N=8, **kwargs):
            return {"any": kwargs["split"]}

    class Forwarding(nn.Module):
        def log_images(self, batch, **kwargs):
            return (lambda: {"forwarding": "none"})(**kwargs)

    with quiet(tmp_path) as log:
        for model in (Named(), Any(), Forwarding()):
            SampleLogger(log, every=1)(model, BATCH, split="val")
    found = {event.key: event.text for event in distlog.read(tmp_path).events}
    assert found == {"val/named": "val", "val/any": "val", "val/forwarding": "none"}


def test_label_maps_are_not_given_the_range_of_the_pictures(tmp_path):
    labels = torch.arange(256).view(4, 8, 8) % 21

    class Segmenter(nn.Module):
        def log_images(self, batch):
            return {"labels": labels}

    with quiet(tmp_path) as log:
        SampleLogger(log, every=1)(Segmenter(), BATCH)
    [path] = distlog.read(tmp_path).media("train/labels")[0]
    assert (pixels(path) == pixels(distlog.save_images(tmp_path / "a.png", labels))).all()


def test_a_seed_gives_the_same_noise_and_leaves_training_alone(tmp_path):
    class Noise(nn.Module):
        def log_images(self, batch):
            return {"x": torch.rand(3, 8, 8)}

    with quiet(tmp_path) as log:
        samples = SampleLogger(log, every=1, seed=3)
        for _ in range(2):
            torch.rand(1)
            before = torch.get_rng_state()
            samples(Noise(), None)
            assert torch.equal(before, torch.get_rng_state())
            log.step()
    first, second = (pixels(event.path) for event in distlog.read(tmp_path).events)
    assert first.std() > 10 and (first == second).all()


def test_options_reach_every_item(tmp_path):
    options = {"from_ranks": iter([0]), "fps": 4, "format": "gif", "columns": 4, "limit": 4}
    with quiet(tmp_path, timeout=120) as log:
        SampleLogger(log, every=1, **options)(Model(), BATCH)
        for wrong in (
            {"fps": 0},
            {"format": "avi"},
            {"columns": 0},
            {"seed": -1},
            {"from_ranks": 1},
        ):
            with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
                SampleLogger(log, every=1, **wrong)
    run = distlog.read(tmp_path)
    assert set(run.keys) == {f"train/{key}/rank0" for key in "grey bytes map prompts clip".split()}
    frames, delays, _ = gif(run.media("train/clip/rank0")[0][0])
    assert (frames.shape[1:], sum(delays)) == ((8, 38, 3), 500)
    assert pixels(run.media("train/grey/rank0")[0][0]).shape == (8, 38, 3)
