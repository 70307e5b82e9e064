"""A raw-DDP digit classifier with exact cross-rank logging.

torchrun --nproc-per-node 2 examples/ddp_digits.py
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import classifier, load, start_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import distlog


def validate(log, model, dataset, device):
    loader = DataLoader(dataset, batch_size=64, sampler=DistributedSampler(dataset, shuffle=False))
    with log.phase("val") as val, distlog.evaluating(model):
        for (x, y), n in distlog.unpadded(loader):  # n leaves out the sampler's padding
            logits, y = model(x.to(device)), y.to(device)
            log.scalar("loss", F.cross_entropy(logits, y, reduction="none")[:n])
            log.scalar("accuracy", (logits.argmax(1) == y)[:n])
    return val.reduce()  # a collective: every rank gets the same numbers


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/digits")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lr", type=float, default=3e-3)
    args = parser.parse_args()

    device = start_ranks()
    train_set, val_set = load()
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)
    model = DistributedDataParallel(classifier().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)

    steps = args.epochs * len(loader)
    # start_step=0 says that starting afresh in a used directory is meant.
    with distlog.Logger(args.out, every=20, start_step=0, total_steps=steps, config=args) as log:
        for epoch in range(args.epochs):
            sampler.set_epoch(epoch)
            for x, y in log.iterate(loader):
                with log.timer("forward"):
                    loss = F.cross_entropy(model(x.to(device)), y.to(device))
                with log.timer("backward"):
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                log.scalar("loss", loss, weight=len(x))
                log.step(samples=len(x))
            if (epoch + 1) % 5 == 0 or epoch + 1 == args.epochs:
                log.check_replicas(model)  # an alert if the ranks' weights have drifted apart
                accuracy = validate(log, model, val_set, device)["val/accuracy"]

    tensorboard = Path(sys.executable).with_name("tensorboard")
    distlog.rank_zero_print(f"Accuracy {accuracy:.1%}. To see the curves, run:")
    distlog.rank_zero_print(f"  {tensorboard} --logdir {Path(args.out).absolute()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
