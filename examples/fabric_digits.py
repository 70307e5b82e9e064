"""A Fabric loop with gradient accumulation and resume. Needs the `fabric` extra.

python examples/fabric_digits.py --epochs 2
python examples/fabric_digits.py --epochs 4    # carries on from the checkpoint

With --sharded, the model and its checkpoint are sharded over the ranks. Without GPUs, that needs a
torch newer than 2.6.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import classifier, load
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import distlog


def shard(model, mesh):
    fully_shard(model, mesh=mesh["data_parallel"])
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/fabric")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--sharded", action="store_true")
    args = parser.parse_args()

    # It starts at its first recording call, so it can be made before the launch.
    log = distlog.Logger(args.out, every=5, config=args)
    fabric = Fabric(
        accelerator="cuda" if torch.cuda.device_count() >= args.devices else "cpu",
        devices=args.devices,
        strategy=ModelParallelStrategy(shard, args.devices, 1) if args.sharded else "auto",
        loggers=distlog.FabricLogger(log),
    )
    fabric.launch()

    model = fabric.setup_module(classifier())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 3e-3))
    train_set, val_set = load()
    train_loader, val_loader = fabric.setup_dataloaders(
        DataLoader(train_set, batch_size=16, shuffle=True), DataLoader(val_set, batch_size=64)
    )
    # The Logger's state goes in as plain data: from a sharded checkpoint, fabric.load would
    # replace the Logger itself, and never call its load_state_dict.
    state = {"model": model, "optimizer": optimizer, "log": log.state_dict(), "epoch": 0, "step": 0}
    checkpoint = Path(args.out, "last.ckpt")
    if checkpoint.exists():
        fabric.load(checkpoint, state)
    log.load_state_dict(state["log"])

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
                    state["step"] += 1
                    fabric.log("lr", optimizer.param_groups[0]["lr"], step=state["step"])
                    log.step(samples=samples)  # for the rates and totals; it ends the same step
                    samples = 0
            with log.phase("val"), distlog.evaluating(model):
                for (x, y), n in distlog.unpadded(val_loader):
                    log.scalar("accuracy", (model(x).argmax(1) == y)[:n])
            if args.sharded:
                model.module.reshard()  # a forward with no backward leaves the weights gathered
            state.update(epoch=state["epoch"] + 1, log=log.state_dict())
            fabric.save(checkpoint, state)


if __name__ == "__main__":
    main()
