"""Exact, non-blocking logging for multi-rank PyTorch training."""

# ruff: noqa: F405
import importlib
import sys
from typing import TYPE_CHECKING

from distlog import _pickles, sinks
from distlog.job import launchers as _launchers  # noqa: F401 - claims the rank before any child
from distlog.job.errors import RankMismatchError, RankTimeoutError
from distlog.job.version import __version__
from distlog.primitives.every import Every
from distlog.run.reading.run import Run, read

__all__ = [
    "Every",
    "FabricLogger",
    "Logger",
    "RankMismatchError",
    "RankTimeoutError",
    "Run",
    "SampleLogger",
    "Spread",
    "StreamingMeans",
    "Timer",
    "__version__",
    "attach",
    "evaluating",
    "gather",
    "grad_stats",
    "is_rank_zero",
    "local_rank",
    "peak_memory",
    "rank",
    "rank_zero_only",
    "rank_zero_print",
    "read",
    "reduce",
    "save_audio",
    "save_images",
    "save_spectrogram",
    "save_video",
    "sinks",
    "spread",
    "unpadded",
    "world_size",
]


def _import_training() -> None:
    training = importlib.import_module("distlog._training")
    globals().update({name: getattr(training, name) for name in {*__all__} - {*globals()}})
    _pickles.publish(sys.modules[__name__])


_pickles.find_old_modules()
_pickles.publish(sys.modules[__name__])
_pickles.publish(sinks)

if TYPE_CHECKING:
    from distlog._training import *  # noqa: F403
elif "torch" in sys.modules:
    _import_training()
else:
    # Reading a run must not cost torch's import. The first name that needs it brings all of them,
    # so that nothing is left to import inside a compiled function or a signal handler.
    def __getattr__(name):
        if name in __all__:
            _import_training()
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
