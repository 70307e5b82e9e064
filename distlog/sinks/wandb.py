"""The Weights & Biases sink."""

import contextlib
import html
import netrc
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from distlog.job.checks import require
from distlog.job.notice import describe, notice
from distlog.run.config import plain_config
from distlog.run.media_files import safe_name
from distlog.run.records import Alert, Histogram, Media, Record, Row, RunInfo, Table, Text

# W&B drops whatever arrives below its own step, so charts use this key as their axis.
STEP_KEY = "distlog/step"
_SOURCE_SUFFIXES = {".py", ".pyi", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_NOT_SOURCE = {"wandb", "site-packages", "node_modules", "__pycache__", "build", "dist"}
_LARGEST_SOURCE, _MOST_SOURCES = 2**20, 5_000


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
        self._exit_code = 0
        if self._adopted:
            self._run.config.update(dict(info.config), allow_val_change=True)
        else:
            self._run = self._start(info)
            self._run.define_metric("*", step_metric=STEP_KEY)
        self._run.define_metric(STEP_KEY, hidden=True)
        if self._code is not None:
            self._save_code(self._code, info)

    def write(self, record: Record) -> None:
        if isinstance(record, Row):
            self._log(record.step, dict(record.values))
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
            bins = self._wandb.Histogram(np_histogram=(list(record.counts), list(record.edges)))
            self._log(record.step, {record.key: bins})
        elif isinstance(record, Alert):
            ends_job = record.kind in ("crash", "signal")
            self._exit_code |= ends_job
            level = "ERROR" if ends_job else "WARN"
            self._run.alert(f"distlog: {record.kind}"[:64], record.message[:4000], level)

    def close(self) -> None:
        if not self._adopted:
            self._run.finish(exit_code=self._exit_code)

    def _start(self, info: RunInfo) -> Any:
        given = dict(self._init_kwargs)
        settings = given.pop("settings", None) or {}
        if not isinstance(settings, dict):
            settings = settings.model_dump(exclude_unset=True)
        # W&B would upload the console, the raw command line and the script, none of them masked.
        private = {"console": "off", "x_disable_meta": True, "save_code": False}
        options = {"dir": info.directory, "reinit": "create_new"}
        for name, variable, default in (
            ("id", "WANDB_RUN_ID", info.run_id),
            ("name", "WANDB_NAME", info.directory.name),
        ):
            options[name] = os.environ.get(variable, default)
        if not {"resume_from", "fork_from"} & given.keys():
            options["resume"] = "allow"
        options |= given | {"config": {**info.config, **plain_config(given.get("config"))}}
        options["settings"] = {**private, "login_timeout": 1, **settings}
        defaults = self._wandb.setup().settings
        mode = options.get("mode") or settings.get("mode") or defaults.mode
        if mode not in ("offline", "dryrun", "disabled"):
            if settings.get("api_key") or _has_login(defaults, settings.get("base_url")):
                try:
                    return self._wandb.init(**options)
                except self._wandb.Error as error:
                    cause = f"W&B did not start online ({describe(error)})"
            else:
                cause = "W&B has no login (run `wandb login`)"
            notice(f"{cause}; logging offline, for `wandb sync` to upload later")
            options["mode"] = "offline"
        if "resume" not in given:
            options.pop("resume", None)  # offline it only earns a warning; the id does the work
        return self._wandb.init(**options)

    def _wrap(self, media: Media) -> Any:
        caption = " | ".join(media.captions) or None
        if media.kind == "video":
            return self._wandb.Video(str(media.path), caption=caption, format=media.path.suffix[1:])
        wrapper = self._wandb.Audio if media.kind == "audio" else self._wandb.Image
        return wrapper(str(media.path), caption=caption)

    def _log_file(self, step: int, key: str, item: Any) -> None:
        # Left to itself W&B names the file after the key, which may be no valid file name.
        item.bind_to_run(self._run, safe_name(key), step)
        self._log(step, {key: item})

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if self._adopted:  # key by key, so that the script's own charts keep their axis
            for key in values.keys() - self._defined:
                self._defined.add(key)
                if "*" not in key:
                    self._run.define_metric(key, step_metric=STEP_KEY)
        self._run.log({**values, STEP_KEY: step})

    def _save_code(self, root: Path, info: RunInfo) -> None:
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
                self._run.log_code(staging, f"source-{info.run_id}", include_fn=lambda path: True)
        except (OSError, ValueError, self._wandb.Error) as error:
            notice(f"sinks.Wandb could not save the code in {root}: {describe(error)}")


def _has_login(settings: Any, base_url: str | None) -> bool:
    """Looks only at this machine: W&B's own check may prompt."""
    if settings.api_key or settings.identity_token_file or os.environ.get("WANDB_API_KEY"):
        return True
    server = urlsplit(base_url or settings.base_url)
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(os.path.expanduser(os.environ.get("NETRC", "~/.netrc")))
        return any(logins.authenticators(host or "") for host in (server.netloc, server.hostname))
    return False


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
