"""Encoding arrays as PNG, GIF, H.264, WAV and FLAC. Nothing here knows of tensors or threads."""

import io
import itertools
import struct
import tempfile
import wave
import zlib
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

CHANNEL_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's, by the number of channels
_FILTER_UP = 2
_FASTEST_GIF = 50  # frames a second; browsers stretch delays under 20 ms to 100 ms
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


class Sound(NamedTuple):
    samples: Array  # int16 `t c`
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


def encode_png(picture: Array) -> bytes:
    """From uint8 `h w c`.

    Pillow tries five filters on every row, which takes longer than compressing. One fixed filter
    halves the time on photographs, for about 6% more bytes than Pillow's slowest default.
    """
    height, width, channels = picture.shape
    rows = picture.reshape(height, -1)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _FILTER_UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    pixels = compressor.compress(filtered.data) + compressor.flush()
    pieces = [b"\x89PNG\r\n\x1a\n"]
    for name, body in ((b"IHDR", header), (b"IDAT", pixels), (b"IEND", b"")):
        checksum = zlib.crc32(body, zlib.crc32(name))
        pieces += [struct.pack(">I", len(body)), name, body, struct.pack(">I", checksum)]
    return b"".join(pieces)


def encode_gif(clip: Array, fps: float) -> bytes:
    """From uint8 `t h w c`."""
    seconds = len(clip) / fps
    if fps > _FASTEST_GIF:
        kept = max(int(seconds * _FASTEST_GIF + 1e-9), 1)
        clip = clip[np.arange(kept) * len(clip) // kept]
    # Delays are whole hundredths, so each is measured from the start and the error never builds.
    times = [int(100 * seconds * i / len(clip) + 0.5 + 1e-9) for i in range(len(clip) + 1)]
    delays = [10 * min(max(end - start, 2), 65_535) for start, end in itertools.pairwise(times)]
    count, height, width, _ = clip.shape
    sheet = _paletted(_opaque(clip).reshape(count * height, width, -1))
    first, *rest = (sheet.crop((0, i * height, width, (i + 1) * height)) for i in range(count))
    file = io.BytesIO()
    duration = delays if rest else delays[0]
    first.save(
        file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0, optimize=False
    )
    return file.getvalue()


def _opaque(clip: Array) -> Array:
    if clip.shape[-1] < 4:
        return clip
    return np.asarray((clip[..., :3] * clip[..., 3:].astype(np.uint16) + 127) // 255, np.uint8)


def _paletted(sheet: Array) -> Any:
    """One palette for all frames: many times faster than one each, and nothing flickers."""
    from PIL import Image

    if sheet.shape[-1] == 1:
        return Image.fromarray(sheet[..., 0]).convert("P")
    picture = Image.fromarray(sheet)
    if picture.getcolors(256) is not None:
        return picture.quantize(256, Image.Quantize.MAXCOVERAGE)  # exact, with so few colours
    # The octree sees every pixel, so small objects keep their colour. A few rounds of k-means on
    # a sample then remove most of its banding.
    octree = picture.quantize(256, Image.Quantize.FASTOCTREE).getpalette()
    palette = np.array(octree, np.float32).reshape(-1, 3)
    pixels = sheet.reshape(-1, 3)
    sample = pixels[np.random.default_rng(0).integers(len(pixels), size=8192)].astype(np.float32)
    for _ in range(5):
        nearest = ((palette**2).sum(1) - 2 * sample @ palette.T).argmin(1)
        counts = np.bincount(nearest, minlength=len(palette))[:, None]
        sums = [np.bincount(nearest, channel, len(palette)) for channel in sample.T]
        palette = ((np.stack(sums, 1) + palette) / (counts + 1)).astype(np.float32)
    holder = Image.new("P", (1, 1))
    holder.putpalette(palette.round().astype(np.uint8).tobytes())
    return picture.quantize(palette=holder, dither=Image.Dither.NONE)


def encode_mp4(clip: Array, fps: float, sound: Sound | None = None) -> bytes:
    """From uint8 `t h w c`."""
    import av

    _, height, width, _ = clip.shape
    # yuv420p, the one format that all browsers play, needs even sizes.
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    # Moving the index to the front, so that playing starts at once, needs a real file.
    with tempfile.TemporaryDirectory(prefix="distlog-") as folder:
        path = Path(folder, "clip.mp4")
        with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
            rate = Fraction(fps).limit_denominator(1001)
            # With its AVX-512 rate control, x264 gives different files for the same frames.
            options = {"crf": "18", "preset": "veryfast", "x264-params": "cpu-independent=1"}
            stream: Any = container.add_stream("libx264", rate=rate, options=options)
            stream.width = width + width % 2
            stream.height = height + height % 2
            stream.pix_fmt = "yuv420p"
            stream.thread_count = 1  # the cores belong to training
            # Labelled as converted (BT.601, limited range), or players guess by the frame's size.
            stream.codec_context.colorspace = 6
            stream.codec_context.color_range = 1
            if sound is not None:
                _add_track(container, sound)
            for picture in clip:
                padded = np.pad(_opaque(picture), padding, mode="edge")
                rgb = np.ascontiguousarray(np.broadcast_to(padded, (*padded.shape[:2], 3)))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
            container.mux(stream.encode())
        return path.read_bytes()


def _add_track(container: Any, sound: Sound) -> None:
    """AAC, which all browsers play. PyAV resamples to the stream's rate."""
    rate = sound.rate if sound.rate in _AAC_RATES else _AAC_RATES[-1]
    track = container.add_stream("aac", rate, layout=sound.layout)
    frame = sound.as_frame()
    frame.pts = 0
    frame.time_base = Fraction(1, sound.rate)
    container.mux(track.encode(frame))
    container.mux(track.encode())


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
