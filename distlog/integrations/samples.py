"""Logging the samples that a model draws of itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distlog.job.checks import whole_number
from distlog.logger.logger import Logger
from distlog.logger.options import schedule
from distlog.loop.evaluating import check_autocast, evaluating
from distlog.loop.every import Every
from distlog.media.pixels import checked_range

_HOOKS = ("log_images", "log_videos")


class SampleLogger:
    """Runs a model's `log_images(batch)` and `log_videos(batch)` on a schedule, and logs the dicts.

    Call it as `(model, batch)`, or give it to `Fabric(callbacks=...)` and use
    `fabric.call("on_train_batch_end", model=model, batch=batch)`. The logging is local and never
    waits for the device. The model runs on every rank, as a sharded one must, unless `writer_only`.

    `every` is the schedule for the split "train" and `val_every` for the others (by default the
    same). A number includes index 0, for a sample before the first step; `Every(n, warmup=True)`
    adds the powers of two. uint8 results are 0-255 whatever `value_range` says.
    """

    def __init__(
        self,
        log: Logger,
        *,
        every: int | Every,
        val_every: int | Every | None = None,
        limit: int | None = 8,
        value_range: tuple[float, float] | None = (-1, 1),
        video_layout: str | None = "b c t h w",
        autocast: torch.dtype | bool | None = None,
        writer_only: bool = False,
        images_kwargs: Mapping[str, Any] | None = None,
        videos_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        check_autocast(autocast)
        self._log = log
        self._every = schedule("every", every)
        self._val_every = self._every if val_every is None else schedule("val_every", val_every)
        self._limit = None if limit is None else whole_number("limit", limit, 1)
        self._range = value_range and checked_range(value_range, "value_range", "SampleLogger")
        self._video_layout = video_layout
        self._autocast = autocast
        self._writer_only = writer_only
        self._kwargs = dict(zip(_HOOKS, (images_kwargs or {}, videos_kwargs or {}), strict=True))
        self._last: dict[str, tuple[int, int]] = {}
        self._model: torch.nn.Module | None = None

    def __call__(
        self,
        model: torch.nn.Module,
        batch: Any,
        *,
        split: str = "train",
        index: int | None = None,
        force: bool = False,
    ) -> bool:
        """Sample if `index` (default `global_step`) is due, and say whether it was.

        An index fires once per step, however many micro-batches or validation batches share it.
        """
        owner = _owner_of_hooks(model)
        step = self._log.global_step
        index = step if index is None else whole_number("index", index)
        every = self._every if split == "train" else self._val_every
        if not force and (not every(index) or self._last.get(split) == (step, index)):
            return False
        self._last[split] = step, index
        if self._writer_only and not self._log.is_writer:
            return True
        # Inside the phase of the same name, the Logger adds the prefix itself.
        prefix = "" if self._log.current_phase == split else f"{split}/"
        with evaluating(model, autocast=self._autocast):
            drawn = {
                hook: getattr(owner, hook)(batch, **kwargs)
                for hook, kwargs in self._kwargs.items()
                if hasattr(owner, hook)
            }
        for hook, items in drawn.items():
            if not isinstance(items, Mapping | None):
                raise TypeError(f"{hook} returned a {type(items).__name__}; return a dict")
            for key, item in (items or {}).items():
                self._log_item(prefix + key, item, is_video=hook == "log_videos")
        return True

    # Older Fabric passes a hook all of its caller's arguments, whatever the signature.
    def on_after_setup(self, module: torch.nn.Module, **unused: Any) -> None:
        """Fabric calls this, so that the hooks below need no `model=`. Local; never waits."""
        if self._model is None and any(hasattr(module, hook) for hook in _HOOKS):
            self._model = module

    def on_train_batch_end(
        self, batch: Any, model: torch.nn.Module | None = None, **unused: Any
    ) -> None:
        """For `fabric.call`: sample if `global_step` is due. Local, as is calling this object."""
        self(self._chosen(model), batch)

    def on_validation_batch_end(
        self,
        batch: Any,
        model: torch.nn.Module | None = None,
        batch_idx: int | None = None,
        **unused: Any,
    ) -> None:
        """For `fabric.call`: sample if `batch_idx`, or else `global_step`, is due. Local too."""
        self(self._chosen(model), batch, split="val", index=batch_idx)

    def _chosen(self, model: torch.nn.Module | None) -> torch.nn.Module:
        model = self._model if model is None else model
        if model is None:
            raise TypeError("SampleLogger: pass model= to fabric.call, or call fabric.setup first")
        return model

    def _log_item(self, key: str, item: Any, *, is_video: bool) -> None:
        if item is None:
            return
        lines = [item] if isinstance(item, str) else item
        if isinstance(lines, list | tuple) and all(isinstance(line, str) for line in lines):
            self._log.text(key, "\n".join(lines[: self._limit]))
            return
        axes, dtype = getattr(item, "ndim", None), getattr(item, "dtype", None)
        is_bytes = dtype is torch.uint8 or (isinstance(dtype, np.dtype) and dtype == np.uint8)
        look: dict[str, Any] = {
            "limit": self._limit,
            "value_range": None if is_bytes else self._range,
        }
        if axes == 2:
            self._log.heatmap(key, item)
        elif axes == 5 or (is_video and axes in (None, len((self._video_layout or "").split()))):
            self._log.video(key, item, layout=self._video_layout, **look)
        else:
            self._log.images(key, item, **look)


def _owner_of_hooks(model: Any) -> Any:
    """The model inside DDP's, Fabric's and torch.compile's wrappers."""
    owner, inner = None, model
    while isinstance(inner, torch.nn.Module):
        if any(hasattr(type(inner), hook) or hook in vars(inner) for hook in _HOOKS):
            owner = inner
            break
        inner = getattr(inner, "_orig_mod", None) or getattr(inner, "module", None)
    if owner is None:
        raise TypeError(
            f"SampleLogger: {type(model).__name__} has neither log_images(batch) nor "
            "log_videos(batch); add one that returns a dict of samples"
        )
    return owner
