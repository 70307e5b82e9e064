"""Lightning Fabric's logger interface. Fabric checks no types, so none of it is imported."""

from collections.abc import Mapping
from typing import Any

from distlog.job.checks import MAX_KEYS, whole_number
from distlog.logger.logger import Logger
from distlog.run.config import flatten


class FabricLogger:
    """For `Fabric(loggers=...)`: makes `fabric.log` a mean over ranks.

    Local. Fabric itself reads each tensor with `.item()`, which waits for the device; `log.scalar`
    does not.

    With `clock="fabric"`, a value given with `step=s` is a point at `s`, and the Logger's count
    follows the largest step. With `clock="log"`, Fabric's step is ignored: values go to the open
    window, and the script calls `log.step()`.
    """

    def __init__(self, log: Logger, *, clock: str = "fabric") -> None:
        if not isinstance(log, Logger):
            raise TypeError(f"FabricLogger: pass a distlog.Logger, not a {type(log).__name__}")
        if clock not in ("fabric", "log"):
            raise ValueError(f"FabricLogger: unknown clock {clock!r}; use 'fabric' or 'log'")
        self._log = log
        self._makes_points = clock == "fabric"
        self._has_had_a_step = False
        self._first_call: int | None = None  # the step of a key's first call, if none is given
        # By phase and key: its latest step, and how often it has gone back.
        self._latest: dict[tuple[str | None, str], tuple[int, int]] = {}

    @property
    def name(self) -> str:
        return self._log.directory.name

    @property
    def version(self) -> str:
        return ""

    @property
    def root_dir(self) -> str:
        return str(self._log.directory.parent)

    @property
    def log_dir(self) -> str:
        return str(self._log.directory)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Nested dicts flatten with "/", and strings become text. Local; never waits."""
        log, texts = self._log, {}
        if not {float, int}.issuperset(map(type, metrics.values())):
            flat = flatten(metrics, "/")
            texts = {key: value for key, value in flat.items() if isinstance(value, str)}
            metrics = {key: value for key, value in flat.items() if key not in texts}
        if not self._makes_points:
            log.scalars(metrics)
            step = None
        elif step is not None:
            step = whole_number("fabric.log: step", step)
            self._has_had_a_step = True
            self._log_points(metrics, step)
        elif self._has_had_a_step or log.current_phase or log._counts_itself():
            log._log_point(metrics, None, 0, is_new_key=False)
        else:
            self._log_points(metrics, None)
        for key, text in texts.items():
            log.text(key, text, step=step)

    def _log_points(self, metrics: Mapping[str, Any], given: int | None) -> None:
        """With no step given, each key counts its own calls."""
        log, latest, phase = self._log, self._latest, self._log.current_phase
        if self._first_call is None:
            self._first_call = log.global_step and log.global_step + 1
        points: dict[tuple[int, int], dict[str, Any]] = {}
        is_new_key = True
        for key, value in metrics.items():
            last, lap = latest.get((phase, key), (None, 0))
            step = given if given is not None else self._first_call if last is None else last + 1
            is_new_key &= last is None
            points.setdefault((step, lap + (last is not None and step < last)), {})[key] = value
        for place, values in points.items():
            log._log_point(values, *place, is_new_key=is_new_key)
            for key in values:
                latest[phase, key] = place
        while len(latest) > 10 * MAX_KEYS:
            del latest[next(iter(latest))]

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Add them to the run's config. Local; never waits."""
        self._log._add_to_config(params)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Does nothing: graphs are not logged. Local."""

    def save(self) -> None:
        """Does nothing: rows are saved as they finish. Local."""

    def finalize(self, status: str) -> None:
        """Close the Logger. Local; waits as `Logger.close` does."""
        self._log.close()
