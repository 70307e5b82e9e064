"""What a sink is."""

from typing import Protocol, runtime_checkable

from distlog.run.records import Record, RunInfo


@runtime_checkable
class Sink(Protocol):
    """Any object with these three methods.

    The writer rank calls them in order on a thread of the sink's own, so they may block or raise
    without harm to training. A sink that also has `flush()` gets that call after each burst of
    records. Ignore record types that you do not know: later versions may add some.
    """

    def open(self, info: RunInfo) -> None: ...
    def write(self, record: Record) -> None: ...
    def close(self) -> None: ...
