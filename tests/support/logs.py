"""Shorthands for tests of the Logger."""

import math

import distlog
from distlog.logger.send import mailbox
from distlog.logger.write import points, windows


def quiet(directory, **options):
    return distlog.Logger(directory, **{"every": 1, "sinks": (), **options})


def train(log, steps, key="loss"):
    """Each step logs its own number."""
    for _ in range(steps):
        log.scalar(key, float(log.global_step + 1))
        log.step()


def own_steps(first, last):
    """What `train` leaves, with a window for every step."""
    return {step: float(step) for step in range(first, last + 1)}


def alerts(directory, kind=None):
    return [alert for alert in distlog.read(directory).alerts if kind in (None, alert.kind)]


def written(directory, key="loss"):
    """The series so far, even before the run directory exists."""
    try:
        return distlog.read(directory).series(key)
    except FileNotFoundError:
        return {}


def rows_of(memory):
    return [record for record in memory.records if isinstance(record, distlog.sinks.Row)]


# The seam through which tests reach inside the Logger.


def quicken(tick):
    """For a whole process, so that short pauses vary the order in which windows arrive."""
    mailbox.TICK = points.QUIET = tick
    windows.RESTING = math.inf


def with_row_timeout(log, seconds):
    """Rows wait no longer than this for a late rank, though `close()` still waits `timeout`."""
    log._runtime.adjust(row_timeout=seconds)


def has_cut_its_windows(log):
    return not log._runtime.stage._dispatcher.cutter.has_work
