"""A rank's way to the writer."""

import itertools
import json
import math
import secrets
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from distlog.job.store import Store, peek
from distlog.logger.send import mailbox, messages
from distlog.logger.send.link import Link, RunningClock
from distlog.logger.send.mailbox import Box, Frame, Welcome
from distlog.logger.send.partial import Position

MOST_QUEUED = 32 * 2**20
_FRAME_COST = 200  # bytes of Python objects


class _Unconfirmed(NamedTuple):
    end: int  # the receipt that will cover it
    sent: float
    message: bytes


class Outbox:
    """Holds messages until the writer confirms them. `_lock` guards the queues."""

    def __init__(
        self, rank: int, size: int, connect: Callable[[], Store | None], clock: RunningClock
    ) -> None:
        self.welcome: Welcome | None = None
        self.writer_has_left = False
        self.is_idle = False  # only an idle rank looks for the writer's question
        self.question = b""
        self.confirmed = 0  # frames
        self.interval = mailbox.poll_interval(size)
        self.link = Link(connect, self._exchange, clock)
        self._keys = mailbox.box_key(rank), mailbox.receipt_key(rank)
        self._heartbeat, self._clock = mailbox.heartbeat_interval(size), clock
        self._nonce = secrets.token_bytes(8)
        self._lock = threading.Lock()
        self._frames: deque[tuple[Frame, bool]] = deque()  # and whether it is of media
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._queued_bytes = [0, 0]  # of other messages, and of media
        self._serial = 0
        self._position, self._closing = Position(), False
        self._announced: tuple[object, ...] = ()
        self._answered = -math.inf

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
        news = queued, closing, position.coming, position.floor > position.step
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
        now, (box_key, receipt_key) = self._clock.now, self._keys
        if self._frames or self._closing or self.welcome is None:
            receipt = mailbox.unpack_receipt(peek(store, receipt_key), self._nonce)
            if receipt is not None:
                self._take_receipt(store, receipt[0], now)
                if receipt[1]:
                    self.writer_has_left = True
                    store.delete_key(box_key)
                    store.delete_key(receipt_key)
                    store.append(mailbox.LEFT_KEY, b".")
                    return None
        if self.is_idle and self.welcome:
            self.question = peek(store, mailbox.QUESTION_KEY)
        is_listening = now - self._answered < 2 * self._heartbeat
        box = self._box(mailbox.BOX_BYTES if is_listening else 2 * mailbox.FRAME_BYTES)
        self._serial += 1
        store.set(box_key, mailbox.pack_box(self._serial, box))
        is_behind = box.state == mailbox.BEHIND
        if (self._closing or is_behind) and is_listening:
            return mailbox.hurried(self.interval)
        # Until the writer answers, it may not have started, and will empty the box when it does.
        if self._closing or (self.welcome is None and now < mailbox.MEETING):
            return self.interval / 7
        return self.interval if self.welcome is None or is_behind else self._heartbeat

    def _box(self, room: int) -> Box:
        with self._lock:
            sizes = itertools.accumulate(len(frame[1]) + 8 for frame, _ in self._frames)
            count = sum(1 for _ in itertools.takewhile(lambda size: size <= room + 16, sizes))
            frames = tuple(frame for frame, _ in itertools.islice(self._frames, count))
            state = mailbox.CLOSED if self._closing else mailbox.CURRENT
            state = state if count == len(self._frames) else mailbox.BEHIND
            return Box(self._nonce, state, self._position, self.confirmed, frames)

    def _take_receipt(self, store: Store, received: int, now: float) -> None:
        with self._lock:
            while self.confirmed < received and self._frames:
                (_, piece), is_media = self._frames.popleft()
                self._queued_bytes[is_media] -= len(piece) + _FRAME_COST
                self.confirmed, self._answered = self.confirmed + 1, now
            while self._unconfirmed and self._unconfirmed[0].end <= self.confirmed:
                self._unconfirmed.popleft()
        if self.welcome is None:
            try:
                self.welcome = Welcome(*map(str, json.loads(peek(store, mailbox.WELCOME_KEY))))
            except messages.MALFORMED:
                self.welcome = Welcome("", "")
