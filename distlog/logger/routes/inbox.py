"""The writer's way to the other ranks."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from distlog.job.store import Store
from distlog.logger import wire
from distlog.logger.routes import mailbox
from distlog.logger.routes.link import Link
from distlog.logger.routes.outbox import Welcome

_BATCH = 128  # boxes per store call, which is also how long this thread keeps the GIL
_MOST_UNREAD = 64 * 2**20


class Batch(NamedTuple):
    """What was new in some boxes.

    The items are plain tuples, which the garbage collector stops tracking. Thousands of objects
    of any other kind would bring on full collections, which stop training for 0.1 s each.
    """

    messages: list[tuple[int, bytes]]
    reports: list[tuple[int, int, int, str, int, int]]  # rank, the box's state, then its Position
    malformed: list[int]

    @property
    def size(self) -> int:
        return sum(len(message) for _, message in self.messages)


class _Sender:
    __slots__ = ("displaced", "identity", "key", "nonce", "pieces", "rank", "received")

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.key = mailbox.box_key(rank)
        self.identity = self.nonce = b""
        self.received = 0
        self.displaced: dict[bytes, int] = {}
        self.pieces: list[bytes] | None = None

    def read(self, box: mailbox.Box) -> list[bytes]:
        if box.nonce != self.nonce:
            # A stray write, as from a process that outlived a restart, must not make the real
            # rank's frames count twice.
            known = dict([*self.displaced.items(), (self.nonce, self.received)][-8:])
            self.nonce, self.received, self.pieces = box.nonce, known.pop(box.nonce, 0), None
            self.displaced = known
        if box.first > self.received:
            self.received, self.pieces = box.first, None
        messages = []
        for flags, piece in box.frames[self.received - box.first :]:
            self.received += 1
            if flags == mailbox.FIRST | mailbox.LAST:
                messages.append(piece)
                continue
            if flags & mailbox.FIRST:
                self.pieces = []
            if self.pieces is not None:
                self.pieces.append(piece)
                if flags & mailbox.LAST:
                    messages.append(b"".join(self.pieces))
                    self.pieces = None
        return messages


class Inbox:
    """The link's thread fills `_deliveries`, and the courier empties it through `take`."""

    def __init__(
        self, senders: Sequence[int], welcome: Welcome, on_news: Callable[[], None]
    ) -> None:
        self.hurried = False
        self.interval = mailbox.poll_interval(len(senders) + 1)
        self._senders = [_Sender(rank) for rank in senders]
        self._everyone = len(senders)
        self._welcome: Welcome | None = welcome
        self._on_news = on_news
        self._deliveries: deque[Batch] = deque()
        self._bytes_in = self._bytes_out = 0
        self._hurry_until = 0.0
        self._leave_by: float | None = None

    def open(self, connect: Callable[[], Store | None]) -> Link:
        return Link(connect, self.exchange, self.interval)

    def take(self) -> Iterator[Batch]:
        for _ in range(len(self._deliveries)):
            batch = self._deliveries.popleft()
            self._bytes_out += batch.size
            yield batch

    def leave(self, deadline: float) -> None:
        self._leave_by = deadline

    def exchange(self, store: Store) -> float | None:
        if self._welcome is not None:
            store.multi_set([sender.key for sender in self._senders], [b""] * len(self._senders))
            store.set(mailbox.LEFT_KEY, b"")
            store.set(mailbox.WELCOME_KEY, json.dumps(self._welcome._asdict()))
            self._welcome = None
        if self._leave_by is not None:
            self._say_goodbye(store, self._leave_by)
            return None
        closed, is_behind, has_news = set[int](), False, False
        for start in range(0, len(self._senders), _BATCH):
            if self._bytes_in - self._bytes_out > _MOST_UNREAD:
                break
            batch = self._read_boxes(store, self._senders[start : start + _BATCH])
            closed |= {report[0] for report in batch.reports if report[1] == mailbox.CLOSED}
            is_behind |= any(report[1] == mailbox.BEHIND for report in batch.reports)
            has_news |= bool(batch.messages)
        if closed:
            self._senders = [sender for sender in self._senders if sender.rank not in closed]
        if has_news or closed:
            self._on_news()
        if is_behind:
            self._hurry_until = time.monotonic() + 2 * self.interval
        hurry = self.hurried or time.monotonic() < self._hurry_until
        return mailbox.hurried(self.interval) if hurry else self.interval

    def _read_boxes(self, store: Store, senders: list[_Sender]) -> Batch:
        batch, keys, receipts = Batch([], [], []), [], []
        for sender, data in zip(senders, store.multi_get([s.key for s in senders]), strict=True):
            identity = data[: mailbox.IDENTITY_BYTES]
            if identity == sender.identity:
                continue
            sender.identity = identity
            try:
                box = mailbox.unpack_box(data)
            except wire.MALFORMED:
                batch.malformed.append(sender.rank)
                continue
            batch.reports.append((sender.rank, box.state, *box.position))
            for message in sender.read(box):
                batch.messages.append((sender.rank, message))
            closed = box.state == mailbox.CLOSED
            if box.frames or closed:
                keys.append(mailbox.receipt_key(sender.rank))
                receipts.append(mailbox.pack_receipt(box.nonce, sender.received, closed))
        if batch.reports or batch.malformed:
            self._bytes_in += batch.size
            self._deliveries.append(batch)
        if keys:
            store.multi_set(keys, receipts)
        return batch

    def _say_goodbye(self, store: Store, deadline: float) -> None:
        for sender in self._senders:
            if sender.nonce:
                receipt = mailbox.pack_receipt(sender.nonce, sender.received, True)
                store.set(mailbox.receipt_key(sender.rank), receipt)
        # The store may end with this process, so ranks that have closed get to read their receipts.
        while len(store.get(mailbox.LEFT_KEY)) < self._everyone - len(self._senders):
            if time.monotonic() > deadline:
                return
            time.sleep(mailbox.hurried(self.interval))
        if not self._senders:
            store.delete_key(mailbox.LEFT_KEY)
            store.delete_key(mailbox.WELCOME_KEY)
