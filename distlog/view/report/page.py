"""`distlog report`: the data, plotly and the page's own files in one file, once or as runs grow."""

import math
import os
import string
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from distlog.job.version import __version__
from distlog.run.reading.run import Run
from distlog.run.records import Media
from distlog.sinks.formatting import one_line
from distlog.view import several
from distlog.view.findings import Findings
from distlog.view.headline import better, is_held_out
from distlog.view.report import curves, overview, samples
from distlog.view.report.blocks import Blocks
from distlog.view.report.distributions import distributions
from distlog.view.report.heat_maps import heat_maps, places
from distlog.view.sweep import RunGroup, Sweep, differing
from distlog.view.text import short_names

_LONGEST_NAME = 36
_SCRIPTS = "page plots overview curves ranks distributions samples main".split()


def report(
    paths: Sequence[Path],
    out: Path,
    media_mb: float,
    *,
    follow: bool,
    group_by: Sequence[str],
    keys: Sequence[str],
) -> None:
    if not 0 <= media_mb < math.inf:
        raise ValueError(f"--media-mb is {media_mb:g}; use 0 or more megabytes")
    out = out.expanduser().absolute()
    if out.is_dir():
        out /= "report.html"
    if out.is_file() and out.stat().st_size and out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{out} is not an HTML file, so it is not replaced; choose another --out")
    page = Page(media_mb, group_by, keys)
    watch = _Watch()
    snapshots = several.follow(paths, watch.goes_on) if follow else [several.read_all(paths)]
    for turn, runs in enumerate(snapshots):
        is_live = follow and watch.goes_on(runs)
        html = page.html(runs, is_live=is_live).encode()
        _replace(out, html)
        if not is_live:
            print(f"wrote {len(html) / 1e6:.1f} MB: {one_line(str(out))}")
        elif not several.is_live(runs):
            print("a signal stopped a run; waiting until it resumes, or Ctrl-C", flush=True)
        elif turn == 0:
            print(f"following until no run is live, or Ctrl-C: {one_line(str(out))}", flush=True)


class _Watch:
    """Whether to go on following. A job that was pre-empted meanwhile is likely to be requeued."""

    def __init__(self) -> None:
        self._seen_live: set[Path] = set()

    def goes_on(self, runs: Mapping[str, Run]) -> bool:
        self._seen_live.update(run.directory for run in runs.values() if run.status == "running")
        followed = (Findings(run) for run in runs.values() if run.directory in self._seen_live)
        return several.is_live(runs) or any(one.outcome.status == "terminated" for one in followed)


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


class Page:
    """Makes the HTML for runs, and again when they have grown, reading only what is new."""

    def __init__(self, media_mb: float, group_by: Sequence[str], keys: Sequence[str]) -> None:
        self._media_mb = media_mb
        self._group_by = group_by
        self._keys = keys  # patterns of the headline keys
        self._media: dict[Media, str] = {}  # the files in the last page

    def html(self, runs: dict[str, Run], *, is_live: bool) -> str:
        """With `is_live`, the open page watches its file for a newer one."""
        try:
            from plotly.offline import get_plotlyjs
        except ImportError:
            raise ImportError("a report needs plotly: pip install plotly") from None
        written = time.time()
        blocks = Blocks()
        with np.errstate(all="ignore"):  # a diverged run overflows, and the page shows it as it is
            index = self._index(runs, blocks)
        blocks.add(index | {"version": __version__, "written": written, "isLive": is_live})
        return string.Template(_asset("page.html")).substitute(
            frames="'self' file:" if is_live else "'none'",
            written=written,
            style=_asset("page.css"),
            blocks=blocks.html(),
            script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
            plotly=get_plotlyjs(),
        )

    def _index(self, runs: dict[str, Run], blocks: Blocks) -> dict[str, Any]:
        """What the page needs at once. The rest is in blocks, which this names by number."""
        sweep = Sweep(runs, self._keys, self._group_by)
        described = {
            name: _run(sweep, sweep.runs[name], blocks) | {"name": short}
            for name, short in zip(runs, short_names(list(runs), _LONGEST_NAME), strict=True)
        }
        labels = short_names([group.name for group in sweep.groups], _LONGEST_NAME)
        histories = [[found.history for found in group.runs] for group in sweep.groups]
        charts = curves.curves(histories, sweep.keys, blocks)
        settings = differing(sweep.runs.values())
        return {
            "title": f"{len(runs)} runs" if len(runs) > 1 else next(iter(runs)),
            "runs": list(described.values()),
            "isGrouped": sweep.is_grouped,
            "groups": [
                _group(sweep, group, described) | {"name": label}
                for group, label in zip(sweep.groups, labels, strict=True)
            ],
            "best": _best(sweep),
            "differing": [(name, short_names(values)) for name, values in settings.items()],
            "main": sweep.keys,
            "unmatched": [] if sweep.keys else list(self._keys),
            "curves": charts,
            "kin": curves.kin(charts),
            "distributions": distributions(list(runs.values()), blocks),
            "samples": samples.samples([*runs.values()], self._media_mb * 1e6, blocks, self._media),
            "limits": {"megabytes": self._media_mb, "steps": samples.MOST_STEPS},
        }


def _run(sweep: Sweep, found: Findings, blocks: Blocks) -> dict[str, Any]:
    return overview.overview(found, sweep.keys) | {
        "axes": curves.axes(found.history),
        "heatMaps": heat_maps(found, len(sweep.runs), blocks),
        "places": {one.attempt: blocks.add(places(one)) for one in found.history.trained},
    }


def _group(sweep: Sweep, group: RunGroup, runs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`runs` has what the page is told of each run, by its name."""
    described = {
        "id": group.name if sweep.is_grouped else runs[group.name]["directory"],
        "members": [list(runs).index(name) for name in group.members],
        "hasDiverged": group.has_diverged,
        "marks": [
            (kind, step, f"{runs[name]['name']}: {text}" if sweep.is_grouped else text)
            for name, found in group.members.items()
            for kind, step, text in overview.marks(found)
        ],
    }
    if sweep.is_grouped:
        described["results"] = [overview.group_results(group, key) for key in sweep.keys]
    if len(group.members) > 1:
        described["axes"] = curves.mean_axes([runs[name]["axes"] for name in group.members])
    return described


def _best(sweep: Sweep) -> dict[str, Any] | None:
    """By the first key that has a best. Held-out keys come first, unless the keys were chosen."""
    held_out_first = sorted(sweep.keys, key=lambda key: not is_held_out(key))
    for key in sweep.keys if sweep.patterns else held_out_first:
        if group := sweep.best(key):
            text = f"with the {better(key)} last {key}, {group.cells(key)[0]}"
            return {"group": sweep.groups.index(group), "text": text}
    return None


def _asset(name: str) -> str:
    return resources.files("distlog.view.report").joinpath("assets", name).read_text("utf-8")
