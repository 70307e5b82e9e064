"""Following what attached processes write, for the sinks of the training job."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from distlog.run import codec
from distlog.run.keys import is_automatic
from distlog.run.reading.columns import ATTACHED
from distlog.run.reading.files import ATTACHED_FOLDER, Source, find_attached
from distlog.run.records import Alert, Record, Row

_Offsets = dict[
    str, tuple[codec.Int64, codec.Int64]
]  # in metrics.jsonl and events.jsonl, by folder


class AttachedRecords:
    """Gives each value and item once, whenever it was written, over all of a run's attempts.

    Automatic keys and alerts are left out, since they describe another process.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._bookmark = directory / ATTACHED_FOLDER / ".sent.json"
        self._sources: dict[str, Source] = {}
        self._saved: _Offsets | None = None  # what the bookmark holds, once it has been read

    def take_new(self) -> Iterator[Record]:
        """Reads the disk, and may raise OSError. A bookmark notes how far the caller has taken."""
        known = set(self._sources)
        find_attached(self._directory, self._sources)
        if not self._sources:
            return
        if self._saved is None:
            self._saved = self._read_bookmark()
        for folder in self._sources.keys() - known:
            source = self._sources[folder]
            source.metrics.offset, source.events.offset = self._saved.get(folder, (0, 0))
        records: list[Record] = []
        for source in self._sources.values():
            records += (row for row in source.metrics.read(_parse_row) if row.values)
            events = (logged.event for logged in source.new_events())
            records += (event for event in events if not isinstance(event, Alert))
        yield from sorted(records, key=lambda record: record.time)  # since the later value counts
        sources = self._sources.items()
        offsets = {folder: (one.metrics.offset, one.events.offset) for folder, one in sources}
        if offsets != self._saved:
            draft = self._bookmark.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(offsets))
            draft.replace(self._bookmark)
            self._saved = offsets

    def _read_bookmark(self) -> _Offsets:
        with contextlib.suppress(OSError, *codec.MALFORMED):
            offsets = msgspec.json.decode(self._bookmark.read_bytes(), type=_Offsets)
            return {folder: pair for folder, pair in offsets.items() if min(pair) >= 0}
        return {}


def _parse_row(fields: dict[str, Any]) -> Row:
    row = codec.parse_row(fields)
    values = {key: value for key, value in row.values.items() if not is_automatic(key, row.values)}
    return dataclasses.replace(row, values=values, attempt=ATTACHED)
