"""The page's data, in blocks that the browser parses only when it comes to draw them."""

import base64
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Blocks:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # by their JSON, so that equal blocks are stored once
        self.size = 0  # in bytes

    def add(self, data: object) -> int:
        """The number by which the page's `block()` finds it. Arrays in it become typed arrays."""
        text = json.dumps(data, allow_nan=False, separators=(",", ":"), default=_pack)
        text = text.replace("<", "\\u003c")  # or a user's text could end the element
        if text not in self._numbers:
            self._numbers[text] = len(self._numbers)
            self.size += len(text)
        return self._numbers[text]

    def html(self) -> str:
        return "".join(f'<script type="application/json">{one}</script>\n' for one in self._numbers)


def _pack(array: NDArray[Any]) -> dict[str, str]:
    if array.dtype.kind != "f":
        fits = (kind for kind in ("u2", "i4") if np.array_equal(array.astype(kind), array))
        array = array.astype(next(fits, "f8"))
    kind = array.dtype.str[1:]
    return {"$array": kind, "base64": base64.b64encode(array.astype(f"<{kind}").tobytes()).decode()}


def compact(values: NDArray[np.float64]) -> NDArray[np.floating[Any]]:
    """As float32, unless a chart would show the difference. Large numbers show every digit."""
    finite = values[np.isfinite(values)]
    errors = abs(finite.astype(np.float32) - finite)
    if (
        len(finite)
        and (errors <= np.minimum(1e-7 * abs(finite), min(1e-4 * np.ptp(finite), 0.01))).all()
    ):
        return values.astype(np.float32)
    return values
