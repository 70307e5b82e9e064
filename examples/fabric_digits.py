"""A Fabric loop with gradient accumulation and resume. Needs the `fabric` extra.

python examples/fabric_digits.py --epochs 2
python examples/fabric_digits.py --epochs 4    # carries on from the checkpoint
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import classifier, load
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

import distlog


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/fabric")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=2)
    args = parser.parse_args()

    # It starts at its first recording call, so it can be made before the launch.
    log = distlog.Logger(args.out, every=5, config=args)
    fabric = Fabric(
        accelerator="cuda" if torch.cuda.device_count() >= args.devices else "cpu",
        devices=args.devices,
        loggers=distlog.FabricLogger(log, clock="log"),
    )
    fabric.launch()

    model = classifier()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 3e-3))
    train_set, val_set = load()
    train_loader, val_loader = fabric.setup_dataloaders(
        DataLoader(train_set, batch_size=16, shuffle=True), DataLoader(val_set, batch_size=64)
    )
    state = {"model": model, "optimizer": optimizer, "log": log, "epoch": 0}
    checkpoint = Path(args.out, "last.ckpt")
    if checkpoint.exists():
        fabric.load(checkpoint, state)

    with log:
        while state["epoch"] < args.epochs:
            samples = 0
            for index, (x, y) in enumerate(log.iterate(train_loader), 1):
                ends_step = index % args.accumulate == 0 or index == len(train_loader)
                with fabric.no_backward_sync(model, enabled=not ends_step):
                    loss = F.cross_entropy(model(x), y)
                    fabric.backward(loss / args.accumulate)
                log.scalar("loss", loss, weight=len(x))  # unlike fabric.log, no .item()
                samples += len(x)
                if ends_step:
                    optimizer.step()
                    optimizer.zero_grad()
                    fabric.log("lr", optimizer.param_groups[0]["lr"])
                    log.step(samples=samples)
                    samples = 0
            with log.phase("val"), distlog.evaluating(model):
                for (x, y), n in distlog.unpadded(val_loader):
                    log.scalar("accuracy", (model(x).argmax(1) == y)[:n])
            state["epoch"] += 1
            fabric.save(checkpoint, state)


if __name__ == "__main__":
    main()
