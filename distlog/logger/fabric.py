"""Lightning Fabric's logger interface. Fabric checks no types, so none of it is imported."""

import json
from collections.abc import Mapping
from typing import Any

from distlog.job.checks import whole_number
from distlog.logger.logger import Logger
from distlog.run.config import flatten, plain_config


class FabricLogger:
    """For `Fabric(loggers=...)`: makes `fabric.log` a cross-rank mean.

    Local. Fabric itself reads each tensor with `.item()`, which waits for the device; `log.scalar`
    does not.

    With `clock="fabric"`, values given with `step=s` count toward step `s`: a larger step ends
    the one before, and a smaller one or none joins the open window. With `clock="log"`, Fabric's
    step is ignored and the script calls `log.step()`.
    """

    def __init__(self, log: Logger, *, clock: str = "fabric") -> None:
        if not isinstance(log, Logger):
            raise TypeError(f"FabricLogger: pass a distlog.Logger, not a {type(log).__name__}")
        if clock not in ("fabric", "log"):
            raise ValueError(f"FabricLogger: unknown clock {clock!r}; use 'fabric' or 'log'")
        self._log = log
        self._begin_step = log.follow_steps() if clock == "fabric" else None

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
        flat = flatten(metrics, "/")
        if self._begin_step and step is not None:
            self._begin_step(whole_number("fabric.log: step", step))
        self._log.scalars({key: v for key, v in flat.items() if not isinstance(v, str)})
        for key, value in flat.items():
            if isinstance(value, str):
                self._log.text(key, value)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Log them as text; only `Logger(config=)` sets the config. Local; never waits."""
        self._log.text("hyperparameters", json.dumps(plain_config(params), indent=2))

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Does nothing: graphs are not logged. Local."""

    def save(self) -> None:
        """Does nothing: rows are saved as they finish. Local."""

    def finalize(self, status: str) -> None:
        """Close the Logger. Local; waits as `Logger.close` does."""
        self._log.close()
