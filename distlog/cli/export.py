"""`distlog export`: rebuilding a sink from the run directory."""

import csv
import secrets
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO, TypeVar

from distlog.job.notice import describe, notice
from distlog.reading.run import Run, read
from distlog.run import codec
from distlog.run.records import Media, Record, RunInfo
from distlog.sinks import TensorBoard, Wandb

T = TypeVar("T")

_DEFAULT_NAMES = {"csv": "metrics.csv", "tensorboard": "tensorboard", "wandb": "wandb"}


def export(directory: Path, to: str, out: Path | None) -> None:
    run = read(directory)
    if run.skipped:
        notice(f"skipped {run.skipped:,} damaged line(s) of {directory}")
    if to == "csv" and out == Path("-"):
        _write_csv(run, sys.stdout)
        return
    out = out or codec.inside(run.directory, f"export/{_DEFAULT_NAMES[to]}")
    if to == "csv":
        if out.exists() and out.suffix in (".json", ".jsonl"):
            raise ValueError(
                f"{out} is not a CSV file, so it is not replaced; choose another --out"
            )
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            _write_csv(run, file)
    elif to == "tensorboard":
        if any(out.glob("*tfevents*")):
            raise ValueError(f"{out} already holds event files; remove it, or choose another --out")
        _replay(run, TensorBoard(out), run.id, out)
    else:
        # A new id, or the rows would be added a second time to the run that the job logged.
        _replay(run, Wandb(dir=out), f"{run.id}-{secrets.token_hex(3)}", out)
    print(f"wrote {out}")


def _write_csv(run: Run, file: TextIO) -> None:
    by_step: dict[int, dict[str, float]] = {}
    series = {key: points for key in run.keys if (points := run.series(key))}
    for key, points in series.items():
        for step, value in points.items():
            by_step.setdefault(step, {})[key] = value
    # Quoted, so that a spreadsheet that splits at semicolons cannot find a formula inside a key.
    csv.writer(file, quoting=csv.QUOTE_ALL).writerow(["_step", *map(_never_a_formula, series)])
    writer = csv.writer(file)
    for step in _with_progress(sorted(by_step)):
        values = by_step[step]
        writer.writerow([step, *(codec.strict(values[k]) if k in values else "" for k in series)])


def _never_a_formula(key: str) -> str:
    is_risky = not (key[:1].isalnum() or key[:1] in "./([")
    return f"'{key}" if is_risky else key


def _replay(run: Run, sink: TensorBoard | Wandb, run_id: str, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    records: list[Record] = [*run.rows, *run.events, *run.alerts]
    records.sort(key=lambda record: record.step)
    size = run.attempts[-1]["world_size"]
    sink.open(RunInfo(run.directory.absolute(), run_id, run.name, 0, run.config, size))
    failures = []
    try:
        for place, record in enumerate(_with_progress(records)):
            try:
                if isinstance(record, Media) and not (record.preview or record.path).is_file():
                    raise FileNotFoundError(record.preview or record.path)
                sink.write(record)
            except Exception as error:  # one damaged file must not cost the rest
                failures.append(describe(error))
            if isinstance(sink, TensorBoard) and (place % 1000 == 0 or isinstance(record, Media)):
                sink.flush()
    finally:
        sink.close()
    if failures:
        raise ValueError(f"wrote {out} without {len(failures):,} item(s); the first: {failures[0]}")


def _with_progress(items: Sequence[T]) -> Iterable[T]:
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, description="exporting")
