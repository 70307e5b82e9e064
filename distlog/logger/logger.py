"""The front door. Each method checks its arguments and hands off."""

import contextlib
import logging
import multiprocessing.context
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

from distlog.job.checks import check_key, positive_number, whole_number
from distlog.job.eager import eager
from distlog.job.mesh import Mesh, SameData, check_mesh
from distlog.job.naming import name_ranks
from distlog.job.recompute import is_recomputing
from distlog.job.threads import on_own_thread
from distlog.logger import arguments
from distlog.logger.arguments import Options
from distlog.logger.live import Live
from distlog.logger.media_calls import FromRanks, MediaCalls
from distlog.logger.record.clock import PAUSED
from distlog.logger.record.recorder import Recorder
from distlog.logger.record.timers import TIMER_NAMES, TimedBlock, TimedLoader
from distlog.logger.runtime import Runtime
from distlog.logger.state import pack_state, unpack_state
from distlog.media.draft import Draft
from distlog.primitives.every import Every
from distlog.primitives.stats.samples import By, Names, Value
from distlog.primitives.stats.sketch import checked_quantiles
from distlog.primitives.streaming_means import StreamingMeans
from distlog.run.codec import LEVELS
from distlog.run.config import plain_config
from distlog.run.records import Config
from distlog.sinks import Sink

T = TypeVar("T")


class Logger(MediaCalls):
    """Logs exact cross-rank numbers, media and messages.

    Every call is local: any rank may make any of them, with any keys, or none. Unless its
    docstring says so, a call never waits for the device, another rank or a sink.

    Args:
        directory: The run directory. The writer's counts; the writer is the lowest of `ranks`.
        every: A window closes at the multiples of this number, or where this `Every` fires.
        total_steps: For the progress bar and the ETA.
        start_step: The count to resume from.
        config: A mapping or a settings object. Secrets are masked.
        sinks: `Sink` objects, or the names "console", "tensorboard", "wandb", "mlflow", "memory".
        ranks: The global ranks that take part; by default all. Each makes a Logger.
        name: Pairs Loggers across ranks: the nth of a name with the nth.
        peak_flops: One device's peak FLOP/s, for `rate/mfu`; "auto" goes by the card's name.
        timeout: Seconds to wait for a late rank, for room for media, and in `close()`.
        stall_after: Seconds without any recording before a stall report; None for no reports.
        watch: Globs of the training means that are followed step by step, for `spike` alerts.
        system: Whether to sample every host and GPU. Needs `psutil`, and `nvidia-ml-py` for GPUs.
        signals: False leaves every signal entirely alone.
        mesh: A `DeviceMesh` with named dimensions, a dict of this rank's coordinates, or a
            function that gives either when the Logger starts.
        same_data: The dimensions along which ranks report the same samples, which count once.
            By default, those of tensor and pipeline parallelism.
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
        peak_flops: float | Literal["auto"] | None = None,
        timeout: float = 30.0,
        stall_after: float | None = 300.0,
        watch: Iterable[str] | str | None = ("loss", "train/loss", "train_loss"),
        system: bool = False,
        signals: bool = True,
        mesh: "Mesh | None" = None,
        same_data: SameData | None = None,
    ) -> None:
        check_mesh(mesh, same_data)
        name, ranks = check_key(name), _optional(arguments.rank_list, "ranks", ranks)
        timeout = positive_number("timeout", timeout)
        start_step = _optional(whole_number, "start_step", start_step)
        self._directory = arguments.run_directory(directory)
        options = Options(
            directory=self._directory.expanduser().resolve(),
            every=arguments.schedule("every", every),
            total_steps=_optional(whole_number, "total_steps", total_steps),
            config=plain_config(config),
            sinks=arguments.make_sinks(sinks),
            ranks=ranks,
            name=name,
            mesh=mesh,
            same_data=same_data,
            peak_flops=arguments.peak_speed(peak_flops),
            timeout=timeout,
            stall_after=_optional(positive_number, "stall_after", stall_after),
            is_watched=arguments.watch_pattern(watch),
            system=arguments.samples_system(system),
            signals=bool(signals),
            row_timeout=timeout,
            store_prefix=arguments.next_store_prefix(name, ranks),
        )
        self._runtime = Runtime(options, start_step)
        self._handler = _LoggingBridge(self._runtime.message)

    @property
    def global_step(self) -> int:
        """How many steps this rank has counted. Local; never waits."""
        return self._runtime.recorder.count

    @property
    def due(self) -> bool:
        """Whether the next `step()` closes a window. Local; never waits."""
        return self._runtime.recorder.due

    @property
    def directory(self) -> Path:
        """The path given on this rank. Local; never waits."""
        return self._directory

    @property
    def current_phase(self) -> str | None:
        """The phase that this thread's values go to, if any. Local; never waits."""
        phase = self._runtime.recorder.phase()
        return phase.heading.phase if phase else None

    @property
    def is_writer(self) -> bool:
        """Whether this rank is the one that opens the sinks. Local; never waits."""
        return self._runtime.stage.is_writer

    @eager
    def scalar(
        self,
        key: str,
        value: Value,
        *,
        weight: Value | None = None,
        op: str = "mean",
        by: By | None = None,
        names: Names | None = None,
        step: int | None = None,
    ) -> None:
        """Add a value to the open window. Local; never waits for the device.

        A value with many elements counts as that many samples. `weight` is a number for each of
        them, or a mask with the value's axes. `op` is "mean", "sum", "min", "max" or "last". With
        `names`, each sample goes to the key `KEY/NAME`: `by` holds its position in `names`, or
        else the last axis has one entry for each name. With `step`, the value goes to a point at
        that step, and not to the window.
        """
        with self._runtime.recorder.lock:
            recorder = self._recorder()
            values = recorder.values(step)
            values.add(key, value, weight, op, by, names)
            if step is not None:
                recorder.send_point(step, values)

    @eager
    def scalars(
        self,
        values: Mapping[str, Value],
        *,
        weight: Value | None = None,
        op: str = "mean",
        by: By | None = None,
        names: Names | None = None,
        step: int | None = None,
    ) -> None:
        """`scalar` for each item, at less cost. Local; never waits for the device."""
        with self._runtime.recorder.lock:
            recorder = self._recorder()
            target = recorder.values(step)
            target.add_many(values, weight, op, by, names)
            if step is not None:
                recorder.send_point(step, target)

    @eager
    def distribution(
        self,
        key: str,
        values: Value,
        *,
        mask: Value | None = None,
        quantiles: Sequence[float] = (0.5, 0.9, 0.99),
        step: int | None = None,
    ) -> None:
        """Add samples to a distribution over all ranks. Local; never waits for the device.

        The row gets `KEY/{count,mean,std,min,max}`, and `KEY/p50` and so on. Sinks also get a
        histogram. Samples where `mask` is 0 are left out. `step` is as in `scalar`.
        """
        checked = checked_quantiles(quantiles, f"distribution {key!r}")
        with self._runtime.recorder.lock:
            recorder = self._recorder()
            target = recorder.values(step)
            target.add_distribution(key, values, mask, checked)
            if step is not None:
                recorder.send_point(step, target)

    def derive(self, key: str, function: Callable[[Mapping[str, float]], float | None]) -> None:
        """Have the writer add `function(row)` to each merged row. Local; never waits.

        `row` holds the values over all ranks, and earlier derived ones. A `KeyError` leaves the
        key out of that row. The function runs on a background thread, and must return quickly.
        """
        if not callable(function):
            raise TypeError(f"derive {key!r}: pass a function of the row, not {function!r}")
        self._runtime.options.formulas[check_key(key)] = function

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
        are this rank's own, and give the `rate/` and `total/` keys.
        """
        with self._runtime.recorder.lock:
            self._recorder(keeps_values=False).step(to, (samples, tokens, flops))

    @eager
    def flush(self) -> None:
        """Close this rank's window at the current count, as at an epoch's end. Local; no wait."""
        with self._runtime.recorder.lock:
            self._recorder(keeps_values=False).flush()
        self._runtime.intake.wake()

    @eager
    def check_replicas(self, what: object) -> None:
        """Have the writer compare the ranks that should hold the same bits, for a `drift` alert.

        Local; never waits for the device. `what` is a module, whose buffers are left out, or a
        dict of modules, tensors and numbers. Call it at the same step on every rank.
        """
        with self._runtime.recorder.lock:
            count = self._recorder(keeps_values=False).count
        if isinstance(live := self._runtime.stage, Live):
            live.fingerprinter.send(what, count)

    @contextlib.contextmanager
    def phase(self, name: str, *, step: int | None = None) -> Iterator[StreamingMeans]:
        """A block whose values go to a point, with the prefix `name/` and times of its own.

        Local; never waits for the device. The point is at `step`, by default the current count,
        and covers every entry by any rank. On a thread that does not step, it takes that thread's
        values alone. Yields a `StreamingMeans` of this rank's entries, which outlives the block.
        """
        step = _optional(whole_number, f"phase {name!r}: step", step)
        runtime, recorder = self._runtime, self._runtime.recorder
        thread, outside = threading.get_ident(), recorder.phase()
        try:
            with recorder.lock:
                entered = self._recorder(keeps_values=False).enter_phase(check_key(name), step)
            place = runtime.stage.place if isinstance(runtime.stage, Live) else None
            replica = place.replica if place and place.same_data else None
            yield StreamingMeans._over(entered.values.open, entered.values.sent, replica=replica)
            with recorder.lock:
                recorder.exit_phase(entered)
        except BaseException:  # Ctrl-C may have come halfway in, or halfway out
            with recorder.lock:
                recorder.exit_phase_of(thread, unless=outside)
            raise

    @eager
    def timer(self, name: str, *, host: bool = False) -> contextlib.AbstractContextManager[None]:
        """Time a block as `time/NAME`, on the device unless `host`. Local; never waits for it."""
        return TimedBlock(self._runtime, TIMER_NAMES[name], host)

    def iterate(self, loader: Iterable[T]) -> TimedLoader[T]:
        """Yield the loader's batches, timing the wait as `time/data`. Local; no device wait."""
        return TimedLoader(self._runtime, loader)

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

    @eager
    def state_dict(self) -> dict[str, Any]:
        """The step and the totals, as plain data that is valid at any world size.

        Local: call it on one rank or on all. It has every rank close its window at this count,
        and waits until that row is on disk, which takes milliseconds and never more than 5 s.
        """
        return pack_state(*self._runtime.save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at its step and totals. Call before the first `step()`. Local; never waits."""
        with self._runtime.recorder.lock:
            self._runtime.recorder.resume_at(*unpack_state(state))

    def close(self) -> None:
        """Close the window, and wait up to `timeout` for the device, other ranks and sinks.

        Local. Safe twice, at exit and after `destroy_process_group()`. Called while an exception
        is propagating, as from `finally`, it reports that exception and waits at most 4 s.
        """
        self._runtime.close(sys.exception(), may_be_caught=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._runtime.close(error)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model that holds a Logger, such as its EMA, logs to the same run."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is None:
            raise TypeError(
                "a Logger cannot be pickled, except into a process that is being started; save "
                "its state_dict() instead"
            )
        return {name: value for name, value in vars(self).items() if name != "_handler"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handler = _LoggingBridge(self._runtime.message)

    def _recorder(self, *, keeps_values: bool = True) -> Recorder:
        """For each recording call, which holds the recorder's lock."""
        recorder = self._runtime.recorder
        if recorder.needs_attention:
            self._runtime.attend(keeps_values=keeps_values)
        recorder.calls += 1
        return recorder

    # For the adapters

    @eager
    def _log_point(
        self, values: Mapping[str, Value], step: int | None, lap: int, *, is_new_key: bool
    ) -> None:
        """Values from Fabric. Outside a phase, the count follows their step."""
        with self._runtime.recorder.lock:
            recorder = self._recorder()
            phase = recorder.phase()
            if step is None:
                step = phase.heading.step if phase else recorder.count
            elif phase is None:
                recorder.infer_start(step, is_new_key)
            target = recorder.values(step)
            target.add_many(values, None, "mean", None, None)
            recorder.send_point(step, target, lap, is_followed=phase is None)
            if phase is None:
                recorder.follow(step)

    def _counts_itself(self) -> bool:
        return self._runtime.recorder.counts_itself

    def _add_to_config(self, settings: object) -> None:
        self._runtime.intake.put(Config(self.global_step, plain_config(settings), time.time()))

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        """A block that is not training time."""
        recorder = self._runtime.recorder
        began = recorder.clock.now()
        try:
            yield
        finally:
            with recorder.lock:
                if recorder.phase() is None:
                    recorder.end_lap(PAUSED, began)

    # For messages and media

    def _message(self, level: str, message: object, args: tuple[object, ...]) -> None:
        self._runtime.message(level, str(message) % args if args else str(message))

    def _media(
        self, key: str, draft: Draft | None, step: int | None, from_ranks: FromRanks
    ) -> None:
        address = self._address(key, step, from_ranks)
        if address and draft and isinstance(live := self._runtime.stage, Live):
            try:
                live.media.submit(*address, draft)  # without the lock, since it may wait for room
            finally:
                self._runtime.recorder.needs_attention = True

    def _address(self, key: str, step: int | None, from_ranks: FromRanks) -> tuple[int, str] | None:
        """The step and full key of an item, or None if it is not this rank's to log."""
        key = check_key(key)
        runtime, step = self._runtime, _optional(whole_number, f"{key!r}: step", step)
        with runtime.recorder.lock:
            phase = self._recorder().phase()
        if is_recomputing():
            return None
        if phase:
            key = f"{phase.heading.phase}/{key}"
        if step is None:
            step = phase.heading.step if phase else self.global_step
        own, members = (
            runtime.intake.rank,
            runtime.stage.ranks if isinstance(runtime.stage, Live) else (),
        )
        if from_ranks is None:
            return (step, key) if members[:1] == (own,) else None
        if not (isinstance(from_ranks, str) and from_ranks == "all"):
            chosen = arguments.rank_list(f"{key!r}: from_ranks ('all' or a list)", from_ranks)
            if members and (strangers := set(chosen) - set(members)):
                raise ValueError(
                    f"{key!r}: from_ranks names {sorted(strangers)}, but this Logger has "
                    f"{name_ranks(members)}"
                )
            members = members and chosen
        return (step, f"{key}/rank{own}") if own in members else None


class _LoggingBridge(logging.Handler):
    """A bridge from the standard `logging` module."""

    def __init__(self, send: Callable[[str, str], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        if on_own_thread():  # what a sink logs while writing a message would loop forever
            return
        try:
            reached = [name for name, number in LEVELS.items() if record.levelno >= number]
            self._send(reached[-1] if reached else "debug", self.format(record))
        except Exception:
            self.handleError(record)


def _optional(check: Callable[[str, Any], T], name: str, value: object) -> T | None:
    return None if value is None else check(name, value)
