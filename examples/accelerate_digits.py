"""An accelerate loop with gradient accumulation and resume. Needs `accelerate`.

torchrun --nproc-per-node 2 examples/accelerate_digits.py --epochs 2
torchrun --nproc-per-node 2 examples/accelerate_digits.py --epochs 4    # carries on
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from digits import classifier, load
from torch.utils.data import DataLoader

import distlog

ACCUMULATE = 2


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/accelerate")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    on_cpu = torch.cuda.device_count() < distlog.world_size()
    accelerator = Accelerator(cpu=on_cpu, gradient_accumulation_steps=ACCUMULATE)
    model, (train_set, val_set) = classifier(), load()
    model, optimizer, train_loader, val_loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), 3e-3),
        DataLoader(train_set, batch_size=16, shuffle=True),
        DataLoader(val_set, batch_size=64),
    )

    with distlog.Logger(args.out, every=10, config=args) as log:
        accelerator.register_for_checkpointing(log)
        checkpoint = Path(args.out, "checkpoint")
        if checkpoint.exists():
            accelerator.load_state(checkpoint, map_location="cpu" if on_cpu else "on_device")

        steps_per_epoch = math.ceil(len(train_loader) / ACCUMULATE)
        for epoch in range(log.global_step // steps_per_epoch, args.epochs):
            train_loader.set_epoch(epoch)
            samples = 0
            for x, y in log.iterate(train_loader):
                with accelerator.accumulate(model):
                    loss = F.cross_entropy(model(x), y)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                log.scalar("loss", loss, weight=len(x))
                samples += len(x)
                if accelerator.sync_gradients:  # the optimizer has really stepped
                    log.step(samples=samples)
                    samples = 0
            with log.phase("val"), distlog.evaluating(model):
                for (x, y), n in distlog.unpadded(val_loader):
                    correct = (model(x).argmax(1) == y)[:n]
                    log.scalar("accuracy", correct)
                    log.scalar("correct", correct, by=y[:n], names=range(10), op="sum")
            accelerator.save_state(checkpoint)
    accelerator.end_training()


if __name__ == "__main__":
    main()
