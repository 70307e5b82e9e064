"""The last resort for telling the user something."""

import contextlib
import sys


def notice(text: str) -> None:
    """Print to stderr. Unlike `warnings.warn`, no filter can turn this into an exception."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"distlog: {text}\n")
        sys.stderr.flush()


def describe(error: BaseException) -> str:
    """An error on one line, without the C++ stack that torch appends."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
