"""Putting the data, plotly and the page's own files into one file."""

import string
import time
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from distlog.job.version import __version__
from distlog.run.reading.run import Run
from distlog.run.records import Media
from distlog.view import several
from distlog.view.findings import Findings
from distlog.view.headline import better, flat_config, is_held_out, main_keys
from distlog.view.report import curves, overview, samples
from distlog.view.report.blocks import Blocks
from distlog.view.report.distributions import distributions
from distlog.view.report.heat_maps import heat_maps, places

_MAIN_KEYS = 3
_LONGEST_NAME = 36
_SCRIPTS = "page plots overview curves ranks distributions samples main".split()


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
        found = {name: Findings(run) for name, run in runs.items()}
        main = main_keys([one.history for one in found.values()], _MAIN_KEYS, self._keys)
        members = {name: [name] for name in runs}
        if self._group_by:
            members = several.groups(runs, self._group_by)
        groups = {label: [found[name] for name in names] for label, names in members.items()}
        described = dict(zip(runs, self._runs(found, main, blocks), strict=True))
        histories = [[one.history for one in group] for group in groups.values()]
        charts = curves.curves(histories, main, blocks)
        return {
            "title": f"{len(runs)} runs" if len(runs) > 1 else next(iter(runs)),
            "runs": list(described.values()),
            "isGrouped": bool(self._group_by),
            "groups": self._groups(members, found, described, main),
            "best": _best(groups, main, is_chosen=bool(self._keys)),
            "differing": _differing(list(runs.values())),
            "main": main,
            "unmatched": [] if main else list(self._keys),
            "curves": charts,
            "kin": curves.kin(charts),
            "distributions": distributions(list(runs.values()), blocks),
            "samples": samples.samples([*runs.values()], self._media_mb * 1e6, blocks, self._media),
            "limits": {"megabytes": self._media_mb, "steps": samples.MOST_STEPS},
        }

    def _runs(
        self, found: dict[str, Findings], main: Sequence[str], blocks: Blocks
    ) -> list[dict[str, Any]]:
        names = several.short_names(list(found), _LONGEST_NAME)
        return [
            overview.overview(one, main)
            | {
                "name": name,
                "axes": curves.axes(one.history),
                "heatMaps": heat_maps(one, len(found), blocks),
                "places": {each.attempt: blocks.add(places(each)) for each in one.history.trained},
            }
            for name, one in zip(names, found.values(), strict=True)
        ]

    def _groups(
        self,
        members: dict[str, list[str]],
        found: dict[str, Findings],
        described: dict[str, dict[str, Any]],
        main: Sequence[str],
    ) -> list[dict[str, Any]]:
        """Without `--group-by`, each run is a group of its own."""
        groups = []
        short_names = several.short_names(list(members), _LONGEST_NAME)
        for (label, names), short in zip(members.items(), short_names, strict=True):
            group = {
                "id": label if self._group_by else described[label]["directory"],
                "name": short,
                "members": [list(found).index(name) for name in names],
                "hasDiverged": any(found[name].divergence for name in names),
                "marks": [
                    (kind, step, f"{described[name]['name']}: {text}" if self._group_by else text)
                    for name in names
                    for kind, step, text in overview.marks(found[name])
                ],
            }
            if self._group_by:
                each = [found[name] for name in names]
                group["results"] = [overview.group_results(each, key) for key in main]
            if len(names) > 1:
                group["axes"] = curves.mean_axes([described[name]["axes"] for name in names])
            groups.append(group)
        return groups


def _best(
    groups: dict[str, list[Findings]], main: Sequence[str], *, is_chosen: bool
) -> dict[str, Any] | None:
    """By the first key that has a best. Held-out keys come first, unless the keys were chosen."""
    for key in main if is_chosen else sorted(main, key=lambda key: not is_held_out(key)):
        if (label := several.best(groups, key)) is not None:
            value = overview.group_results(groups[label], key)[0][1]
            text = f"with the {better(key)} last {key}, {value}"
            return {"group": list(groups).index(label), "text": text}
    return None


def _differing(runs: Sequence[Run]) -> list[tuple[str, list[str]]]:
    """The names of the config values that differ, with each run's value in short."""
    configs = [flat_config(run.config) for run in runs]
    return [
        (name, several.short_names([config.get(name, "-") for config in configs]))
        for name in several.differing(configs)
    ]


def _asset(name: str) -> str:
    return resources.files("distlog.view.report").joinpath("assets", name).read_text("utf-8")
