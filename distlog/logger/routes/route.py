"""What the courier needs of a route, and the route of a rank that takes no part."""

from collections.abc import Callable
from typing import Protocol

from distlog.job.notice import notice
from distlog.logger import wire
from distlog.logger.endings import Ending
from distlog.logger.recorder import Position
from distlog.run import codec
from distlog.run.records import Message


class Route(Protocol):
    """The courier calls all but `send_files`, which runs on the studio's thread."""

    def send(self, message: bytes, *, must_arrive: bool = True) -> None: ...
    def send_record(self, record: codec.Event) -> None: ...
    def send_files(self, item: wire.Files) -> None: ...
    def advance(self, position: Position, now: float) -> None: ...
    def is_settled(self, now: float) -> bool:
        """Called again and again once this rank has sent everything."""

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        """Returns a phrase for each loss. `drain` sends what has been posted meanwhile."""


class Nowhere:
    """For a rank outside the Logger's `ranks`, which has only its log file and stderr."""

    def send(self, message: bytes, *, must_arrive: bool = True) -> None:
        pass

    def send_record(self, record: codec.Event) -> None:
        if isinstance(record, Message):
            notice(f"[rank {record.rank}] {record.text}")

    def send_files(self, item: wire.Files) -> None:
        pass

    def advance(self, position: Position, now: float) -> None:
        pass

    def is_settled(self, now: float) -> bool:
        return True

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        return []
