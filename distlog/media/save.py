"""Writing media files without a Logger."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from distlog.job.checks import whole_number
from distlog.job.eager import eager
from distlog.job.notice import warn_caller
from distlog.job.ranks import family_identity, in_loader_worker
from distlog.media.audio import audio_draft, find_waves
from distlog.media.draft import Draft, Encoded, Labels
from distlog.media.pictures import Look, images_draft, video_draft
from distlog.media.pixels import ValueRange
from distlog.media.plots import spectrogram_draft

FromRanks: TypeAlias = Literal["all"] | Iterable[int] | None

_STILLS = ("png", "jpg", "jpeg", "webp", "bmp", "tif", "tiff", "gif")


@eager
def save_images(
    path: str | os.PathLike[str],
    *batches: Any,
    layout: str | None = None,
    value_range: ValueRange = None,
    mean: Any = None,
    std: Any = None,
    captions: Labels = None,
    limit: int | None = None,
    columns: int | None = None,
    cmap: Any = None,
    scale: int | None = None,
    titles: Labels = None,
    from_ranks: FromRanks = None,
) -> Path | None:
    """Write a grid of every sample as `Logger.images` would, and return the path.

    Local; waits for the device. The suffix gives the format. Rank zero writes, or each rank of
    `from_ranks` writes the path that it was given. The others only check the arguments and return
    None, as does an empty batch.
    """
    _suffix(path, _STILLS)
    look = Look(layout, value_range, mean, std, captions, limit, columns, cmap, scale, titles)
    return _save(path, images_draft("save_images", batches, look), from_ranks)


@eager
def save_video(
    path: str | os.PathLike[str],
    *clips: Any,
    fps: float = 8,
    layout: str | None = None,
    value_range: ValueRange = None,
    mean: Any = None,
    std: Any = None,
    captions: Labels = None,
    limit: int | None = None,
    columns: int | None = None,
    cmap: Any = None,
    scale: int | None = None,
    titles: Labels = None,
    audio: Any = None,
    sample_rate: int | None = None,
    from_ranks: FromRanks = None,
) -> Path | None:
    """Write a .gif, or an .mp4 (needs `av`). Local; waits for the device. See `save_images`."""
    look = Look(layout, value_range, mean, std, captions, limit, columns, cmap, scale, titles)
    suffix = _suffix(path, ("mp4", "gif"))
    draft = video_draft("save_video", clips, look, fps, suffix, audio, sample_rate, preview=False)
    return _save(path, draft, from_ranks)


@eager
def save_audio(
    path: str | os.PathLike[str],
    waveform: Any,
    *,
    sample_rate: int,
    layout: str | None = None,
    from_ranks: FromRanks = None,
) -> Path | None:
    """Write a .wav, or a .flac (needs `av`). Local; waits for the device. See `save_images`."""
    suffix = _suffix(path, ("wav", "flac"))
    if (clips := find_waves(waveform, layout, "save_audio").total) > 1:
        raise ValueError(f"save_audio: this is a batch of {clips} clips; save each to its own path")
    return _save(path, audio_draft("save_audio", waveform, sample_rate, suffix, layout), from_ranks)


@eager
def save_spectrogram(
    path: str | os.PathLike[str], power: Any, *, scale: str = "power", from_ranks: FromRanks = None
) -> Path | None:
    """Plot in dB (needs `matplotlib`). Local; waits for the device. See `save_images`."""
    _suffix(path, _STILLS)
    return _save(path, spectrogram_draft("save_spectrogram", power, scale), from_ranks)


def checked_ranks(from_ranks: FromRanks) -> Literal["all"] | tuple[int, ...] | None:
    if from_ranks is None:
        return None
    if isinstance(from_ranks, str) and from_ranks == "all":
        return "all"
    if isinstance(from_ranks, str) or not isinstance(from_ranks, Iterable):
        raise TypeError(f"from_ranks is {from_ranks!r}; pass 'all' or a list of global ranks")
    if not (chosen := tuple(whole_number("each of from_ranks", one) for one in from_ranks)):
        raise ValueError("from_ranks is empty; name at least one rank")
    return chosen


def _is_chosen(from_ranks: FromRanks) -> bool:
    chosen = checked_ranks(from_ranks) or (0,)
    own = family_identity()  # a child of rank 3 must not write rank 0's file
    if chosen != "all" and max(chosen) >= own.world_size:
        raise ValueError(f"from_ranks names rank {max(chosen)}, but the job has {own.world_size}")
    return (chosen == "all" or own.rank in chosen) and not in_loader_worker()


def _suffix(path: str | os.PathLike[str], known: Sequence[str]) -> str:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in known:
        raise ValueError(f"cannot tell a format from {str(path)!r}; end it in .{', .'.join(known)}")
    return suffix


def _save(path: str | os.PathLike[str], draft: Draft | None, from_ranks: FromRanks) -> Path | None:
    if not _is_chosen(from_ranks) or draft is None:
        return None
    notes: dict[str, str] = {}
    arrays = [[piece.cpu().numpy() for piece in one.shrink(one.tensors)] for one in draft.load()]
    [encoded] = draft.encode(arrays, notes.__setitem__)
    assert isinstance(encoded, Encoded)
    for note in notes.values():
        warn_caller(note)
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
