"""Telling a forward pass that activation checkpointing runs again from the first one."""

import sys
from types import FrameType

from distlog.job.internals import backward_pass_id


def is_recomputing() -> bool:
    """False in backward hooks and custom backward functions, which run once."""
    return backward_pass_id() != -1 and _is_called_by_a_checkpoint(sys._getframe())


def _is_called_by_a_checkpoint(frame: FrameType | None) -> bool:
    while frame is not None:
        module = frame.f_globals.get("__name__")
        name = frame.f_code.co_qualname
        if module == "torch.autograd":  # a reentrant checkpoint starts a backward pass of its own
            return False
        if module == "torch.utils.checkpoint" and name.endswith("recompute_fn"):
            return True
        # Megatron, DeepSpeed and others name their autograd function as torch does.
        if name.endswith(".backward") and "checkpoint" in name.rsplit(".", 2)[-2].lower():
            return True
        frame = frame.f_back
    return False
