"""Decoding media files with other code than wrote them."""

import io

import numpy as np
from PIL import Image, ImageSequence


def _opened(source):
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)


def pixels(source):
    with _opened(source) as image:
        return np.array(image)


def gif(source):
    """The frames, their delays in milliseconds, and the loop count."""
    with _opened(source) as image:
        shown = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(image)
        ]
        return np.stack([f for f, _ in shown]), [delay for _, delay in shown], image.info["loop"]


def mp4(path):
    """The frames, and the codec, pixel format and frame rate."""
    import av

    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
        return frames, (
            stream.codec_context.name,
            stream.codec_context.pix_fmt,
            stream.average_rate,
        )


def sound(source):
    """int16 `(channels, samples)`, and the sample rate."""
    import av

    with av.open(io.BytesIO(source) if isinstance(source, bytes) else str(source)) as container:
        stream = container.streams.audio[0]
        packed = np.concatenate([frame.to_ndarray() for frame in container.decode(stream)], axis=1)
        return packed.reshape(-1, stream.channels).T, stream.rate
