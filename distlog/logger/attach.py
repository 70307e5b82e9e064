"""Logging into a run from another process or job."""

import os
import re
import secrets
from typing import Any

from distlog.job.checks import check_key
from distlog.logger.arguments import run_directory
from distlog.logger.logger import Logger
from distlog.run.reading.files import ATTACHED_FOLDER


def attach(directory: str | os.PathLike[str], name: str, **options: Any) -> Logger:
    """A Logger whose values readers take for the run's, with files of its own in `directory`.

    Any number may write at once, before, during or after training. They never change the run's
    status or hide its rows. Give each value its `step=`. The `options` are `Logger`'s, but the
    only sink is the console unless `sinks=` says otherwise. Local; never waits for the device.
    """
    if not isinstance(name, str):
        raise TypeError(f"attach: name is {name!r}; pass a string, such as 'eval'")
    try:
        name = check_key(name)
    except ValueError as error:
        raise ValueError(f"attach: the name cannot be used, since {error}") from None
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    # A new folder each time, so that there is no lock to share and no attempt to resume.
    folder = run_directory(directory) / ATTACHED_FOLDER / f"{readable}-{secrets.token_hex(4)}"
    log = Logger(folder, name=name, **{"sinks": "console", **options})
    log._runtime.adjust(is_attached=True)
    return log
