"""Appending to a file on a disk that may fill up, or lose the file."""

import os
from pathlib import Path

MOST_HELD_BYTES = 32 * 2**20


class Appender:
    """Holds what the disk refuses, up to a limit, and carries on from the exact byte.

    The file is opened anew for each flush: through an open descriptor, writes to a removed file
    would succeed and vanish. A new file starts with `header`; with none, the file holds lines.
    """

    def __init__(self, path: Path, header: bytes = b"") -> None:
        self.path = path
        self.dropped = 0
        self._header = header
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._written = 0  # bytes of the held records
        self._size: int | None = None

    @property
    def unwritten(self) -> int:
        return self.dropped + len(self._held)

    def add(self, record: bytes) -> None:
        if self._held_bytes > MOST_HELD_BYTES:
            self.dropped += 1
            return
        self._held.append(record)
        self._held_bytes += len(record)

    def flush(self) -> None:
        if not self._held:
            return
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
        try:
            descriptor = os.open(self.path, flags, 0o666)
        except FileNotFoundError:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, flags, 0o666)
        try:
            self._write(descriptor)
        finally:
            os.close(descriptor)  # NFS reports a full disk only here
            self._forget_written()

    def _write(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        if size != self._size:  # not the file that the last flush left
            self._size, self._written = size, 0
            if size and not self._header and os.pread(descriptor, 1, size - 1) != b"\n":
                self._size += os.write(descriptor, b"\n")  # ends a killed attempt's torn line
        while self._size < len(self._header):
            self._size += os.write(descriptor, self._header[self._size :])
        pending = memoryview(b"".join(self._held))
        while self._written < len(pending):
            count = os.write(descriptor, pending[self._written :])
            self._written += count
            self._size += count

    def _forget_written(self) -> None:
        whole = 0
        while whole < len(self._held) and self._written >= len(self._held[whole]):
            self._written -= len(self._held[whole])
            self._held_bytes -= len(self._held[whole])
            whole += 1
        del self._held[:whole]
