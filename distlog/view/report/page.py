"""Putting the data, plotly and the page's own files into one file."""

import string
import time
from importlib import resources
from pathlib import Path

import numpy as np

from distlog.job.version import __version__
from distlog.run.reading.run import Run, history_of
from distlog.view.headline import main_keys
from distlog.view.report import samples
from distlog.view.report.blocks import Blocks
from distlog.view.report.curves import axes, curves
from distlog.view.report.distributions import distributions
from distlog.view.report.heat_maps import heat_maps, hosts_by_rank
from distlog.view.report.overview import overview
from distlog.view.several import differing, flat_config

_MAIN_KEYS = 3
_SCRIPTS = "base plots overview curves ranks distributions samples main".split()


def write_report(runs: dict[str, Run], out: Path, media_mb: float) -> None:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise ImportError("a report needs plotly: pip install plotly") from None
    blocks = Blocks()
    with np.errstate(all="ignore"):  # a diverged run overflows, and the page shows it as it is
        index = blocks.add(_index(runs, media_mb, blocks))
    page = string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        blocks="".join(blocks.elements),
        index=index,
        plotly=get_plotlyjs(),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(page.encode())


def _asset(name: str) -> str:
    return resources.files("distlog.view.report").joinpath("assets", name).read_text("utf-8")


def _index(runs: dict[str, Run], media_mb: float, blocks: Blocks) -> dict[str, object]:
    """What the page needs at once. The rest is in blocks, which this names by number."""
    histories = [history_of(run) for run in runs.values()]
    main = main_keys(histories, _MAIN_KEYS)
    described = [overview(name, run, main) for name, run in runs.items()]
    for run, history in zip(described, histories, strict=True):
        run["axes"] = axes(history)
        run["heatMaps"] = heat_maps(history, len(runs), blocks)
        run["hosts"] = blocks.add(hosts_by_rank(history))
    return {
        "version": __version__,
        "written": time.time(),
        "runs": described,
        "differing": differing([flat_config(run.config) for run in runs.values()]),
        "main": main,
        "curves": curves(histories, main, blocks),
        "distributions": distributions([*runs.values()], blocks),
        "samples": samples.samples([*runs.values()], media_mb * 1e6, blocks),
        "limits": {"megabytes": media_mb, "steps": samples.MOST_STEPS},
    }
