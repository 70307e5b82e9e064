"""Following what attached processes write, for the sinks of the training job."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from distlog.run import codec
from distlog.run.keys import is_automatic
from distlog.run.reading.columns import ATTACHED
from distlog.run.reading.files import ATTACHED_FOLDER, Source, find_attached
from distlog.run.records import Alert, Record, Row

_Offset = Annotated[int, msgspec.Meta(ge=0)]
_Offsets = dict[str, tuple[_Offset, _Offset]]  # in metrics.jsonl and events.jsonl, by folder


class AttachedRecords:
    """Gives each value and item once, whenever it was written, over all of a run's attempts.

    A bookmark beside the attached folders notes how far earlier attempts have read. Automatic keys
    and alerts are left out, since they describe another process.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._bookmark = directory / ATTACHED_FOLDER / ".sent.json"
        self._sources: dict[str, Source] = {}  # by folder

    @property
    def exist(self) -> bool:
        return bool(self._sources)

    def take_new(self) -> list[Record]:
        """In the order of writing. What a failing disk holds back comes with a later call."""
        self._find_sources()
        records: list[Record] = []
        for source in self._sources.values():
            with contextlib.suppress(OSError):
                records.extend(row for row in source.metrics.read(_parse_row) if row.values)
                events = (logged.event for logged in source.new_events())
                records.extend(event for event in events if not isinstance(event, Alert))
        if records:
            self._save_bookmark()
        return sorted(records, key=lambda record: record.time)

    def _find_sources(self) -> None:
        known = set(self._sources)
        find_attached(self._directory, self._sources)
        if new := self._sources.keys() - known:
            with contextlib.suppress(OSError, *codec.MALFORMED):
                offsets = msgspec.json.decode(self._bookmark.read_bytes(), type=_Offsets)
                for folder in new & offsets.keys():
                    source = self._sources[folder]
                    source.metrics.offset, source.events.offset = offsets[folder]

    def _save_bookmark(self) -> None:
        sources = self._sources.items()
        offsets = {folder: (one.metrics.offset, one.events.offset) for folder, one in sources}
        draft = self._bookmark.with_suffix(".new")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(offsets))
            draft.replace(self._bookmark)


def _parse_row(fields: dict[str, Any]) -> Row:
    row = codec.parse_row(fields)
    values = {key: value for key, value in row.values.items() if not is_automatic(key, row.values)}
    return dataclasses.replace(row, values=values, attempt=ATTACHED)
