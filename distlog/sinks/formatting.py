"""Numbers, times and untrusted text, as people read them."""

import math
import re

import numpy as np

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float) -> str:
    """At most ten characters, for all but three-digit exponents.

    >>> [number(value) for value in (0.5, 3e-5, 1234.56, 1_500_000, 10**15)]
    ['0.5000', '3.000e-05', '1,235', '1,500,000', '1.000e+15']
    """
    size = abs(value)
    if isinstance(value, int) and size < 10**7:
        return f"{value:,}"
    if 1e-3 <= size < 999.95:
        return f"{value:#.4g}"
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    return f"{value:,.0f}" if 999.95 <= size < 10**7 else f"{value:.3e}"


def seconds(value: float) -> str:
    """
    >>> [seconds(value) for value in (0.0000123, 0.25, 75.0, 200_000.0)]
    ['12.3 us', '250 ms', '0:01:15', '2d 7:33:20']
    """
    if not 0 <= value < 1e12:
        return number(value)
    for scale, unit in ((1e6, "us"), (1e3, "ms"), (1, "s")):
        if value * scale < (60 if scale == 1 else 999.5):
            return f"{value * scale:.3g} {unit}"
    return clock(value)


def clock(value: float) -> str:
    minutes, second = divmod(round(value), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}d ' if days else ''}{hour}:{minute:02}:{second:02}"


def printable(text: str) -> str:
    r"""Text in which nothing can steer a terminal.

    >>> print(printable("\x1b[31mred"))
    \x1b[31mred
    """
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def utf8(text: str) -> str:
    """Text that can be encoded: a lone surrogate, as in an undecodable file name, is escaped."""
    return text.encode(errors="backslashreplace").decode()


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def cell(value: str | float | None) -> str:
    """A table's cell as text, with every digit that a number had before it became a float64.

    >>> cell(float(np.float32(0.1))), cell(1 / 3), cell(2.0**24)
    ('0.1', '0.3333333333333333', '16777216.0')
    """
    if isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value:
        value = float(str(np.float32(value)))
    return "" if value is None else str(value)
