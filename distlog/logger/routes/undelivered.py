"""Keeping what no row will hold."""

import json
import time

from distlog.logger import wire
from distlog.logger.merge import Windows, merge
from distlog.recording.intake import Intake
from distlog.run import codec
from distlog.run.records import Histogram, Message, Text


def keep_in_log(post: Intake, rank: int, message: bytes) -> bool:
    """Put a message that the writer will not use in this rank's log. True if it was a window."""
    item = wire.unpack(message)
    if isinstance(item, wire.PackedWindow):
        alone = Windows()
        alone.add(rank, item)
        values = merge(alone, with_rates=True).values
        numbers = memoryview(item.data).cast("d")[len(item.schema.columns) :]
        columns = zip(item.schema.columns, numbers, strict=True)
        fields = {
            "rank": rank,
            "step": item.name.step,
            "phase": item.name.phase or None,
            "values": {key: codec.strict(value) for key, value in values.items()},
            "weights": {key: weight for (key, op, _), weight in columns if op == "mean"},
        }
        text = f"undelivered window {json.dumps(fields)}"
        post.items.append(Message(item.name.step, rank, "debug", text, time.time()))
        return True
    # Messages and alerts are in the log already.
    post.dropped += isinstance(item, wire.Files | Text | Histogram)
    return False
