"""What crosses the store, whole and damaged."""

import threading

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from distlog.logger.health.stalls import Whereabouts
from distlog.logger.send import mailbox, messages
from distlog.logger.send.link import Connections, RunningClock
from distlog.logger.send.mailbox import Box, Position, Welcome
from distlog.logger.send.partial import Heading, Kind, Origin, Partial, Report, Start, Totals
from distlog.logger.write import rows
from distlog.logger.write.copies import Copies
from distlog.logger.write.inbox import Inbox
from distlog.media.draft import Encoded, Files
from distlog.primitives.stats.accumulator import Accumulator
from distlog.sinks import Text
from tests.support.ranks import until

HEADING = Heading(1, Kind.POINT, 1, "val")
ITEMS = [
    Files(1, "k", Encoded("image", {"png": b"1234"})),
    Whereabouts(1, "text"),
    messages.Hello("host", 1, "machine", "50"),
    Start(5, Origin.GIVEN, Totals({"flops": str(2**70)})),
    Text(1, "k", "lone \ud800", 2.0),
]
BOX = Box(
    b"12345678", mailbox.CURRENT, Position(3, 2, (1,), ((1, "val"),), 9), 4, mailbox.framed(b"abc")
)


def window():
    values = Accumulator()
    values.add_many({"int": 3, "huge": 2**70 + 1, "float": 0.5}, None, "sum")
    values.add("mean", 2.0, 3, "mean")
    values.add_distribution("d", torch.tensor([1.0, 2, 4]), None, (0.5,))
    return Partial(frozenset([0]), values.tables(), [Report(0, timers={"x": 1.0})])


def read_window(message):
    parcel = messages.unpack(message)
    return parcel.heading, messages.unpack_parcels({0: parcel})


def finished(heading, partial):
    return rows.finish(heading, partial, Copies(0, None)).values


VALID = [(messages.unpack, messages.pack(item)) for item in ITEMS]
VALID += [(read_window, messages.pack_partial(HEADING, window()))]
VALID += [(mailbox.unpack_box, mailbox.pack_box(1, BOX))]


def test_whole_messages_come_back_as_they_were():
    *items, packed, box = (parse(message) for parse, message in VALID)
    assert (items, box) == (ITEMS, BOX)
    assert repr(finished(*packed)) == repr(finished(HEADING, window()))  # with each number's type


@pytest.mark.parametrize(("parse", "message"), VALID)
def test_a_message_that_is_cut_short_is_refused(parse, message):
    for end in range(len(message) - 1):
        with pytest.raises(messages.MALFORMED):
            parse(message[:end])


@pytest.mark.parametrize(("parse", "message"), VALID)
def test_damage_raises_only_what_the_writer_catches(parse, message):
    outcomes = set()

    @given(st.integers(0, len(message) - 1), st.integers(0, 4), st.binary(max_size=4))
    def damage(at, cut, patch):
        try:
            outcomes.add(type(parse(message[:at] + patch + message[at + cut :])))
        except messages.MALFORMED:
            outcomes.add("refused")

    damage()
    assert {"refused", type(parse(message))} <= outcomes


def test_nothing_is_confirmed_that_the_writer_will_not_read():
    store, is_reading, may_go_on = dist.HashStore(), threading.Event(), threading.Event()

    class Slow:
        def __getattr__(self, name):
            return getattr(store, name)

        def multi_get(self, keys):
            store.set("box/1", mailbox.pack_box(1, BOX))
            is_reading.set()
            may_go_on.wait()
            return store.multi_get(keys)

    connections = Connections(Slow, lambda: None)
    inbox = Inbox(
        [0, 1], Welcome("", "", (1, False, False)), connections, RunningClock(), lambda: None
    )
    inbox.link.start()
    until(is_reading.is_set)
    inbox.close(0)
    taken = list(inbox.take())
    may_go_on.set()
    until(lambda: inbox.link.has_ended)
    received, is_final = mailbox.unpack_receipt(store.get("receipt/1"), BOX.nonce)
    assert (taken, list(inbox.take()), received <= BOX.first, is_final) == ([], [], True, True)
