"""How soon a large report has drawn its first screen, against plotly drawing one short line."""

import statistics
import time

import numpy as np

from distlog.view.main import main as distlog
from scripts.bench.turns import compare, has, say, take_turns
from tests.support.browser import CHROMIUM, OpenReport, chromium
from tests.support.written_runs import attempt, row, write_run

FLOOR = """<meta charset=utf-8><div id=p></div><script>{}</script>
<script>let isDrawing; Plotly.newPlot(p, [{{y: [1, 2]}}])</script>"""
CASES = {
    "200,000 rows": {"rows": 200_000},
    "1,000 keys": {"keys": 1_000},
    "4,096 ranks": {"ranks": 4_096, "rows": 200},
    "20 runs": {"runs": 20, "rows": 5_000, "keys": 20},
}


def write_runs(folder, runs=1, rows=2_000, keys=10, ranks=1):
    random = np.random.default_rng(0)
    names = ["loss", *(f"group{n % 10}/key{n}" for n in range(keys - 1))]
    timers, steps = ("time/data", "time/forward", "time/step"), range(1, rows + 1)
    for run in range(runs):
        values = (
            dict(zip(names, (random.random(keys) + 9 * s**-0.3).tolist(), strict=True))
            for s in steps
        )
        times = ({key: random.random(ranks).round(4).tolist() for key in timers} for _ in steps)
        write_run(
            folder / str(run),
            map(row, steps, values),
            attempts=[attempt(ended=rows, world_size=ranks)],
            ranks=[row(s, one, ranks=[*range(ranks)]) for s, one in enumerate(times, 1)]
            if ranks > 1
            else (),
        )


def opening(browser, path, cpu):
    def contestant():
        began = time.perf_counter()
        page = OpenReport(browser, path).page
        seconds = time.perf_counter() - began
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")
        metrics = tools.send("Performance.getMetrics")["metrics"]
        cpu.extend(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")
        page.close()
        return seconds

    return contestant


def main(scratch):
    if not (has("plotly", "playwright") and CHROMIUM):
        return say("  skipped: it needs plotly, playwright and chromium")
    from plotly.offline import get_plotlyjs

    floor, page = scratch / "floor.html", scratch / "report.html"
    floor.write_text(FLOOR.format(get_plotlyjs()), "utf-8")
    with chromium() as browser:
        for name, sizes in CASES.items():
            write_runs(scratch / name, **sizes)
            began, cpu = time.process_time(), []
            distlog(["report", str(scratch / name), "--out", str(page)])
            writing = time.process_time() - began
            contestants = {
                "distlog": opening(browser, page, cpu),
                "plotly": opening(browser, floor, []),
            }
            compare(f"opening {name}", take_turns(contestants, 2), within=["plotly"])
            say(f"    CPU: {writing:.1f} s to write, {statistics.median(cpu):.1f} s in the page")
    return None
