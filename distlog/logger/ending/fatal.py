"""Leaving the Python stack of a segfault or an abort in the rank's log."""

import contextlib
import faulthandler
import io
import os
import weakref
from pathlib import Path


class FatalStacks:
    """Does nothing if the script, or another Logger, already uses `faulthandler`."""

    def __init__(self) -> None:
        self._file: weakref.ref[io.FileIO] | None = None

    def enable(self) -> None:
        """On the training thread, which gets a spare stack. Until `move_to`, it uses stderr."""
        if not faulthandler.is_enabled():
            with contextlib.suppress(OSError):
                file = _Descriptor(os.dup(2), "w")
                faulthandler.enable(file)
                # faulthandler lets go of the file if the script enables it for itself.
                self._file = weakref.ref(file)

    def move_to(self, path: Path) -> None:
        if file := self._file and self._file():
            with contextlib.suppress(OSError), path.open("ab") as log:
                os.dup2(log.fileno(), file.fileno(), inheritable=False)

    def disable(self) -> None:
        if self._file and self._file():
            faulthandler.disable()
        self._file = None


class _Descriptor(io.FileIO):
    def __del__(self) -> None:
        self.close()  # with no ResourceWarning
