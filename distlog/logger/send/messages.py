"""The messages that ranks send to the writer. They are data, and nothing in them is executed."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from distlog.job.device.readback import Array
from distlog.logger.health.stalls import Whereabouts
from distlog.logger.send.partial import AMOUNT_KEYS, Heading, Measure, Partial, Rule
from distlog.media.draft import Files
from distlog.primitives.stats.tables import KINDS, OUTSIDE, Table
from distlog.run import codec

MALFORMED = (*codec.MALFORMED, struct.error)
_SUFFIXES = {"png", "gif", "mp4", "wav", "flac"}
_LENGTH = struct.Struct("<cI")
_START = _LENGTH.size


class Hello(NamedTuple):
    host: str
    pid: int
    machine: str  # the same for processes that can see each other's ids


Item: TypeAlias = Hello | Whereabouts | Files | codec.Event
_WINDOW, _EVENT = b"W", b"E"
_TYPES: dict[bytes, type] = {b"H": Hello, b"S": Whereabouts, b"F": Files}
_TAGS = {kind: tag for tag, kind in _TYPES.items()}


def pack(item: Item) -> bytes:
    if type(item) in _TAGS:
        return _TAGS[type(item)] + msgspec.msgpack.encode(item)
    return _EVENT + codec.line(codec.event_fields(item))  # type: ignore[arg-type]


def unpack(message: bytes) -> Item:
    """Raises one of `MALFORMED` for anything that `pack` could not have made."""
    if message[:1] == _EVENT:
        return codec.parse_event(codec.parse_line(message[1:]))
    item: Item = msgspec.msgpack.decode(message[1:], type=_TYPES[message[:1]])
    if isinstance(item, Files):
        kind, files, _ = item.encoded
        if kind not in codec.MEDIA_KINDS or not files or not _SUFFIXES.issuperset(files):
            raise ValueError("an unknown type of file")
    return item


# A window is a head, then float64 numbers, then any cells that float64 cannot hold. Ranks mostly
# have equal heads, so the writer parses one and reads all their numbers as one array.


class _Layout(NamedTuple):
    op: str
    keys: tuple[str, ...]
    types: str  # a letter for each cell, or empty if all are floats


class _Head(NamedTuple):
    heading: Heading
    tables: tuple[_Layout, ...]
    measures: tuple[tuple[Rule, str], ...]


_FLOAT, _INTEGER, _HUGE, _COUNTS, _FLOATS = "fihcq"
_READERS: dict[str, Any] = {
    _HUGE: int,
    _COUNTS: lambda data: np.frombuffer(data, np.int64),
    _FLOATS: lambda data: tuple(np.frombuffer(data).tolist()),
}


def pack_window(heading: Heading, window: Partial) -> bytes:
    """`window` is one rank's."""
    layouts, numbers, cells = [], [], list[bytes]()
    for op, keys, states, _ in window.shared:
        types = ""
        if states.dtype == object and KINDS[op].keeps_objects:
            types, states = _split_cells(states, cells)
        layouts.append(_Layout(op, keys, types))
        numbers.append(states.astype(float, copy=False).tobytes())
    pairs = [number for one in window.by_rank.values() for number in (*one.first, *one.second)]
    head = msgspec.msgpack.encode((heading, layouts, list(window.by_rank)))
    numbers.append(struct.pack(f"<{len(pairs)}d", *pairs))
    tail = msgspec.msgpack.encode(cells) if cells else b""
    return b"".join([_LENGTH.pack(_WINDOW, len(head)), head, *numbers, tail])


def _split_cells(states: Array, cells: list[bytes]) -> tuple[str, Array]:
    types, numbers = [], []
    for cell in states.ravel().tolist():
        if isinstance(cell, float) or (isinstance(cell, int) and abs(cell) <= 2**53):
            types.append(_FLOAT if isinstance(cell, float) else _INTEGER)
            numbers.append(cell)
            continue
        numbers.append(0)
        if isinstance(cell, int):
            types.append(_HUGE)
            cells.append(b"%d" % cell)
        else:
            types.append(_FLOATS if isinstance(cell, tuple) else _COUNTS)
            cells.append(np.asarray(cell, float if isinstance(cell, tuple) else np.int64).tobytes())
    return "".join(types), np.array(numbers, float)


def split_window(message: bytes) -> tuple[bytes, bytes] | None:
    """A window's head and body, or None for any other message."""
    tag, size = _LENGTH.unpack_from(message) if len(message) >= _START else (b"", 0)
    return (message[_START : _START + size], message[_START + size :]) if tag == _WINDOW else None


def unpack_windows(
    head: bytes, ranks: list[int], bodies: Sequence[bytes]
) -> tuple[Heading, Partial]:
    """One window from each of several ranks. Raises one of `MALFORMED`."""
    (heading, layouts, measures), width, extra = _parse_head(head)
    cells = [_decode_cells(body[8 * width :]) for body in bodies] if extra else []
    bodies = [body[: 8 * width] for body in bodies] if extra else bodies
    if set(map(len, bodies)) != {8 * width} or any(len(own) != extra for own in cells):
        raise ValueError("the numbers do not match their keys")
    numbers = np.frombuffer(b"".join(bodies)).reshape(len(ranks), width)
    tables, at, columns = [], 0, zip(*cells, strict=True)
    for op, keys, types in layouts:
        states, at = numbers[:, at : (end := at + len(keys) * KINDS[op].fields)], end
        if types:
            states = _with_objects(states, types, columns)
        tables.append(Table(op, keys, states.reshape(len(ranks), len(keys), -1)).of_ranks(ranks))
    pairs = numbers[:, at:].T.tolist()
    by_rank = {name: Measure(ranks, *pairs[2 * i : 2 * i + 2]) for i, name in enumerate(measures)}
    return heading, Partial(frozenset(ranks), tables, by_rank)


def _with_objects(numbers: Array, types: str, columns: Any) -> Array:
    with np.errstate(all="ignore"):
        states = numbers.astype(np.int64).astype(object)
    if floats := [place for place, letter in enumerate(types) if letter == _FLOAT]:
        states[:, floats] = numbers[:, floats]
    for place in [place for place, letter in enumerate(types) if letter in _READERS]:
        for part, cell in enumerate(next(columns)):
            states[part, place] = _READERS[types[place]](cell)
    return states


@functools.lru_cache(maxsize=64)
def _parse_head(data: bytes) -> tuple[_Head, int, int]:
    """Also how many numbers, and how many other cells, the body must have."""
    head = _decode_head(data)
    for op, keys, types in head.tables:
        if not keys or len(types) not in (0, len(keys) * KINDS[op].fields):
            raise ValueError("the types do not match their keys")
        for key in keys:
            if key[0] == "_" and key not in AMOUNT_KEYS and not key.startswith(OUTSIDE):
                raise ValueError("a reserved key")
    if min(head.heading.id.step, head.heading.start.step) < 0:
        raise ValueError("a negative step")
    width = sum(len(keys) * KINDS[op].fields for op, keys, _ in head.tables)
    types = "".join(layout.types for layout in head.tables)
    extra = len(types) - types.count(_FLOAT) - types.count(_INTEGER)
    return head, width + 2 * len(head.measures), extra


_decode_head = msgspec.msgpack.Decoder(_Head).decode
_decode_cells = msgspec.msgpack.Decoder(list[bytes]).decode
