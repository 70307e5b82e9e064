"""Reporting a lasting trouble once."""

from collections.abc import Callable

OnTrouble = Callable[[str, str], None]  # takes a topic and a message


class Episodes:
    def __init__(self, on_trouble: OnTrouble) -> None:
        self._on_trouble = on_trouble
        self._open: set[str] = set()

    def update(self, topic: str, message: str, *, begins: bool, ends: bool) -> None:
        """Leave a gap between the two conditions, so that a figure at the edge is reported once."""
        if begins and topic not in self._open:
            self._open.add(topic)
            self._on_trouble(topic, message)
        elif ends:
            self._open.discard(topic)
