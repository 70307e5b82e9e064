"""Printing from any thread, and the last resort for telling the user something."""

import contextlib
import os
import sys
import traceback
import warnings
from typing import TextIO


def emit(stream: TextIO, text: str) -> None:
    """Write and flush, escaping what the stream cannot encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = text.encode(encoding, "backslashreplace")
    if stream is sys.__stdout__ or stream is sys.__stderr__:
        # Past Python's buffer: a DataLoader worker forked while this thread held its lock would
        # deadlock at its first print, or write the text a second time.
        while data:
            data = data[os.write(stream.fileno(), data) :]
    else:
        stream.write(data.decode(encoding))
        stream.flush()


def notice(text: str) -> None:
    """Print to stderr. Unlike `warnings.warn`, no filter can turn this into an exception."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        emit(sys.stderr, f"distlog: {text}\n")


def warn_caller(text: str) -> None:
    """A warning that points at the line which called distlog."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("distlog."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def internal_error(error: BaseException) -> str:
    trace = "".join(traceback.format_exception(error))
    return f"distlog itself raised {describe(error)}; please report it. Training goes on\n{trace}"


def describe(error: BaseException) -> str:
    """An error on one line, without the C++ stack that torch appends."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
