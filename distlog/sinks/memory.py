"""A sink for tests."""

from distlog.run.records import Record, RunInfo


class Memory:
    """Keeps every record in `records`, on the writer rank. Read it after the Logger's `close()`."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.info: RunInfo | None = None

    def open(self, info: RunInfo) -> None:
        self.info = info

    def write(self, record: Record) -> None:
        self.records.append(record)

    def close(self) -> None:
        pass
