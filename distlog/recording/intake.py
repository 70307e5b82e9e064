"""The queue into the courier, and the way any thread raises an alert."""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from distlog.job.threads import on_own_thread
from distlog.run.records import Alert, Message
from distlog.run.secrets import mask_text

_BUSY, _CROWDED, _MOST_QUEUED = 64, 512, 100_000
_QUIET_PERIOD = 600.0


class Intake:
    """Any thread puts; only the courier takes."""

    def __init__(self, step: Callable[[], int]) -> None:
        self.items: deque[Any] = deque()
        self.wake = threading.Event()
        self.rank = 0
        self.is_served = False
        self.dropped = 0
        self._step = step
        self._last_seen: dict[Hashable, float] = {}
        self._lock = threading.Lock()  # guards _last_seen

    def put(self, item: Any) -> None:
        """Wakes no one while the queue is short: the courier comes by itself, in batches."""
        waiting = len(self.items)
        if waiting >= _MOST_QUEUED:
            self.dropped += 1
            return
        self.items.append(item)
        if waiting >= _BUSY and self.is_served:
            self.wake.set()
            if waiting >= _CROWDED and not on_own_thread():
                # The courier does no I/O, so it is behind only when a loop with no real work in
                # it keeps the GIL.
                time.sleep(0.001)

    def alert(
        self,
        kind: str,
        message: str,
        *,
        ranks: Iterable[int] | None = None,
        step: int | None = None,
        once: Hashable = None,
    ) -> None:
        if once is None or self.is_new((kind, once)):
            about = (self.rank,) if ranks is None else tuple(ranks)
            at = self._step() if step is None else step
            self.items.append(Alert(kind, at, about, mask_text(message), time.time()))

    def warn_once(self, topic: Hashable, text: str) -> None:
        """A warning for the sinks, unless one on this topic has been given lately."""
        if self.is_new(topic):
            self.put(Message(self._step(), self.rank, "warning", text, time.time()))

    def count_dropped(self) -> None:
        self.dropped += 1

    def is_new(self, trouble: Hashable) -> bool:
        """False until the same trouble has stayed away for ten minutes."""
        now = time.monotonic()
        with self._lock:
            previous = self._last_seen.pop(trouble, None)
            self._last_seen[trouble] = now
            if len(self._last_seen) > 20_000:
                del self._last_seen[next(iter(self._last_seen))]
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
