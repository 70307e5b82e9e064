"""Keeping `torch.compile` out of distlog's code."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """Have compiled callers break their graph and run `function` as plain Python.

    Tracing it would guard on counters and recompile at every step. `torch.compiler.disable`
    imports dynamo, which takes seconds, and its wrapper costs as much as recording a scalar, so
    the code object is marked directly where torch allows it.
    """
    frames: Any = torch._C._dynamo.eval_frame
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        function = _with_tracing_off(function, frames)
    function.__dict__["_torchdynamo_disable"] = True
    return function


def _with_tracing_off(function: F, frames: Any) -> F:
    """For an older torch, whose own wrapper would import dynamo inside the first Logger call."""

    @functools.wraps(function)
    def untraced(*args: Any, **kwargs: Any) -> Any:
        tracer = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(tracer)

    frames.skip_code(cast(Any, untraced).__code__)
    return cast(F, untraced)
