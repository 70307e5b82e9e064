"""Images beside TensorBoard's own writer, and GIFs beside imageio's defaults."""

import time

import imageio.v3 as imageio
import numpy as np
import torch

import distlog
from distlog.media.formats import encode_gif
from scripts.bench.turns import compare, has, repeated, resident_mib, say, take_turns


def main(scratch):
    if not has("sklearn"):  # for its two photographs
        return
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    crops = [photos[i % 2][10 * i : 10 * i + 256, 24 * i : 24 * i + 256] for i in range(16)]
    batch = torch.tensor(np.stack(crops)).permute(0, 3, 1, 2).contiguous() / 255
    images(scratch, batch)
    gif(np.stack([photos[0][4 * i : 4 * i + 256, 8 * i : 8 * i + 256] for i in range(32)]))

    distlog.peak_memory("cpu", reset=True)
    before = resident_mib()
    with distlog.Logger(scratch / "flood", sinks=()) as log:
        for step in range(1000):
            log.images("photos", batch, step=step)
    written = len(distlog.read(scratch / "flood").media("photos"))
    extra = distlog.peak_memory("cpu") / 2**20 - before
    say(f"  1,000 batches with no pause: {written:,} written, peak extra memory {extra:.0f} MiB")


def images(scratch, batch):
    from torch.utils.tensorboard import SummaryWriter

    def wait_and_cpu(call, finish):
        began, began_cpu = time.perf_counter(), time.process_time()
        call()
        wait = time.perf_counter() - began
        finish()
        return wait, time.process_time() - began_cpu

    log = distlog.Logger(scratch / "images", sinks="tensorboard")
    with log, SummaryWriter(scratch / "peer") as writer:
        results = take_turns(
            {
                # Half a second is ample to reach the disk, and its idle polling is counted too.
                "distlog": lambda: wait_and_cpu(
                    lambda: log.images("photos", batch), lambda: time.sleep(0.5)
                ),
                "add_images": lambda: wait_and_cpu(
                    lambda: writer.add_images("photos", batch), writer.flush
                ),
            }
        )
    for place, work in enumerate(("the caller's wait", "CPU until on disk and in TensorBoard")):
        part = {name: [pair[place] for pair in pairs] for name, pairs in results.items()}
        compare(f"images, 16 photographs of 256x256, {work}", part, faster=["add_images"])


def gif(clip):
    encoders = {
        "distlog": lambda: encode_gif(clip, 8),
        "imageio": lambda: imageio.imwrite("<bytes>", clip, extension=".gif"),
    }
    results = take_turns({name: repeated(encode, 1) for name, encode in encoders.items()}, 5)
    compare("GIF, 32 frames of 256x256", results, faster=["imageio"])
    for name, encode in encoders.items():
        error = imageio.imread(encode(), extension=".gif")[..., :3] - clip.astype(float)
        say(f"    PSNR {10 * np.log10(255**2 / np.mean(error**2)):.1f} dB with {name}")
