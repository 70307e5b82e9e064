"""Records as strict JSON. Decoding checks every type, since files and the store are not trusted."""

import codecs
import dataclasses
import json
import math
import operator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from distlog.run.records import Alert, Histogram, Media, Message, Row, Table, Text

FORMAT = 1
# What decoding raises for input that is not what it should be.
MALFORMED = (
    ValueError,
    TypeError,
    KeyError,
    IndexError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    msgspec.MsgspecError,
    SystemError,  # msgspec 0.18, for an integer too large for a float
)
MEDIA_KINDS = ("image", "video", "audio")
LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}

Event = Media | Text | Table | Histogram | Message | Alert
Time = Annotated[float, msgspec.Meta(ge=0, lt=2**37)]  # Unix time that every calendar can show
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_head_fields = operator.itemgetter("_step", "_phase", "_time", "_attempt", "_ranks")
_RECORDS = {"alert": Alert, "message": Message, "text": Text, "histogram": Histogram}
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class RowHead(msgspec.Struct, array_like=True):
    """The fields of a row that are not its values."""

    step: Int64
    phase: str | None
    time: Time
    attempt: Int64
    ranks: Int64


def line(fields: dict[str, Any]) -> bytes:
    return _encode(fields).encode() + b"\n"


def parse_line(text: bytes) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = typed(msgspec.json.decode(text), dict)
    except msgspec.DecodeError:  # json is slower, but reads a lone surrogate and a bare NaN
        fields = typed(json.loads(text.removeprefix(codecs.BOM_UTF8).decode()), dict)
    return fields


def parse_number(value: Any) -> float:
    number: float = _NON_FINITE[value] if type(value) is str else typed(value, float, int)
    return number


def strict(number: float) -> float | str:
    return number if type(number) is int or math.isfinite(number) else json.dumps(number)


def typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
    return value


def row_fields(row: Row) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "_step": row.step,
        "_time": row.time,
        "_phase": row.phase,
        "_attempt": row.attempt,
        "_ranks": row.ranks,
    }
    if row.missing:
        fields["_missing"] = row.missing
    if row.logged_at is not None:
        fields["_logged_at"] = row.logged_at
    if all(map(math.isfinite, row.values.values())):
        return {**fields, **row.values}
    return fields | {key: strict(value) for key, value in row.values.items()}


def row_line(row: Row) -> bytes:
    fields = row_fields(row)
    # Several times quicker, but it cannot escape to ASCII. The hook is for NumPy's floats.
    quick = msgspec.json.encode(fields, enc_hook=float)
    return quick + b"\n" if quick.isascii() else line(fields)


def row_head(fields: dict[str, Any]) -> RowHead:
    return msgspec.convert(_head_fields(fields), RowHead)


def parse_row(fields: dict[str, Any]) -> Row:
    head = row_head(fields)
    values = {key: parse_number(value) for key, value in fields.items() if key[:1] != "_"}
    missing = msgspec.convert(fields.get("_missing", ()), tuple[Int64, ...])
    logged_at = msgspec.convert(fields.get("_logged_at"), Int64 | None)
    return Row(
        head.step, values, head.phase, head.time, head.attempt, head.ranks, missing, logged_at
    )


def event_fields(event: Event, directory: Path | None = None) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": type(event).__name__.lower()}
    for field in dataclasses.fields(event):
        value = getattr(event, field.name)
        if isinstance(value, Path):
            assert directory is not None
            value = value.relative_to(directory).as_posix()
        fields[field.name] = value
    if isinstance(event, Table):
        fields["columns"] = {name: list(map(_cell, cells)) for name, cells in event.columns.items()}
    return fields


def _cell(cell: object) -> object:
    """A non-finite number goes in a list, which tells it from the text "NaN"."""
    return [strict(cell)] if isinstance(cell, float) and not math.isfinite(cell) else cell


def _parse_cells(cells: Any) -> tuple[Any, ...]:
    given = msgspec.convert(cells, list[str | int | float | bool | tuple[str] | None])
    return tuple(_NON_FINITE[cell[0]] if type(cell) is tuple else cell for cell in given)


def parse_event(fields: dict[str, Any], directory: Path | None = None) -> Event:
    """Media is accepted only with the `directory` that its paths must stay inside."""
    kind = fields["type"]
    time = msgspec.convert(fields["time"], Time)
    step = msgspec.convert(fields["step"], Int64)
    if kind in _RECORDS:
        event: Event = msgspec.convert(fields, _RECORDS[kind])
        if isinstance(event, Message) and event.level not in LEVELS:
            raise ValueError(f"{event.level!r} is not a level")
        if isinstance(event, Histogram) and not len(event.edges) == len(event.counts) + 1 > 1:
            raise ValueError("a histogram needs one more edge than counts")
        return event
    key = typed(fields["key"], str)
    if kind == "table" and len(set(map(len, fields["columns"].values()))) <= 1:
        columns = {name: _parse_cells(cells) for name, cells in fields["columns"].items()}
        return Table(step, key, columns, time)
    if kind == "media" and directory is not None and fields["kind"] in MEDIA_KINDS:
        path = inside(directory, fields["path"])
        preview = inside(directory, fields["preview"]) if fields["preview"] else None
        captions = msgspec.convert(fields["captions"], tuple[str, ...])
        return Media(step, key, fields["kind"], path, preview, captions, time)
    raise ValueError(f"not a valid event of type {kind!r}")


def inside(directory: Path, relative: str) -> Path:
    """The path, unless it leads out of `directory`, by its own parts or through a link."""
    parts = PurePosixPath(typed(relative, str))
    path = directory.joinpath(*parts.parts)
    try:
        stays = path.resolve().is_relative_to(directory.resolve())
    except (OSError, RuntimeError):  # a loop of links
        stays = False
    if parts.is_absolute() or ".." in parts.parts or not stays:
        raise ValueError(f"{relative!r} leads outside the run directory")
    return path
