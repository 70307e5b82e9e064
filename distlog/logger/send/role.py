"""What the dispatcher needs of a rank's role, and the role of a rank that takes no part."""

from collections.abc import Callable, Hashable
from typing import Protocol

from distlog.logger.ending.ending import Ending
from distlog.logger.send.messages import Item
from distlog.logger.send.partial import Heading, Partial, Position
from distlog.logger.stderr import Stderr
from distlog.media.draft import Files
from distlog.run.records import Message


class Role(Protocol):
    """The dispatcher calls all but `send_files`, which runs on the media thread."""

    def send_window(self, heading: Heading, window: Partial) -> None: ...
    def send(self, item: Item) -> None: ...
    def send_files(self, item: Files) -> None: ...
    def advance(self, position: Position, now: float) -> Hashable:
        """Returns the writer's question: whenever it is new and not empty, this rank answers."""

    def flush(self) -> None:
        """Ends a round."""

    def is_settled(self, now: float) -> bool:
        """Called again and again once this rank has sent everything."""

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        """Returns a phrase for each loss. `drain` sends what has been queued meanwhile."""


class Bystander:
    """A rank outside the Logger's `ranks`, which has only its log file and stderr."""

    def __init__(self, stderr: Stderr) -> None:
        self._stderr = stderr

    def send_window(self, heading: Heading, window: Partial) -> None:
        pass

    def send(self, item: Item) -> None:
        if isinstance(item, Message):
            self._stderr.say(f"[rank {item.rank}] {item.text}")

    def send_files(self, item: Files) -> None:
        pass

    def advance(self, position: Position, now: float) -> None:
        pass

    def flush(self) -> None:
        pass

    def is_settled(self, now: float) -> bool:
        return True

    def close(self, ending: Ending, drain: Callable[[], None]) -> list[str]:
        return []
