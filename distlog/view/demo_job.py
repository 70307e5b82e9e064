"""The demo's training script: an autoencoder of coloured blobs."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import distlog
from distlog.job.checks import is_installed

STEPS, SIZE = 400, 24


def blobs(centres: torch.Tensor, colours: torch.Tensor) -> torch.Tensor:
    axis = torch.linspace(0, 1, SIZE, device=centres.device)
    down, across = ((axis - centres[:, i, None]).square() for i in (0, 1))
    brightness = torch.exp(-(down[:, :, None] + across[:, None, :]) / 0.04)
    return colours[:, :, None, None] * brightness[:, None]


def random_blobs(count: int, device: torch.device) -> torch.Tensor:
    return blobs(torch.rand(count, 2, device=device), torch.rand(count, 3, device=device))


def validate(log: distlog.Logger, model: nn.Module, device: torch.device) -> None:
    with log.phase("val"), distlog.evaluating(model, seed=1000):
        x = random_blobs(64, device)
        y = model(x)
        losses = (y - x).square().mean((1, 2, 3))
        log.scalar("loss", losses)
        log.images(
            "reconstruction",
            x,
            y,
            (y - x).abs().mean(1, keepdim=True),
            value_range=[(0, 1), (0, 1), "each"],
            cmap="magma" if is_installed("matplotlib") else None,
            titles=["input", "output", "error"],
            captions=[f"loss {loss:.5f}" for loss in losses.tolist()],
            limit=6,
            columns=2,
            scale=4,
        )
        angle = torch.linspace(0, 2 * torch.pi, 24, device=device)
        path = 0.5 + 0.3 * torch.stack([angle.sin(), angle.cos()], 1)
        orbit = blobs(path, torch.tensor([[1, 0.6, 0.2]], device=device))
        log.video("orbit", orbit, model(orbit), fps=12, scale=8, titles=["input", "output"])


def main(directory: str) -> None:
    on_gpu = torch.cuda.device_count() >= distlog.world_size()
    device = torch.device("cuda", distlog.local_rank()) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(distlog.rank())
    pixels = 3 * SIZE * SIZE
    layers = nn.Flatten(), nn.Linear(pixels, 64), nn.GELU(), nn.Linear(64, pixels)
    model = nn.Sequential(*layers, nn.Unflatten(1, (3, SIZE, SIZE))).to(device)
    ddp = nn.parallel.DistributedDataParallel(model)
    config = {"lr": 1e-3, "batch_size": 32}
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    batches = (random_blobs(int(config["batch_size"]), device) for _ in range(STEPS))

    with distlog.Logger(
        directory, every=20, start_step=0, total_steps=STEPS, config=config, name="demo"
    ) as log:
        for x in log.iterate(batches):
            with log.timer("forward"):
                loss = (ddp(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            log.scalar("loss", loss, weight=len(x))
            log.step(samples=len(x))
            if log.global_step % 100 == 0:
                validate(log, model, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
