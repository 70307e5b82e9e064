"""Curves, heat maps and distributions, as a real browser draws them."""

import numpy as np
import pytest
import torch

from tests.support.logs import quiet
from tests.support.written_runs import alert, attempt, event, row, write_run


def finding(kind, step, ranks, text="Look.", **fields):
    """An alert as today's writer stores it."""
    return alert(kind, step, text, ranks, summary=text, **fields)


def test_a_sweep_opens_on_the_best_and_the_broken(tmp_path, report_of):
    shared = "model=vit_large,data=imagenet,optimizer=adamw,batch_size=1024"
    for seed in range(8):
        losses = [3 - step / 10 + abs(seed - 5) / 100 for step in range(10)]
        if seed == 2:
            losses[5:] = [1e2, 1e4, 1e6, 1e9, 1e12]
        rows = [row(step, {"loss": loss}) for step, loss in enumerate(losses, 1)]
        status, events = "finished", []
        if seed == 7:
            status = "crashed"
            events = [alert("crash", 10, "rank 0 raised OSError: full\nTraceback")]
            rows.append(row(11, {"loss": 0.5}) | {"_missing": [1]})
        folder = tmp_path / "runs" / f"{shared},seed={seed}"
        attempts = [attempt(status=status, world_size=2)]
        write_run(folder, rows, attempts=attempts, events=events, config={"seed": seed, "wd": 1})
    report = report_of(tmp_path / "runs")
    page = report.page
    names = [name.strip(" ★…") for name in page.locator("#legend button").all_inner_texts()]
    assert names == [f"seed={seed}" for seed in range(8)]
    text = report.text("#overview")
    assert all(words in text for words in ("1 crashed", "1 diverged", "6 finished", "OSError"))
    assert "seed=5" in report.text(".best") and "2.100" in report.text(".best")
    chart = report.chart("overview", "loss")
    assert chart.card.evaluate("card => card.offsetTop + card.offsetHeight") < 800
    assert chart.layout("yaxis.range")[1] < 3.5 and "off the scale" in chart.card.inner_text()
    assert "lacks rank 1" in chart.hover(11, 0.5)

    table = page.locator("#runs table").first
    table.get_by_text("last", exact=True).click()
    lines = table.locator("tbody tr").all_inner_texts()
    assert "seed=5" in lines[0] and "wd" not in table.inner_text()
    assert lines[-1].split()[-4:] == ["○", "0.5000", "2.120", "3.020"]
    page.locator("#legend button").nth(2).dblclick()
    assert report.chart("overview", "loss").layout("yaxis.range")[1] > 1e12


def test_seeds_become_a_mean_and_a_band(tmp_path, report_of):
    values = np.random.default_rng(0).normal([[[2]], [[1]]], 0.1, (2, 3, 6))
    for (lr, seed), _ in np.ndenumerate(values[:, :, 0]):
        steps = range(4 if (lr, seed) == (1, 2) else 6)
        rows = [row(s + 1, {"acc": values[lr, seed, s], "loss": 1}, at=s + seed + 1) for s in steps]
        write_run(tmp_path / f"runs/{lr}-{seed}", rows, config={"optim": {"lr": lr}, "seed": seed})
    report = report_of(tmp_path / "runs", "--group-by", "optim.lr", "--keys", "a*")
    assert report.page.locator("#overview h3").all_inner_texts() == ["acc"]
    chart = report.chart("overview", "acc")
    mean, std = values[0].mean(0), values[0].std(0, ddof=1)
    assert list(chart.line("optim.lr=0").values()) == pytest.approx(mean)
    [band] = [trace["y"] for trace in chart.traces() if trace["name"] == "optim.lr=0, band"]
    assert band[:-1] == pytest.approx([*(mean - std), *(mean + std)[::-1]])
    assert "the mean of 2 of 3 runs" in chart.hover(6, values[1, :2, 5].mean())
    assert f"optim.lr=0, with the highest last acc, {mean[-1]:.3f} ±" in report.text(".best")
    report.page.select_option("#axis", "time")
    assert list(report.chart("overview", "acc").line("optim.lr=0")) == [2, 3, 4, 5, 6, 7]


def test_axes_hover_and_curves_together(tmp_path, report_of):
    def rows(steps, late=0, **more):
        values = ({"loss": s, "total/tokens": 10**9 * s + 1, "time/step": s / 80} for s in steps)
        worst = {"time/step_max_rank": 0}
        pairs = zip(steps, values, strict=True)
        return [row(s, one | worst, at=2 * s + late, **more) for s, one in pairs]

    lines = rows([1, 2, 3]) + rows([3, 4], 50, attempt=1)
    lines.append(row(4, {"val/loss": 7}, phase="val", attempt=1, at=59))
    lines.append(row(1, {"score": 1}, attempt=1, at=60))  # a late point is not a slow step
    attempts = [attempt(0, 0, 9, status="terminated"), attempt(1, 51, 60, start_step=2)]
    run = write_run(tmp_path / "run", lines, attempts=attempts)
    write_run(run / "attached/main-0", [row(3, {"gsm8k": 0.25}, at=900)])
    report = report_of(run)
    assert "Attached: main" in report.card("curves", "gsm8k").inner_text()
    report.page.select_option("#axis", "time")
    assert report.line("loss", "loss") == {2: 1, 4: 2, 9: 3, 11: 4}
    assert report.line("gsm8k", "gsm8k") == {9: 0.25}
    tip = report.chart("curves", "time/step").hover(4, 0.025)
    assert "25 ms" in tip and "step 2, 4 seconds of running" in tip

    report.page.select_option("#axis", "total/tokens")
    chart = report.chart("curves", "loss")
    assert "step 3, total/tokens 3,000,000,001" in chart.hover(3e9, 3)
    assert report.chart("curves", "total/tokens").hover(1e9, 1e9).startswith("1,000,000,001")
    report.card("curves", "loss").get_by_role("button", name="+ val/loss").click()
    assert chart.line("val/loss") == {4e9 + 1: 7} and len(chart.line("loss")) == 4


def test_a_long_series_keeps_the_shape_of_its_jumps_and_smooths_to_its_mean(tmp_path, report_of):
    random = np.random.default_rng(0)
    values = random.exponential(size=30_000).clip(0, 4)  # far from the middle of its range
    spikes = random.choice(np.arange(1, 12_000, 3), 100, replace=False)
    values[spikes] = 20 + random.random(100)
    rows = [
        row(step, {"loss": value, "lr": 3e-4, "wd": 1.0 if step < 20_011 else 0.1})
        for step, value in enumerate(values.tolist())
    ]
    rows[12_345]["loss"] = "Infinity"
    report = report_of(write_run(tmp_path / "run", rows), "--keys=loss")
    chart = report.chart("curves", "loss")
    line = chart.line("loss")
    assert f"Thinned to {len(line):,} of 30,000" in chart.card.inner_text() and len(line) < 3000
    for steps in (spikes - 1, spikes, spikes + 1):
        assert [line[step] for step in steps] == pytest.approx(values[steps], rel=1e-6)
    assert list(chart.line("not finite")) == [12_345] and {12_344, 12_346} < set(line)
    chart.zoom(3_000, 6_000)
    line = chart.line("loss")
    assert [line[step] for step in range(3200, 5800)] == pytest.approx(values[3200:5800], rel=1e-6)
    assert "Thinned" not in chart.card.inner_text()
    chart.card.get_by_label("Zoom out").click()
    drop = report.line("wd", "wd")
    assert (drop[20_010], drop[20_011]) == pytest.approx((1, 0.1))

    report.page.locator("#smoothing").fill("100")
    late = [y for x, y in report.line("loss", "loss, smoothed").items() if x > 20_000]
    assert late == pytest.approx([values[20_000:].mean()] * len(late), rel=0.1)
    constant = report.chart("curves", "lr")
    assert set(constant.line("lr, smoothed").values()) == {3e-4}
    assert constant.layout("yaxis.range") == pytest.approx([0, 6e-4])
    report.page.check("#log")
    constant.zoom(5_000, 9_000)
    constant.double_click()
    assert np.power(10, constant.layout("yaxis.range")) == pytest.approx([3e-5, 3e-3])
    assert constant.layout("xaxis.range")[1] > 29_000


def test_a_resume_takes_the_hidden_steps_alerts_off_the_curve(tmp_path, report_of):
    rows = [row(step, {"loss": 1}) for step in range(10, 1000, 10)]
    rows += [row(step, {"loss": 2}, attempt=1, at=1000 + step) for step in (10, 20, 30)]
    events = [finding("spike", 900, [0], key="loss"), finding("crash", 990, [0])]
    events.append(finding("disk", 30, [0], "The disk is full.", attempt=1))
    attempts = [attempt(0, 0, 999, status="crashed"), attempt(1, 1000, 1040)]
    report = report_of(write_run(tmp_path / "run", rows, attempts=attempts, events=events))
    chart = report.chart("overview", "loss")
    assert chart.names() == ["loss", "alert"] and chart.layout("xaxis.range")[1] < 40
    assert "The disk is full" in chart.hover(30, 0.8, "yaxis2")  # in the top right corner
    assert report.text("#alerts").count("In attempt 0, at a step that a later attempt") == 2
    assert "more often" not in report.text("#time")


def test_of_a_thousand_keys_only_those_in_view_are_drawn(tmp_path, report_of):
    values = {f"group{n % 20}/key{n}": n for n in range(1000)}
    report = report_of(write_run(tmp_path / "run", [row(1, values), row(2, values)]))
    assert 0 < report.page.locator(".js-plotly-plot").count() <= 12
    report.page.fill("#search", "group7/*98")
    assert report.page.locator("#curves .card").count() == 1
    assert report.line("group7/key987", "group7/key987") == {1: 987, 2: 987}


def test_one_straggler_in_4096_ranks_has_the_only_bright_row_in_a_pipeline(tmp_path, report_of):
    random = np.random.default_rng(0)
    ranks = []
    for step in range(10, 110, 10):
        data, forward = random.normal(0.01, 0.001, (2, 4096)).round(5)
        data[2500] += 0.1 * (step > 70)
        forward[3072:] += 0.1  # the last stage is heavier
        times = {"time/data": [*data], "time/forward": [*forward], "time/step": [0.2] * 4096}
        ranks.append(row(step, times, ranks=[*range(4096)]))
    hosts = [f"gpu-h100-east-rack7-n{n}.cluster.example.org" for n in range(512)]
    coordinates = [divmod(rank, 1024) for rank in range(4096)]
    shape = {
        "hosts": hosts,
        "host_of_rank": [rank // 8 for rank in range(4096)],
        "mesh": {"dims": ["pp", "dp"], "same_data": ["pp"], "coordinates": coordinates},
    }
    values = {f"{key}{end}": 0.2 for key in times for end in ("", "_max_rank")}
    run = write_run(
        tmp_path / "run",
        [row(100, values, ranks=4096)],
        attempts=[attempt(world_size=4096, **shape)],
        events=[finding("straggler", 100, [2500], key="time/data", since=71)],
        ranks=ranks,
    )
    report = report_of(run, color_scheme="dark")
    who = f"rank 2500 on {hosts[312]} (pp=2, dp=452)"
    assert "pp=4, dp=1024" in report.text("#overview")
    for key, bright in (("time/forward", []), ("time/data", [2500 // 64])):
        chart = report.chart("ranks", key)
        [heat] = chart.traces()
        assert np.flatnonzero(np.max(heat["z"], 1) > heat["zmax"] / 4).tolist() == bright
        assert (who in chart.card.inner_text()) == bool(bright)
    assert "steps 71 to 100" in chart.card.inner_text() and who in chart.hover(95, 2500 // 64)
    labels = [label.partition(" · ")[0] for label in chart.layout("yaxis.ticktext")]
    assert len(set(labels)) == len(labels) > 5 and "312" in labels[0]


def test_distributions_show_their_own_quantiles_and_true_shapes(tmp_path, report_of):
    torch.manual_seed(0)
    with quiet(tmp_path / "run") as log:
        for step in range(1, 4):
            bell = torch.randn(200_000) + 3
            log.distribution("bell", torch.full((9,), torch.nan) if step == 2 else bell)
            log.distribution("outlier", torch.cat([torch.rand(2559), torch.tensor([-1000])]))
            log.distribution("length", torch.arange(2, 13).repeat(17))
            log.distribution("zeros", torch.zeros(9))
            log.step()
    report = report_of(tmp_path / "run")

    def bars(key):
        [trace] = report.chart("distributions", key, 1).traces()
        return np.array([trace["x"], trace["y"]])[:, np.array(trace["y"]) > 0]

    middles, heights = bars("bell")
    assert heights == pytest.approx(np.exp(-((middles - 3) ** 2) / 2) / 2.5066, abs=0.02)
    chart = report.chart("distributions", "bell")
    assert chart.line("p50")[2] is None and "9 of 9 values" in chart.hover(2, 0.1, "yaxis2")
    chart = report.chart("distributions", "outlier")
    assert list(chart.line("p50").values()) == pytest.approx([0.5] * 3, abs=0.04)
    assert chart.layout("yaxis.range")[0] > -1 and "from -1,000" in chart.card.inner_text()
    assert report.chart("distributions", "outlier", 1).layout("xaxis.range")[0] > -2
    assert bars("length")[1] == pytest.approx([bars("length")[1, 0]] * 11)
    assert bars("zeros")[0].tolist() == [0]


def test_a_plain_histogram_claims_no_quantile(tmp_path, report_of):
    bins = {"counts": [1, 49, 49, 1], "edges": [-9, 0, 1, 3, 99], "non_finite": 0}
    report = report_of(write_run(tmp_path / "run", events=[event("histogram", 1, key="w", **bins)]))
    chart = report.chart("distributions", "w")
    lines = {trace["name"]: trace["y"] for trace in chart.traces() if "name" in trace}
    assert lines == {"90% from": [0], "90% up to": [3]}
    shape = report.chart("distributions", "w", 1)
    assert shape.traces()[0]["y"] == pytest.approx([0.01 / 9, 0.49, 0.49 / 2, 0.01 / 96])
    assert shape.layout("xaxis.range") == pytest.approx([0, 3], abs=0.2)
    assert "With outliers, the values run from -9 to 99" in shape.card.inner_text()
