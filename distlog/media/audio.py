"""Drafts of audio, and WAV and FLAC files."""

import io
import wave
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distlog.device.tensors import real_tensor
from distlog.job.checks import require, whole_number
from distlog.media.draft import Array, Draft, Encoded, Part, Warn, shape_of

_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")
_FULL_SCALE = {torch.uint8: 2**7, torch.int8: 2**7, torch.int16: 2**15, torch.int32: 2**31}


def audio_draft(what: str, waveform: Any, sample_rate: float, format: str) -> Draft | None:
    """None for a waveform with no samples."""
    if isinstance(sample_rate, float) and sample_rate.is_integer():
        sample_rate = int(sample_rate)
    rate = whole_number(f"{what}: sample_rate", sample_rate, 1)
    if format not in ("wav", "flac"):
        raise ValueError(f"{what}: unknown format {format!r}; use 'wav' or 'flac'")
    if format == "flac":
        require("av", f"{what}: FLAC")
    shape = shape_of(waveform, what)
    if len(shape) not in (1, 2) or (len(shape) == 2 and min(shape) > len(_LAYOUTS)):
        raise ValueError(
            f"{what}: shape {shape} is not one waveform; pass (samples,), (channels, samples) or "
            f"(samples, channels), with at most {len(_LAYOUTS)} channels"
        )
    if 0 in shape:
        return None

    def load() -> list[Part]:
        tensor = torch.atleast_2d(real_tensor(waveform, what))
        return [Part(tensor.T if len(tensor) <= tensor.shape[1] else tensor, _to_pcm)]

    def encode(parts: list[list[Array]], warn: Warn) -> Encoded:
        samples, peak = parts[0]
        if peak > 2:
            warn(f"{what}: samples lie far outside -1 to 1 and were clipped; scale them first")
        samples = np.ascontiguousarray(samples)
        files = {"flac": _flac(samples, rate)} if format == "flac" else {}
        return Encoded("audio", files | {"wav": _wav(samples, rate)})

    return Draft(load, encode)


def _to_pcm(samples: torch.Tensor) -> Sequence[torch.Tensor]:
    values = samples.to(torch.float32, copy=True)
    if samples.dtype == torch.uint8:
        values -= 128
    if not samples.is_floating_point():
        values /= _FULL_SCALE.get(samples.dtype, 2**15)
    peak = values.nan_to_num_(0).abs().amax()
    return values.mul_(2**15).round_().clamp_(-(2**15), 2**15 - 1).to(torch.int16), peak


def _wav(samples: Array, rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setnchannels(samples.shape[1])
        sound.setsampwidth(2)
        sound.setframerate(rate)
        sound.writeframes(samples.tobytes())
    return file.getvalue()


def _flac(samples: Array, rate: int) -> bytes:
    import av

    layout = _LAYOUTS[samples.shape[1] - 1]
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream: Any = container.add_stream("flac", rate=rate, layout=layout, format="s16")
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout=layout)
        frame.sample_rate = rate
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
