"""The TensorBoard sink. board.py says what is shown, and event_log.py how it is kept."""

import os
from pathlib import Path

from distlog.run.records import Record, RunInfo


class TensorBoard:
    """Writes event files to `directory`, by default `tensorboard/` in the run directory.

    They show what `distlog.read` gives, after corrections and resumes too. The config appears as
    hparams, alerts as the text `distlog/alerts`, and videos as GIFs.
    """

    writes_to_run_directory = True

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self._given = None if directory is None else Path(directory).expanduser().absolute()

    def open(self, info: RunInfo) -> None:
        from distlog.sinks.tensorboard.board import Board  # importing protobuf takes a while

        self._board = Board(self._given or info.directory / "tensorboard", info)

    def write(self, record: Record) -> None:
        self._board.add(record)

    def flush(self) -> None:
        self._board.flush()

    def close(self) -> None:
        self._board.flush(is_last=True)
