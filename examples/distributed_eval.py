"""Gathering predictions into dataset order, for a score that is not a mean. No Logger.

torchrun --nproc-per-node 3 examples/distributed_eval.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import classifier, load, start_ranks
from sklearn.metrics import f1_score
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import distlog


def main():
    device = start_ranks()
    train_set, val_set = load()
    model = classifier().to(device)
    ddp, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in DataLoader(train_set, batch_size=16, sampler=DistributedSampler(train_set)):
        F.cross_entropy(ddp(x.to(device)), y.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    loader = DataLoader(val_set, batch_size=50, sampler=DistributedSampler(val_set, shuffle=False))
    with distlog.Timer() as timer, distlog.evaluating(model):
        own = torch.cat([model(x.to(device)).argmax(1) for x, _ in loader])
    predictions = distlog.gather(own, order="interleave", length=len(val_set))
    cost = distlog.spread({"seconds": timer.seconds, "peak MiB": distlog.peak_memory() / 2**20})

    if distlog.is_rank_zero():
        images, labels = val_set.tensors
        with distlog.evaluating(model):
            alone = model(images.to(device)).argmax(1)
        print(f"macro F1, gathered:    {f1_score(labels, predictions.cpu(), average='macro')}")
        print(f"macro F1, one process: {f1_score(labels, alone.cpu(), average='macro')}")
        for name, (_, median, _, highest, rank) in cost.items():
            print(f"{name}: median {median:.4g}, highest {highest:.4g} on rank {rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
