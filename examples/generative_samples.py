"""Every kind of media, from a variational autoencoder of digits. Needs the `media` extra.

torchrun --nproc-per-node 2 examples/generative_samples.py
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import load, start_ranks
from matplotlib.figure import Figure
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distlog

LATENTS, SAMPLE_RATE = 8, 16_000


def enlarged(images):
    return F.interpolate(images, scale_factor=8)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 2 * LATENTS)
        )
        self.decoder = nn.Sequential(
            nn.Linear(LATENTS, 128),
            nn.SiLU(),
            nn.Linear(128, 64),
            nn.Sigmoid(),
            nn.Unflatten(1, (1, 8, 8)),
        )

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        decoded = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return (decoded - x).square().sum((1, 2, 3)) + 0.05 * divergence

    def encode(self, x):
        return self.encoder(x)[:, :LATENTS]

    def log_images(self, x):
        return {"input": enlarged(x), "reconstruction": enlarged(self.decoder(self.encode(x)))}

    def log_videos(self, x, frames):
        start, end = self.encode(x[:8]).chunk(2)
        walk = [self.decoder(start.lerp(end, t / (frames - 1))) for t in range(frames)]
        return {"interpolation": torch.stack([enlarged(frame) for frame in walk], dim=2)}


def log_everything_else(log, model, x, labels):
    own = model.decoder(torch.randn(8, LATENTS, device=x.device))
    both = distlog.gather({"images": own, "captions": [f"rank {distlog.rank()}"] * len(own)})
    log.images("samples", both["images"], captions=both["captions"], columns=8, scale=8)
    log.images("own_samples", own, scale=8, from_ranks="all")

    latents = model.encode(x)
    decoded = model.decoder(latents)
    error = (decoded - x).abs()
    log.images(
        "errors",
        x,
        decoded,
        error,
        value_range=[(0, 1), (0, 1), "each"],
        cmap="magma",
        titles=["input", "output", "error"],
        captions=labels,
        limit=9,
        columns=3,
        scale=8,
    )
    log.table("digits", {"label": labels[:9], "error": error[:9].mean((1, 2, 3))})
    log.histogram("latents", latents)
    names = [f"z{i}" for i in range(LATENTS)]
    log.heatmap(
        "latent_correlation",
        latents.T.corrcoef(),
        x_labels=names,
        y_labels=names,
        value_range=(-1, 1),
        cmap="RdBu_r",
    )
    log.bars("latent_spread", latents.std(0), x_range=(0, LATENTS))
    log.text("summary", f"latents of <{len(x)}> digits:\n{latents.mean(0).cpu().numpy().round(2)}")
    if distlog.is_rank_zero():  # only the writer's figure is used, so the others skip drawing it
        figure = Figure(figsize=(4, 4))
        figure.add_subplot().scatter(*latents[:, :2].T.cpu(), c=labels, cmap="tab10", s=8)
        log.figure("latent_plane", figure)

    # Digits as sound: each row of pixels sets the loudness of one tone.
    time = torch.arange(SAMPLE_RATE, device=x.device) / SAMPLE_RATE
    pitches = torch.linspace(6000, 1000, 8, device=x.device)
    loudness = decoded[:4, 0].repeat_interleave(SAMPLE_RATE // 8, 2)
    sounds = (loudness * torch.sin(2 * torch.pi * pitches[:, None] * time)).mean(1)
    log.audio("sounds", sounds, sample_rate=SAMPLE_RATE, layout="b t", captions=labels[:4])
    log.video(
        "talkie", decoded[:4], fps=1, scale=24, audio=sounds.flatten(), sample_rate=SAMPLE_RATE
    )
    window = torch.hann_window(128, device=x.device)
    magnitude = torch.stft(sounds[0], 128, window=window, return_complex=True).abs()
    log.spectrogram("spectrum", 20 * magnitude.log10(), scale="db")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/samples")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--sinks", nargs="+", default=["console", "tensorboard"])
    args = parser.parse_args()

    device = start_ranks()
    torch.manual_seed(distlog.rank())
    (images, _), (val_images, val_labels) = (dataset.tensors for dataset in load())
    model = Autoencoder().to(device)
    ddp, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 3e-3)

    with distlog.Logger(
        args.out, start_step=0, total_steps=args.steps, config=args, sinks=args.sinks
    ) as log:
        schedule = distlog.Every(200, warmup=True, first=True)
        samples = distlog.SampleLogger(
            log, every=schedule, value_range=(0, 1), seed=0, columns=4, videos_kwargs={"frames": 16}
        )
        shown = val_images[:8].to(device)
        samples(ddp, shown)  # before the first step
        for _ in range(args.steps):
            losses = ddp(images[torch.randint(len(images), (64,))].to(device))
            losses.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            log.scalar("loss", losses)
            log.step(samples=len(losses))
            samples(ddp, shown)
        with log.phase("val"), distlog.evaluating(model, seed=0):
            log_everything_else(log, model, val_images.to(device), val_labels)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
