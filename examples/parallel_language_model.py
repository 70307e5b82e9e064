"""A byte-level transformer under FSDP2 and tensor parallelism, with sharded checkpoints.

torchrun --nproc-per-node 4 examples/parallel_language_model.py --steps 50
torchrun --nproc-per-node 4 examples/parallel_language_model.py --steps 100    # carries on

Every rank runs the same logging lines. Each checkpoint is scored by a process of its own, which
adds its results to the run. Without GPUs it needs a torch newer than 2.6.
"""

import argparse
import inspect
import math
import random
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from digits import start_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import distlog

LENGTH, WIDTH, HEAD_WIDTH, PADDING = 64, 64, 16, 0
BATCH, MICRO_BATCHES = 32, 2  # the lines in a step, over all ranks, and a rank's passes over them
SOURCES = {"argparse": argparse, "inspect": inspect}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.before_mlp = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        heads = self.qkv(self.before_attention(hidden)).unflatten(2, (-1, 3, HEAD_WIDTH))
        mixed = F.scaled_dot_product_attention(*heads.permute(3, 0, 2, 1, 4), is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.down(F.gelu(self.up(self.before_mlp(hidden))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 256, bias=False)

    def forward(self, ids):
        hidden = self.bytes(ids) + self.places(torch.arange(LENGTH, device=ids.device))
        return self.head(self.blocks(hidden))


def parallelize(model, mesh):
    plan = dict.fromkeys(["qkv", "up"], ColwiseParallel())
    plan |= dict.fromkeys(["out", "down"], RowwiseParallel())
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], plan)
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"], reshard_after_forward=True)


def load_lines():
    """Padded lines of two of Python's own modules, for training and for validation.

    A row's first column is its source's position in SOURCES.
    """
    rows = [
        [source, *text.ljust(LENGTH + 1, b"\0")]
        for source, module in enumerate(SOURCES.values())
        for line in inspect.getsourcelines(module)[0]
        if len(text := line.strip().encode()[: LENGTH + 1]) > 1
    ]
    random.Random(0).shuffle(rows)
    return torch.tensor(rows[101:]), torch.tensor(rows[:101])


def batch_at(step, lines):
    return lines[random.Random(step).sample(range(len(lines)), BATCH)]


def token_losses(model, rows):
    """The loss of each position, and which of them are not padding."""
    targets = rows[:, 2:]
    return F.cross_entropy(model(rows[:, 1:-1]).mT, targets, reduction="none"), targets != PADDING


def training_state(model, optimizer, log):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "log": log}


def train(args, device):
    shape = distlog.world_size() // args.tp, args.tp
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
    replica, replicas = mesh["dp"].get_local_rank(), mesh["dp"].size()
    torch.manual_seed(0)
    model = Transformer().to(device)
    flops_per_token = 6 * sum(parameter.numel() for parameter in model.parameters())
    parallelize(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False)
    train_lines, val_lines = load_lines()
    checkpoints = Path(args.out, "checkpoints")
    evaluators = []

    with distlog.Logger(
        args.out,
        mesh=mesh,  # so what the ranks of one tensor-parallel group all report counts once
        every=args.every,
        total_steps=args.steps,
        config=args,
        peak_flops=args.peak_flops,
    ) as log:
        log.derive("perplexity", lambda row: math.exp(row["loss"]))  # of the mean over all ranks
        if saved := sorted(checkpoints.glob("*/.metadata")):
            state = training_state(model, optimizer, log)
            dcp.load(state, checkpoint_id=saved[-1].parent)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )

        for step in log.iterate(range(log.global_step + 1, args.steps + 1)):
            batch = batch_at(step, train_lines).to(device)
            own = batch.tensor_split(replicas)[replica]
            # FSDP averages the replicas' gradients, so this gives every token the same weight.
            mean_tokens = (batch[:, 2:] != PADDING).sum() / replicas
            for rows in own.tensor_split(MICRO_BATCHES):
                losses, real = token_losses(model, rows)
                ((losses * real).sum() / mean_tokens).backward()
                log.scalar("loss", losses, weight=real)  # a mean over tokens, not over batches
                log.scalar("loss", losses, weight=real, by=rows[:, :1], names=list(SOURCES))
                log.scalar("padding", ~real, op="sum")
                log.distribution("length", real.sum(1))
            if log.due:  # the same on every rank, as this collective needs
                log.scalars(distlog.grad_stats(model, depth=2))
            optimizer.step()
            optimizer.zero_grad()
            tokens = (own[:, 2:] != PADDING).sum()  # stays on the device
            log.step(tokens=tokens, flops=flops_per_token * len(own) * LENGTH)

            if step % args.save_every == 0 or step == args.steps:
                with log.phase("val") as val, distlog.evaluating(model):
                    rows = val_lines.tensor_split(replicas)[replica].to(device)
                    losses, real = token_losses(model, rows)
                    log.scalar("loss", losses, weight=real)
                    log.scalar("tokens", real, op="sum")
                scores = val.reduce()
                checkpoint = checkpoints / f"{step:08}"
                dcp.save(training_state(model, optimizer, log), checkpoint_id=checkpoint)
                if distlog.is_rank_zero():
                    log.info("saved %s, which scores %s", checkpoint, scores)
                    command = [sys.executable, __file__, "--out", args.out, "--score", checkpoint]
                    evaluators.append(subprocess.Popen(command))
        if any(evaluator.wait() for evaluator in evaluators):
            raise RuntimeError("an evaluator failed")


def score(out, checkpoint):
    """This could run on any host that sees the directory, during the training or after it."""
    model = Transformer()
    dcp.load({"model": model.state_dict()}, checkpoint_id=checkpoint, no_dist=True)
    rows = load_lines()[1]
    with distlog.attach(out, "eval", sinks=()) as log, distlog.evaluating(model):
        targets = rows[:, 2:]
        correct = model(rows[:, 1:-1]).argmax(2) == targets
        log.scalar("eval/accuracy", correct, weight=targets != PADDING, step=int(checkpoint.name))


def parse(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/language_model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--tp", type=int, default=2, help="ranks in a tensor-parallel group")
    parser.add_argument("--peak-flops", type=float, default=1e11, help="of one device")
    parser.add_argument("--score", type=Path, help="score this checkpoint, and do not train")
    return parser.parse_args(arguments)


def main():
    args = parse()
    if args.score:
        score(args.out, args.score)
    else:
        train(args, start_ranks())
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
