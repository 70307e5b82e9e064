"""Reading a file of JSON lines that may still be growing."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from distlog.run import codec

T = TypeVar("T")

_CHUNK_BYTES = 2**20
_ENDS = (b"\n", b"\r")


class Lines:
    """Remembers how far it has read, and counts the whole lines that it had to skip."""

    def __init__(self, directory: Path, name: str) -> None:
        self._path = codec.inside(directory, name).absolute()
        self._offset = 0
        self.skipped = 0

    def size(self) -> int:
        return self._path.stat().st_size if self._path.is_file() else 0

    def has_shrunk(self) -> bool:
        return self.size() < self._offset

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
            self._offset += len(line)

    def _new_lines(self, end: int) -> Iterator[bytes]:
        if end <= self._offset:
            return
        with self._path.open("rb") as file:
            file.seek(self._offset, os.SEEK_SET)
            rest = b""
            # A long line doubles the chunk, so that it is not copied again for every MiB.
            while chunk := file.read(min(max(_CHUNK_BYTES, len(rest)), end - file.tell())):
                *whole, rest = (rest + chunk).splitlines(keepends=True)
                yield from whole
            yield rest
