"""The front door. Each method checks its arguments and hands off."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

from distlog.job.checks import check_key, check_state_format, positive_number, whole_number
from distlog.job.eager import eager
from distlog.job.ranks import name_ranks, rank
from distlog.logger import media_calls
from distlog.logger.handler import Handler
from distlog.logger.media_calls import FromRanks
from distlog.logger.options import Options, make_sinks, rank_list, schedule
from distlog.logger.session import Session
from distlog.logger.timing import TimedBlock, TimedLoader
from distlog.loop.every import Every
from distlog.measure.streaming_means import StreamingMeans
from distlog.media.draft import Draft
from distlog.run.config import plain_config
from distlog.sinks import Sink
from distlog.stats.samples import Value

T = TypeVar("T")

STATE_FORMAT = 1


class Logger:
    """Logs exact cross-rank numbers, media and messages.

    Every call is local: any rank may make any of them, with any keys, or none. Unless its
    docstring says so, a call never waits for the device, another rank or a sink.

    Args:
        directory: The run directory. The writer's counts; the writer is the lowest of `ranks`.
        every: A window closes at the multiples of this number, or where this `Every` fires.
        total_steps: For the progress bar and the ETA.
        start_step: The count to resume from.
        config: A mapping, dataclass, `Namespace` or OmegaConf object. Secrets are masked.
        sinks: `Sink` objects, or the names "console", "tensorboard", "wandb" and "memory".
        ranks: The global ranks that take part; by default all. Each makes a Logger.
        name: Pairs Loggers across ranks: the nth of a name with the nth.
        peak_flops: One device's peak FLOP/s, for `rate/mfu`.
        timeout: Seconds to wait for a late rank, for room for media, and in `close()`.
        stall_after: Seconds without any recording before a stall report; None for no reports.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | Every = 50,
        total_steps: int | None = None,
        start_step: int | None = None,
        config: object = None,
        sinks: Iterable[Sink | str] | Sink | str = ("console", "tensorboard"),
        ranks: Iterable[int] | None = None,
        name: str = "main",
        peak_flops: float | None = None,
        timeout: float = 30.0,
        stall_after: float | None = 300.0,
    ) -> None:
        self._directory = Path(directory)
        options = Options(
            directory=self._directory.expanduser().resolve(),
            every=schedule("every", every),
            total_steps=_optional(whole_number, "total_steps", total_steps),
            config=plain_config(config),
            sinks=make_sinks(sinks),
            ranks=_optional(rank_list, "ranks", ranks),
            name=check_key(name),
            peak_flops=_optional(positive_number, "peak_flops", peak_flops),
            timeout=positive_number("timeout", timeout),
            stall_after=_optional(positive_number, "stall_after", stall_after),
        )
        start_step = _optional(whole_number, "start_step", start_step)
        self._session = Session(options)
        self._handler = Handler(self._session.message)
        self._has_fabric_clock = False
        if start_step is not None:
            self._session.recorder.resume_at(start_step)

    @property
    def global_step(self) -> int:
        """How many steps this rank has counted. Local; never waits."""
        return self._session.recorder.count

    @property
    def due(self) -> bool:
        """Whether the next `step()` closes a window. Local; never waits."""
        return self._session.recorder.due

    @property
    def directory(self) -> Path:
        """The path given on this rank. Local; never waits."""
        return self._directory

    @property
    def current_phase(self) -> str | None:
        """The phase that this thread's values go to, if any. Local; never waits."""
        return self._session.recorder.phase or None

    @property
    def is_writer(self) -> bool:
        """Whether this rank is the one that opens the sinks. Local; never waits."""
        return rank() == self._session.options.writer_rank

    @eager
    def scalar(
        self, key: str, value: Value, *, weight: Value | None = None, op: str = "mean"
    ) -> None:
        """Add a value to the open window. Local; never waits for the device.

        A value with many elements counts as that many samples. `weight` is a number or 0-d tensor
        for a one-element value, or a mask of the value's shape. `op` is "mean", "sum", "min",
        "max" or "last".
        """
        session = self._session
        with session.lock:
            session.recording().window.values.add(key, value, weight, op)

    @eager
    def scalars(
        self, values: Mapping[str, Value], *, weight: Value | None = None, op: str = "mean"
    ) -> None:
        """`scalar` for each item, with one kernel per dtype. Local; never waits for the device."""
        session = self._session
        with session.lock:
            session.recording().window.values.add_many(values, weight, op)

    @eager
    def step(
        self,
        *,
        to: int | None = None,
        samples: Value | None = None,
        tokens: Value | None = None,
        flops: Value | None = None,
    ) -> None:
        """Count one optimizer step, or set the count with `to`. Local; never waits for the device.

        Reaching or passing a step of `every` closes the window. `samples`, `tokens` and `flops`
        are this rank's own, and give `rate/samples`, `rate/tokens` and `rate/mfu`.
        """
        if self._has_fabric_clock:
            raise RuntimeError(
                "step(): this Logger follows the steps given to fabric.log; to count them "
                "yourself, use FabricLogger(log, clock='log')"
            )
        with self._session.lock:
            counts = {"samples": samples, "tokens": tokens, "flops": flops}
            self._session.recording(starts_clock=False).step(to, counts)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[StreamingMeans]:
        """A block with a window of its own, whose keys get the prefix `name/`.

        Local; never waits for the device. Any subset of ranks may enter. Its time is kept out of
        the step time. Yields the phase's `StreamingMeans`, which outlives it.
        """
        with self._session.lock:
            values = self._session.recording(starts_clock=False).enter_phase(check_key(name))
        try:
            yield StreamingMeans._over(values)
        finally:
            with self._session.lock:
                self._session.recorder.exit_phase()

    @eager
    def timer(self, name: str, *, host: bool = False) -> contextlib.AbstractContextManager[None]:
        """Time a block as `time/NAME`, on the device unless `host`. Local; never waits for it."""
        if check_key(name) in ("step", "total"):
            raise ValueError(
                f"timer {name!r} would replace the automatic time/{name}; give it another name, "
                "such as 'optimizer'"
            )
        return TimedBlock(self._session, name, host)

    def iterate(self, loader: Iterable[T]) -> TimedLoader[T]:
        """Yield the loader's batches, timing the wait as `time/data`. Local; no device wait."""
        return TimedLoader(self._session, loader)

    images = media_calls.images
    video = media_calls.video
    audio = media_calls.audio
    heatmap = media_calls.heatmap
    spectrogram = media_calls.spectrogram
    bars = media_calls.bars
    figure = media_calls.figure
    histogram = media_calls.histogram
    text = media_calls.text
    table = media_calls.table

    @eager
    def debug(self, message: object, *args: object) -> None:
        """Write `message % args` to this rank's log file. Local; never waits."""
        self._message("debug", message, args)

    @eager
    def info(self, message: object, *args: object) -> None:
        """Like `debug`; the writer's also reaches the sinks. Local; never waits."""
        self._message("info", message, args)

    @eager
    def warning(self, message: object, *args: object) -> None:
        """Like `debug`; any rank's also reaches the sinks. Local; never waits."""
        self._message("warning", message, args)

    @eager
    def error(self, message: object, *args: object) -> None:
        """Like `warning`. Local; never waits."""
        self._message("error", message, args)

    @eager
    def critical(self, message: object, *args: object) -> None:
        """Like `warning`, and `sinks.Notify` sends it. Local; never waits."""
        self._message("critical", message, args)

    @property
    def handler(self) -> logging.Handler:
        """Add this to a `logging` logger to treat its records as messages. Local; never waits."""
        return self._handler

    def state_dict(self) -> dict[str, int]:
        """Plain data, valid at any world size. Local; never waits."""
        return {"format": STATE_FORMAT, "step": self.global_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume as `start_step=` does. Call before the first `step()`. Local; never waits."""
        check_state_format(state, STATE_FORMAT, "Logger", "step")
        with self._session.lock:
            self._session.recorder.resume_at(whole_number("the state's step", state["step"]))

    def close(self) -> None:
        """Close the window, and wait up to `timeout` for the device, other ranks and sinks.

        Local. Safe twice, at exit and after `destroy_process_group()`. Called while an exception
        is propagating, as from `finally`, it reports that exception and waits at most 4 s.
        """
        self._session.close(sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._session.close(error)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Logger cannot be pickled or copied; save its state_dict(), and make a Logger in "
            "each process"
        )

    def _message(self, level: str, message: object, args: tuple[object, ...]) -> None:
        self._session.message(level, str(message) % args if args else str(message))

    def _media(
        self, key: str, draft: Draft | None, step: int | None, from_ranks: FromRanks
    ) -> None:
        address = self._address(key, step, from_ranks)
        if address and draft:
            self._session.submit(*address, draft)

    def _record(
        self, key: str, make: Callable[[int, str], Any], step: int | None, from_ranks: FromRanks
    ) -> None:
        if address := self._address(key, step, from_ranks):
            self._session.post.put(make(*address))

    def _address(self, key: str, step: int | None, from_ranks: FromRanks) -> tuple[int, str] | None:
        """The step and full key of an item, or None if it is not this rank's to log."""
        check_key(key)
        step = self.global_step if step is None else whole_number(f"{key!r}: step", step)
        session = self._session
        with session.lock:
            key = session.recording().window.prefix + key
        own, members = session.post.rank, session.ranks
        if from_ranks is None:
            return (step, key) if members[:1] == (own,) else None
        if not (isinstance(from_ranks, str) and from_ranks == "all"):
            chosen = rank_list(f"{key!r}: from_ranks ('all' or a list)", from_ranks)
            if members and (strangers := set(chosen) - set(members)):
                raise ValueError(
                    f"{key!r}: from_ranks names {sorted(strangers)}, but this Logger has "
                    f"{name_ranks(members)}"
                )
            members = members and chosen
        return (step, f"{key}/rank{own}") if own in members else None


def _optional(check: Callable[[str, Any], T], name: str, value: object) -> T | None:
    return None if value is None else check(name, value)
