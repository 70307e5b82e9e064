"""A byte-level transformer under FSDP2, with gradient accumulation over lines of unequal length.

torchrun --nproc-per-node 2 examples/fsdp_language_model.py

Without GPUs it needs a torch newer than 2.6, whose FSDP2 does not run on the CPU.
"""

import argparse
import inspect
import math
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import start_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distlog

LENGTH, WIDTH, PADDING = 64, 64, 0
SOURCES = {"argparse": argparse, "inspect": inspect}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, ids):
        hidden = self.bytes(ids) + self.places(torch.arange(LENGTH, device=ids.device))
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=ids.device)
        for block in self.blocks:
            hidden = block(hidden, causal, is_causal=True)
        return self.head(hidden)


def micro_batches(count, device):
    """Endless groups of `count` batches of padded lines, from two of Python's own modules.

    A row's first column is its source's position in SOURCES.
    """
    rows = torch.tensor(
        [
            [source, *text.ljust(LENGTH + 1, b"\0")]
            for source, module in enumerate(SOURCES.values())
            for line in inspect.getsourcelines(module)[0]
            if len(text := line.strip().encode()[: LENGTH + 1]) > 1
        ]
    )
    chooser = random.Random(distlog.rank())
    while True:
        yield [rows[chooser.sample(range(len(rows)), 8)].to(device) for _ in range(count)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/language_model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--peak-flops", type=float, default=1e11, help="of one device")
    args = parser.parse_args()

    device = start_ranks()
    torch.manual_seed(0)
    model = Transformer().to(device)
    flops_per_token = 6 * sum(parameter.numel() for parameter in model.parameters())
    mesh = init_device_mesh(device.type, (distlog.world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    with distlog.Logger(
        args.out,
        every=10,
        start_step=0,
        total_steps=args.steps,
        config=args,
        peak_flops=args.peak_flops,
    ) as log:
        log.derive("perplexity", lambda row: math.exp(row["loss"]))  # of the mean over all ranks
        groups = log.iterate(micro_batches(args.accumulate, device))
        for _ in range(args.steps):
            group = next(groups)
            tokens = sum((rows[:, 2:] != PADDING).sum() for rows in group)  # stays on the device
            # FSDP averages the ranks' gradients, so dividing by the mean of their token counts
            # gives every token the same weight.
            all_tokens = tokens.clone()
            dist.all_reduce(all_tokens)
            mean_tokens = all_tokens / distlog.world_size()
            for rows in group:
                source, inputs, targets = rows[:, :1], rows[:, 1:-1], rows[:, 2:]
                losses = F.cross_entropy(model(inputs).mT, targets, reduction="none")
                real = targets != PADDING
                ((losses * real).sum() / mean_tokens).backward()
                log.scalar("loss", losses, weight=real)  # a mean over tokens, not over batches
                log.scalar("loss", losses, weight=real, by=source, names=list(SOURCES))
                log.distribution("length", real.sum(1))
            if log.due:  # the same on every rank, as this collective needs
                log.scalars(distlog.grad_stats(model, depth=2))
            optimizer.step()
            optimizer.zero_grad()
            log.step(tokens=tokens, flops=flops_per_token * sum(r[:, 2:].numel() for r in group))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
