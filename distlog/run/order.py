"""The order in which keys are listed."""

import re


def natural_key(key: str) -> tuple[list[tuple[str, int, str]], str]:
    """For sorting, so that a run of digits counts as the number that it spells.

    >>> sorted(["t/10", "t/2", "t", "t/²"], key=natural_key)
    ['t', 't/2', 't/10', 't/²']
    """
    # By length and then by text, since int() refuses very long numbers.
    pieces = re.findall("([^0-9]*)([0-9]*)", key)
    return [(text, len(n.lstrip("0")) + bool(n), n.lstrip("0")) for text, n in pieces], key
