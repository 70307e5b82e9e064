"""A queue and a thread in front of each output, since any of them may block or fail."""

import queue
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from distlog.job.notice import notice
from distlog.job.threads import start_thread
from distlog.run.records import Alert, Config, Message, Row
from distlog.run.writing.directory import Facts, RankValues

# In units of one number, which is up to 100 bytes of Python objects.
CAPACITY = 200_000
_ON_ITS_WAY = 1_000_000  # what may still come once the caller is being held
_RETRY_AFTER, _MOST_IN_BURST = 0.5, 1_000
_SLICE = 16  # records between updates of the load
_SECONDS_ALLOWED = 1.0  # of waiting work, so that the quickest ending has time for it
_STUCK_AFTER, _GIVE_UP_AFTER = 1.0, 10.0  # seconds in one call; longer where a loss is near
_LONGEST_OPENING = 30.0  # seconds; importing a tracker and making its store take many
_SLOWEST_PACE = 0.25  # seconds for each record; training is never held to less
_PACE_OVER = 2.0  # about how many seconds of writing the pace is taken from


class _Burst(NamedTuple):
    records: list[Any]
    then: Callable[[], None] | None = None  # called once the records have been flushed


class OutputQueue:
    """The dispatcher puts, and only this queue's own thread calls the sink."""

    def __init__(
        self,
        name: str,
        sink: Any,
        on_error: Callable[["OutputQueue", Exception], None],
        open_sink: Callable[[], object] | None = None,
        room: int = 1,
    ) -> None:
        """`room` is in multiples of the usual capacity."""
        self.name = name
        self.sink = sink
        self.dropped = 0
        self.is_healthy = True
        self._on_error = on_error
        self._open_sink = open_sink or (lambda: sink.open(None))
        self._capacity = room * CAPACITY
        self._queue: queue.SimpleQueue[_Burst | None] = queue.SimpleQueue()
        # Changed by the dispatcher alone:
        self._cost_in = 0
        self._records_in = 0
        self._bursts_in = 0
        self._limit = 0
        self._is_closing = False
        # Changed by this queue's thread alone:
        self._has_opened = False
        self._cost_out = 0
        self._records_out = 0
        self._bursts_out = 0  # written and flushed
        self._pace = 0.0, 0.0, 0.0  # seconds of writing lately, and the cost and records written
        self._busy_since: float | None = None
        self._thread = start_thread(name, self._run)

    def put(self, records: list[Any], then: Callable[[], None] | None = None) -> None:
        """Never blocks: a full queue drops all but alerts and the run's own facts."""
        load = self._cost_in - self._cost_out
        room = max(self._capacity, self._limit)
        if load > room and self.is_congested(time.monotonic()):
            room += _ON_ITS_WAY
        if self._is_closing or load > room:
            # An output that has been given up on may still hold all that was on its way.
            has_spare_room = not self._is_closing and load < 2 * room + _ON_ITS_WAY
            kept = [r for r in records if has_spare_room and isinstance(r, Alert | Facts | Config)]
            self.dropped += _count(records) - _count(kept)
            records = kept
        cost = sum(map(_cost, records))
        if load <= self._capacity:
            # When a late rank is given up on, the rows that waited for it come all at once. A
            # sink that has kept up takes such a burst whole, on top of its usual capacity.
            self._limit = load + cost + self._capacity
        self._cost_in += cost
        self._records_in += _count(records)
        if then and self.is_done:
            then()
        elif records or then:
            self._bursts_in += bool(records)
            self._queue.put(_Burst(records, then))

    def busy_for(self, now: float) -> float:
        since = self._busy_since
        return 0 if since is None else now - since

    def is_congested(self, now: float) -> bool:
        """Whether it is working, but is behind. One that is as good as stuck is not waited for."""
        seconds, cost, records = self._pace
        load = self._cost_in - self._cost_out
        is_filling = 2 * load > self._capacity
        if not self._has_opened:
            return is_filling and self.busy_for(now) < _LONGEST_OPENING and not self.is_done
        is_behind = is_filling or load * seconds > _SECONDS_ALLOWED * cost
        patience = _GIVE_UP_AFTER if is_filling else _STUCK_AFTER
        is_working = seconds <= _SLOWEST_PACE * records and self.busy_for(now) < patience
        return is_behind and is_working and not self.is_done

    def close(self) -> None:
        self._is_closing = True
        self._queue.put(None)

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    @property
    def has_caught_up(self) -> bool:
        return self._bursts_out == self._bursts_in or self.is_done

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    @property
    def unwritten(self) -> int:
        return self.dropped + self._records_in - self._records_out

    def _run(self) -> None:
        if not self._call(self._open_sink):
            self._is_closing = True
            return
        self._has_opened = True
        flush = getattr(self.sink, "flush", lambda: None)
        must_retry, unflushed = not self._call(flush), 0
        while (burst := self._next(must_retry)) is not None:
            for start in range(0, len(burst.records), _SLICE):
                unflushed += self._write(burst.records[start : start + _SLICE])
                if unflushed >= _MOST_IN_BURST:
                    must_retry, unflushed = not self._call(flush), 0
            if burst.then or self._queue.empty():
                must_retry, unflushed = not self._call(flush), 0
            self._bursts_out += bool(burst.records)
            if burst.then:
                burst.then()
        if unflushed or must_retry:
            self._call(flush)
        self._call(self.sink.close)

    def _write(self, records: list[Any]) -> int:
        began = time.monotonic()
        for record in records:
            self._records_out += self._call(self.sink.write, record) and _is_counted(record)
        cost = sum(map(_cost, records))
        self._cost_out += cost
        seconds, costs, count = self._pace
        kept = 0.5 if seconds > _PACE_OVER else 1
        took = time.monotonic() - began
        self._pace = kept * seconds + took, kept * costs + cost, kept * count + len(records)
        return len(records)

    def _next(self, must_retry: bool) -> _Burst | None:
        try:
            return self._queue.get(timeout=_RETRY_AFTER if must_retry else None)
        except queue.Empty:
            return _Burst([])

    def _call(self, method: Callable[..., object], *args: Any) -> bool:
        self._busy_since = time.monotonic()
        try:
            method(*args)
        except BaseException as error:  # even SystemExit, which would end only this thread
            self.is_healthy = False
            self._on_error(
                self, error if isinstance(error, Exception) else RuntimeError(repr(error))
            )
            return False
        finally:
            self._busy_since = None
        return True


class Stderr:
    """It can block like any output. Its thread starts with the first line, if there is one."""

    def __init__(self) -> None:
        self._queue: OutputQueue | None = None

    def say(self, text: str) -> None:
        self._queue = self._queue or OutputQueue("stderr", self, lambda *failure: None)
        self._queue.put([Message(0, 0, "warning", text)])

    def finish(self, seconds: float) -> None:
        if self._queue:
            self._queue.close()
            self._queue.join(seconds)

    def open(self, info: None) -> None:
        pass

    def write(self, message: Message) -> None:
        notice(message.text)

    def close(self) -> None:
        pass


def _is_counted(record: Any) -> bool:
    """Whether a user would call it a record."""
    return type(record) not in (RankValues, Facts)


def _count(records: list[Any]) -> int:
    return sum(map(_is_counted, records))


def _cost(record: Any) -> int:
    if type(record) is Row:
        return 5 + len(record.values)
    if columns := getattr(record, "columns", None):
        return 5 + sum(map(len, columns.values()))
    text = getattr(record, "text", "") or getattr(record, "message", "")
    return 5 + len(text) // 100 + len(getattr(record, "counts", ()))
