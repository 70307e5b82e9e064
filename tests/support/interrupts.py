"""Raising KeyboardInterrupt at a chosen line of distlog."""

import itertools
import sys
from pathlib import Path

import distlog

PACKAGE = str(Path(distlog.__file__).parent)


def interrupted_at(line, call, *args):
    """False if the call has fewer lines."""
    lines = itertools.count()

    def trace(frame, event, arg):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or code.co_name == "__del__":
            return None  # Python drops whatever a finalizer raises
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line, "the interrupt was swallowed"
    return False
