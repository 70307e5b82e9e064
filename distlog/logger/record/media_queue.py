"""Media between the call and the encoded file.

A KeyboardInterrupt can land between any two lines of a recording thread. So those threads take no
lock and keep no count: all state is what stands in two deques, and an item is put in the second
before it is taken from the first.
"""

import contextlib
import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from distlog.job.checks import MAX_KEYS
from distlog.job.device import streams
from distlog.job.device.transfer import Download
from distlog.job.notice import describe
from distlog.job.threads import start_thread
from distlog.logger.record.intake import Intake
from distlog.media.draft import SHORTENED, BinCounts, Draft, Files, Portion, Product, Warn
from distlog.media.formats import Array
from distlog.run.records import Histogram, Table, Text

# The promised 512 MiB, less room for spare buffers and for the item being encoded.
MOST_WAITING = 384 * 2**20
_MOST_SPARE = 32 * 2**20
_LEAST_SPARE = 64 * 2**10
_LEAST_DOWNLOAD = 2**20  # smaller pieces are joined, since each copy has a fixed cost
_OVERHEAD = 1024  # bytes counted for any item


@dataclass(eq=False)
class _Job:
    """One item. Each of its `pieces` belongs to one portion, and is empty until it has arrived."""

    step: int
    key: str
    size: int  # in bytes, while it waits
    encode: Callable[[list[list[Array]], Warn], Sequence[Product]]
    pieces: list[Iterable[torch.Tensor]] = field(default_factory=list)
    downloads: dict[int, list[Download]] = field(default_factory=dict)  # by place in `pieces`
    stream: streams.Stream | None = None
    buffers: list[Array] = field(default_factory=list)  # hold its copies, and then become spares
    is_taken: bool = False  # by the encoding thread

    def fetch(self) -> bool:
        """Take the pieces off the device, if all have arrived. Safe to repeat."""
        waiting = self.downloads
        # Data on the host may be logged during a graph capture, which asking an event would break.
        if self.stream and self.stream.is_capturing():
            return False
        if not all(one.has_arrived() for portion in waiting.values() for one in portion):
            return False
        for place, portion in waiting.items():
            self.pieces[place] = [tensor for one in portion for tensor in one.tensors()]
        self.downloads = {}  # events and pinned memory must be freed on this thread
        return True


class _Jobs:
    """Jobs in order. Each stands with a running total of sizes, so their sum is one subtraction."""

    def __init__(self) -> None:
        self.entries: deque[tuple[int, _Job]] = deque()

    def add(self, job: _Job) -> None:
        last = self.at(-1)
        self.entries.append(((last[0] if last else 0) + job.size, job))

    def at(self, place: int) -> tuple[int, _Job] | None:
        try:
            return self.entries[place] if self.entries else None
        except IndexError:  # another thread has just taken the last one
            return None

    def discard(self, entry: tuple[int, _Job]) -> None:
        with contextlib.suppress(ValueError):  # another thread was first
            self.entries.remove(entry)

    def size(self) -> int:
        first = self.at(0)
        last = self.at(-1)
        return max(last[0] - first[0], 0) + first[1].size if first and last else 0


class MediaQueue:
    """Recording threads submit and collect, and a thread of its own encodes."""

    def __init__(self, intake: Intake, timeout: float, deliver: Callable[[Files], None]) -> None:
        self._intake = intake
        self._timeout = timeout
        self._deliver = deliver
        self._in_flight = _Jobs()  # still leaving a device
        self._ready = _Jobs()  # waiting to be encoded, or being encoded
        self._spares: dict[int, Array] = {}  # used buffers by their id, the oldest first
        self._warned: set[tuple[str, str]] = set()  # keys and topics
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._only_encoder = threading.Lock()  # an interrupted start may be made a second time
        self._has_thread = False
        self._closed = False

    def is_encoding(self) -> bool:
        return bool(self._ready.entries)

    def submit(self, step: int, key: str, draft: Draft) -> None:
        """Snapshot the item. Waits only while the queue is full."""
        portions = draft.load()
        if not portions:  # a text, or a table on the host, need not queue behind pictures
            self._encode(_Job(step, key, 0, draft.encode))
            return
        found = [streams.of(portion.tensors[0]) for portion in portions]
        for stream in found:
            streams.refuse_capture(stream, repr(key))
        # A plain copy is the quickest snapshot on the CPU, until it takes too much room.
        whole = [sum(tensor.nbytes for tensor in portion.tensors) for portion in portions]
        is_copied = [stream is None and sum(whole) <= _MOST_SPARE for stream in found]
        sizes = (n if c else p.size for p, n, c in zip(portions, whole, is_copied, strict=True))
        job = _Job(step, key, _OVERHEAD + sum(sizes), draft.encode)
        if not self._find_room(job, self._timeout):
            return
        try:
            for portion, stream, copy in zip(portions, found, is_copied, strict=True):
                self._snapshot(job, portion, stream, copy)
        except (RuntimeError, MemoryError) as error:
            # A failure to pin memory is a plain RuntimeError.
            is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if not (is_memory or "out of memory" in str(error)):
                raise
            self._drop(job, "memory", "out of memory while converting it. Training goes on")
            return
        self._in_flight.add(job)
        self.collect()

    def accept(self, item: Files) -> None:
        """Take another rank's files, to be saved on the encoding thread. Never waits."""
        size = _OVERHEAD + sum(map(len, item.encoded.files.values()))
        job = _Job(item.step, item.key, size, lambda portions, warn: [item.encoded])
        if self._find_room(job, 0):
            self._hand_over(job)

    def collect(self) -> int:
        """Queue the items whose copies have arrived, and return how many have not."""
        while (entry := self._in_flight.at(0)) and entry[1].fetch():
            self._hand_over(entry[1])
            self._in_flight.discard(entry)
        return len(self._in_flight.entries)

    def close(self) -> None:
        self._closed = True
        self._ready.entries.clear()
        self._spares.clear()
        self._wake.put(None)

    def _warn(self, job: _Job, topic: str, text: str) -> None:
        # The intake would repeat it after a quiet spell, and media is often logged that seldom.
        if (job.key, topic) in self._warned:
            return
        if repr(job.key) not in text:
            text += f" (its full key is {job.key!r})"
        if topic == SHORTENED:
            self._intake.alert("media", text, step=job.step, once=(job.key, topic))
        else:
            self._intake.warn_once(("media", job.key, topic), text)
        if len(self._warned) < MAX_KEYS:
            self._warned.add((job.key, topic))

    def _drop(self, job: _Job, cause: str, reason: str) -> None:
        self._intake.count_dropped()
        message = f"dropped {job.key!r} ({job.size / 2**20:,.0f} MiB): {reason}"
        self._intake.alert("media", message, step=job.step, once=cause)

    def _find_room(self, job: _Job, patience: float) -> bool:
        if job.size > MOST_WAITING:
            reason = (
                f"the limit for one item is {MOST_WAITING >> 20} MiB; lower limit=, or its size"
            )
            self._drop(job, "large", reason)
            return False
        deadline = time.monotonic() + patience
        while self._in_flight.size() + self._ready.size() + job.size > MOST_WAITING:
            if self._closed or time.monotonic() >= deadline:
                reason = (
                    "too much media is waiting to be encoded; log it less often, or lower limit="
                )
                self._drop(job, "full", reason)
                return False
            self.collect()  # this thread's own copies may be what fills the queue
            time.sleep(0.002)
        return True

    def _snapshot(
        self, job: _Job, portion: Portion, stream: streams.Stream | None, copy: bool
    ) -> None:
        if stream is not None:
            job.stream = stream
            job.downloads[len(job.pieces)] = _download(stream, portion.shrink(portion.tensors))
            job.pieces.append([])
        elif copy:
            copies = [self._copy(tensor, job.buffers) for tensor in portion.tensors]
            job.pieces.append(_later(portion._replace(tensors=copies)))
        else:
            job.pieces.append(list(portion.shrink(portion.tensors)))

    def _copy(self, tensor: torch.Tensor, used: list[Array]) -> torch.Tensor:
        """Into a used buffer where there is one: touching fresh pages takes ten times as long."""
        size = tensor.nbytes
        if size < _LEAST_SPARE:
            return tensor.clone()
        fits = [name for name, spare in self._spares.copy().items() if len(spare) == size]
        buffer = self._spares.pop(fits[-1], None) if fits else None
        # An array, since a tensor made in inference mode could not be written outside it.
        used.append(np.empty(size, np.uint8) if buffer is None else buffer)
        return torch.from_numpy(used[-1]).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _hand_over(self, job: _Job) -> None:
        if self._closed:
            return
        self._ready.add(job)
        if not self._has_thread:
            start_thread("media", self._run)
            self._has_thread = True
        self._wake.put(None)

    def _run(self) -> None:
        with self._only_encoder:
            while not self._closed:
                if not self._work_on_next():
                    self._wake.get()

    def _work_on_next(self) -> bool:
        entry = self._ready.at(0)
        if entry is None:
            return False
        job = entry[1]
        if not job.is_taken:  # an interrupted `collect` hands a job over twice
            job.is_taken = True
            self._encode(job)
            self._keep_spares(job.buffers)
        self._ready.discard(entry)
        return True

    def _encode(self, job: _Job) -> None:
        try:
            portions = [[tensor.numpy() for tensor in pieces] for pieces in job.pieces]
            job.pieces[:] = [[] for _ in portions]  # so that the encoder can free each once used
            for product in job.encode(portions, functools.partial(self._warn, job)):
                self._publish(job.step, job.key, product)
        except Exception as error:
            message = f"could not encode {job.key!r}: {describe(error)}. Training goes on"
            self._intake.alert("media", message, step=job.step, once=job.key)

    def _publish(self, step: int, key: str, product: Product) -> None:
        if isinstance(product, str):
            self._intake.put(Text(step, key, product, time.time()))
        elif isinstance(product, dict):
            self._intake.put(Table(step, key, product, time.time()))
        elif isinstance(product, BinCounts):
            self._intake.put(Histogram(step, key, *product, time.time()))
        else:
            self._deliver(Files(step, key, product))

    def _keep_spares(self, buffers: list[Array]) -> None:
        self._spares.update({id(buffer): buffer for buffer in buffers})
        total = 0
        for name, spare in reversed(self._spares.copy().items()):
            total += len(spare)
            if total > _MOST_SPARE:
                self._spares.pop(name, None)


def _later(portion: Portion) -> Iterable[torch.Tensor]:
    """Shrinks the portion when it is first iterated, which is on the encoding thread."""
    yield from portion.shrink(portion.tensors)


def _download(stream: streams.Stream, pieces: Iterable[torch.Tensor]) -> list[Download]:
    """Each piece leaves before the next is made."""
    downloads = []
    held = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += piece.nbytes
        del piece
        if size >= _LEAST_DOWNLOAD:
            downloads.append(Download(stream, held))
            held = []
            size = 0
    return [*downloads, Download(stream, held)] if held else downloads
