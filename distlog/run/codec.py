"""Records as strict JSON. Decoding checks every type, since files and the store are not trusted."""

import dataclasses
import json
import math
from pathlib import Path, PurePosixPath
from typing import Any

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
)
MEDIA_KINDS = ("image", "video", "audio")
LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}

Event = Media | Text | Table | Histogram | Message | Alert
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def line(fields: dict[str, Any]) -> bytes:
    return _encode(fields).encode() + b"\n"


def strict(number: float) -> float | str:
    return number if math.isfinite(number) else json.dumps(number)


def typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
    return value


def _each(values: Any, *kinds: type) -> tuple[Any, ...]:
    return tuple(typed(value, *kinds) for value in typed(values, list))


def _time(fields: dict[str, Any], name: str) -> float:
    if not 0 <= typed(fields[name], float, int) < 2**37:
        raise ValueError("the time is out of range")
    return float(fields[name])


def row_fields(row: Row) -> dict[str, Any]:
    fields = {
        "_step": row.step,
        "_time": row.time,
        "_phase": row.phase,
        "_attempt": row.attempt,
        "_ranks": row.ranks,
    }
    return fields | {key: strict(value) for key, value in row.values.items()}


def parse_row(fields: dict[str, Any]) -> Row:
    values = {
        key: _NON_FINITE[value] if type(value) is str else typed(value, float, int)
        for key, value in fields.items()
        if not key.startswith("_")
    }
    return Row(
        typed(fields["_step"], int),
        values,
        typed(fields["_phase"], str, type(None)),
        _time(fields, "_time"),
        typed(fields["_attempt"], int),
        typed(fields["_ranks"], int),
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
    given = _each(cells, str, float, int, bool, list, type(None))
    return tuple(_NON_FINITE[cell[0]] if type(cell) is list else cell for cell in given)


def parse_event(fields: dict[str, Any], directory: Path | None = None) -> Event:
    """Media is accepted only with the `directory` that its paths must stay inside."""
    kind, step, time = fields["type"], typed(fields["step"], int), _time(fields, "time")
    if kind == "alert":
        ranks, message = _each(fields["ranks"], int), typed(fields["message"], str)
        return Alert(typed(fields["kind"], str), step, ranks, message, time)
    if kind == "message" and fields["level"] in LEVELS:
        rank, text = typed(fields["rank"], int), typed(fields["text"], str)
        return Message(step, rank, fields["level"], text, time)
    key = typed(fields["key"], str)
    if kind == "text":
        return Text(step, key, typed(fields["text"], str), time)
    if kind == "table" and len(set(map(len, fields["columns"].values()))) <= 1:
        columns = {name: _parse_cells(cells) for name, cells in fields["columns"].items()}
        return Table(step, key, columns, time)
    if kind == "histogram" and len(fields["edges"]) == len(fields["counts"]) + 1 > 1:
        counts, edges = _each(fields["counts"], int), _each(fields["edges"], float, int)
        return Histogram(step, key, counts, edges, typed(fields["non_finite"], int), time)
    if kind == "media" and directory is not None and fields["kind"] in MEDIA_KINDS:
        path = inside(directory, fields["path"])
        preview = inside(directory, fields["preview"]) if fields["preview"] else None
        return Media(step, key, fields["kind"], path, preview, _each(fields["captions"], str), time)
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
