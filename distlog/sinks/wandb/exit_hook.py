"""Putting a limit on W&B's exit hook, which waits for its own process however long that takes."""

import atexit
import dataclasses
import os
import sys
import threading
from typing import Any

_AFTER_A_CRASH = 0.5  # the Logger has had most of the five seconds


@dataclasses.dataclass
class Use:
    """One sink's use of W&B's process."""

    timeout: float
    run: Any = None
    exit_code: int | None = None  # once the run has finished


class _Limiter:
    def __init__(self, wandb: Any) -> None:
        self._wandb, self._pid = wandb, os.getpid()
        self._uses: list[Use] = []
        self._exiting = threading.Event()
        # Started now, since Python 3.12 starts no thread at exit.
        self._thread = threading.Thread(target=self._tear_down, name="wandb-exit", daemon=True)
        self._thread.start()

    def add(self, use: Use) -> None:
        self._library = self._wandb.setup()  # registers W&B's hook, so that ours runs before it
        self._uses = [*(earlier for earlier in self._uses if earlier.exit_code is None), use]
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        ours = [None, *(use.run for use in self._uses)]
        active = (self._wandb.run, self._library.most_recent_active_run)
        if os.getpid() != self._pid or any(run not in ours for run in active):
            return  # the script's own runs end as they would without distlog
        self._exiting.set()
        self._thread.join(self._patience())
        # W&B drops this variable just after its hook, which must be gone before this one returns.
        for _ in range(100):
            if "WANDB_SERVICE" in os.environ:
                self._thread.join(0.01)

    def _patience(self) -> float:
        codes = {use.exit_code for use in self._uses}
        if None in codes:  # the Logger has already waited for W&B as long as it may
            return 0
        is_well = codes == {0} and not hasattr(sys, "last_value")
        return self._uses[-1].timeout if is_well else _AFTER_A_CRASH

    def _tear_down(self) -> None:
        self._exiting.wait()
        self._wandb.teardown(exit_code=1)  # for runs that did not finish; it removes W&B's hook


_limiters: dict[int, _Limiter] = {}  # by process


def limit_exit_hook(wandb: Any, use: Use) -> None:
    if os.getpid() not in _limiters:
        _limiters[os.getpid()] = _Limiter(wandb)
    _limiters[os.getpid()].add(use)
