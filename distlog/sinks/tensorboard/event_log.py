"""Event files in which any point can be set or removed, although the files only grow.

Both of TensorBoard's loaders can be made to follow one rule: a value at a step erases its tag's
points from that step on. So a change at an earlier step writes the tag's later points again,
and they are read back from the files, not kept in memory.

- The default loader, in Rust, always follows the rule.
- The Python loader follows it in files of version 1, for an event whose step is below that of the
  event before. An empty event at a higher step is put first.
- A value of a type that neither reads any more erases without adding a point.

TensorBoard's own writer blocks at ten queued events, and its pure-Python checksum holds the GIL
at 2-6 MB/s, so the framing is done here.
"""

import bisect
import contextlib
import functools
import heapq
import math
import os
import re
import struct
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from distlog.run.writing.appender import Appender

try:
    from google_crc32c import value as crc32c
except ImportError:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

Value = Any  # a `Summary.Value`

_PREFIX = "events.out.tfevents"
_OWN_NAME = re.compile(rf"{_PREFIX}\.(\d+)\.\d{{4,}}\.\d+")
_ERASER = "obsolete_old_style_histogram"
_FILE_SIZE = 2**48  # a place is a file's number times this, plus an offset
_BYTES_BETWEEN_MARKS = 2**16
_MOST_UNFLUSHED = 2**22  # bytes
# Changes wait, and share one rewrite, once rewriting has used up its allowance. So a key that keeps
# going back cannot fill the disk. The unit is a byte written, and reading costs a tenth of that.
_ALLOWANCE = 2**22
_ALLOWANCE_PER_SECOND = 2**14
_MOST_WAITING = 2**23  # bytes
_BYTES_AROUND_A_POINT = 100


class TagPoint(NamedTuple):
    step: int
    time: float
    value: Value


class Curve:
    """The points that a tag shows, in step order. Only scalars are held; the rest have a place."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.times = array("d")
        self.scalars = array("f")
        self.places = array("q")  # -1 for a scalar

    def add(self, step: int, when: float, value: Value, place: int) -> None:
        if self.steps and step <= self.steps[-1]:
            kept = bisect.bisect_left(self.steps, step)
            del self.steps[kept:], self.times[kept:], self.scalars[kept:], self.places[kept:]
        kind = value.WhichOneof("value")
        if kind != _ERASER:
            self.steps.append(step)
            self.times.append(when)
            self.scalars.append(value.simple_value)
            self.places.append(-1 if kind == "simple_value" else place)


class EventLog:
    """This attempt's event file, after those of earlier attempts."""

    def __init__(self, directory: Path, attempt: int) -> None:
        names = sorted(path.name for path in directory.glob(f"{_PREFIX}.*"))
        earlier = [found for name in names if (found := _OWN_NAME.fullmatch(name))]
        # Loaders read files in the order of their names, and this host's clock may be behind.
        stamp = max([int(time.time()), *(int(found[1]) + 1 for found in earlier)])
        path = directory / f"{_PREFIX}.{stamp}.{attempt:04d}.{os.getpid()}"
        self._paths = [*(directory / found[0] for found in earlier if attempt), path]
        self._appender = Appender(path, _header())
        self._unflushed = 0  # bytes
        self._has_hparams = False
        # Each tag's last step. It may be too high, never too low.
        self._last_steps: defaultdict[str, float] = defaultdict(lambda: -math.inf)
        # Changes at earlier steps, by tag and step. None removes a point.
        self._waiting: dict[str, dict[int, tuple[float, bytes] | None]] = {}
        self._waiting_bytes = 0
        self._allowance: float = _ALLOWANCE
        self._allowed_at = time.monotonic()
        # Places at which reading can start, each after the highest step that lies before it.
        self._marks: list[tuple[float, int]] = [(-math.inf, 0)]

    def set_all(self, event: Any, tags: Sequence[str]) -> None:
        """As `set` for each of the event's values, which have these tags. It keeps no part."""
        step = event.step
        if step > max(map(self._last_steps.__getitem__, tags), default=-math.inf):
            self._last_steps.update(dict.fromkeys(tags, step))
            self._append(event)
        else:
            for value in event.summary.value:
                self.set(step, event.wall_time, value)

    def set(self, step: int, when: float, value: Value) -> None:
        if self._waiting_bytes > _MOST_WAITING:
            self._apply_changes()
        if step > self._last_steps[value.tag]:
            self._append_point(TagPoint(step, when, value))
            return
        data = value.SerializeToString()
        self._waiting.setdefault(value.tag, {})[step] = when, data
        self._waiting_bytes += len(data) + _BYTES_AROUND_A_POINT

    def remove(self, step: int, tag: str) -> None:
        if step <= self._last_steps[tag]:
            self._waiting.setdefault(tag, {})[step] = None

    def remove_from(self, firsts: Mapping[str, float], stays: Callable[[str, int], bool]) -> None:
        """Remove each tag's points from its first step on, but for those that stay."""
        self._apply_changes()
        for tag, curve in self._tails(firsts).items():
            kept = [n for n, step in enumerate(curve.steps) if stays(tag, step)]
            if len(kept) < len(curve.steps):
                self.rewrite(tag, curve.steps[0], self._points(tag, curve, kept))

    def rewrite(self, tag: str, first: int, points: Iterable[TagPoint]) -> None:
        """Replace the tag's points from the step `first` on."""
        points = iter(points)
        point = next(points, None)
        if first <= self._last_steps[tag]:
            self._append(Event(wall_time=time.time(), step=first + 1, summary=Summary()))
            if point is None or point.step > first:
                eraser = Summary.Value(tag=tag, **{_ERASER: b""})
                self._append_point(TagPoint(first, time.time(), eraser))
                self._last_steps[tag] = first - 1
        while point is not None:
            self._append_point(point)
            point = next(points, None)

    def tags(self) -> list[str]:
        return list(self._last_steps)

    def load(self) -> dict[str, Curve]:
        """What the files of earlier attempts show. Call it before writing."""
        curves = self._read(None)
        self._last_steps |= {tag: curve.steps[-1] for tag, curve in curves.items() if curve.steps}
        return curves

    def set_hparams(self, summary: bytes) -> None:
        """Loaders keep the first that they read, so the latest also go in a file that sorts first.

        A server that is already running may not look at that file.
        """
        event = Event(wall_time=time.time(), summary=Summary.FromString(summary))
        self._append(event)
        directory = self._paths[-1].parent
        if len(self._paths) > 1 or self._has_hparams:
            with contextlib.suppress(OSError):  # the next flush reports it
                directory.mkdir(parents=True, exist_ok=True)
                draft = directory / ".hparams.new"
                draft.write_bytes(_header() + _framed(event))
                draft.replace(directory / f"{_PREFIX}.0.hparams")
        self._has_hparams = True

    def flush(self, *, is_last: bool) -> None:
        if self._waiting:
            now = time.monotonic()
            earned = (now - self._allowed_at) * _ALLOWANCE_PER_SECOND
            self._allowance = min(self._allowance + earned, _ALLOWANCE)
            self._allowed_at = now
            if is_last or self._allowance > 0:
                self._apply_changes()
        self._unflushed = 0
        self._appender.flush()

    def _apply_changes(self) -> None:
        # A change to a tag's last point needs nothing from the files.
        firsts = {tag: min(changes) for tag, changes in self._waiting.items()}
        tails = self._tails({tag: first + 1 for tag, first in firsts.items()})
        for tag, changes in self._waiting.items():
            tail = tails.get(tag, Curve())
            kept = [n for n, step in enumerate(tail.steps) if step not in changes]
            new = (
                TagPoint(step, change[0], Summary.Value.FromString(change[1]))
                for step, change in sorted(changes.items())
                if change is not None
            )
            self.rewrite(tag, firsts[tag], heapq.merge(self._points(tag, tail, kept), new))
        self._waiting.clear()
        self._waiting_bytes = 0

    def _tails(self, firsts: Mapping[str, float]) -> dict[str, Curve]:
        """Each tag's points from its first step on."""
        wanted = {tag: first for tag, first in firsts.items() if first <= self._last_steps[tag]}
        if not wanted:
            return {}
        self._appender.flush()
        return self._read(wanted)

    def _read(self, firsts: Mapping[str, float] | None) -> dict[str, Curve]:
        """The given tags from their first steps on, or all."""
        lowest = min(firsts.values()) if firsts else -math.inf
        number, offset = divmod(self._marks[-1][1], _FILE_SIZE)
        path = self._paths[number]
        if not path.exists() or offset > path.stat().st_size:  # the file was removed
            del self._marks[1:]
        highest, start = self._marks[max(bisect.bisect_left(self._marks, (lowest,)) - 1, 0)]
        curves: dict[str, Curve] = {}
        for place, size, event in self._events(start):
            if place > self._marks[-1][1] + _BYTES_BETWEEN_MARKS:
                self._marks.append((highest, place))
            self._allowance -= size / 10
            step = event.step
            highest = max(highest, step)
            for value in event.summary.value:
                tag = value.tag
                if firsts is None or step >= firsts.get(tag, math.inf):
                    if tag not in curves:
                        curves[tag] = Curve()
                    curves[tag].add(step, event.wall_time, value, place)
                elif tag in curves:
                    del curves[tag]  # erased by an earlier step
        return curves

    def _points(self, tag: str, curve: Curve, numbers: Iterable[int]) -> Iterator[TagPoint]:
        for n in numbers:
            if curve.places[n] < 0:
                value = Summary.Value(tag=tag, simple_value=curve.scalars[n])
            else:
                _, _, event = next(self._events(curve.places[n]))
                [value] = (one for one in event.summary.value if one.tag == tag)
            self._allowance -= value.ByteSize() + _BYTES_AROUND_A_POINT
            yield TagPoint(curve.steps[n], curve.times[n], value)

    def _events(self, start: int) -> Iterator[tuple[int, int, Any]]:
        """Each event's place and size, and the event. A file ends at a torn or damaged record."""
        first, offset = divmod(start, _FILE_SIZE)
        for number, path in enumerate(self._paths[first:], first):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(offset)
                while len(head := file.read(12)) == 12:
                    (size,) = struct.unpack_from("<Q", head)
                    payload = file.read(size) if head == _length(size) else b""
                    if not payload or file.read(4) != _checksum(payload):
                        break
                    yield number * _FILE_SIZE + offset, size, Event.FromString(payload)
                    offset += size + 16
            offset = 0

    def _append_point(self, point: TagPoint) -> None:
        self._last_steps[point.value.tag] = point.step
        summary = Summary(value=[point.value])
        self._append(Event(wall_time=point.time, step=point.step, summary=summary))

    def _append(self, event: Any) -> None:
        record = _framed(event)
        self._appender.add(record)
        self._unflushed += len(record)
        if self._unflushed > _MOST_UNFLUSHED:
            self._unflushed = 0
            with contextlib.suppress(OSError):  # the next flush reports it
                self._appender.flush()


def _header() -> bytes:
    return _framed(Event(wall_time=time.time(), file_version="brain.Event:1"))


def _framed(event: Any) -> bytes:
    payload: bytes = event.SerializeToString()
    return _length(len(payload)) + payload + _checksum(payload)


@functools.lru_cache(256)
def _length(size: int) -> bytes:
    packed = struct.pack("<Q", size)
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
