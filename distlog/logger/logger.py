"""The front door. Each method checks its arguments and hands off."""

import contextlib
import logging
import multiprocessing.context
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

from distlog.job.checks import check_key, check_state_format, positive_number, whole_number
from distlog.job.eager import eager
from distlog.job.ranks import name_ranks, rank
from distlog.logger import arguments
from distlog.logger.handler import Handler
from distlog.logger.media_calls import FromRanks, MediaCalls
from distlog.logger.options import Options
from distlog.logger.record.timers import TimedBlock, TimedLoader
from distlog.logger.runtime import Runtime
from distlog.media.draft import Draft
from distlog.primitives.every import Every
from distlog.primitives.stats.kinds.distribution import checked_quantiles
from distlog.primitives.stats.samples import By, Names, Value
from distlog.primitives.streaming_means import StreamingMeans
from distlog.run.config import plain_config
from distlog.sinks import Sink

T = TypeVar("T")

STATE_FORMAT = 1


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
        signals: False leaves SIGTERM, SIGINT and fatal signals entirely alone.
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
        watch: Iterable[str] | str | None = ("loss",),
        system: bool = False,
        signals: bool = True,
    ) -> None:
        self._directory = arguments.run_directory(directory)
        options = Options(
            directory=self._directory.expanduser().resolve(),
            every=arguments.schedule("every", every),
            total_steps=_optional(whole_number, "total_steps", total_steps),
            config=plain_config(config),
            sinks=arguments.make_sinks(sinks),
            ranks=_optional(arguments.rank_list, "ranks", ranks),
            name=check_key(name),
            peak_flops=arguments.peak_speed(peak_flops),
            timeout=positive_number("timeout", timeout),
            stall_after=_optional(positive_number, "stall_after", stall_after),
            is_watched=arguments.watch_pattern(watch),
            system=arguments.samples_system(system),
            signals=bool(signals),
        )
        self._runtime = Runtime(options, _optional(whole_number, "start_step", start_step))
        self._handler = Handler(self._runtime.message)
        self._follows_steps = False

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
        return self._runtime.recorder.window().phase or None

    @property
    def is_writer(self) -> bool:
        """Whether this rank is the one that opens the sinks. Local; never waits."""
        return rank() == self._runtime.options.writer_rank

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
    ) -> None:
        """Add a value to the open window. Local; never waits for the device.

        A value with many elements counts as that many samples. `weight` is a number or 0-d tensor
        for a one-element value, or a mask with the value's axes. `op` is "mean", "sum", "min",
        "max" or "last". With `names`, each sample goes to the key `KEY/NAME`: `by` holds its
        position in `names`, or else the last axis has one entry for each name.
        """
        runtime = self._runtime
        with runtime.lock:
            runtime.window().values.add(key, value, weight, op, by, names)

    @eager
    def scalars(
        self,
        values: Mapping[str, Value],
        *,
        weight: Value | None = None,
        op: str = "mean",
        by: By | None = None,
        names: Names | None = None,
    ) -> None:
        """`scalar` for each item, at less cost. Local; never waits for the device."""
        runtime = self._runtime
        with runtime.lock:
            runtime.window().values.add_many(values, weight, op, by, names)

    @eager
    def distribution(
        self,
        key: str,
        values: Value,
        *,
        mask: Value | None = None,
        quantiles: Sequence[float] = (0.5, 0.9, 0.99),
    ) -> None:
        """Add samples to a distribution over all ranks. Local; never waits for the device.

        The row gets `KEY/{count,mean,std,min,max}`, and `KEY/p50` and so on to within 1% of their
        values. Sinks also get a histogram. Samples where `mask` is 0 are left out.
        """
        checked = checked_quantiles(quantiles, f"distribution {key!r}")
        with self._runtime.lock:
            self._runtime.window().values.add_distribution(key, values, mask, checked)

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
        if self._follows_steps:
            raise RuntimeError(
                "step(): this Logger follows the steps given to fabric.log or to follow_steps(); "
                "to count them yourself under Fabric, use FabricLogger(log, clock='log')"
            )
        runtime = self._runtime
        with runtime.lock:
            runtime.window(starts_clock=False)
            if to is not None or not runtime.recorder.step_within_window(samples, tokens, flops):
                runtime.recorder.step(to, [samples, tokens, flops])

    def follow_steps(self) -> Callable[[int], None]:
        """For a framework that names a step as it logs it, and never says when the step ends.

        Local; never waits. Returns a function to call with the step before recording its values:
        a larger step ends the one before. From now on, `step()` raises.
        """
        self._follows_steps = True
        return self._begin_step

    @eager
    def flush(self) -> None:
        """Close the window at the current count. Local; never waits.

        Call it on every rank before saving a checkpoint, so that a resume misses no step.
        """
        with self._runtime.lock:
            self._runtime.flush()

    @contextlib.contextmanager
    def phase(self, name: str, *, step: int | None = None) -> Iterator[StreamingMeans]:
        """A block with a window of its own, whose keys get the prefix `name/`.

        Local; never waits for the device. Its row is at `step`, by default the current count, and
        covers every entry by any rank. On a thread that does not step, it takes that thread's
        values alone. Yields this entry's `StreamingMeans`, which outlives it.
        """
        runtime, step = self._runtime, _optional(whole_number, f"phase {name!r}: step", step)
        thread, outside = threading.get_ident(), runtime.recorder.window()
        try:
            with runtime.lock:
                runtime.window(starts_clock=False)
                entered = runtime.recorder.enter_phase(check_key(name), step)
            yield StreamingMeans._over(entered.values)
            with runtime.lock:
                runtime.recorder.exit_phase(entered)
        except BaseException:  # Ctrl-C may have come halfway in, or halfway out
            with runtime.lock:
                runtime.recorder.exit_phase_of(thread, unless=outside)
            raise

    @eager
    def timer(self, name: str, *, host: bool = False) -> contextlib.AbstractContextManager[None]:
        """Time a block as `time/NAME`, on the device unless `host`. Local; never waits for it."""
        return TimedBlock(self._runtime, name, host)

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

    def state_dict(self) -> dict[str, int]:
        """Plain data, valid at any world size. Local; never waits."""
        return {"format": STATE_FORMAT, "step": self.global_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume as `start_step=` does. Call before the first `step()`. Local; never waits."""
        check_state_format(state, STATE_FORMAT, "Logger", "step")
        with self._runtime.lock:
            self._runtime.recorder.resume_at(whole_number("the state's step", state["step"]))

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
        self._handler = Handler(self._runtime.message)

    @eager
    def _begin_step(self, step: int) -> None:
        runtime, step = self._runtime, whole_number("step", step)
        with runtime.lock:
            window, recorder = runtime.window(starts_clock=False), runtime.recorder
            is_new = step > recorder.count or (step == recorder.count and not recorder.has_stepped)
            if is_new and not window.phase:
                recorder.step(step, [None] * 3, hold=True)

    def _message(self, level: str, message: object, args: tuple[object, ...]) -> None:
        self._runtime.message(level, str(message) % args if args else str(message))

    def _media(
        self, key: str, draft: Draft | None, step: int | None, from_ranks: FromRanks
    ) -> None:
        address = self._address(key, step, from_ranks)
        if address and draft:
            self._runtime.submit(*address, draft)

    def _record(
        self, key: str, make: Callable[[int, str], Any], step: int | None, from_ranks: FromRanks
    ) -> None:
        if address := self._address(key, step, from_ranks):
            self._runtime.intake.put(make(*address))

    def _alert(self, kind: str, message: str, once: Hashable) -> None:
        self._runtime.intake.alert(kind, message, once=once)

    def _address(self, key: str, step: int | None, from_ranks: FromRanks) -> tuple[int, str] | None:
        """The step and full key of an item, or None if it is not this rank's to log."""
        key = check_key(key)
        runtime, step = self._runtime, _optional(whole_number, f"{key!r}: step", step)
        with runtime.lock:
            window = runtime.window()
        key = window.prefix + key
        step = getattr(window, "step", self.global_step) if step is None else step
        own, members = runtime.intake.rank, runtime.ranks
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


def _optional(check: Callable[[str, Any], T], name: str, value: object) -> T | None:
    return None if value is None else check(name, value)
