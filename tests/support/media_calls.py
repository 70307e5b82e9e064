"""Media calls that the tests of the real device and of the simulated one both make."""

import importlib.util

import torch

import distlog
from tests.support.pictures import pixels

HAS_AV = importlib.util.find_spec("av") is not None


def make_inputs(device):
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(4, 5, 4, 16, 16, generator=generator)
    inputs = {
        "rgb": noise[:, 0, :3],
        "latents": 6 * noise[:, 0].bfloat16() - 3,
        "clips": noise[:, :, :3],
        "sound": noise.view(4, 1, -1) - 0.5,
        "matrix": noise[0, 0, 0, :4, :4],
        "labels": torch.tensor([7, 1, 2, 1000]),
        "mean": torch.tensor([0.1, 0.2, 0.3]),
        "bounds": torch.tensor([-1.0, 1.0]),
    }
    return {name: tensor.to(device, copy=True) for name, tensor in inputs.items()}


def log_everything(log, rgb, latents, clips, sound, matrix, labels, mean, bounds):
    """Every media call with every option, given as a tensor wherever it can be one."""
    low, high = bounds
    log.images("normalised", rgb, mean=mean, std=mean + 0.25, captions=labels)
    log.images("ranges", rgb, rgb, value_range=["each", (low, 1)], titles=labels[:2], scale=2)
    log.images("latents", latents, value_range="each", cmap="magma", captions=list(labels))
    log.images("list", list(rgb), value_range=bounds, limit=3, columns=3)
    log.images("labels", rgb, (20 * rgb[:, 0]).long(), rgb[:, 1] > 0.5, mean=mean, std=1)
    log.images("strips", clips, layout="b t c h w", mean=list(mean), std=0.5)
    log.video("clips", clips, format="gif", value_range="each", captions=labels, titles=["a"])
    log.video("stills", list(latents[:, :1]), format="gif", value_range="each", cmap="gray")
    if HAS_AV:
        log.video("talkie", clips, audio=sound[0], sample_rate=8000, value_range=(low, high))
    log.audio("batch", sound, sample_rate=8000, captions=labels, limit=3)
    log.audio("rows", sound[:, 0].T, sample_rate=8000, layout="t b")
    log.heatmap(
        "map", matrix, x_labels=labels, y_labels=list(labels), value_range=bounds, cmap="hot"
    )
    log.spectrogram("spectrogram", matrix.log(), scale="log")
    log.bars("bars", [*mean, 0.5], x_range=(low, high))
    log.histogram("histogram", latents.permute(3, 2, 1, 0))
    log.histogram("ragged", [rgb, matrix, mean[:0], mean])
    log.histogram("scalars", list(mean))
    log.table("table", {"prompt": list("abcd"), "label": labels, "score": list(matrix[0])})

    class Model(torch.nn.Module):
        def log_images(self, batch, split):
            return {"x": batch, "loss": batch.mean()}

    distlog.SampleLogger(log, every=1, value_range=(0, 1))(Model(), rgb)


def stored(directory):
    """What a run holds, by key, in a form that can be compared."""
    found = {}
    for event in distlog.read(directory).events:
        if isinstance(event, distlog.sinks.Media):
            is_still = event.kind == "image"
            content = pixels(event.path) if is_still else event.path.read_bytes(), event.captions
        else:
            content = getattr(event, "counts", None), getattr(event, "columns", None)
        found.setdefault(event.key, []).append(content)
    return found


def large_calls(device):
    """Calls by name whose data would take over 64 MiB to convert at once. They own no memory."""

    def of(dtype, *shape):
        return torch.ones(shape[-1], device=device).to(dtype).expand(shape)

    clip, wide = of(torch.bfloat16, 1, 3, 20, 480, 720), of(torch.float64, 3, 2048, 2048)
    deep, bytes_ = of(torch.uint16, 4200, 4200), of(torch.uint8, 6, 3, 2048, 2048)
    eighths, mean = of(torch.float8_e4m3fn, 4200, 4200), of(torch.float32, 3)
    stills, sound = [of(torch.float32, 3, 256, 256)] * 90, of(torch.float16, 2, 2**13, 1024)
    return {
        "video": lambda log: log.video("x", clip, layout="b c t h w", mean=mean, std=mean),
        "float64": lambda log: log.images("x", wide.permute(2, 1, 0), value_range="each"),
        "uint16": lambda log: log.images("x", deep, value_range=(0, mean[0])),
        "uint8": lambda log: log.images("x", bytes_),
        "labels": lambda log: log.images("x", deep[None]),
        "stills": lambda log: log.video("x", stills),
        "audio": lambda log: log.audio("x", sound[0].T, sample_rate=8000, layout="b t", limit=None),
        "heatmap": lambda log: log.heatmap("x", eighths),
        "histogram": lambda log: log.histogram("x", eighths.T),
        "list": lambda log: log.histogram("x", stills),
    }


class Unencoded:
    """Stands in for a Logger, and takes an item no further than off the device."""

    def __init__(self):
        from distlog.logger.record.intake import Intake
        from distlog.logger.record.media_queue import MediaQueue

        self.intake = Intake(lambda: 0)
        self.queue = MediaQueue(self.intake, 0, None)
        self.queue.close()

    def _media(self, key, draft, step, from_ranks):
        self.queue.submit(0, key, draft)

    def __getattr__(self, name):
        return getattr(distlog.Logger, name).__get__(self)
