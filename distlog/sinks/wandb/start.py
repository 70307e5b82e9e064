"""Starting a W&B run without a prompt, and without a long wait."""

import contextlib
import netrc
import os
from typing import Any
from urllib.parse import urlsplit

from distlog.job.notice import describe, notice
from distlog.job.threads import on_own_thread
from distlog.run.config import plain_config
from distlog.run.records import RunInfo


def start_run(wandb: Any, info: RunInfo, init_kwargs: dict[str, Any]) -> Any:
    given = dict(init_kwargs)
    settings = given.pop("settings", None) or {}
    if not isinstance(settings, dict):
        settings = settings.model_dump(exclude_unset=True)
    # W&B would upload the console, the raw command line and the script, none of them masked.
    private = {"console": "off", "x_disable_meta": True, "save_code": False}
    options: dict[str, Any] = {"dir": info.directory, "reinit": "create_new"}
    for name, variable, default in (
        ("id", "WANDB_RUN_ID", info.run_id),
        ("name", "WANDB_NAME", info.directory.name),
    ):
        options[name] = os.environ.get(variable, default)
    if not {"resume_from", "fork_from"} & given.keys():
        options["resume"] = "allow"
    options |= given | {"config": {**info.config, **plain_config(given.get("config"))}}
    options["settings"] = {**private, "login_timeout": 1, **settings}
    defaults = wandb.setup().settings
    mode = options.get("mode") or settings.get("mode") or defaults.mode
    if mode not in ("offline", "dryrun", "disabled"):
        if settings.get("api_key") or _has_login(defaults, settings.get("base_url")):
            try:
                limited = _time_limits(defaults, info.timeout) | options["settings"]
                return wandb.init(**options | {"settings": limited})
            except wandb.Error as error:
                cause = f"W&B did not start online ({describe(error)})"
                # W&B's own process would otherwise refuse the id as still in use.
                wandb.setup().assert_service().inform_finish(run_id=options["id"])
        else:
            cause = "W&B has no login (run `wandb login`)"
        notice(f"{cause}; logging offline, for `wandb sync` to upload later")
        options["mode"] = "offline"
    if "resume" not in given:
        options.pop("resume", None)  # offline it only earns a warning; the id does the work
    return wandb.init(**options)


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
