"""Media between the call and the encoded file."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from distlog.device import streams
from distlog.device.transfer import Download
from distlog.job.notice import describe
from distlog.job.threads import start_thread
from distlog.media.draft import Bins, Draft, Files, Part
from distlog.recording.intake import Intake
from distlog.run.records import Histogram

# The promised 512 MiB, less room for spare buffers and for the item being encoded.
MOST_WAITING = 384 * 2**20
_MOST_SPARE = 32 * 2**20


class _Piece(NamedTuple):
    """A snapshot of one part: a copy yet to be shrunk, or a result, maybe still on its way."""

    result: Callable[[], Sequence[torch.Tensor]]
    download: Download | None = None
    buffer: torch.Tensor | None = None


class _Job(NamedTuple):
    step: int
    key: str
    draft: Draft
    pieces: list[_Piece]
    size: int


class MediaQueue:
    """Recording threads submit, and a thread of its own encodes. `_changed` guards all state."""

    def __init__(self, intake: Intake, timeout: float, deliver: Callable[[Files], None]) -> None:
        self._intake, self._timeout, self._deliver = intake, timeout, deliver
        self._in_flight: deque[_Job] = deque()
        self._queue: deque[_Job | Files] = deque()
        self._load = self._jobs = 0
        self._spares: list[torch.Tensor] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    def is_encoding(self) -> bool:
        return self._jobs > 0

    def submit(self, step: int, key: str, draft: Draft) -> None:
        """Snapshot the item. Waits only while the queue is full."""
        if draft.warning:
            self._warn(draft.warning)
        parts = draft.load()
        pieces: list[_Piece | Part] = []
        size = 1024
        is_large = sum(part.tensor.nbytes for part in parts) > _MOST_SPARE
        with torch.no_grad():
            for part in parts:
                stream = streams.of(part.tensor)
                streams.refuse_capture(stream, repr(key))
                # A plain copy is the quickest snapshot on the CPU, until it takes too much room.
                if stream is None and not is_large:
                    pieces.append(part)
                    size += part.tensor.nbytes
                    continue
                small = list(part.shrink(part.tensor))
                size += sum(tensor.nbytes for tensor in small)
                pieces.append(
                    _Piece(list, Download(stream, small)) if stream else _Piece(small.copy)
                )
        if not self._reserve(key, size, self._timeout):
            return
        try:
            ready = [self._copy(p) if isinstance(p, Part) else p for p in pieces]
        except BaseException:
            self._release(size, [])
            raise
        self._in_flight.append(_Job(step, key, draft._replace(load=list), ready, size))
        self.collect()

    def accept(self, item: Files) -> None:
        """Take another rank's files, to be saved on this thread. Never waits."""
        if self._reserve(item.key, _size(item), 0):
            self._enqueue(item)

    def collect(self) -> int:
        """Queue the items whose copies have arrived, and return how many have not."""
        with self._changed:
            while self._in_flight and all(
                piece.download is None or piece.download.has_arrived()
                for piece in self._in_flight[0].pieces
            ):
                job = self._in_flight.popleft()
                ready = [_Piece(p.download.tensors().copy) if p.download else p for p in job.pieces]
                self._enqueue(job._replace(pieces=ready))
            return len(self._in_flight)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._spares.clear()
            self._changed.notify_all()

    def _warn(self, text: str) -> None:
        self._intake.warn_once(text, text)

    def _reserve(self, key: str, size: int, patience: float) -> bool:
        deadline = time.monotonic() + (patience if size <= MOST_WAITING else 0)
        with self._changed:
            while self._load + size > MOST_WAITING:
                if self._closed or time.monotonic() >= deadline:
                    self._intake.count_dropped()
                    self._intake.alert(
                        "media",
                        f"dropped {key!r} ({size / 2**20:,.0f} MiB): too much media is waiting to "
                        "be encoded; log it less often, or lower limit=",
                        once="full",
                    )
                    return False
                self.collect()  # this thread's own copies may be what fills the queue
                self._changed.wait(0.01)
            self._load += size
        return True

    def _release(self, size: int, buffers: list[torch.Tensor]) -> None:
        with self._changed:
            self._load -= size
            self._spares += buffers
            while sum(map(len, self._spares)) > _MOST_SPARE:
                del self._spares[0]
            self._changed.notify_all()

    def _copy(self, part: Part) -> _Piece:
        """Into a used buffer where there is one: touching fresh pages takes ten times as long."""
        tensor = part.tensor
        with self._changed:
            fits = [i for i, spare in enumerate(self._spares) if len(spare) == tensor.nbytes]
            buffer = self._spares.pop(fits[-1]) if fits else None
        if buffer is None:
            with torch.inference_mode(False):  # so that it can be written again in any mode
                buffer = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
        copy, shrink = buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor), part.shrink
        return _Piece(lambda: shrink(copy), None, buffer)

    def _enqueue(self, job: _Job | Files) -> None:
        with self._changed:
            self._queue.append(job)
            self._jobs += 1
            if self._thread is None:
                self._thread = start_thread("media", self._run)
            self._changed.notify_all()

    def _run(self) -> None:
        while self._work_on_next():
            pass

    def _work_on_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return False
            job = self._queue.popleft()
        try:
            if isinstance(job, Files):
                self._deliver(job)
            else:
                self._encode(job)
        except Exception as error:
            message = f"could not encode {job.key!r}: {describe(error)}. Training goes on"
            self._intake.alert("media", message, step=job.step, once=job.key)
        with self._changed:
            self._jobs -= 1
            if isinstance(job, Files):
                self._release(_size(job), [])
            else:
                self._release(job.size, [p.buffer for p in job.pieces if p.buffer is not None])
        return True

    def _encode(self, job: _Job) -> None:
        parts = [[tensor.numpy() for tensor in piece.result()] for piece in job.pieces]
        product = job.draft.encode(parts, self._warn)
        if isinstance(product, Bins):
            self._intake.put(Histogram(job.step, job.key, *product, time.time()))
        else:
            self._deliver(Files(job.step, job.key, product))


def _size(item: Files) -> int:
    return 1024 + sum(map(len, item.encoded.files.values()))
