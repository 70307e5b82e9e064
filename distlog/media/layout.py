"""Which axis is which. A function of shapes alone."""

import re
from typing import NamedTuple

AXES = ("b", "t", "c", "h", "w")
CHANNELS = (1, 3, 4)

# In order of preference, by number of axes.
_IMAGES = {2: ["h w"], 3: ["c h w", "h w c", "b h w"], 4: ["b c h w", "b h w c"]}
_VIDEOS = {
    3: ["t h w"],
    4: ["t c h w", "t h w c", "c t h w"],
    5: ["b t c h w", "b c t h w", "b t h w c"],
}


class Layout(NamedTuple):
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    warning: str | None = None

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def pattern(self) -> str:
        """The einops pattern to `b t c h w`."""
        return f"{' '.join(self.axes)} -> {' '.join(a if a in self.axes else '1' for a in AXES)}"


def resolve(
    shape: tuple[int, ...],
    given: str | None,
    what: str,
    *,
    video: bool,
    in_list: bool = False,
    any_channels: bool = False,
) -> Layout:
    """The given layout, checked against `shape`, or else the one that fits it.

    >>> resolve((8, 32, 32, 3), None, "images", video=False).axes
    ('b', 'h', 'w', 'c')
    """
    table = _VIDEOS if video else _IMAGES
    candidates = [Layout(tuple(text.split()), shape) for text in table.get(len(shape), [])]
    if any_channels and all("c" in c.axes for c in candidates):
        # There are fewer channels than rows and columns, as a rule.
        likely = [c for c in candidates if c.size("c") < max(min(c.size("h"), c.size("w")), 2)]
        fitting = _usual(likely) or likely or candidates[:1]
    else:
        fitting = _usual(candidates)
    if given is None and fitting:
        layout = fitting[0]
        if len(fitting) > 1:
            warning = (
                f"{what}: shape {shape} fits {_list(fitting)}; took {_list(fitting[:1])}. "
                "Pass layout= to choose"
            )
            layout = layout._replace(warning=warning)
    elif given is None:
        strips = "" if video else ", or layout='b t c h w' for strips of frames"
        raise ValueError(f"{what}: shape {shape} fits no layout; {_advice(table)}{strips}")
    else:
        layout = Layout(_parse(given, what, video), shape)
        if in_list and "b" in layout.axes and len(layout.axes) == len(shape) + 1:
            layout = Layout(tuple(axis for axis in layout.axes if axis != "b"), shape)
        if not _fits(layout, any_channels):
            advice = f"it fits {_list(fitting)}" if fitting else _advice(table)
            raise ValueError(f"{what}: shape {shape} does not fit layout {given!r}; {advice}")
    if not (layout.size("h") and layout.size("w") and layout.size("c")):
        raise ValueError(f"{what}: shape {shape} has no pixels; height and width must be positive")
    return layout


def _usual(candidates: list[Layout]) -> list[Layout]:
    return (
        [c for c in candidates if "c" in c.axes and c.size("c") in (1, 3)]
        or [c for c in candidates if "c" in c.axes and c.size("c") == 4]
        or [c for c in candidates if "c" not in c.axes]
    )


def _parse(given: str, what: str, video: bool) -> tuple[str, ...]:
    if not isinstance(given, str):
        raise TypeError(f"{what}: layout is a {type(given).__name__}; pass one such as 'b c h w'")
    axes = tuple(re.findall(r"\S", given.lower().replace("()", "1").replace("n", "b")))
    named = [axis for axis in axes if axis != "1"]
    needed = {"t", "h", "w"} if video else {"h", "w"}
    if len(set(named)) < len(named) or not needed <= set(named) <= set(AXES):
        raise ValueError(
            f"{what}: layout {given!r} must name each axis once, from b (batch), t (time), "
            f"c (channel), h and w, and include {', '.join(sorted(needed))}"
        )
    return axes


def _fits(layout: Layout, any_channels: bool) -> bool:
    if len(layout.axes) != len(layout.shape):
        return False
    if not (any_channels or layout.size("c") in CHANNELS):
        return False
    return all(n == 1 for axis, n in zip(layout.axes, layout.shape, strict=True) if axis == "1")


def _list(layouts: list[Layout]) -> str:
    return " or ".join(repr(" ".join(layout.axes)) for layout in layouts)


def _advice(table: dict[int, list[str]]) -> str:
    known = ", ".join(repr(text) for texts in table.values() for text in texts)
    return f"use one of {known}, with c of size 1, 3 or 4 (or any, with cmap=)"
