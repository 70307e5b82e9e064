"""Raising KeyboardInterrupt, or doing anything else, at a chosen line of distlog."""

import itertools
import sys
from pathlib import Path

import distlog

PACKAGE = str(Path(distlog.__file__).parent)


def happens_at(line, event, call, *args):
    """Run `event` before that line of the call. False if the call has fewer lines."""
    lines = itertools.count()

    def trace(frame, kind, arg):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or code.co_name == "__del__":
            return None  # Python drops whatever a finalizer raises
        if kind == "line" and next(lines) == line:
            event()
        return trace

    sys.settrace(trace)
    try:
        call(*args)
    finally:
        sys.settrace(None)
    return next(lines) > line


def interrupted_at(line, call, *args):
    def interrupt():
        raise KeyboardInterrupt

    try:
        assert not happens_at(line, interrupt, call, *args), "the interrupt was swallowed"
    except KeyboardInterrupt:
        return True
    return False
