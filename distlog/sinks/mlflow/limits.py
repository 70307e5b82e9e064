"""What MLflow accepts. One bad name, or one byte too many, loses a whole request."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

MOST_METRICS, MOST_PARAMS = 1_000, 100
LONGEST_VALUE = 6_000
_LONGEST_NAME, _LONGEST_FILE_NAME = 250, 100
_MOST_BYTES, _BYTES_AROUND_AN_ITEM = 900_000, 150


@functools.lru_cache(maxsize=2**15)
def valid_name(key: str, *, for_file: bool = False) -> str:
    """A key that needs changing gets a hash, so that no two meet, in this attempt or another.

    >>> valid_name("val/loss"), valid_name("val/acc@1")
    ('val/loss', 'val/acc_1-4739979c')
    """
    refused = r"[^a-zA-Z0-9_.\- ]" if for_file else r"[^\w.\- :]"
    parts = (re.sub(refused, "_", part) for part in key.split("/"))
    name = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    longest = _LONGEST_FILE_NAME if for_file else _LONGEST_NAME
    if name == key and len(key) <= longest:
        return key
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return f"{name[: longest - 9]}-{digest[:8]}"


def batches(items: Iterable[T], most: int) -> Iterator[list[T]]:
    """MLflow's client splits a request by count, but not by size."""
    batch: list[T] = []
    size = 0
    for item in items:
        cost = len(json.dumps(item)) + _BYTES_AROUND_AN_ITEM
        if len(batch) == most or size + cost > _MOST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += cost
    if batch:
        yield batch
