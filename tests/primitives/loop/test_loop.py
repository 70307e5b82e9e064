import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import distlog
from distlog import Every


@pytest.mark.parametrize(
    ("every", "steps"),
    [
        (Every(10), [10, 20]),
        (Every(10, first=True), [0, 10, 20]),
        (Every(8, warmup=True), [1, 2, 4, 8, 16]),
        (Every(0, warmup=True, first=True), []),
    ],
)
def test_every(every, steps):
    assert [step for step in range(-2, 21) if every(step)] == steps


def test_every_refuses_nonsense():
    with pytest.raises(ValueError, match="at least 0"):
        Every(-1)
    with pytest.raises(TypeError, match="integer"):
        Every(2.5)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [None, 1, 2, 8])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_unpadded_yields_each_row_once(size, batch_size, shuffle):
    rows, lengths = [], set()
    for rank in range(size):
        sampler = data.DistributedSampler(range(5), size, rank, shuffle=shuffle)
        batches = distlog.unpadded(data.DataLoader(range(5), batch_size, sampler=sampler))
        assert len(list(batches)) == len(batches)
        lengths.add(len(batches))
        rows += [row for batch, n in batches for row in np.atleast_1d(batch)[:n].tolist()]
    assert sorted(rows) == [0, 1, 2, 3, 4]
    assert len(lengths) == 1


def test_unpadded_with_samplers_that_never_pad_or_that_drop():
    def counts(**options):
        return [n for _, n in distlog.unpadded(data.DataLoader(range(5), 2, **options))]

    assert counts() == counts(shuffle=True) == [2, 2, 1]
    assert counts(drop_last=True) == [2, 2]
    assert counts(sampler=data.DistributedSampler(range(5), 2, 0, drop_last=True)) == [2]


def test_unpadded_sees_through_iterate_and_tqdm(tmp_path):
    from tqdm import tqdm

    loader = data.DataLoader(range(5), 2, sampler=data.DistributedSampler(range(5), 2, 1))
    with distlog.Logger(tmp_path, sinks=()) as log:
        batches = distlog.unpadded(tqdm(log.iterate(loader), disable=True))
        assert [n for _, n in batches] == [2, 0]


def test_unpadded_refuses_what_it_cannot_know():
    class Repeating(data.DistributedSampler):
        def __iter__(self):
            return iter([0, 0])

    for loader in (
        [1, 2],
        data.DataLoader(range(4), sampler=Repeating(range(4), 2, 0)),
        data.DataLoader(range(4), batch_sampler=[[0, 1]]),
        data.DataLoader(data.ChainDataset([])),
    ):
        with pytest.raises(TypeError, match=r"cannot tell which rows.*leave unpadded out"):
            distlog.unpadded(loader)


def test_evaluating_restores_each_submodule_even_on_error():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2).eval())
    with pytest.raises(KeyError), distlog.evaluating(model):
        assert not torch.is_grad_enabled()
        assert not any(module.training for module in model.modules())
        raise KeyError
    assert [module.training for module in model.modules()] == [True, True, False]
    assert torch.is_grad_enabled()


def test_evaluating_with_autocast():
    model = nn.Linear(2, 2)
    with distlog.evaluating(model, autocast=torch.bfloat16):
        assert model(torch.ones(2)).dtype == torch.bfloat16
        with distlog.evaluating(model, autocast=False):
            assert model(torch.ones(2)).dtype == torch.float32


def test_evaluating_seeds_by_rank_and_leaves_the_random_state_alone(monkeypatch):
    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed_all(seed):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)

    monkeypatch.setenv("RANK", "2")
    seed_all(12)
    inside = draw()
    seed_all(0)
    outside = draw()
    seed_all(0)
    with distlog.evaluating(seed=10):
        assert draw() == inside
    assert draw() == outside
