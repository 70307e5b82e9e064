"""`distlog report`: checking its options, and saying what it wrote."""

import math
from collections.abc import Sequence
from pathlib import Path

from distlog.sinks.formatting import one_line
from distlog.view.report.page import write_report
from distlog.view.several import read_all


def report(paths: Sequence[Path], out: Path, media_mb: float) -> None:
    if not 0 <= media_mb < math.inf:
        raise ValueError(f"--media-mb is {media_mb:g}; use 0 or more megabytes")
    out = out.expanduser().absolute()
    if out.is_dir():
        out /= "report.html"
    if out.is_file() and out.stat().st_size and out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{out} is not an HTML file, so it is not replaced; choose another --out")
    write_report(read_all(paths), out, media_mb)
    print(f"wrote {out.stat().st_size / 1e6:.1f} MB: {one_line(str(out))}")
