"""The Weights & Biases sink."""

import html
import os
from pathlib import Path
from typing import Any

from distlog.job.checks import require
from distlog.run.config import plain_config
from distlog.run.media_files import safe_name
from distlog.run.records import Alert, Histogram, Media, Record, Row, RunInfo, Table, Text
from distlog.sinks.ending import ENDINGS, Ending
from distlog.sinks.wandb.code import save_code
from distlog.sinks.wandb.exit_hook import Use, limit_exit_hook
from distlog.sinks.wandb.start import start_run
from distlog.sinks.wandb.totals import WithTotals

_MOST_BINS = 512
# W&B drops whatever arrives below its own step, so charts use this key as their axis.
STEP_KEY = "distlog/step"


class Wandb:
    """Logs to one W&B run per run directory. Needs `wandb`.

    `init_kwargs` go to `wandb.init`, off the training thread. With no login it warns and goes
    offline. A run that the script has already started is adopted, and is not finished. `code`
    is a folder whose source files are saved with the run.
    """

    def __init__(self, *, code: str | os.PathLike[str] | None = None, **init_kwargs: Any) -> None:
        require("wandb", "sinks.Wandb")
        self._code = None if code is None else Path(code).expanduser().resolve()
        if self._code is not None and not self._code.exists():
            raise FileNotFoundError(f"sinks.Wandb: code={str(code)!r} does not exist")
        self._init_kwargs = init_kwargs

    def open(self, info: RunInfo) -> None:
        import wandb

        self._wandb: Any = wandb
        self._run: Any = self._wandb.run
        self._adopted = self._run is not None
        self._defined: set[str] = set()
        self._ending = Ending(info.attempt)
        self._use = Use(info.timeout)
        self._items = WithTotals(info, self._log)
        if self._adopted:
            # Only what differs: the script may yet read a secret from its own config.
            stored = plain_config(self._run.config)
            new = {k: v for k, v in info.config.items() if k not in stored or stored[k] != v}
            self._run.config.update(new, allow_val_change=True)
        else:
            limit_exit_hook(wandb, self._use)
            self._run = self._use.run = start_run(wandb, info, self._init_kwargs)
            self._run.define_metric("*", step_metric=STEP_KEY)
        self._run.define_metric(STEP_KEY, hidden=True)
        if self._code is not None:
            save_code(wandb, self._run, self._code, f"source-{info.run_id}")

    def write(self, record: Record) -> None:
        self._ending.note(record)
        if isinstance(record, Row):
            self._items.add_row(record)
        elif isinstance(record, Media):
            self._log_file(record.step, record.key, self._wrap(record))
        elif isinstance(record, Text):
            text = html.escape(record.text).encode("ascii", "xmlcharrefreplace").decode()
            page = self._wandb.Html(f'<pre style="white-space:pre-wrap">{text}</pre>', inject=False)
            self._log_file(record.step, record.key, page)
        elif isinstance(record, Table):
            rows = [list(cells) for cells in zip(*record.columns.values(), strict=True)]
            table = self._wandb.Table(list(record.columns), rows, allow_mixed_types=True)
            self._log_file(record.step, record.key, table)
        elif isinstance(record, Histogram):
            self._items.add(record.step, {record.key: self._histogram(record)})
        elif isinstance(record, Alert):
            level = "ERROR" if record.kind in ENDINGS else "WARN"
            self._run.alert(f"distlog: {record.kind}"[:64], record.message[:4000], level)

    def close(self) -> None:
        try:
            self._items.close()
            if not self._adopted:  # the last item may have had an earlier step's totals
                self._run.summary.update(self._items.latest)
        finally:
            if not self._adopted:
                code = int(self._ending.cause is not None)
                self._run.finish(exit_code=code)
                self._use.exit_code = code

    def _histogram(self, histogram: Histogram) -> Any:
        counts, edges = histogram.counts, histogram.edges
        joined = -(-len(counts) // _MOST_BINS)
        sums = [sum(counts[first : first + joined]) for first in range(0, len(counts), joined)]
        return self._wandb.Histogram(np_histogram=(sums, [*edges[:-1:joined], edges[-1]]))

    def _wrap(self, media: Media) -> Any:
        caption = " | ".join(media.captions) or None
        if media.kind == "video":
            return self._wandb.Video(str(media.path), caption=caption, format=media.path.suffix[1:])
        wrapper = self._wandb.Audio if media.kind == "audio" else self._wandb.Image
        return wrapper(str(media.path), caption=caption)

    def _log_file(self, step: int, key: str, item: Any) -> None:
        # Left to itself W&B names the file after the key, which may be no valid file name.
        item.bind_to_run(self._run, safe_name(key), step)
        self._items.add(step, {key: item})

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if self._adopted:  # key by key, so that the script's own charts keep their axis
            for key in values.keys() - self._defined:
                self._defined.add(key)
                if "*" not in key:
                    self._run.define_metric(key, step_metric=STEP_KEY)
        self._run.log({**values, STEP_KEY: step})
