"""`distlog show`: one run or several, once or until they end."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from distlog.run.reading.run import history_of, read_on
from distlog.view.comparison import comparison
from distlog.view.several import read_all
from distlog.view.summary import summary


def show(paths: Sequence[Path], patterns: Sequence[str], *, follow: bool) -> None:
    runs, shown = read_all(paths), None
    began = time.monotonic()
    while True:
        state = [
            (run.status, len(history_of(run).visible), len(run.events), len(run.alerts))
            for run in runs.values()
        ]
        if state != shown:
            first, *others = runs.values()
            lines = comparison(runs, patterns) if others else summary(first, patterns)
            clear = "\x1b[H\x1b[J" if follow and sys.stdout.isatty() else "\n" * (shown is not None)
            print(clear + "\n".join(lines), flush=True)
            shown = state
        if not follow or all(run.status != "running" for run in runs.values()):
            return
        time.sleep(max(1, 5 * (time.monotonic() - began)))  # a login node is shared
        began = time.monotonic()
        for run in runs.values():
            read_on(run)
