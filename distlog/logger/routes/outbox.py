"""A rank's way to the writer."""

import itertools
import json
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from distlog.job.store import Store, peek
from distlog.logger import wire
from distlog.logger.recorder import Position
from distlog.logger.routes import mailbox
from distlog.logger.routes.link import Link

MOST_QUEUED = 32 * 2**20
_FRAME_COST = 200  # bytes of Python objects


class Welcome(NamedTuple):
    directory: str
    run_id: str


class _Unconfirmed(NamedTuple):
    end: int  # the receipt that will cover it
    sent: float
    message: bytes


class Outbox:
    """Holds messages until the writer confirms them. `_lock` guards the queues."""

    def __init__(self, rank: int, size: int, connect: Callable[[], Store | None]) -> None:
        self.welcome: Welcome | None = None
        self.writer_has_left = False
        self._keys = mailbox.box_key(rank), mailbox.receipt_key(rank)
        self.interval = mailbox.poll_interval(size)
        self._heartbeat = mailbox.heartbeat_interval(size)
        self._nonce = secrets.token_bytes(8)
        self._lock = threading.Lock()
        self._frames: deque[bytes] = deque()
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._is_media: deque[bool] = deque()
        self._queued_bytes = [0, 0]  # of other messages, and of media
        self._confirmed = self._announced = self._serial = 0
        self._position = Position()
        self._closing = False
        self._answered = self._posted = -math.inf
        self._content: tuple[int, ...] = ()
        self.link = Link(connect, self._exchange, self.interval)

    def is_full(self, *, media: bool) -> bool:
        """Media has room of its own, so that a large item never costs a window its place."""
        return self._queued_bytes[media] > MOST_QUEUED

    def send(self, message: bytes, *, must_arrive: bool = True, media: bool = False) -> bool:
        """False if it cannot be queued. `overdue` hands back what must arrive and has not."""
        if self.is_full(media=media) or self.link.has_ended:
            return False
        frames = mailbox.framed(message)
        with self._lock:
            self._frames += frames
            self._is_media += [media] * len(frames)
            self._queued_bytes[media] += sum(map(len, frames)) + _FRAME_COST * len(frames)
            if must_arrive:
                end = self._confirmed + len(self._frames)
                self._unconfirmed.append(_Unconfirmed(end, time.monotonic(), message))
        return True

    def report(self, position: Position, *, closing: bool = False) -> None:
        """Call after sending every window that `position` has passed."""
        with self._lock:
            self._position, self._closing = position, closing
            queued = self._confirmed + len(self._frames)
        if queued > self._announced:
            self._announced = queued
            self.link.wake()

    def overdue(self, before: float) -> list[bytes]:
        """Unconfirmed messages, once each, if the writer has been silent since `before`.

        They stay queued, in case it does come.
        """
        ended, found = self.link.has_ended, []
        with self._lock:
            while self._unconfirmed and (
                ended or max(self._unconfirmed[0].sent, self._answered) < before
            ):
                found.append(self._unconfirmed.popleft().message)
            if ended:
                self._frames.clear()
                self._is_media.clear()
                self._queued_bytes = [0, 0]
        return found

    def _exchange(self, store: Store) -> float | None:
        now = time.monotonic()
        box_key, receipt_key = self._keys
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
        is_listening = now - self._answered < 2 * self._heartbeat
        with self._lock:
            room = mailbox.BOX_BYTES if is_listening else 2 * mailbox.FRAME_BYTES
            sizes = itertools.accumulate(map(len, self._frames))
            count = sum(1 for _ in itertools.takewhile(lambda size: size <= room, sizes))
            frames = list(itertools.islice(self._frames, count))
            state = mailbox.CLOSED if self._closing else mailbox.CURRENT
            state = state if count == len(self._frames) else mailbox.BEHIND
            position, first = self._position, self._confirmed
        content = (first, count, state)
        # Until the writer answers, it may not have started, and will empty the box when it does.
        repeat_after = self._heartbeat if self.welcome else self.interval / 4
        if content != self._content or now - self._posted >= repeat_after:
            self._serial += 1
            box = mailbox.pack_box(self._nonce, self._serial, state, position, first, frames)
            store.set(box_key, box)
            self._content, self._posted = content, now
        if self._closing or (is_listening and state == mailbox.BEHIND):
            return mailbox.hurried(self.interval)
        if self.welcome is None or state == mailbox.BEHIND:
            return self.interval
        return self._posted + self._heartbeat - now  # or until `report` has news

    def _take_receipt(self, store: Store, received: int, now: float) -> None:
        with self._lock:
            while self._confirmed < received and self._frames:
                size = len(self._frames.popleft()) + _FRAME_COST
                self._queued_bytes[self._is_media.popleft()] -= size
                self._confirmed, self._answered = self._confirmed + 1, now
            while self._unconfirmed and self._unconfirmed[0].end <= self._confirmed:
                self._unconfirmed.popleft()
        if self.welcome is None:
            try:
                fields = json.loads(peek(store, mailbox.WELCOME_KEY))
                self.welcome = Welcome(str(fields["directory"]), str(fields["run_id"]))
            except wire.MALFORMED:
                self.welcome = Welcome("", "")
