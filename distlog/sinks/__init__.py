"""Where records go, and the records themselves. Only the writer rank opens a sink."""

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
from distlog.sinks.memory import Memory
from distlog.sinks.mlflow import Mlflow
from distlog.sinks.notify import Notify
from distlog.sinks.protocol import Sink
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
