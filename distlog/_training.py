"""The public names that a training script uses. Importing them imports torch."""

from distlog.collectives.gather import gather
from distlog.collectives.reduce import Spread, reduce, spread
from distlog.device.memory import peak_memory
from distlog.device.timer import Timer
from distlog.integrations.fabric import FabricLogger
from distlog.integrations.samples import SampleLogger
from distlog.job.errors import RankMismatchError, RankTimeoutError
from distlog.job.ranks import (
    is_rank_zero,
    local_rank,
    rank,
    rank_zero_only,
    rank_zero_print,
    world_size,
)
from distlog.logger.logger import Logger
from distlog.loop.evaluating import evaluating
from distlog.loop.every import Every
from distlog.loop.unpadded import unpadded
from distlog.measure.grad_stats import grad_stats
from distlog.measure.streaming_means import StreamingMeans
from distlog.media.save import save_audio, save_images, save_spectrogram, save_video

__all__ = [
    "Every",
    "FabricLogger",
    "Logger",
    "RankMismatchError",
    "RankTimeoutError",
    "SampleLogger",
    "Spread",
    "StreamingMeans",
    "Timer",
    "evaluating",
    "gather",
    "grad_stats",
    "is_rank_zero",
    "local_rank",
    "peak_memory",
    "rank",
    "rank_zero_only",
    "rank_zero_print",
    "reduce",
    "save_audio",
    "save_images",
    "save_spectrogram",
    "save_video",
    "spread",
    "unpadded",
    "world_size",
]
