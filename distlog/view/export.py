"""`distlog export`: rebuilding a sink from the run directory."""

import csv
import heapq
import os
import secrets
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO, TypeVar

import numpy as np

from distlog.job.notice import describe, notice
from distlog.run import codec
from distlog.run.reading.columns import Series
from distlog.run.reading.run import Run, history_of, read
from distlog.run.records import Alert, Media, Record, RunInfo
from distlog.run.secrets import mask_text
from distlog.sinks import Mlflow, Sink, TensorBoard, Wandb
from distlog.sinks.revisions import MISSING_KEY, missing_ranks
from distlog.view.outcome import outcome_of

T = TypeVar("T")

_DEFAULT_NAMES = {"csv": "metrics.csv", "tensorboard": "tensorboard", "wandb": "wandb"}
_CSV_BATCH = 1000  # rows that are Python objects at one time
_TIMEOUT = 75.0  # for one request; no job is waiting


def export(directory: Path, to: str, destination: str | None) -> None:
    run = read(directory)
    if run.skipped:
        notice(f"skipped {run.skipped:,} damaged line(s) of {directory}")
    # A new id, or the rows would be added a second time to the run that the job logged.
    new_id = f"{run.id}-{secrets.token_hex(3)}"
    if to == "csv" and destination == "-":
        _write_csv(run, sys.stdout)
        return
    if to == "mlflow":
        _to_mlflow(run, destination, new_id)
        return
    default = f"export/{_DEFAULT_NAMES[to]}"
    out = Path(destination) if destination else codec.inside(run.directory, default)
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
        out.mkdir(parents=True, exist_ok=True)
        _replay(run, TensorBoard(out), run.id, str(out))
    else:
        out.mkdir(parents=True, exist_ok=True)
        _replay(run, Wandb(dir=out), new_id, str(out))
    print(f"wrote {out}")


def _to_mlflow(run: Run, uri: str | None, run_id: str) -> None:
    if uri and ":" not in uri and uri != "databricks":  # a folder, as for the other sinks
        Path(uri).mkdir(parents=True, exist_ok=True)
        uri = f"sqlite:///{Path(uri, 'mlflow.db').absolute()}"
    named = uri or os.environ.get("MLFLOW_TRACKING_URI") or "MLflow's default store"
    what = f"the run {run.directory.absolute().name!r} to {mask_text(named)}"
    try:
        _replay(run, Mlflow(tracking_uri=uri), run_id, what)
    except (OSError, ValueError, ImportError):
        raise
    except Exception as error:  # MLflow's own, or its database's
        raise ValueError(f"could not write {what}: {mask_text(describe(error))}") from None
    print(f"wrote {what}")


def _write_csv(run: Run, file: TextIO) -> None:
    history = history_of(run)
    columns = [history.series(key) for key in history.keys]
    steps = np.unique(np.concatenate([np.empty(0, int), *(one.steps for one in columns)]))
    keys = list(history.keys)
    if any(series.lacking.any() for series in columns):
        keys.append(MISSING_KEY)
        columns.append(missing_ranks(history, columns))
    # Quoted, so that a spreadsheet that splits at semicolons cannot find a formula inside a key.
    csv.writer(file, quoting=csv.QUOTE_ALL).writerow(["_step", *map(_never_a_formula, keys)])
    for start in _with_progress(range(0, len(steps), _CSV_BATCH)):
        batch = steps[start : start + _CSV_BATCH].tolist()
        cells = [_cells(series, batch) for series in columns]
        csv.writer(file).writerows(zip(batch, *cells, strict=True))


def _cells(series: Series, steps: list[int]) -> list[float | str]:
    part = slice(series.steps.searchsorted(steps[0]), series.steps.searchsorted(steps[-1], "right"))
    values = map(codec.strict, series.values[part].tolist())
    by_step = dict(zip(series.steps[part].tolist(), values, strict=True))
    return [by_step.get(step, "") for step in steps]


def _never_a_formula(key: str) -> str:
    is_risky = not (key[:1].isalnum() or key[:1] in "./([")
    return f"'{key}" if is_risky else key


def _replay(run: Run, sink: Sink, run_id: str, out: str) -> None:
    # Alerts keep the order in which they were raised, since the first ending is the cause.
    kinds: list[Sequence[Record]] = [run.rows, run.events, run.alerts]
    records = list(heapq.merge(*kinds, key=lambda record: record.step))
    if run.status == "killed":
        records.append(_death(run))
    size = run.attempts[-1]["world_size"]
    directory = run.directory.absolute()
    sink.open(RunInfo(directory, run_id, run.name, 0, run.config, size, timeout=_TIMEOUT))
    failures = []
    try:
        for record in _with_progress(records):
            try:
                if isinstance(record, Media) and not (record.preview or record.path).is_file():
                    raise FileNotFoundError(record.preview or record.path)
                sink.write(record)
            except Exception as error:  # one damaged file must not cost the rest
                failures.append(describe(error))
    finally:
        sink.close()
    if failures:
        raise ValueError(f"wrote {out} without {len(failures):,} item(s); the first: {failures[0]}")


def _death(run: Run) -> Alert:
    """The alert that a killed writer could not raise. Without one, a sink ends as finished."""
    history = history_of(run)
    attempt = history.attempts[-1]
    outcome = outcome_of(run, attempt)
    ranks = (attempt.writer.rank,) if attempt.writer else ()
    message = "; ".join(cause.line for cause in outcome.causes)
    when = history.end(attempt)
    return Alert("lost", outcome.step, ranks, message, when, attempt.attempt, summary=message)


def _with_progress(items: Sequence[T]) -> Iterable[T]:
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, "exporting", console=Console(stderr=True), transient=True)
