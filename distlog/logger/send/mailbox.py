"""The format of the store's keys.

Each rank has a box, which only it writes, and a receipt, which only the writer writes. The box
holds the rank's position and every frame that has no receipt yet, and is simply overwritten. So
nothing races, and the store holds two keys per rank however long the job runs. Keys outlive a
restart, so the writer empties all boxes when it connects, and a receipt counts only if it echoes
the box's fresh nonce.

What the writer asks of all ranks is one notice. Keys are polled, but each rank also has a bell,
which others ring to have it look at once.
"""

import struct
import time
from typing import Annotated, TypeAlias

import msgspec

from distlog.logger.send.partial import Count, Totals

# Waking a thread costs more than its work does, so dispatchers wake only at every third tick of the
# wall clock, and the writer polls just after a tick. So a window is on disk within a second, or a
# tick later where hosts' clocks differ. And ranks pause together, which holds a job up only once.
TICK = 0.32
# At the start, ranks and the writer look for each other more often, for this long.
MEETING = 2.0
FRAME_BYTES = 2**16
BOX_BYTES = 4 * 2**20  # the store's limit is 8 MiB
WELCOME_KEY, LEFT_KEY, NOTICE_KEY = "welcome", "left", "notice"

# A box's state: more frames are waiting, so its position says nothing yet; or not; or never again.
BEHIND, CURRENT, CLOSED = range(3)
FIRST, LAST = 1, 2
WHOLE = FIRST | LAST
SERIAL_BYTES = 8  # a box begins with these, which differ whenever it has anything new

Frame: TypeAlias = tuple[int, bytes]  # flags, and a piece of a message
_RECEIPT = struct.Struct("<8sQ?")  # nonce, frames received, whether the writer has stopped reading


class Position(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How far a rank has got. The writer holds thousands, so the garbage collector skips them."""

    step: int = 0  # its count
    passed: int = 0  # it has sent every point that it logged at a lower count
    flushes: tuple[int, ...] = ()  # the counts at which it last called flush() or state_dict()
    coming: tuple[tuple[int, str], ...] = ()  # steps and phases that it is in, or its device holds
    calls: int = 0


class Request(msgspec.Struct, array_like=True, frozen=True):
    """Close your window at this step, and answer. With `is_last`, send all that you have."""

    serial: int
    step: Count
    is_last: bool = False


class Notice(msgspec.Struct, array_like=True, frozen=True):
    requests: tuple[Request, ...] = ()
    question: int = 0  # each new number asks for stacks if it is odd, and else for collectives


class Reply(msgspec.Struct, array_like=True):
    """To a rank's `state_dict()`, once the rows up to its step are on disk."""

    ticket: int
    totals: Totals


class Box(msgspec.Struct, array_like=True, gc=False):
    nonce: Annotated[bytes, msgspec.Meta(min_length=8, max_length=8)]
    state: Annotated[int, msgspec.Meta(ge=BEHIND, le=CLOSED)]
    position: Position
    first: Annotated[int, msgspec.Meta(ge=0, le=2**62)]  # the number of the first frame
    frames: tuple[Frame, ...]


class Welcome(msgspec.Struct, array_like=True):
    directory: str
    run_id: str
    every: tuple[Count, bool, bool]  # the writer's schedule, which all ranks' windows follow


def box_key(rank: int) -> str:
    return f"box/{rank}"


def receipt_key(rank: int) -> str:
    return f"receipt/{rank}"


def reply_key(rank: int) -> str:
    return f"reply/{rank}"


def bell_key(rank: int) -> str:
    return f"bell/{rank}"


def framed(message: bytes) -> tuple[Frame, ...]:
    starts = range(0, len(message), FRAME_BYTES)
    return tuple(
        (FIRST * (at == 0) + LAST * (at == starts[-1]), message[at : at + FRAME_BYTES])
        for at in starts
    )


def pack_box(serial: int, box: Box) -> bytes:
    return (serial % 2**32).to_bytes(4) + box.nonce[:4] + msgspec.msgpack.encode(box)


def unpack_box(data: bytes) -> Box:
    return _decode_box(data[SERIAL_BYTES:])


def pack_receipt(nonce: bytes, received: int, final: bool) -> bytes:
    return _RECEIPT.pack(nonce, received, final)


def unpack_receipt(data: bytes, nonce: bytes) -> tuple[int, bool] | None:
    if len(data) != _RECEIPT.size or not data.startswith(nonce):
        return None
    return _RECEIPT.unpack(data)[1:]


def poll_interval(ranks: int) -> float:
    """Reading every box costs in proportion to the ranks, so large jobs do it less often."""
    return max(TICK, ranks / 4000)


def round_interval() -> float:
    """Between a dispatcher's rounds, when nothing wakes it."""
    return 3 * TICK


def heartbeat_interval(ranks: int) -> float:
    return max(1.0, ranks / 1000)


def bell_interval(ranks: int) -> float:
    """Between looks at a bell, where a thread cannot wait on the store."""
    return max(0.05, ranks / 1000)


def lag(ranks: int) -> float:
    """The longest that news from a live rank takes to arrive: a dispatcher's round, then a poll."""
    return heartbeat_interval(ranks) + round_interval() + poll_interval(ranks)


def until_next(period: float, late_by: float = 0) -> float:
    """Seconds until the wall clock is `late_by` past a multiple of `period`, and not too few."""
    return period + TICK / 4 - (time.time() - late_by + TICK / 4) % period


def hurried(interval: float) -> float:
    """The pause while closing or saving, or while a large message is crossing."""
    return interval / 175


_decode_box = msgspec.msgpack.Decoder(Box).decode
