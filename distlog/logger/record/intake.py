"""The dispatcher's queue for all but values, and the way any thread raises an alert."""

import contextlib
import errno
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from distlog.job.threads import on_own_thread
from distlog.run.records import Alert, Message
from distlog.run.secrets import mask_text

_BUSY, _CROWDED, _MOST_QUEUED = 64, 512, 100_000
_QUIET_PERIOD = 600.0


class Intake:
    """Any thread or signal handler may put; only the dispatcher takes.

    A signal handler can run while its own thread holds a lock, so there is none that it could wait
    for here.
    """

    def __init__(self, step: Callable[[], int]) -> None:
        self.rank = 0
        self.dropped = 0
        self.is_served = False
        self.step = step
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._last_seen: dict[Hashable, float] = {}
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return self._items.qsize()

    def put(self, item: Any) -> None:
        """Wakes no one while the queue is short: the dispatcher comes by itself, in batches."""
        if len(self) >= _MOST_QUEUED:
            self.count_dropped()
            return
        self._items.put(item)
        if (waiting := len(self)) >= _BUSY and self.is_served:
            self.wake()
            if waiting >= _CROWDED and not on_own_thread():
                # The dispatcher does no I/O, so it is behind only when a loop with no real work
                # in it keeps the GIL.
                time.sleep(0.001)

    def take(self) -> Iterator[Any]:
        for _ in range(len(self)):
            yield self._items.get()

    def wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def sleep(self, seconds: float) -> None:
        """Until woken, at the latest."""
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=seconds)

    def alert(
        self,
        kind: str,
        message: str,
        ranks: Iterable[int] | None = None,
        step: int | None = None,
        once: Hashable = None,
        **facts: Any,
    ) -> None:
        """With `once`, it is not repeated while that trouble lasts. `facts` are Alert's fields."""
        if once is None or self.is_new((kind, once)):
            self._items.put(self.alert_of(kind, message, ranks, step, **facts))

    def alert_of(
        self,
        kind: str,
        message: str,
        ranks: Iterable[int] | None = None,
        step: int | None = None,
        summary: str = "",
        **facts: Any,
    ) -> Alert:
        about = (self.rank,) if ranks is None else tuple(ranks)
        at = self.step() if step is None else step
        message, summary = mask_text(message), mask_text(summary)
        return Alert(kind, at, about, message, time.time(), summary=summary, **facts)

    def say(self, level: str, text: str) -> None:
        self._items.put(Message(self.step(), self.rank, level, text, time.time()))

    def warn_once(self, topic: Hashable, text: str) -> None:
        """A warning for the sinks, unless one on this topic has been given lately."""
        if self.is_new(topic):
            self.say("warning", text)

    def count_dropped(self) -> None:
        with self._lock:
            self.dropped += 1

    def is_new(self, trouble: Hashable) -> bool:
        """False until the same trouble has stayed away for ten minutes."""
        now = time.monotonic()
        with self._lock:
            previous = self._last_seen.pop(trouble, None)
            self._last_seen[trouble] = now
            if len(self._last_seen) > 20_000:
                self._last_seen.pop(next(iter(self._last_seen)), None)
        return previous is None or now - previous > _QUIET_PERIOD

    def disk_alert(self, where: object, error: OSError) -> None:
        """One alert for a cause, however many files it breaks."""
        cause = error.strerror or str(error)
        # A directory that is being removed fails in passing, and has an alert of its own.
        if error.errno != errno.ENOENT:
            self.alert(
                "disk",
                f"cannot write to {where}: {cause}. Training goes on, and writing resumes when "
                "the disk recovers",
                once=error.errno,
            )
