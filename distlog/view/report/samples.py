"""Images, video, audio, text and tables, as many as the page's budget allows."""

import base64
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from distlog.run.keys import natural_key
from distlog.run.reading.run import Run
from distlog.run.records import Media, Table, Text
from distlog.sinks.formatting import cell
from distlog.view.report.blocks import Blocks

Item = Media | Text | Table

MOST_STEPS = 200
_MOST_TABLE_ROWS = 500
_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".webp": "image/webp",
    ".gif": "image/gif",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".wav": "audio/wav",
    ".flac": "audio/flac",
    ".mp3": "audio/mpeg",
    ".ogg": "audio/ogg",
}


@dataclasses.dataclass
class _KeySamples:
    """One key of one run."""

    items: dict[int, list[Item]] = dataclasses.field(default_factory=dict)
    included: dict[int, int] = dataclasses.field(default_factory=dict)  # each step's block
    unreadable: int = 0


def samples(
    runs: Sequence[Run], budget: float, blocks: Blocks, sources: dict[Media, str]
) -> list[dict[str, Any]]:
    """Each key of each run gets one step before any gets two. `budget` is in bytes of the page.

    `sources` holds the files of the page before, which are not read again, and then this page's.
    """
    found: defaultdict[str, list[_KeySamples]] = defaultdict(lambda: [_KeySamples() for _ in runs])
    for place, run in enumerate(runs):
        for event in run.events:
            if isinstance(event, Item):
                found[event.key][place].items.setdefault(event.step, []).append(event)
    turns = [
        (turn, stream, step)
        for streams in found.values()
        for stream in streams
        for turn, step in enumerate(by_priority(list(stream.items))[:MOST_STEPS])
    ]
    earlier = dict(sources)
    sources.clear()
    limit = blocks.size + budget
    for _, stream, step in sorted(turns, key=lambda turn: turn[0]):
        items = stream.items[step]
        try:
            if blocks.size + sum(map(_least_size, items)) <= limit:
                files = (item for item in items if isinstance(item, Media))
                sources |= {item: earlier.get(item) or _source(item) for item in files}
                stream.included[step] = blocks.add([_content(item, sources) for item in items])
        except OSError:
            stream.unreadable += 1
    keys = sorted(found, key=natural_key)
    return [{"key": key, "runs": [*map(_describe, found[key])]} for key in keys]


def by_priority(steps: list[int]) -> list[int]:
    """The last, the first, and then ever finer between them.

    >>> by_priority([0, 1, 2, 3, 4, 5, 6, 7, 8])
    [8, 0, 4, 2, 6, 1, 3, 5, 7]
    """
    between = sorted(range(1, len(steps) - 1), key=lambda place: -(place & -place))
    return [*dict.fromkeys([*steps[-1:], *steps[:1]]), *(steps[place] for place in between)]


def _describe(stream: _KeySamples) -> dict[str, Any]:
    steps = sorted(stream.included.items())
    return {"steps": steps, "logged": len(stream.items), "unreadable": stream.unreadable}


def _least_size(item: Item) -> float:
    if not isinstance(item, Media):
        return len(ascii(_content(item, {})))
    if item.path.suffix.lower() not in _TYPES or not item.path.is_file():
        raise FileNotFoundError(item.path)
    return item.path.stat().st_size * 4 / 3


def _source(item: Media) -> str:
    data = base64.b64encode(item.path.read_bytes()).decode()
    return f"data:{_TYPES[item.path.suffix.lower()]};base64,{data}"


def _content(item: Item, sources: dict[Media, str]) -> dict[str, Any]:
    if isinstance(item, Text):
        return {"text": item.text}
    if isinstance(item, Table):
        columns = [(name, cells[:_MOST_TABLE_ROWS]) for name, cells in item.columns.items()]
        return {
            "columns": [(name, [*map(cell, cells)]) for name, cells in columns],
            "isNumber": [not any(isinstance(one, str) for one in cells) for _, cells in columns],
            "rows": max(map(len, item.columns.values()), default=0),
        }
    return {"source": sources[item], "captions": item.captions}
