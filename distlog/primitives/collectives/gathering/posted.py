"""Small host leaves ride on the roll call, which saves crossing the process group after it."""

import base64
import itertools
from typing import Any

import torch

from distlog.job.device.transfer import as_bytes
from distlog.primitives.collectives.exchange import Received
from distlog.primitives.collectives.gathering.leaves import Leaf
from distlog.primitives.collectives.gathering.packing import place_of
from distlog.primitives.collectives.gathering.plan import make_plan

# Every rank reads all of these bytes from the store, so they must stay few.
_MOST_PER_RANK, _MOST_IN_ALL = 2**11, 2**14


def post(leaves: dict[str, Leaf], count: int) -> str | None:
    """The bytes of this rank's host leaves as text, or None if they are too many."""
    room, parts = min(_MOST_PER_RANK, _MOST_IN_ALL // count), {}
    for path, (_, form, payload) in leaves.items():
        if payload is not None and form.rows and not form.on_accelerator:
            if type(payload) is not torch.Tensor or (room := room - payload.nbytes) < 0:
                return None
            parts[place_of(path, payload.dtype)] = payload
    data = b"".join(as_bytes(parts[place]).numpy().tobytes() for place in sorted(parts))
    return base64.b64encode(data).decode()


def decide(cards: dict[int, Any]) -> tuple[str, list[str] | None]:
    """From each rank's description and posted bytes, to the plan, and those bytes if all posted."""
    plan = make_plan(tuple((rank, card[0]) for rank, card in cards.items()))
    texts = [card[1] for card in cards.values()]
    return plan, None if None in texts else texts


def receive(texts: list[str], sizes: list[int]) -> Received:
    data = bytearray().join(
        base64.b64decode(text).ljust(size) for text, size in zip(texts, sizes, strict=True)
    )
    # Cloned, because a tensor over a Python buffer is neither aligned nor resizable.
    buffer = torch.frombuffer(data, dtype=torch.uint8).clone()
    return Received(buffer, [0, *itertools.accumulate(sizes[:-1])])
