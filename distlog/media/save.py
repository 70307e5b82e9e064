"""Writing media files without a Logger."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distlog.job.eager import eager
from distlog.job.ranks import is_rank_zero
from distlog.media.audio import audio_draft
from distlog.media.draft import Draft, Encoded
from distlog.media.pictures import Look, images_draft, video_draft
from distlog.media.plots import spectrogram_draft

_STILLS = ("png", "jpg", "jpeg", "webp", "bmp", "tif", "tiff", "gif")


@eager
def save_images(
    path: str | os.PathLike[str],
    *batches: Any,
    layout: str | None = None,
    value_range: tuple[float, float] | None = None,
    mean: Any = None,
    std: Any = None,
    captions: Sequence[str] | None = None,
    limit: int | None = 16,
    columns: int | None = None,
) -> Path | None:
    """Write a grid as `Logger.images` would, in the suffix's format, and return the path.

    Local; waits for the device. Other ranks than zero only check the arguments and return None,
    as does an empty batch.
    """
    _suffix(path, _STILLS)
    look = Look(layout, value_range, mean, std, captions, limit, columns)
    return _save(path, images_draft("save_images", batches, look))


@eager
def save_video(
    path: str | os.PathLike[str],
    *clips: Any,
    fps: float = 8,
    layout: str | None = None,
    value_range: tuple[float, float] | None = None,
    mean: Any = None,
    std: Any = None,
    captions: Sequence[str] | None = None,
    limit: int | None = 16,
    columns: int | None = None,
) -> Path | None:
    """Write a .gif, or an .mp4 (needs `av`). Local; waits for the device. See `save_images`."""
    look = Look(layout, value_range, mean, std, captions, limit, columns)
    suffix = _suffix(path, ("mp4", "gif"))
    return _save(path, video_draft("save_video", clips, look, fps, suffix, preview=False))


@eager
def save_audio(path: str | os.PathLike[str], waveform: Any, *, sample_rate: int) -> Path | None:
    """Write a .wav, or a .flac (needs `av`). Local; waits for the device. See `save_images`."""
    suffix = _suffix(path, ("wav", "flac"))
    return _save(path, audio_draft("save_audio", waveform, sample_rate, suffix))


@eager
def save_spectrogram(path: str | os.PathLike[str], power: Any) -> Path | None:
    """Plot power in dB (needs `matplotlib`). Local; waits for the device. See `save_images`."""
    _suffix(path, _STILLS)
    return _save(path, spectrogram_draft("save_spectrogram", power))


def _suffix(path: str | os.PathLike[str], known: Sequence[str]) -> str:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in known:
        raise ValueError(f"cannot tell a format from {str(path)!r}; end it in .{', .'.join(known)}")
    return suffix


def _save(path: str | os.PathLike[str], draft: Draft | None) -> Path | None:
    if draft is None or not is_rank_zero():
        return None
    notes = [draft.warning] if draft.warning else []
    encoded = draft.encode_now(notes.append)
    assert isinstance(encoded, Encoded)
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=3)
    target = Path(path).expanduser()
    suffix = target.suffix.lower()
    data = encoded.files.get(suffix[1:]) or _converted(encoded.files["png"], suffix)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)
    return target


def _converted(png: bytes, suffix: str) -> bytes:
    import imageio.v3 as imageio

    picture = imageio.imread(png, extension=".png")
    options: dict[str, Any] = {"quality": 95} if suffix in (".jpg", ".jpeg", ".webp") else {}
    if suffix in (".jpg", ".jpeg") and picture.ndim == 3:
        picture = picture[..., :3]
    return bytes(imageio.imwrite("<bytes>", picture, extension=suffix, plugin="pillow", **options))
