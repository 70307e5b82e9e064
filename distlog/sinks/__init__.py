"""Where records go, and the records themselves. Only the writer rank opens a sink."""

from typing import Protocol, runtime_checkable

from distlog.run.records import (
    Alert,
    Config,
    Histogram,
    Media,
    Message,
    Progress,
    Record,
    Row,
    RunInfo,
    Table,
    Text,
)
from distlog.sinks.console import Console
from distlog.sinks.mlflow import Mlflow
from distlog.sinks.notify import Notify
from distlog.sinks.tensorboard import TensorBoard
from distlog.sinks.wandb import Wandb

__all__ = [
    "Alert",
    "Config",
    "Console",
    "Histogram",
    "Media",
    "Memory",
    "Message",
    "Mlflow",
    "Notify",
    "Progress",
    "Record",
    "Row",
    "RunInfo",
    "Sink",
    "Table",
    "TensorBoard",
    "Text",
    "Wandb",
]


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
