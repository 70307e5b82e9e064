"""Matplotlib's colour maps."""

import difflib
from typing import Any

import numpy as np

from distlog.job.checks import require
from distlog.media.encoders import Array


def colour_map(cmap: Any, what: str) -> Any:
    """A copy of the map with this name, or of this map."""
    require("matplotlib", f"{what}: cmap")
    import matplotlib

    if isinstance(cmap, matplotlib.colors.Colormap):
        return cmap.copy()
    if not isinstance(cmap, str):
        raise TypeError(f"{what}: cmap is a {type(cmap).__name__}; pass a name such as 'viridis'")
    if cmap not in matplotlib.colormaps:
        close = difflib.get_close_matches(cmap, list(matplotlib.colormaps), 1) or ["viridis"]
        raise ValueError(f"{what}: unknown cmap {cmap!r}; use matplotlib's, such as {close[0]!r}")
    return matplotlib.colormaps[cmap]


def colour_table(cmap: Any) -> Array:
    """The RGB of each level from 0 to 255."""
    return np.asarray(cmap(np.linspace(0, 1, 256), bytes=True)[:, :3])
