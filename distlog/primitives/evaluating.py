"""Switching models to evaluation, and back exactly as they were."""

import contextlib
import itertools
import random
from collections.abc import Iterator

import numpy as np
import torch

from distlog.job.checks import whole_number
from distlog.job.device import streams
from distlog.job.ranks import rank


@contextlib.contextmanager
def evaluating(
    *models: torch.nn.Module, autocast: torch.dtype | bool | None = None, seed: int | None = None
) -> Iterator[None]:
    """Run a block in eval mode without gradients, then restore each submodule's own mode.

    Local; never waits for the device. `autocast` is a dtype, True for the device's default, False
    to turn autocast off, or None to leave it alone. With `seed`, torch, NumPy and `random` are
    seeded with `seed + rank()` inside the block and carry on afterwards as if it had not run.

    >>> model = torch.nn.Dropout()
    >>> with evaluating(model):
    ...     model.training
    False
    >>> model.training
    True
    """
    for model in models:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"evaluating: pass modules, not a {type(model).__name__}")
    check_autocast(autocast)
    modes = {module: module.training for model in models for module in model.modules()}
    with contextlib.ExitStack() as stack:
        if seed is not None:
            stack.enter_context(_seeded(whole_number("seed", seed) + rank(), _devices(models)))
        if autocast is not None:
            dtype = autocast if isinstance(autocast, torch.dtype) else None
            enabled = autocast is not False and dtype != torch.float32
            for kind in {device.type for device in _devices(models)}:
                stack.enter_context(torch.autocast(kind, dtype if enabled else None, enabled))
        stack.enter_context(torch.no_grad())
        stack.callback(_restore, modes)
        for model in models:
            model.eval()
        yield


def check_autocast(autocast: object) -> None:
    if not isinstance(autocast, torch.dtype | bool | None):
        raise TypeError(f"autocast is {autocast!r}; pass a dtype such as torch.bfloat16, or a bool")


def _restore(modes: dict[torch.nn.Module, bool]) -> None:
    # Through train(), parents first, since modules override it: LoRA layers unmerge there.
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
    for module, training in modes.items():
        module.training = training


def _devices(models: tuple[torch.nn.Module, ...]) -> set[torch.device]:
    tensors = itertools.chain.from_iterable((*m.parameters(), *m.buffers()) for m in models)
    return {tensor.device for tensor in tensors if not tensor.is_meta} or {streams.active_device()}


@contextlib.contextmanager
def _seeded(seed: int, devices: set[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        # One by one: torch.manual_seed would also reseed devices that nothing here restores.
        for device in devices | {streams.active_device()}:
            if device.type != "cpu":
                runtime = torch.get_device_module(device)
                stack.callback(runtime.set_rng_state, runtime.get_rng_state(device), device)
                runtime.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
