"""Saving source files with a W&B run."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distlog.job.notice import describe, notice

_SOURCE_SUFFIXES = {".py", ".pyi", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_NOT_SOURCE = {"wandb", "site-packages", "node_modules", "__pycache__", "build", "dist"}
_LARGEST_SOURCE, _MOST_SOURCES = 2**20, 5_000


def save_code(wandb: Any, run: Any, root: Path, name: str) -> None:
    try:
        # From a copy, since log_code would walk every dataset and environment under `root`.
        with tempfile.TemporaryDirectory(prefix="distlog-") as staging:
            for count, path in enumerate(_source_files(root)):
                if count == _MOST_SOURCES:
                    notice(f"sinks.Wandb saved only the first {count:,} source files of {root}")
                    break
                copy = staging / path.relative_to(root if root.is_dir() else root.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            run.log_code(staging, name, include_fn=lambda path: True)
    except (OSError, ValueError, wandb.Error) as error:
        notice(f"sinks.Wandb could not save the code in {root}: {describe(error)}")


def _source_files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for folder, children, names in os.walk(root):
        if {"pyvenv.cfg", "run.json"} & set(names) or "conda-meta" in children:
            children.clear()
            continue
        children[:] = sorted(c for c in children if c not in _NOT_SOURCE and c[0] != ".")
        for path in (Path(folder, name) for name in sorted(names)):
            if path.suffix in _SOURCE_SUFFIXES and not path.is_symlink():
                if path.stat().st_size <= _LARGEST_SOURCE:
                    yield path
