"""The writer's way to the other ranks."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from distlog.job.store import Store
from distlog.logger.send import mailbox, messages
from distlog.logger.send.link import Connections, Link, RunningClock, ring
from distlog.logger.send.mailbox import Box, Notice, Position, Reply, Welcome
from distlog.logger.send.messages import Arrival

_BATCH = 128  # boxes per store call, which is also how long this thread keeps the GIL
_MOST_UNREAD = 16 * 2**20
_WAIT_FOR_OPEN = 0.2  # seconds


class Delivery(NamedTuple):
    """What was new in some boxes.

    Few of these objects are tracked by the garbage collector. Thousands that were would bring on
    full collections, which stop training for 0.1 s each.
    """

    items: list[Arrival]  # each rank's are in its order
    positions: dict[int, Position]
    states: dict[int, int]  # of the boxes that are not CURRENT
    senders: int  # how many ranks the items are from
    size: int


class _Reception:
    """What has been read of one rank's frames."""

    __slots__ = ("confirmed", "displaced", "keys", "nonce", "pieces", "rank", "received", "serial")

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.keys = mailbox.box_key(rank), mailbox.receipt_key(rank)
        self.serial = b""
        self.nonce = b""
        self.received = 0
        self.confirmed = 0  # those of the frames that the writer has taken
        self.displaced: dict[bytes, int] = {}
        self.pieces: list[bytes] | None = None

    def read(self, box: Box) -> list[bytes]:
        if box.nonce != self.nonce:
            # A stray write, as from a process that outlived a restart, must not make the real
            # rank's frames count twice.
            known = dict([*self.displaced.items(), (self.nonce, self.received)][-8:])
            self.nonce, self.received, self.pieces = box.nonce, known.pop(box.nonce, 0), None
            self.displaced, self.confirmed = known, self.received
        if box.first > self.received:
            self.received, self.pieces = box.first, None
        whole = []
        for flags, piece in box.frames[self.received - box.first :]:
            self.received += 1
            if flags == mailbox.WHOLE:
                whole.append(piece)
                continue
            if flags & mailbox.FIRST:
                self.pieces = []
            if self.pieces is not None:
                self.pieces.append(piece)
                if flags & mailbox.LAST:
                    whole.append(b"".join(self.pieces))
                    self.pieces = None
        return whole


class Inbox:
    """The link's thread fills `_deliveries`, and the dispatcher empties it through `take`."""

    def __init__(
        self,
        ranks: Sequence[int],
        welcome: Welcome,
        connections: Connections,
        clock: RunningClock,
        on_news: Callable[[], None],
    ) -> None:
        """The first of `ranks` is the writer's own."""
        self.is_hurried = False
        self.keeps_ranks_apart = False  # as in `Partial`
        self.polled = -math.inf  # when the latest complete reading of the boxes began
        self.interval = mailbox.poll_interval(len(ranks))
        self.link = Link(ranks[0], len(ranks), connections, self._exchange, clock)
        self._own_rank = ranks[0]
        self._senders = [_Reception(rank) for rank in ranks[1:]]
        self._everyone = len(self._senders)
        self._welcome = welcome
        self._clock = clock
        self._on_news = on_news
        self._deliveries: deque[Delivery] = deque()
        self._bytes_in = 0  # changed by the link's thread
        self._bytes_out = 0  # changed by the dispatcher
        self._notice = Notice()
        self._posted = Notice()
        self._replies: deque[tuple[int, Reply]] = deque()
        self._hurry_until = 0.0
        self._lock = threading.Lock()  # so that nothing is confirmed once `close` has returned
        self._leave_by: float | None = None

    def post(self, notice: Notice) -> None:
        if notice != self._notice:
            self._notice = notice
            self.link.wake()

    def reply(self, rank: int, reply: Reply) -> None:
        self._replies.append((rank, reply))
        self.link.wake()

    def take(self) -> Iterator[Delivery]:
        for _ in range(len(self._deliveries)):
            delivery = self._deliveries.popleft()
            self._bytes_out += delivery.size
            yield delivery

    def close(self, seconds: float) -> None:
        """What `take` gives after this is exactly what the ranks have receipts for."""
        with self._lock:
            self._leave_by = time.monotonic() + seconds
        self.link.wake()

    def _exchange(self, store: Store, is_new: bool) -> float | None:
        if is_new:
            self._greet(store)
        if self._leave_by is not None:
            self._say_goodbye(store, self._leave_by)
            return None
        self._speak(store)
        began, states, with_news = self._clock.now, dict[int, int](), 0
        for start in range(0, len(self._senders), _BATCH):
            if self._bytes_in - self._bytes_out > _MOST_UNREAD:
                break
            delivery = self._read_boxes(store, self._senders[start : start + _BATCH])
            states |= delivery.states
            with_news += delivery.senders
        else:
            self.polled = began
        if mailbox.CLOSED in states.values():
            self._senders = [s for s in self._senders if states.get(s.rank) != mailbox.CLOSED]
        if with_news or states:
            self._on_news()
        if mailbox.BEHIND in states.values() or (with_news and self._posted.requests):
            self._hurry_until = began + 2 * self.interval
        if self._posted.requests and began < self._hurry_until:
            return mailbox.hurried(self.interval)
        if self.is_hurried or began < self._hurry_until:
            return 5 * mailbox.hurried(self.interval)
        if began < mailbox.MEETING and not all(s.nonce for s in self._senders):
            return self.interval / 7
        if self.interval > mailbox.TICK:  # a large job's boxes take more than a moment to fill
            return self.interval
        # Once all ranks have sent their news, none has more before its next round.
        period = mailbox.round_interval() if with_news == len(self._senders) else mailbox.TICK
        return mailbox.until_next(period, late_by=mailbox.TICK / 8)

    def _speak(self, store: Store) -> None:
        """Post the notice and the replies, and ring the ranks that must see them."""
        replies = [self._replies.popleft() for _ in range(len(self._replies))]
        for rank, reply in replies:
            store.set(mailbox.reply_key(rank), msgspec.msgpack.encode(reply))
        notice, to_ring = self._notice, [rank for rank, _ in replies]
        if notice != self._posted:  # also when a request ends, since ranks hurry until they know
            store.set(mailbox.NOTICE_KEY, msgspec.msgpack.encode(notice))
            to_ring = [sender.rank for sender in self._senders]
            if notice.requests or notice.question != self._posted.question:
                self._hurry_until = self._clock.now + 2 * self.interval
            else:
                self._hurry_until = 0.0
        if to_ring:
            ring(store, to_ring)
        self._posted = notice

    def _greet(self, store: Store) -> None:
        """Ranks post again whatever has no receipt, so emptying their boxes loses nothing."""
        keys = [mailbox.NOTICE_KEY, *(sender.keys[0] for sender in self._senders)]
        keys += [mailbox.LEFT_KEY] * (len(self._senders) == self._everyone)
        store.multi_set(keys, [b""] * len(keys))
        store.set(mailbox.WELCOME_KEY, msgspec.msgpack.encode(self._welcome))
        self._posted = Notice()
        for sender in self._senders:
            sender.serial = b""

    def _read_boxes(self, store: Store, senders: list[_Reception]) -> Delivery:
        rounds: dict[int, dict[int, bytes]] = defaultdict(dict)  # ranks' first messages, and so on
        items: list[Arrival] = []
        positions, states, to_confirm, newcomers, size = {}, {}, [], [], 0
        for sender, data in zip(
            senders, store.multi_get([s.keys[0] for s in senders]), strict=True
        ):
            if not data or (serial := data[: mailbox.SERIAL_BYTES]) == sender.serial:
                continue
            sender.serial, size = serial, size + len(data)
            try:
                box = mailbox.unpack_box(data)
            except messages.MALFORMED:
                items.append((sender.rank, ValueError("it is not a distlog message")))
                continue
            rank, state = sender.rank, box.state
            is_new, is_closed = box.nonce != sender.nonce, state == mailbox.CLOSED
            if state != mailbox.BEHIND:
                positions[rank] = box.position
            if state != mailbox.CURRENT:
                states[rank] = state
            if is_new and not is_closed:
                newcomers.append(rank)
            if box.frames or is_closed or is_new:
                to_confirm.append((sender, is_closed))
                for place, message in enumerate(sender.read(box)):
                    rounds[place][rank] = message
        for some in rounds.values():  # here, while they are in the processor's cache
            items += messages.unpack_many(some, self.keeps_ranks_apart)
        delivery = Delivery(items, positions, states, len(rounds[0]), size)
        with self._lock:
            if self._leave_by is not None or not size:
                return Delivery([], {}, {}, 0, 0)
            self._bytes_in += size
            self._deliveries.append(delivery)
        for sender, _ in to_confirm:
            sender.confirmed = sender.received
        self._confirm(store, to_confirm)
        if newcomers:  # they close no window until they know the schedule
            ring(store, newcomers)
        return delivery

    def _confirm(self, store: Store, senders: list[tuple[_Reception, bool]]) -> None:
        if senders:
            receipts = [mailbox.pack_receipt(s.nonce, s.confirmed, final) for s, final in senders]
            store.multi_set([sender.keys[1] for sender, _ in senders], receipts)

    def _say_goodbye(self, store: Store, deadline: float) -> None:
        still_open = [sender for sender in self._senders if sender.nonce]
        self._confirm(store, [(sender, True) for sender in still_open])
        ring(store, [sender.rank for sender in still_open])
        self.link.stop_listening(store)
        # The store may end with this process, and torch prints a stack for each call that fails.
        # So ranks get to read their receipts: briefly if they have not closed, as they may be dead.
        closed, soon = self._everyone - len(self._senders), time.monotonic() + _WAIT_FOR_OPEN
        while (left := len(store.get(mailbox.LEFT_KEY))) < closed + len(still_open):
            if time.monotonic() > (deadline if left < closed else min(soon, deadline)):
                return
            time.sleep(5 * mailbox.hurried(self.interval))
        if not self._senders:
            own_bell = mailbox.bell_key(self._own_rank)
            for key in (mailbox.LEFT_KEY, mailbox.WELCOME_KEY, mailbox.NOTICE_KEY, own_bell):
                store.delete_key(key)
