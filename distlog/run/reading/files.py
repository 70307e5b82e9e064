"""Reading the files of JSON lines in a run directory, which may still be growing."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from distlog.run import codec, manifest
from distlog.run.reading.columns import ATTACHED
from distlog.run.records import Alert

T = TypeVar("T")

ATTACHED_FOLDER = "attached"
_CHUNK_BYTES = 2**20
_ENDS = (b"\n", b"\r")


class Lines:
    """Remembers how far it has read, and counts the whole lines that it had to skip."""

    def __init__(self, directory: Path, name: str) -> None:
        self._path = codec.inside(directory, name).absolute()
        self.offset = 0  # in bytes
        self.skipped = 0

    def size(self) -> int:
        return self._path.stat().st_size if self._path.is_file() else 0

    def has_shrunk(self) -> bool:
        return self.size() < self.offset

    def read(self, parse: Callable[[dict[str, Any]], T], end: int | None = None) -> Iterator[T]:
        """The new lines, up to the byte `end` or the file's present size."""
        for line in self._new_lines(self.size() if end is None else min(end, self.size())):
            try:
                parsed = parse(codec.parse_line(line))
            except codec.MALFORMED:
                if not line.endswith(_ENDS):
                    return  # it is still being written, or was when the job died
                self.skipped += bool(line.strip())
            else:
                yield parsed
            self.offset += len(line)

    def _new_lines(self, end: int) -> Iterator[bytes]:
        if end <= self.offset:
            return
        with self._path.open("rb") as file:
            file.seek(self.offset, os.SEEK_SET)
            rest = b""
            # A long line doubles the chunk, so that it is not copied again for every MiB.
            while chunk := file.read(min(max(_CHUNK_BYTES, len(rest)), end - file.tell())):
                *whole, rest = (rest + chunk).splitlines(keepends=True)
                yield from whole
            yield rest


class Logged(NamedTuple):
    """A line of events.jsonl."""

    attempt: int
    logged_at: int  # the event's step, unless it was logged ahead
    event: codec.Event


class Source:
    """The rows and events of the training job, or of one attached process, whose `name` it has."""

    def __init__(self, directory: Path, name: str | None = None) -> None:
        self.name = name
        self.directory = directory
        self.metrics = Lines(directory, "metrics.jsonl")
        self.events = Lines(directory, "events.jsonl")

    def new_events(self) -> Iterator[Logged]:
        return self.events.read(self._parse_event)

    def _parse_event(self, fields: dict[str, Any]) -> Logged:
        attempt = codec.typed(fields["attempt"], int)
        event = codec.parse_event(fields, self.directory)
        logged_at = msgspec.convert(fields.get("logged_at"), codec.Int64 | None)
        logged_at = event.step if logged_at is None else min(event.step, logged_at)
        if self.name is None:
            return Logged(attempt, logged_at, event)
        if isinstance(event, Alert):  # as a kind of its own, which nothing takes for the job's
            event = dataclasses.replace(
                event,
                kind="attached",
                ranks=(),
                message=f"{self.name}: {event.message}",
                summary=f"{self.name}: {event.summary or event.kind}",
                signal=None,
            )
        return Logged(ATTACHED, logged_at, event)


def find_attached(directory: Path, known: dict[str, Source]) -> None:
    """Add the attached processes that are new to `known`, by their folders' names."""
    try:
        folders = sorted(os.listdir(codec.inside(directory, ATTACHED_FOLDER)))
    except (OSError, ValueError):
        return
    for folder in folders:
        if folder not in known:
            try:
                path = codec.inside(directory, f"{ATTACHED_FOLDER}/{folder}")
                if (path / "run.json").is_file():
                    known[folder] = Source(path, manifest.load(path)["name"])
            except (OSError, ValueError):  # damaged or foreign, which must not cost the run
                continue
