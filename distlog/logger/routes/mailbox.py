"""The format of the store's keys.

Each rank has a box, which only it writes, and a receipt, which only the writer writes. The box
holds the rank's position and every frame that has no receipt yet, and is simply overwritten. So
nothing races, and the store holds two keys per rank however long the job runs. Keys outlive a
restart, so the writer empties all boxes when it starts, and a receipt counts only if it echoes
the box's fresh nonce.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from distlog.logger.recorder import Position

# A window waits one tick for its courier and one for the writer's poll, which leaves time to be on
# disk within a second. Waking a thread costs more than its work does, so no tick is shorter.
TICK = 0.35
FRAME_BYTES = 2**16
BOX_BYTES = 4 * 2**20  # the store's limit is 8 MiB
WELCOME_KEY, LEFT_KEY = "welcome", "left"

# A box's state: more frames are waiting, so its position says nothing yet; or not; or never again.
BEHIND, CURRENT, CLOSED = range(3)

_MAGIC = b"dl1"
# magic, nonce, serial, state, floor, held, calls, first frame's number, size of the phase
_HEAD = struct.Struct("<3s8sIBqqQQH")
_FRAME = struct.Struct("<BI")  # flags, size
_RECEIPT = struct.Struct("<8sQ?")  # nonce, frames received, whether the writer has stopped reading
IDENTITY_BYTES = 15  # up to the serial: a box whose start is unchanged has nothing new
FIRST, LAST = 1, 2


class Box(NamedTuple):
    nonce: bytes
    state: int
    position: Position
    first: int
    frames: list[tuple[int, bytes]]


def box_key(rank: int) -> str:
    return f"box/{rank}"


def receipt_key(rank: int) -> str:
    return f"receipt/{rank}"


def framed(message: bytes) -> list[bytes]:
    frames = []
    for start in range(0, len(message), FRAME_BYTES):
        piece = message[start : start + FRAME_BYTES]
        flags = FIRST * (start == 0) + LAST * (start + FRAME_BYTES >= len(message))
        frames.append(_FRAME.pack(flags, len(piece)) + piece)
    return frames


def pack_box(
    nonce: bytes, serial: int, state: int, position: Position, first: int, frames: Iterable[bytes]
) -> bytes:
    floor, held, calls, phase = (
        position.floor,
        position.held,
        position.calls,
        position.phase.encode(),
    )
    head = _HEAD.pack(_MAGIC, nonce, serial % 2**32, state, floor, held, calls, first, len(phase))
    return b"".join([head, phase, *frames])


def unpack_box(data: bytes) -> Box:
    magic, nonce, _, state, floor, held, calls, first, phase_size = _HEAD.unpack_from(data)
    at = _HEAD.size + phase_size
    position = Position(floor, data[_HEAD.size : at].decode(), held, calls)
    frames = []
    while at < len(data):
        flags, size = _FRAME.unpack_from(data, at)
        at += _FRAME.size + size
        frames.append((flags, data[at - size : at]))
    if magic != _MAGIC or at != len(data) or state > CLOSED or first >= 2**63:
        raise ValueError("not a distlog message")
    return Box(nonce, state, position, first, frames)


def pack_receipt(nonce: bytes, received: int, final: bool) -> bytes:
    return _RECEIPT.pack(nonce, received, final)


def unpack_receipt(data: bytes, nonce: bytes) -> tuple[int, bool] | None:
    if len(data) != _RECEIPT.size or not data.startswith(nonce):
        return None
    return _RECEIPT.unpack(data)[1:]


def poll_interval(ranks: int) -> float:
    """Reading every box costs in proportion to the ranks, so large jobs do it less often."""
    return max(TICK, ranks / 4000)


def heartbeat_interval(ranks: int) -> float:
    return max(1.0, ranks / 1000)


def hurried(interval: float) -> float:
    """The pause while closing, or while a large message is crossing."""
    return interval / 35
