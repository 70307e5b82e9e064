"""Logging the samples that a model draws of itself."""

import inspect
import numbers
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distlog.job.checks import positive_number, whole_number
from distlog.logger.arguments import schedule
from distlog.logger.logger import Logger
from distlog.media.batches import holds_classes, is_pil
from distlog.media.pictures import check_video_format
from distlog.media.pixels import choose_range
from distlog.media.save import FromRanks, checked_ranks
from distlog.primitives.evaluating import check_autocast, evaluating
from distlog.primitives.every import Every

_HOOKS = ("log_images", "log_videos")


class SampleLogger:
    """Runs a model's `log_images(batch)` and `log_videos(batch)` on a schedule, and logs the dicts.

    Call it as `(model, batch)`, or give it to `Fabric(callbacks=...)` and use
    `fabric.call("on_train_batch_end", model=model, batch=batch)`. The logging is local and never
    waits for the device. The model runs on every rank, as a sharded one must, unless `writer_only`.

    `every` is the schedule for the split "train" and `val_every` for the others (by default the
    same). A number includes index 0, for a sample before the first step; `Every(n, warmup=True)`
    adds the powers of two. uint8 results are 0-255 whatever `value_range` says. With `seed`, every
    sampling draws the same noise, and training draws what it would have drawn without it.
    """

    def __init__(
        self,
        log: Logger,
        *,
        every: int | Every,
        val_every: int | Every | None = None,
        limit: int | None = 8,
        value_range: tuple[float, float] | str | None = (-1, 1),
        video_layout: str | None = "b c t h w",
        autocast: torch.dtype | bool | None = None,
        writer_only: bool = False,
        images_kwargs: Mapping[str, Any] | None = None,
        videos_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        from_ranks: FromRanks = None,
        fps: float = 8,
        format: str | None = None,
        columns: int | None = None,
    ) -> None:
        check_autocast(autocast)
        check_video_format("SampleLogger", format)
        if writer_only and from_ranks is not None:
            raise ValueError("SampleLogger: pass writer_only or from_ranks, but not both")
        self._log = log
        self._every = schedule("every", every)
        self._val_every = self._every if val_every is None else schedule("val_every", val_every)
        self._limit = None if limit is None else whole_number("limit", limit, 1)
        self._range = choose_range(value_range or None, None, None, "SampleLogger").bounds or None
        self._columns = None if columns is None else whole_number("columns", columns, 1)
        self._video_layout = video_layout
        self._fps = positive_number("fps", fps)
        self._format = format
        self._seed = None if seed is None else whole_number("seed", seed)
        self._from_ranks = checked_ranks(from_ranks)
        self._autocast = autocast
        self._writer_only = writer_only
        self._kwargs = dict(zip(_HOOKS, (images_kwargs or {}, videos_kwargs or {}), strict=True))
        # For each model and stream of batches, the step and index of the last call.
        self._last: weakref.WeakKeyDictionary[Any, dict[object, tuple[int, int]]]
        self._last = weakref.WeakKeyDictionary()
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

        An index fires once per step, however many micro-batches or validation batches in a row
        share it. Each model, split and phase counts by itself.
        """
        return self._sample(model, batch, split, index, force)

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
        dataloader_idx: int = 0,
        **unused: Any,
    ) -> None:
        """For `fabric.call`: sample if `batch_idx`, or else `global_step`, is due. Local too."""
        self._sample(self._chosen(model), batch, "val", batch_idx, False, dataloader_idx)

    def _sample(
        self,
        model: torch.nn.Module,
        batch: Any,
        split: str,
        index: int | None,
        force: bool,
        loader: int = 0,
    ) -> bool:
        owner = _owner_of_hooks(model)
        step = self._log.global_step
        phase = self._log.current_phase
        index = step if index is None else whole_number("index", index)
        every = self._every if split == "train" else self._val_every
        last = self._last.setdefault(owner, {})
        is_repeated = last.get((split, phase, loader)) == (step, index)
        last[split, phase, loader] = step, index
        if not force and (is_repeated or not every(index)):
            return False
        if self._writer_only and not self._log.is_writer:
            return True
        # Inside the phase of the same name, the Logger adds the prefix itself.
        prefix = "" if phase == split else f"{split}/"
        with self._log._pause():
            with evaluating(model, autocast=self._autocast, seed=self._seed):
                drawn = {
                    hook: _call_hook(getattr(owner, hook), batch, split, kwargs)
                    for hook, kwargs in self._kwargs.items()
                    if hasattr(owner, hook)
                }
            self._log_drawn(drawn, prefix)
        return True

    def _log_drawn(self, drawn: Mapping[str, Any], prefix: str) -> None:
        for hook, items in drawn.items():
            if not isinstance(items, Mapping | None):
                raise TypeError(f"{hook} returned a {type(items).__name__}; return a dict")
            for key, item in (items or {}).items():
                try:
                    self._log_item(prefix + key, item, is_video=hook == "log_videos")
                except ValueError as error:
                    error.add_note(
                        f"SampleLogger got this from {hook}. For options that it does not take, "
                        "such as cmap= for latents, call log.images or log.video yourself"
                    )
                    raise

    def _chosen(self, model: torch.nn.Module | None) -> torch.nn.Module:
        model = self._model if model is None else model
        if model is None:
            raise TypeError("SampleLogger: pass model= to fabric.call, or call fabric.setup first")
        return model

    def _log_item(self, key: str, item: Any, *, is_video: bool) -> None:
        axes = getattr(item, "ndim", None)
        listed = item if isinstance(item, list | tuple) else [item]
        if item is None or (listed and all(map(_is_plain_data, listed))):
            return
        ranks = self._from_ranks
        if all(isinstance(line, str) for line in listed):
            self._log.text(key, "\n".join(listed[: self._limit]), from_ranks=ranks)
            return
        dtype = getattr(listed[0], "dtype", None)
        is_bytes = dtype is torch.uint8 or (isinstance(dtype, np.dtype) and dtype == np.uint8)
        has_own_range = is_bytes or is_pil(listed[0]) or (not is_video and holds_classes(item, key))
        look: dict[str, Any] = {
            "limit": self._limit,
            "value_range": None if has_own_range else self._range,
            "columns": self._columns,
            "from_ranks": ranks,
        }
        if axes == 2:
            self._log.heatmap(key, item, from_ranks=ranks)
        elif axes == 5 or (is_video and axes in (None, len((self._video_layout or "").split()))):
            look |= {"layout": self._video_layout, "fps": self._fps, "format": self._format}
            self._log.video(key, item, **look)
        else:
            self._log.images(key, item, **look)


def _is_plain_data(item: object) -> bool:
    """Such as a loss or the labels, which are no picture."""
    is_flat = getattr(item, "ndim", None) in (0, 1) and not isinstance(item, str)
    return is_flat or isinstance(item, numbers.Number)


def _call_hook(hook: Any, batch: Any, split: str, kwargs: Mapping[str, Any]) -> Any:
    """With `split=` if the hook takes it, as latent diffusion's ImageLogger calls it."""
    try:
        parameters = inspect.signature(hook).parameters
    except ValueError:  # a TorchScript method has no signature
        return hook(batch, **kwargs)
    is_named = "split" in parameters
    if is_named or any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        try:
            return hook(batch, **{"split": split, **kwargs})
        except TypeError as error:
            # The hook may pass its keywords on to a function that has no use for this one.
            if is_named or "keyword argument 'split'" not in str(error):
                raise
    return hook(batch, **kwargs)


def _owner_of_hooks(model: Any) -> Any:
    """The model inside DDP's, Fabric's and torch.compile's wrappers."""
    inner = model
    while isinstance(inner, torch.nn.Module):
        if any(hasattr(type(inner), hook) or hook in vars(inner) for hook in _HOOKS):
            return inner
        inner = getattr(inner, "_orig_mod", None) or getattr(inner, "module", None)
    raise TypeError(
        f"SampleLogger: {type(model).__name__} has neither log_images(batch) nor "
        "log_videos(batch); add one that returns a dict of samples"
    )
