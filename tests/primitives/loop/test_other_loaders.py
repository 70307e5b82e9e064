"""`unpadded` on the loaders of accelerate, transformers, torchdata and Fabric."""

import copy
import itertools
import os

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import distlog
from tests.support.ranks import on_ranks, raised

RANKS = 3
MODES = "dispatch_batches split_batches even_batches use_seedable_sampler use_stateful_dataloader"


class Stream(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Backwards(data.Sampler):
    def __len__(self):
        return 11

    def __iter__(self):
        return reversed(range(11))


def real(batches):
    rows = []
    for batch, n in batches:
        assert 0 <= n <= len(batch)
        rows += batch[:n].tolist()
    return rows


def evaluate_in_every_mode(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", HF_HUB_OFFLINE="1")
    from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

    def prepare(loader, **modes):
        config = DataLoaderConfiguration(**modes)
        return Accelerator(cpu=True, dataloader_config=config).prepare(loader)

    torch.manual_seed(0)
    seen = {}  # each case's rows on this rank, and those of all ranks together, or their number
    for *flags, drop_last in itertools.product([False, True], repeat=6):
        modes = dict(zip(MODES.split(), flags, strict=True))
        per_round, shuffle = 6 if modes["split_batches"] else 18, modes["use_seedable_sampler"]
        for length in (18, 19, 25, 35) if drop_last else (1, 5, 18, 19, 25, 31, 35):
            loader = data.DataLoader(range(length), 6, shuffle, drop_last=drop_last)
            loader = prepare(loader, **modes)
            kept = length - length % per_round * drop_last
            case = f"{modes} {drop_last=} {length=}"
            expected = kept if shuffle and drop_last else range(kept)
            for epoch in range(2 if length == 25 else 1):
                seen[case, epoch] = real(distlog.unpadded(loader)), expected
            if length < 25 or drop_last or shuffle:
                continue
            # Under dispatch accelerate skips one of rank 0's reads, and not a round of them.
            first = 6 if modes["dispatch_batches"] else per_round
            skipping = distlog.unpadded(skip_first_batches(loader, 1))
            seen[case, "skipped"] = real(skipping), range(first, length)
            repeats_on_resume = (
                modes["dispatch_batches"] and modes["split_batches"]
            )  # its own doing
            if modes["use_stateful_dataloader"] and not repeats_on_resume:
                rows = real(itertools.islice(distlog.unpadded(loader), 1))
                resumed = prepare(data.DataLoader(range(length), 6), **modes)
                resumed.load_state_dict(copy.deepcopy(loader.state_dict()))
                # A rank that had one batch only would start its next epoch.
                rest = [] if loader.end_of_dataloader else real(distlog.unpadded(resumed))
                seen[case, "resumed"] = rows + rest, range(length)
    for length, split in itertools.product((1, 7, 18, 20), (False, True)):
        loader = prepare(data.DataLoader(Stream(length), 6), split_batches=split)
        seen["stream", length, split] = real(distlog.unpadded(loader)), range(length)
        batches = data.BatchSampler(range(length), 6, False)
        loader = data.DataLoader(torch.arange(length), None, sampler=batches)
        seen["whole batches", length] = real(distlog.unpadded(prepare(loader))), range(length)
        loader = prepare(skip_first_batches(data.DataLoader(range(length + 2), 2), 1))
        seen["skipped first", length] = real(distlog.unpadded(loader)), range(2, length + 2)
    for dispatch in (False, True):
        loader = data.DataLoader(range(11), 2, sampler=Backwards())
        loader = prepare(loader, dispatch_batches=dispatch)
        seen["own sampler", dispatch] = real(distlog.unpadded(loader)), range(11)
    divided = data.DataLoader(range(9), 2, sampler=data.DistributedSampler(range(9)))
    refused = [
        prepare(divided),
        prepare(divided, dispatch_batches=True),
        prepare(data.DataLoader(Stream(9), 2), dispatch_batches=False),
        prepare(data.DataLoader(Stream(9), 2, num_workers=2)),
        prepare(data.DataLoader(range(9), batch_sampler=[[0], [1, 2]])),
        prepare(data.DataLoader(range(9), 1), dispatch_batches=True, split_batches=True),
    ]
    errors = [str(raised(distlog.unpadded, loader)) for loader in refused]
    return seen | evaluate_as_a_trainer(), errors


def evaluate_as_a_trainer():
    from transformers import Trainer, TrainingArguments

    seen = {}
    for order, dispatch in itertools.product(("random", "group_by_length"), (False, True)):
        arguments = TrainingArguments(
            "out",
            use_cpu=True,
            report_to=[],
            per_device_eval_batch_size=2,
            remove_unused_columns=False,
            train_sampling_strategy=order,
            accelerator_config={"dispatch_batches": dispatch},
        )
        dataset = [{"input_ids": [row]} for row in range(11)]
        loader = Trainer(torch.nn.Linear(1, 1), arguments).get_eval_dataloader(dataset)
        batches = ((batch["input_ids"][:, 0], n) for batch, n in distlog.unpadded(loader))
        seen["trainer", order, dispatch] = real(batches), range(11)
    return seen


@pytest.mark.ranks
@pytest.mark.filterwarnings("ignore")
def test_accelerate_and_trainer_give_every_real_row_once():
    results = on_ranks(RANKS, evaluate_in_every_mode)
    for case, (_, expected) in results[0][0].items():
        rows = sorted(row for seen, _ in results for row in seen[case][0])
        if isinstance(expected, int):
            assert len(rows) == len(set(rows)) == expected, case
        else:
            assert rows == list(expected), case
    for _, errors in results:
        assert all("cannot tell which rows are padding" in error for error in errors), errors
        assert all("no DistributedSampler" in error for error in errors[:2])


def stateful(sampler, rank, batch_size=2, **options):
    return StatefulDataLoader(range(13), batch_size, sampler=sampler(range(13), 3, rank), **options)


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("sampler", [data.DistributedSampler, StatefulDistributedSampler])
@pytest.mark.parametrize(("stop", "workers"), [(0, 0), (1, 0), (2, 0), (3, 0), (1, 1)])
def test_a_stateful_loader_resumed_at_any_batch(sampler, stop, workers, tmp_path):
    rows, next_epoch = [], []
    with distlog.Logger(tmp_path, sinks=()) as log:
        for rank in range(3):
            first, second = (stateful(sampler, rank, num_workers=workers) for _ in range(2))
            rows += real(itertools.islice(distlog.unpadded(first), stop))
            batches = distlog.unpadded(log.iterate(second))
            second.load_state_dict(first.state_dict())
            rows += real(batches)
            next_epoch += real(batches)
    assert sorted(rows) == sorted(next_epoch) == list(range(13))


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_loader_inside_fabrics():
    from lightning_fabric import Fabric

    first, second = (stateful(data.DistributedSampler, 2) for _ in range(2))
    next(iter(first))
    wrapped = Fabric(accelerator="cpu").setup_dataloaders(second, use_distributed_sampler=False)
    second.load_state_dict(first.state_dict())
    assert [n for _, n in distlog.unpadded(wrapped)] == [2, 0]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_state_from_another_batch_size_is_refused():
    first, second = (stateful(data.DistributedSampler, 2, size) for size in (3, 1))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(TypeError, match="another batch size"):
        next(iter(distlog.unpadded(second)))


def test_torchdatas_sampler_resumed_under_a_plain_loader():
    sampler = StatefulDistributedSampler(range(13), 3, 2)
    sampler.load_state_dict({"yielded": 1})
    batches = distlog.unpadded(data.DataLoader(range(13), 2, sampler=sampler))
    assert [[n for _, n in batches] for _ in range(2)] == [[2, 1], [2, 2, 0]]
