"""The messages that ranks send to the writer. They are data: JSON, floats and file contents."""

import array
import dataclasses
import functools
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from distlog.logger.window import PAUSED, PEAK, RATE, SHARE, TIME, Name, Start
from distlog.media.draft import Encoded
from distlog.media.draft import Files as Files
from distlog.run import codec
from distlog.run.codec import typed
from distlog.stats.stat import OPS, Stat

MALFORMED = (*codec.MALFORMED, struct.error)

_WINDOW, _JSON = b"W", b"J"
_HEAD = struct.Struct("<cqq?IHI")  # tag, step, the Start, number, sizes of phase and schema
_KNOWN_OPS = (*OPS, TIME, RATE, SHARE, PEAK, PAUSED)
_SUFFIXES = ("png", "gif", "mp4", "wav", "flac")
_EXACT_IN_FLOAT = 2**53


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """A key, an op and a kind for each number of a window.

    The kind is False for a float and True for an integer. An integer that float64 cannot hold
    stands there itself.
    """

    columns: list[tuple[str, str, bool | int]]


class PackedWindow(NamedTuple):
    """`data` is float64: every column's total, then every column's weight."""

    name: Name
    start: Start
    schema: Schema
    data: bytes


class Hello(NamedTuple):
    host: str


class Stack(NamedTuple):
    step: int
    text: str


def pack_window(name: Name, start: Start, entries: Sequence[tuple[str, Stat]]) -> bytes:
    columns = tuple((key, stat.op, _kind(stat)) for key, stat in entries)
    schema, phase = _schema_text(columns), name.phase.encode()
    numbers = [stat.total for _, stat in entries] + [stat.weight for _, stat in entries]
    head = _HEAD.pack(_WINDOW, name.step, *start, name.number, len(phase), len(schema))
    return b"".join([head, phase, schema, array.array("d", numbers).tobytes()])


def _kind(stat: Stat) -> bool | int:
    if type(stat.total) is not int or stat.op not in ("sum", "min", "max", "last"):
        return False
    return abs(stat.total) <= _EXACT_IN_FLOAT or stat.total


@functools.lru_cache(maxsize=32)
def _schema_text(columns: tuple[tuple[str, str, bool | int], ...]) -> bytes:
    return json.dumps(columns, separators=(",", ":")).encode()


@functools.lru_cache(maxsize=256)
def _parse_schema(text: bytes) -> Schema:
    columns = [(typed(key, str), op, typed(kind, bool, int)) for key, op, kind in json.loads(text)]
    if any(key.startswith("_") or op not in _KNOWN_OPS for key, op, _ in columns):
        raise ValueError("a reserved key or an unknown op")
    return Schema(columns)


def pack(item: codec.Event | Hello | Stack | Files) -> bytes:
    blobs: list[bytes] = []
    if isinstance(item, Files):
        kind, files, captions = item.encoded
        sizes, blobs = {suffix: len(data) for suffix, data in files.items()}, list(files.values())
        fields = {"type": "files", "step": item.step, "key": item.key, "kind": kind}
        fields |= {"sizes": sizes, "captions": captions}
    elif isinstance(item, Hello | Stack):
        fields = {"type": type(item).__name__.lower(), **item._asdict()}
    else:
        fields = codec.event_fields(item)
    return b"".join([_JSON, codec.line(fields), *blobs])


def unpack(message: bytes) -> PackedWindow | codec.Event | Hello | Stack | Files:
    """Raises one of `MALFORMED` for anything that `pack` or `pack_window` could not have made."""
    if message[:1] == _WINDOW:
        _, step, *start, number, phase_size, schema_size = _HEAD.unpack_from(message)
        schema_at = _HEAD.size + phase_size
        data_at = schema_at + schema_size
        schema = _parse_schema(message[schema_at:data_at])
        if len(message) - data_at != 16 * len(schema.columns) or min(step, *start) < 0:
            raise ValueError("the numbers do not match their keys")
        name = Name(step, message[_HEAD.size : schema_at].decode(), number)
        return PackedWindow(name, Start(*start), schema, message[data_at:])
    if message[:1] != _JSON:
        raise ValueError("an unknown type of message")
    end = message.index(b"\n")
    fields = json.loads(message[1:end])
    if fields["type"] == "hello":
        return Hello(typed(fields["host"], str))
    if fields["type"] == "stack":
        return Stack(typed(fields["step"], int), typed(fields["text"], str))
    if fields["type"] == "files":
        return _unpack_files(fields, message, end + 1)
    return codec.parse_event(fields)


def _unpack_files(fields: dict[str, Any], message: bytes, at: int) -> Files:
    files = {}
    for suffix, size in fields["sizes"].items():
        if suffix not in _SUFFIXES or typed(size, int) < 0:
            raise ValueError("an unknown type of file")
        files[suffix], at = message[at : at + size], at + size
    if at != len(message) or not files or fields["kind"] not in codec.MEDIA_KINDS:
        raise ValueError("the files do not match their description")
    captions = tuple(typed(caption, str) for caption in fields["captions"])
    encoded = Encoded(fields["kind"], files, captions)
    return Files(typed(fields["step"], int), typed(fields["key"], str), encoded)
