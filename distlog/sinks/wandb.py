"""The Weights & Biases sink."""

import atexit
import bisect
import contextlib
import dataclasses
import functools
import html
import netrc
import os
import shutil
import sys
import tempfile
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from distlog.job.checks import require
from distlog.job.notice import describe, notice
from distlog.job.threads import on_own_thread, start_thread
from distlog.run.config import plain_config
from distlog.run.keys import TOTALS
from distlog.run.media_files import safe_name
from distlog.run.reading.run import read
from distlog.run.records import (
    Alert,
    Config,
    Histogram,
    Media,
    Record,
    Row,
    RunInfo,
    Table,
    Text,
    count_of,
)
from distlog.sinks.ending import ENDINGS, EndingAlerts
from distlog.sinks.revisions import SettledRows

# W&B drops whatever arrives below its own step, so charts use this key as their axis.
STEP_KEY = "distlog/step"
_MOST_BINS = 512
_LONGEST_WAIT = 10.0  # of an item for its totals
_MOST_TOTALS = 2**17  # rows whose totals are remembered
_AFTER_A_CRASH = 0.5  # the Logger has had most of the five seconds
_SOURCE_SUFFIXES = {".py", ".pyi", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_NOT_SOURCE = {"wandb", "site-packages", "node_modules", "__pycache__", "build", "dist"}
_LARGEST_SOURCE = 2**20
_MOST_SOURCES = 5_000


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
        self._is_adopted = self._run is not None
        self._ending = EndingAlerts()
        self._use = _Use(info.timeout)
        self._rows = SettledRows()
        self._items = WithTotals(info, self._log)
        self._highest: dict[str, tuple[int, Any]] = {}  # each key's highest step, and its number
        self._went_back: set[str] = set()  # keys that came at a lower step than that
        if self._is_adopted:
            self._update_config(info.config)
        else:
            _exit_limit(wandb, os.getpid()).add(self._use)
            self._run = self._use.run = _start_run(wandb, info, self._init_kwargs)
            self._run.define_metric("*", step_metric=STEP_KEY)
        self._run.define_metric(STEP_KEY, hidden=True)
        if self._code is not None:
            _save_code(wandb, self._run, self._code, f"source-{info.run_id}")

    def write(self, record: Record) -> None:
        self._ending.note(record)
        if isinstance(record, Row):
            for row in self._rows.add(record):
                self._items.add_row(row)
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
        elif isinstance(record, Config):
            self._update_config(record.config)

    def close(self) -> None:
        try:
            for row in self._rows.rest():
                self._items.add_row(row)
            self._items.close()
            # W&B's summary is what it got last, which may have been for an earlier step.
            last = {key: self._highest[key][1] for key in self._went_back}
            self._run.summary.update({k: v for k, v in last.items() if v is not None})
        finally:
            if not self._is_adopted:
                code = int(self._ending.cause is not None)
                self._run.finish(exit_code=code)
                self._use.exit_code = code

    def _update_config(self, config: Mapping[str, Any]) -> None:
        # Only what differs: the script may yet read a secret from its own config.
        stored = plain_config(self._run.config)
        new = {k: v for k, v in config.items() if k not in stored or stored[k] != v}
        self._run.config.update(new, allow_val_change=True)

    def _histogram(self, histogram: Histogram) -> Any:
        counts = list(histogram.counts)
        edges = list(histogram.edges)
        if (joined := -(-len(counts) // _MOST_BINS)) > 1:
            counts = [sum(counts[n : n + joined]) for n in range(0, len(counts), joined)]
            edges = [*edges[:-1:joined], edges[-1]]
        return self._wandb.Histogram(np_histogram=(counts, edges))

    def _wrap(self, media: Media) -> Any:
        caption = " | ".join(media.captions) or None
        if media.kind == "video":
            return self._wandb.Video(str(media.path), caption=caption, format=media.path.suffix[1:])
        wrapper = self._wandb.Audio if media.kind == "audio" else self._wandb.Image
        return wrapper(str(media.path), caption=caption)

    def _log_file(self, step: int, key: str, item: Any) -> None:
        # Left to itself W&B names the file after the key, which may be no valid file name.
        with _if_wandb_still_has_it():
            item.bind_to_run(self._run, safe_name(key), step)
        self._items.add(step, {key: item})

    def _log(self, step: int, values: dict[str, Any]) -> None:
        for key, value in values.items():
            # Key by key, so that the charts of an adopted run's own keys keep their axis.
            if self._is_adopted and key not in self._highest and "*" not in key:
                self._run.define_metric(key, step_metric=STEP_KEY)
            if step >= self._highest.get(key, (step,))[0]:
                self._highest[key] = step, value if isinstance(value, int | float) else None
            else:
                self._went_back.add(key)
        self._run.log({**values, STEP_KEY: step})


class WithTotals:
    """Passes each item to `log` with the totals of the latest training row at or before its step.

    W&B charts one key against another only if they were logged together. A training row waits for
    every rank, so an item may overtake it. Such an item is held for a moment, until a training row
    reaches its step.
    """

    def __init__(self, info: RunInfo, log: Callable[[int, dict[str, Any]], None]) -> None:
        self._info = info
        self._log = log
        self._totals: dict[str, tuple[array[int], array[float]]] = {}  # steps and values, by key
        self._first_step: int | None = None  # of this attempt's training rows
        self._step = 0  # how far they have got
        self._has_read_earlier = info.attempt == 0
        self._held: dict[object, tuple[int, dict[str, Any]]] = {}
        self._lock = threading.RLock()  # keeps the timer and the sink's thread apart
        self._released = threading.Event()
        self._error: Exception | None = None

    def add_row(self, row: Row) -> None:
        if row.phase is not None:
            self.add(row.step, dict(row.values), (row.step, row.phase))
            return
        with self._lock:
            if self._first_step is None:
                self._first_step = row.step
            self._step = max(self._step, count_of(row))
            for key in TOTALS:
                if key in row.values:
                    self._remember(key, row.step, row.values[key])
            self._send(row.step, row.values)
            if self._held:
                self._release(self._step)

    def add(self, step: int, values: dict[str, Any], identity: object = None) -> None:
        """Of two held items with one `identity`, the later's values count."""
        with self._lock:
            may_get_totals = self._totals or self._first_step is None
            if step <= self._step or not may_get_totals:
                self._send(step, values)
                return
            if not self._held:
                self._released = threading.Event()
                start_thread("wandb totals", self._release_later, self._released)
            self._held.setdefault(identity or object(), (step, {}))[1].update(values)

    def close(self) -> None:
        with self._lock:
            self._release(None)
        if self._error:
            raise self._error

    def _release_later(self, released: threading.Event) -> None:
        if not released.wait(_LONGEST_WAIT):
            with self._lock:
                self._release(None)

    def _release(self, up_to: int | None) -> None:
        for identity, (step, values) in list(self._held.items()):
            if up_to is None or step <= up_to:
                del self._held[identity]
                try:
                    self._send(step, values)
                except Exception as error:  # one bad item must not cost the rest
                    self._error = error
        if not self._held:
            self._released.set()

    def _remember(self, key: str, step: int, total: float) -> None:
        steps, totals = self._totals.setdefault(key, (array("q"), array("d")))
        place = bisect.bisect_right(steps, step)
        steps.insert(place, step)
        totals.insert(place, total)
        if len(steps) > 2 * _MOST_TOTALS:
            del steps[:_MOST_TOTALS], totals[:_MOST_TOTALS]

    def _send(self, step: int, values: Mapping[str, Any]) -> None:
        if not self._has_read_earlier and (self._first_step is None or step < self._first_step):
            self._read_earlier_attempts()
        known = {
            key: totals[place - 1]
            for key, (steps, totals) in self._totals.items()
            if (place := bisect.bisect_right(steps, step))
        }
        self._log(step, {**known, **values})

    def _read_earlier_attempts(self) -> None:
        self._has_read_earlier = True
        run = read(self._info.directory)
        start = self._info.progress().start_step
        for key in TOTALS:
            for step, total in run.series(key).items():
                if step <= start:
                    self._remember(key, step, total)


def _if_wandb_still_has_it() -> contextlib.suppress:
    """Around a use of W&B's internals, so that one that moves costs only its feature."""
    return contextlib.suppress(AttributeError, TypeError)


def _start_run(wandb: Any, info: RunInfo, init_kwargs: dict[str, Any]) -> Any:
    """Without a prompt, and without a long wait."""
    given = dict(init_kwargs)
    settings = given.pop("settings", None) or {}
    if not isinstance(settings, dict):
        settings = settings.model_dump(exclude_unset=True)
    defaults = wandb.setup().settings
    # W&B would upload the console, the raw command line and the script, none of them masked.
    ours = {"console": "off", "x_disable_meta": True, "save_code": False, "login_timeout": 1}
    options: dict[str, Any] = {
        "dir": info.directory,
        "reinit": "create_new",
        "id": os.environ.get("WANDB_RUN_ID", info.run_id),
        "name": os.environ.get("WANDB_NAME", info.directory.name),
        **given,
        "config": {**info.config, **plain_config(given.get("config"))},
        "settings": {name: ours[name] for name in ours if hasattr(defaults, name)} | settings,
    }
    if not {"resume_from", "fork_from"} & given.keys():
        options.setdefault("resume", "allow")  # offline too, or `wandb sync` refuses an attempt
    mode = options.get("mode") or settings.get("mode") or defaults.mode
    if mode in ("offline", "dryrun", "disabled"):
        return wandb.init(**options)
    if settings.get("api_key") or _has_login(defaults, settings.get("base_url")):
        try:
            limited = _time_limits(defaults, info.timeout) | options["settings"]
            return wandb.init(**options | {"settings": limited})
        except wandb.Error as error:
            cause = f"W&B did not start online ({describe(error)})"
            with _if_wandb_still_has_it():  # its process would refuse the id as still in use
                wandb.setup().assert_service().inform_finish(run_id=options["id"])
    else:
        cause = "W&B has no login (run `wandb login`)"
    notice(f"{cause}; logging offline, for `wandb sync` to upload later")
    return wandb.init(**options | {"mode": "offline"})


def _time_limits(defaults: Any, timeout: float) -> dict[str, float]:
    """Short enough to go offline, or to close W&B's file, before the Logger stops waiting."""
    limits = {"init_timeout": timeout / 2}
    if on_own_thread():  # no Logger waits for an export, which may have much to upload
        limits["finish_timeout"] = timeout * 0.8
    return {
        name: seconds
        for name, seconds in limits.items()
        if hasattr(defaults, name) and f"WANDB_{name.upper()}" not in os.environ
    }


def _has_login(settings: Any, base_url: str | None) -> bool:
    """Looks only at this machine: W&B's own check may prompt."""
    if settings.api_key or settings.identity_token_file or os.environ.get("WANDB_API_KEY"):
        return True
    server = urlsplit(base_url or settings.base_url)
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(os.path.expanduser(os.environ.get("NETRC", "~/.netrc")))
        return any(logins.authenticators(host or "") for host in (server.netloc, server.hostname))
    return False


def _save_code(wandb: Any, run: Any, root: Path, name: str) -> None:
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


@dataclasses.dataclass
class _Use:
    """One sink's use of W&B's process."""

    timeout: float
    run: Any = None
    exit_code: int | None = None  # once the run has finished


class _ExitLimit:
    """A limit on W&B's exit hook, which waits for its own process however long that takes."""

    def __init__(self, wandb: Any, pid: int) -> None:
        self._wandb = wandb
        self._pid = pid
        self._uses: list[_Use] = []
        self._exiting = threading.Event()
        # Started now, since Python 3.12 starts no thread at exit.
        self._thread = threading.Thread(target=self._tear_down, name="wandb-exit", daemon=True)
        self._thread.start()

    def add(self, use: _Use) -> None:
        self._library = self._wandb.setup()  # registers W&B's hook, so that ours runs before it
        self._uses = [*(earlier for earlier in self._uses if earlier.exit_code is None), use]
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        ours = [None, *(use.run for use in self._uses)]
        active = (self._wandb.run, getattr(self._library, "most_recent_active_run", None))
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


_exit_limit = functools.cache(_ExitLimit)  # one for each process
