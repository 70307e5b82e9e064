"""Keeping `torch.compile` out of distlog's code."""

from distlog.job.internals import F, skip_tracing


def eager(function: F) -> F:
    """Have compiled callers break their graph and run `function` as plain Python.

    Tracing it would guard on counters, and recompile at every step.
    """
    return skip_tracing(function)
