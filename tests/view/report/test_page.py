"""The page as a whole, in a real browser: its one state, following, media, and users' text."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.support.logs import quiet, train
from tests.support.ranks import finish, launch, until
from tests.support.written_runs import alert, attempt, event, row, write_run

RELEASED = Path(__file__).parents[2] / "fixtures/format1/run"


def write_pair(folder):
    for name, steps in (("a", (1, 2, 3)), ("b", (2,))):
        events = [event("text", s, key="note", text=f"{name} wrote {s}") for s in steps]
        events += [
            event("table", s, key="answers", columns={"n": [2**60 + s, 7, 10]}) for s in steps
        ]
        bins = {"edges": [0, 1, 9], "non_finite": 0}
        events += [event("histogram", s, key="w", counts=[s, 4 - s], **bins) for s in steps]
        events.append(alert("disk", 1, f"the disk of {name}"))
        write_run(
            folder / name,
            [row(step, {"loss": step, "lr": 1}) for step in range(100)],
            attempts=[attempt(world_size=2, hosts=[f"host-{name}"])],
            events=events,
            ranks=[row(1, {"loss": [1, 2]}, ranks=[0, 1])],
        )
    return folder


def test_a_hidden_run_is_gone_from_every_section(tmp_path, report_of):
    report = report_of(write_pair(tmp_path / "runs"))
    assert "host-a" in report.chart("ranks", "loss").plot.text_content()
    report.toggle("a")
    assert "host-b" in report.chart("ranks", "loss").plot.text_content()
    assert "1 of 2 runs" in report.text("#overview")
    assert report.page.locator("#runs tbody").first.locator("tr").count() == 1
    assert report.card("samples", "note").locator("pre").all_inner_texts() == ["b wrote 2"]
    assert report.chart("curves", "loss").names() == ["b", "alert"]
    assert report.chart("distributions", "w", 1).names() == ["b"]
    assert report.page.locator(".parts").count() == 1
    assert "disk of b" in report.text("#alerts") and "disk of a" not in report.text("#alerts")


def test_choices_survive_each_other_and_going_back(tmp_path, report_of):
    report = report_of(write_pair(tmp_path / "runs"))
    page = report.page
    chart = report.chart("overview", "loss")
    width = chart.layout("width")
    chart.zoom(25, 50)
    chart.card.get_by_label("Enlarge").click()
    page.locator("#smoothing").fill("50")
    page.check("#log")
    answers = report.card("samples", "answers")
    assert str(2**60 + 3) in answers.inner_text()
    answers.get_by_role("columnheader").first.click()
    answers.get_by_role("slider").fill("0")
    assert "Nothing yet" in answers.inner_text()
    bands = report.chart("distributions", "w")
    bands.zoom(1.5, 2.5)
    bands.card.get_by_role("slider").fill("0")
    report.toggle("b")

    def check():
        chart = report.chart("overview", "loss")
        assert chart.layout("xaxis.range") == pytest.approx([25, 50], abs=1)
        assert chart.layout("width") > 1.5 * width
        assert chart.layout("yaxis.type") == "log" and page.is_checked("#log")
        assert chart.names()[:2] == ["a", "a, smoothed"] and page.input_value("#smoothing") == "50"
        cells = report.card("samples", "answers").locator("td").all_inner_texts()
        assert cells == ["7", "10", str(2**60 + 1)]
        zoom = report.chart("distributions", "w").layout("xaxis.range")
        assert zoom == pytest.approx([1.5, 2.5], abs=0.05)
        assert report.chart("distributions", "w", 1).traces()[0]["y"] == [1 / 4, 3 / 4 / 8]

    with page.expect_download() as download:
        report.card("overview", "loss").get_by_label("Save as a picture").click()
    assert Path(download.value.path()).read_bytes().startswith(b"\x89PNG")
    page.goto("about:blank")
    page.go_back()
    check()


def test_the_open_page_follows_a_live_run_and_keeps_its_place(tmp_path, open_report):
    out = tmp_path / "pages/report.html"
    with quiet(tmp_path / "runs/a") as log:
        for _ in range(10):
            log.scalars({f"other/{n}": 1.0 for n in range(9)})
            train(log, 1, "train/loss")
        until((tmp_path / "runs/a/metrics.jsonl").exists)
        command = ["-m", "distlog", "report", tmp_path / "runs", "--follow", "--out", out]
        follower = launch([sys.executable, *command])
        try:
            until(out.exists)
            report = open_report(out)
            page = report.page
            page.fill("#search", "other loss")
            until(lambda: len(report.line("train/loss", "train/loss")) == 10)
            chart = report.chart("curves", "train/loss")
            chart.zoom(3, 6)
            page.evaluate("window.isTheSamePage = true")
            place = chart.card.bounding_box()
            train(log, 5, "train/loss")
            until(lambda: len(chart.line("train/loss")) == 15)
            assert chart.layout("xaxis.range") == pytest.approx([3, 6], abs=0.1)
            assert chart.card.bounding_box() == pytest.approx(place, abs=1)
            assert page.evaluate("isTheSamePage && scrollY > 500")
            assert page.input_value("#search") == "other loss" and "live" in report.text("nav")
            write_run(tmp_path / "runs/b", [row(1, {"train/loss": 9})])
            page.get_by_role("heading", name="2 runs").wait_for()
        except BaseException:
            follower.kill()
            raise
    assert "wrote" in finish(follower)
    page.locator(".live").wait_for(state="detached")
    assert "running" not in report.text("#overview") and list(out.parent.iterdir()) == [out]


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


def test_samples_come_early_keep_their_sound_and_say_what_is_missing(tmp_path, report_of):
    with quiet(tmp_path / "run") as log:
        for step in range(5):
            train(log, 1)
            log.images("noise", torch.rand(3, 128, 128))  # 66 kB in the page
            if step < 2:
                log.video("clip", torch.full((2, 3, 16, 16), step / 2), layout="TCHW")
        log.images("gone", torch.rand(3, 8, 8))
    shutil.rmtree(tmp_path / "run/media/gone")
    report = report_of(tmp_path / "run", "--media-mb=0.16")
    assert report.page.locator("#samples video").bounding_box()["y"] < 700
    card = report.card("samples", "clip")
    video = card.locator("video")
    last = video.evaluate("video => (video.muted = false, video.src)")
    card.get_by_role("slider").fill("0")
    report.settle()
    assert video.evaluate("(video, last) => [video.muted, video.src == last]", last) == [False] * 2

    card = report.card("samples", "noise")
    assert "step 5" in card.inner_text() and "3 of 5 steps left out" in card.inner_text()
    card.get_by_role("slider").fill("0")
    assert "step 1" in card.inner_text() and "0.16 MB" in report.text("#samples")
    assert "a file is missing" in report.card("samples", "gone").inner_text()


def test_a_link_lands_on_its_section_though_media_above_it_loads_late(tmp_path, report_of):
    events = [event("text", 1, key=f"text/{n}", text="line\n" * 40) for n in range(40)]
    report = report_of(write_run(tmp_path / "run", events=events))
    report.page.get_by_role("button", name="Show 34 more").dispatch_event("click")
    report.page.get_by_role("link", name="Alerts").click()
    report.settle()
    assert 30 < report.page.locator("#alerts h2").bounding_box()["y"] < 120


def test_an_empty_killed_run_says_so(tmp_path, report_of):
    write_run(tmp_path / "empty", attempts=[attempt(ended=None, status="running")])
    text = report_of(tmp_path / "empty", "--keys=acc").text("#overview")
    assert all(words in text for words in ("killed", "died", "No values", "No key matches acc"))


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
        write_run(
            tmp_path / "runs" / name,
            [row(1, {text: 1, "constructor": 1}), row(1, {f"{text}/time/total": 1}, phase=text)],
            attempts=attempts,
            events=events,
            ranks=[row(1, {text: [1, 9]}, ranks=[0, 1])],
            config={long: name, "__proto__": long, "name": name},
        )
    report = report_of(tmp_path / "runs", "--group-by=name")
    assert text in report.chart("curves", text).hover(1, 1)
    assert text in report.chart("distributions", text, 1).hover(0.5, 0.5)
    heat_map = report.chart("ranks", text)
    assert text in heat_map.hover(0.5, 1) and f"{text} · 1" in heat_map.plot.text_content()
    assert long[:-1] in report.card("samples", text).inner_text()
    assert long[:-1] in report.text("#alerts")
    assert long[:-1] in report.page.locator("#runs").text_content()
    assert report.page.locator("i, img").count() == 0
