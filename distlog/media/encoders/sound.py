"""WAV and FLAC files and sound tracks, from int16 `(samples, channels)`."""

import io
import wave
from typing import Any, NamedTuple

import numpy as np

from distlog.media.encoders import Array

CHANNEL_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")


class Sound(NamedTuple):
    samples: Array
    rate: int

    @property
    def layout(self) -> str:
        return CHANNEL_LAYOUTS[int(self.samples.shape[1]) - 1]

    def as_frame(self) -> Any:
        import av

        packed = np.ascontiguousarray(self.samples).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(packed, format="s16", layout=self.layout)
        frame.sample_rate = self.rate
        return frame


def encode_wav(sound: Sound) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(sound.samples.shape[1])
        writer.setsampwidth(2)
        writer.setframerate(sound.rate)
        writer.writeframes(sound.samples.tobytes())
    return file.getvalue()


def encode_flac(sound: Sound) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream: Any = container.add_stream("flac", sound.rate, layout=sound.layout, format="s16")
        container.mux(stream.encode(sound.as_frame()))
        container.mux(stream.encode())
    return file.getvalue()
