"""The page, driven in a real browser."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from distlog.view.main import main
from tests.support.browser import CHROMIUM, OpenReport, chromium
from tests.support.logs import quiet, train
from tests.support.written_runs import alert, attempt, event, row, write_run

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
RELEASED = Path(__file__).parents[2] / "fixtures/format1/run"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def report_of(browser, tmp_path):
    opened = []

    def open_report(*arguments, **options):
        assert main(["report", *map(str, arguments), "--out", str(tmp_path / "report.html")]) == 0
        opened.append(OpenReport(browser, tmp_path / "report.html", **options))
        return opened[-1]

    yield open_report
    for report in opened:
        report.page.close()
    assert [problem for report in opened for problem in report.problems] == []


def test_a_sweep_opens_on_the_cause_and_compares_its_runs(tmp_path, report_of):
    def rows(scale, steps, late=0, **more):
        return [
            row(s, {"loss": scale * s, "total/tokens": 1000 * s}, at=2 * s + late, **more)
            for s in steps
        ]

    resumed = [attempt(0, 0, 9, status="terminated"), attempt(1, 51, 60, start_step=2)]
    lines = (
        rows(2, [1, 2, 3])
        + rows(3, [3, 4], 50, attempt=1)
        + [row(4, {"val/loss": 7}, phase="val", attempt=1)]
    )
    write_run(tmp_path / "runs/a", lines, attempts=resumed, config={"lr": 0.1, "seed": 5})
    write_run(
        tmp_path / "runs/b",
        [row(1, {"loss": 1}), row(2, {"loss": "NaN"})],
        attempts=[attempt(status="crashed")],
        events=[alert("crash", 2, "rank 0 raised OSError: full\nTraceback")],
        config={"lr": 3e-5, "seed": 5},
    )
    report = report_of(tmp_path / "runs")
    page = report.page
    assert "1 crashed" in report.text("#overview") and "OSError: full" in report.text(".cause")
    assert report.line("loss", "a", "overview") == {1: 2, 2: 4, 3: 9, 4: 12}
    marks = {trace["name"]: trace["x"] for trace in report.traces("overview", "loss")[2:]}
    assert marks == {"restart": [2], "alert": [2], "not finite": [2]}

    table = page.locator("#runs table").first
    assert "seed" not in table.inner_text()
    table.get_by_text("lr", exact=True).click()
    assert (
        table.locator("tbody tr").first.inner_text().split()[:5]
        == "b crashed 2 0:01:40 3e-05".split()
    )
    assert "down between attempts" in report.text("#time") and "OSError" in report.text("#alerts")

    page.select_option("#axis", "total/tokens")
    assert report.line("val/loss", "a") == {4000: 7}
    assert "1 run without total/tokens left out" in report.card("curves", "loss").inner_text()
    page.select_option("#axis", "time")
    page.check("#log")
    assert report.line("loss", "a") == {2: 2, 4: 4, 9: 9, 11: 12}
    assert (
        report.card("curves", "loss").locator(".plot").evaluate("p => p.layout.yaxis.type") == "log"
    )
    page.locator("#legend").get_by_text("a", exact=True).click()
    assert "a" not in [trace["name"] for trace in report.traces("curves", "loss")]


def test_a_long_series_keeps_its_spikes_and_smooths_to_its_mean(tmp_path, report_of):
    random = np.random.default_rng(0)
    values = random.exponential(size=20_000).clip(0, 4)  # far from the middle of its range
    spikes = random.choice(len(values), 100, replace=False)
    values[spikes] = 20 + random.random(100)
    rows = [row(step, {"loss": value}) for step, value in enumerate(values.tolist())]
    rows[12_345]["loss"] = "Infinity"
    report = report_of(write_run(tmp_path / "run", rows))
    line = report.line("loss", "loss")
    assert len(line) < 2500 and list(report.line("loss", "not finite")) == [12_345]
    assert [line[step] for step in spikes] == pytest.approx(values[spikes], rel=1e-6)
    report.page.locator("#smoothing").fill("100")
    smooth = list(report.line("loss", "loss, smoothed").values())
    assert smooth == pytest.approx([values.mean()] * len(smooth), rel=0.1)


def test_a_small_constant_is_not_drawn_at_zero(tmp_path, report_of):
    write_run(tmp_path / "run", [row(step, {"lr": 0.01}) for step in range(1, 9)])
    plot = report_of(tmp_path / "run").card("curves", "lr").locator(".plot")
    assert plot.evaluate("plot => plot.layout.yaxis.range") == pytest.approx([0, 0.02])


def test_whole_numbers_keep_a_bar_each(tmp_path, report_of):
    with quiet(tmp_path / "run") as log:
        log.distribution("length", torch.arange(2, 13).repeat(17))
        log.step()
    [shape] = report_of(tmp_path / "run").traces("distributions", "length", plot=1)
    heights = [height for height in shape["y"][1:-2] if height]
    assert heights == pytest.approx([heights[0]] * 11)


def test_zoom_survives_enlarging_and_smoothing(tmp_path, report_of):
    report = report_of(write_run(tmp_path / "run", [row(s, {"a": s, "b": s}) for s in range(100)]))
    card = report.card("overview", "a")
    area, plot = card.locator(".nsewdrag").first, card.locator(".plot")
    box, mouse = area.bounding_box(), report.page.mouse
    mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    mouse.down()
    mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=3)
    mouse.up()
    report.settle()
    card.get_by_label("Enlarge").click()
    report.page.locator("#smoothing").fill("50")
    report.settle()
    assert area.bounding_box()["width"] > 1.5 * box["width"]
    assert plot.evaluate("plot => plot.layout.xaxis.range") == pytest.approx([25, 50], abs=1)


def test_of_a_thousand_keys_only_those_in_view_are_drawn(tmp_path, report_of):
    values = {f"group{n % 20}/key{n}": n for n in range(1000)}
    report = report_of(write_run(tmp_path / "run", [row(1, values), row(2, values)]))
    assert 0 < report.page.locator(".js-plotly-plot").count() <= 12
    report.page.fill("#search", "group7/*98")
    report.page.wait_for_function("() => document.querySelectorAll('#curves .card').length == 1")
    assert report.line("group7/key987", "group7/key987") == {1: 987, 2: 987}


def test_one_straggler_in_4096_ranks_is_named_and_has_the_only_bright_row(tmp_path, report_of):
    random, ranks = np.random.default_rng(0), []
    for step in range(10, 110, 10):
        data, forward = random.normal(0.01, 0.001, (2, 4096)).round(5)
        data[2500] += 0.1
        ranks.append(
            row(step, {"time/data": [*data], "time/forward": [*forward]}, ranks=[*range(4096)])
        )
    hosts = {"hosts": [f"n{n}" for n in range(512)], "host_of_rank": [n // 8 for n in range(4096)]}
    attempts = [attempt(world_size=4096, **hosts)]
    run = write_run(
        tmp_path / "run", [row(100, {"time/step": 0.2})], attempts=attempts, ranks=ranks
    )
    report = report_of(run, color_scheme="dark")
    named = re.search(
        r"Rank 2500 on n312 is (.*) ms", report.card("ranks", "time/data").inner_text()
    )
    assert float(named[1]) == pytest.approx(100, abs=3)
    assert "No rank stays slower" in report.card("ranks", "time/forward").inner_text()
    for key, expected in (("time/data", [2500 // 64]), ("time/forward", [])):
        [heat] = report.traces("ranks", key)
        assert np.flatnonzero(np.max(heat["z"], 1) > heat["zmax"] / 4).tolist() == expected
    assert "rank 2500 (n312)" in report.traces("ranks", "time/data")[0]["text"][2500 // 64][0]


def test_sliders_show_each_run_at_the_chosen_step(tmp_path, report_of):
    for name, steps in (("a", (1, 2, 3)), ("b", (2,))):
        events = [event("text", s, key="note", text=f"{name} wrote {s}") for s in steps]
        events += [
            event("table", s, key="answers", columns={"x": ["yes"], "n": [2**60 + s]})
            for s in steps
        ]
        bins = {"edges": [0, 1, 9], "non_finite": 0}
        events += [
            event("histogram", s, key="w", counts=[1000 * s, 1000 * (4 - s)], **bins) for s in steps
        ]
        write_run(tmp_path / "runs" / name, events=events)
    report = report_of(tmp_path / "runs")
    card = report.card("samples", "note")
    assert card.locator("pre").all_inner_texts() == ["a wrote 3", "b wrote 2"]
    card.get_by_role("slider").fill("0")
    assert (
        card.locator("pre").all_inner_texts() == ["a wrote 1"]
        and "Nothing yet" in card.inner_text()
    )
    assert str(2**60 + 3) in report.card("samples", "answers").inner_text()
    medians = [trace["y"] for trace in report.traces("distributions", "w") if "text" in trace]
    assert medians[0] == pytest.approx([1 + 8 / 3, 1, 2 / 3])
    report.card("distributions", "w").get_by_role("slider").fill("0")
    [shape] = report.traces("distributions", "w", plot=1)
    assert (shape["y"][1], shape["y"][-2]) == pytest.approx((1 / 4, 3 / 4 / 8))


def test_a_released_run_plays_its_media(report_of):
    report = report_of(RELEASED)
    assert report.line("loss", "loss") == {1: 1, 2: 2, 3: 30}
    for key, tag, size in (
        ("image", "img", "naturalWidth"),
        ("clip", "video", "videoWidth"),
        ("sound", "audio", "duration"),
    ):
        element = report.card("samples", f"val/{key}").locator(tag).element_handle()
        report.page.wait_for_function(f"element => element.{size} > 0", arg=element)
    report.card("samples", "val/image").locator("img").click()
    report.page.locator("dialog[open] img").wait_for()


def test_the_media_budget_keeps_the_last_and_first_and_says_what_is_missing(tmp_path, report_of):
    with quiet(tmp_path / "run") as log:
        for _ in range(5):
            log.step()
            log.images("noise", torch.rand(3, 64, 64))  # 17 kB in the page
        log.images("gone", torch.rand(3, 8, 8))
    shutil.rmtree(tmp_path / "run/media/gone")
    report = report_of(tmp_path / "run", "--media-mb=0.04")
    card = report.card("samples", "noise")
    assert "step 5" in card.inner_text() and "3 of 5 steps left out" in card.inner_text()
    card.get_by_role("slider").fill("0")
    assert "step 1" in card.inner_text() and "0.04 MB" in report.text("#samples")
    assert "a file is missing" in report.card("samples", "gone").inner_text()


def test_empty_live_and_killed_runs(tmp_path, report_of):
    write_run(tmp_path / "runs/empty", attempts=[attempt(ended=None, status="running")])
    text = report_of(tmp_path / "runs/empty").text("#overview")
    assert "killed" in text and "died without closing" in text and "No values" in text
    with quiet(tmp_path / "runs/live") as log:
        train(log, 1)
        assert "1 running" in report_of(tmp_path / "runs").text("#overview")


def test_users_text_stays_text(tmp_path, report_of):
    text = "<b>x<i>&amp;%{y}$a$"
    long = f"{text}</script><img src=x><!--<script>\ud800"
    events = [
        alert("crash", 1, long),
        event("text", 1, key=text, text=long),
        event("table", 1, key=long, columns={long: [long], "$array": ["f8"]}),
        event("histogram", 1, key=text, counts=[1], edges=[0, 1], non_finite=0),
    ]
    attempts = [attempt(status=text, world_size=2, hosts=[text], host_of_rank=[0, 0])]
    for name in (text, f"{text}2"):
        rows = [
            row(1, {text: 1, f"total/{text}": 1}),
            row(1, {f"{text}/time/total": 1}, phase=text),
        ]
        ranks = [row(1, {text: [1, 9]}, ranks=[0, 1])]
        config = {long: name, "__proto__": long}
        write_run(
            tmp_path / "runs" / name,
            rows,
            attempts=attempts,
            events=events,
            ranks=ranks,
            config=config,
        )
    report = report_of(tmp_path / "runs")
    report.page.select_option("#axis", f"total/{text}")
    for section in ("curves", "ranks", "distributions"):
        plot = report.card(section, text).locator(".plot").first
        assert f"total/{text}" in plot.text_content()
        plot.locator(".nsewdrag").first.hover(force=True)
        plot.locator(".hovertext", has_text=text).wait_for()
    assert long[:-1] in report.card("samples", text).inner_text()
    assert long[:-1] in report.text("#alerts") and long[:-1] in report.text("#runs")
    assert report.page.locator("main i, main img, nav i").count() == 0
