"""`distlog report`: checking its options, and writing the file once or as the runs change."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from distlog.sinks.formatting import one_line
from distlog.view import several
from distlog.view.report.page import Page


def report(
    paths: Sequence[Path],
    out: Path,
    media_mb: float,
    *,
    follow: bool = False,
    group_by: Sequence[str] = (),
    keys: Sequence[str] = (),
) -> None:
    if not 0 <= media_mb < math.inf:
        raise ValueError(f"--media-mb is {media_mb:g}; use 0 or more megabytes")
    out = out.expanduser().absolute()
    if out.is_dir():
        out /= "report.html"
    if out.is_file() and out.stat().st_size and out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{out} is not an HTML file, so it is not replaced; choose another --out")
    page = Page(media_mb, group_by, keys)
    for turn, runs in enumerate(several.follow(paths) if follow else [several.read_all(paths)]):
        is_live = follow and several.is_live(runs)
        html = page.html(runs, is_live=is_live).encode()
        _replace(out, html)
        if not is_live:
            print(f"wrote {len(html) / 1e6:.1f} MB: {one_line(str(out))}")
        elif turn == 0:
            print(f"following until no run is live, or Ctrl-C: {one_line(str(out))}", flush=True)


def _replace(out: Path, content: bytes) -> None:
    """All at once, since a page may be reading the file."""
    if out.exists() and not out.is_file():  # such as /dev/stdout
        out.write_bytes(content)
        return
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        draft.touch(out.stat().st_mode & 0o777 if out.exists() else 0o666)
        draft.write_bytes(content)
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
