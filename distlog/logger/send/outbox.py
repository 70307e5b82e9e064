"""A rank's way to the writer."""

import itertools
import math
import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from distlog.job.store import Store, peek
from distlog.logger.send import mailbox, messages
from distlog.logger.send.link import Connections, Link, RunningClock, ring
from distlog.logger.send.mailbox import Box, Frame, Notice, Position, Reply, Welcome

T = TypeVar("T")

MOST_QUEUED = 32 * 2**20
_CONGESTED = 2 * 2**20
_FRAME_COST = 200  # bytes of Python objects


class _Unconfirmed(NamedTuple):
    end: int  # the receipt that will cover it
    sent: float
    message: bytes


class Outbox:
    """Holds messages until the writer confirms them. `_lock` guards the queues."""

    def __init__(
        self,
        rank: int,
        ranks: Sequence[int],
        connections: Connections,
        clock: RunningClock,
        on_news: Callable[[], None],
    ) -> None:
        """`on_news` is called when the welcome, the notice or the reply has changed."""
        self.welcome: Welcome | None = None
        self.notice = Notice()
        self.reply: Reply | None = None
        self.awaited_ticket: int | None = None
        self.writer_has_left = False
        self.confirmed = 0  # frames
        self.interval = mailbox.poll_interval(len(ranks))
        self.link = Link(rank, len(ranks), connections, self._exchange, clock)
        self._rank = rank
        self._writer_rank = ranks[0]
        self._heartbeat = mailbox.heartbeat_interval(len(ranks))
        self._clock = clock
        self._on_news = on_news
        self._nonce = secrets.token_bytes(8)
        self._lock = threading.Lock()
        self._frames: deque[tuple[Frame, bool]] = deque()  # and whether it is of media
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._queued_bytes = [0, 0]  # of other messages, and of media
        self._serial = 0
        self._position = Position()
        self._closing = False
        self._announced: tuple[object, ...] = ()
        self._answered = -math.inf  # when a receipt last confirmed something
        self._urgent_frames = 0  # the writer's bell is rung once this many are in the box
        self._rung_frames = 0

    @property
    def is_congested(self) -> bool:
        """Whether the writer is reading, but has fallen behind."""
        return self._queued_bytes[False] > _CONGESTED and self._is_listening

    @property
    def _is_listening(self) -> bool:
        return self._clock.now - self._answered < 2 * self._heartbeat

    def hurry(self) -> None:
        """Have the writer look at once at what has been sent so far."""
        with self._lock:
            self._urgent_frames = self.confirmed + len(self._frames)

    def is_full(self, *, media: bool) -> bool:
        """Media has room of its own, so that a large item never costs a window its place."""
        return self._queued_bytes[media] > MOST_QUEUED

    def send(self, message: bytes, *, must_arrive: bool = True, media: bool = False) -> bool:
        """False if it cannot be queued. `overdue` hands back what must arrive and has not."""
        if self.is_full(media=media) or self.writer_has_left:
            return False
        frames = mailbox.framed(message)
        with self._lock:
            self._frames += [(frame, media) for frame in frames]
            self._queued_bytes[media] += len(message) + _FRAME_COST * len(frames)
            if must_arrive:
                end = self.confirmed + len(self._frames)
                self._unconfirmed.append(_Unconfirmed(end, self._clock.now, message))
        return True

    def report(self, position: Position, *, closing: bool = False) -> None:
        """Call after sending every window that `position` has passed."""
        with self._lock:
            self._position, self._closing = position, closing
            queued = self.confirmed + len(self._frames)
        news = queued, closing, position.coming, position.flushes
        if news != self._announced:  # the rest can wait for the next heartbeat
            self._announced = news
            self.link.wake()

    def overdue(self, before: float) -> list[tuple[int, bytes]]:
        """Unconfirmed messages, once each, if the writer has been silent since `before`.

        They stay queued in case it does come, so each has the `confirmed` that will cover it.
        """
        is_hopeless, found = self.writer_has_left or self.link.failure, []
        with self._lock:
            while self._unconfirmed and (
                is_hopeless or max(self._unconfirmed[0].sent, self._answered) < before
            ):
                end, _, message = self._unconfirmed.popleft()
                found.append((end, message))
        return found

    def _exchange(self, store: Store, is_new: bool) -> float | None:
        now = self._clock.now
        receipt = mailbox.unpack_receipt(peek(store, mailbox.receipt_key(self._rank)), self._nonce)
        if receipt is not None:
            self._take_receipt(receipt[0], now)
            if receipt[1]:
                self._leave(store)
                return None
            self._read_news(store)
        box = self._box(mailbox.BOX_BYTES if self._is_listening else 2 * mailbox.FRAME_BYTES)
        self._serial += 1
        store.set(mailbox.box_key(self._rank), mailbox.pack_box(self._serial, box))
        if self._rung_frames < self._urgent_frames <= box.first + len(box.frames):
            self._rung_frames = self._urgent_frames
            ring(store, [self._writer_rank])
        is_behind = box.state == mailbox.BEHIND or self.is_congested
        if (self._closing or is_behind) and self._is_listening:
            return 5 * mailbox.hurried(self.interval)
        # Until the writer answers, it may not have started, and will empty the box when it does.
        if self._closing or (self.welcome is None and now < mailbox.MEETING):
            return self.interval / 7
        is_waiting = self.welcome is None or self.awaited_ticket is not None or is_behind
        return self.interval if is_waiting else self._heartbeat

    def _read_news(self, store: Store) -> None:
        """Only after a receipt, since until then the keys may be an earlier attempt's."""
        before = self.welcome, self.notice, self.reply
        self.welcome = self.welcome or _read(store, mailbox.WELCOME_KEY, Welcome)
        self.notice = _read(store, mailbox.NOTICE_KEY, Notice) or Notice()
        if self.awaited_ticket is not None:
            self.reply = _read(store, mailbox.reply_key(self._rank), Reply)
        if before != (self.welcome, self.notice, self.reply):
            self._on_news()

    def _leave(self, store: Store) -> None:
        self.writer_has_left = True
        self._on_news()
        self.link.stop_listening(store)
        for key in (mailbox.box_key, mailbox.receipt_key, mailbox.reply_key, mailbox.bell_key):
            store.delete_key(key(self._rank))
        store.append(mailbox.LEFT_KEY, b".")

    def _box(self, room: int) -> Box:
        with self._lock:
            sizes = itertools.accumulate(len(frame[1]) + 8 for frame, _ in self._frames)
            count = sum(1 for _ in itertools.takewhile(lambda size: size <= room + 16, sizes))
            frames = tuple(frame for frame, _ in itertools.islice(self._frames, count))
            state = mailbox.CLOSED if self._closing else mailbox.CURRENT
            state = state if count == len(self._frames) else mailbox.BEHIND
            return Box(self._nonce, state, self._position, self.confirmed, frames)

    def _take_receipt(self, received: int, now: float) -> None:
        with self._lock:
            while self.confirmed < received and self._frames:
                (_, piece), is_media = self._frames.popleft()
                self._queued_bytes[is_media] -= len(piece) + _FRAME_COST
                self.confirmed, self._answered = self.confirmed + 1, now
            while self._unconfirmed and self._unconfirmed[0].end <= self.confirmed:
                self._unconfirmed.popleft()


def _read(store: Store, key: str, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(data, type=kind) if (data := peek(store, key)) else None
    except messages.MALFORMED:
        return None
