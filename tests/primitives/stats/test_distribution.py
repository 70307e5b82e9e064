"""Distributions, against sorting the samples."""

import json
import math
from fractions import Fraction

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import distlog
from distlog.primitives.stats import samples, sketch, tables
from distlog.primitives.stats.accumulator import LIMITS, Accumulator
from tests.support.logs import alerts, quiet

QUANTILES = {0: "p0", 0.07: "p7", 0.5: "p50", 0.9: "p90", 0.999: "p99.9", 1: "p100"}
QUANTILES |= {share / 100: f"p{share}" for share in range(1, 100, 7)}


def finished(*parts):
    """Each part is one rank's, and crosses to the writer."""
    received = []
    for rank, (values, mask) in enumerate(parts):
        accumulator = Accumulator()
        accumulator.add_distribution("x", values, mask, tuple(QUANTILES))
        layout, body = tables.pack(accumulator.tables())
        received += tables.unpack(layout, [rank], [body])
    return tables.finish(tables.merge(received))


def check(found, given):
    ordered, (counts, edges, _) = np.sort(np.asarray(given, float)), found.histograms["x"]
    values = {key.removeprefix("x/"): value for key, value in found.values.items()}
    size, count = np.abs(ordered).max(), len(ordered)
    assert (values["count"], values["min"], values["max"]) == (count, ordered[0], ordered[-1])
    assert values["mean"] == pytest.approx(ordered.mean(), abs=1e-12 * size)
    assert values["std"] == pytest.approx(ordered.std(), rel=1e-6, abs=1e-13 * size)
    is_exact = len(np.unique(ordered)) <= 512
    slack = 0 if is_exact else 0.002 * count
    for quantile, name in QUANTILES.items():
        place = max(math.ceil(Fraction(str(quantile)) * count), 1)
        assert values[name] == pytest.approx(ordered[place - 1], rel=0.008, abs=0), name
        below, up_to = (ordered.searchsorted(values[name], side) for side in ("left", "right"))
        assert below < up_to and below - slack < place <= up_to + slack, name
    assert (edges[0], edges[-1], sum(counts)) == (ordered[0], ordered[-1], count)
    assert sorted(set(edges)) == list(edges) or edges == (ordered[0],) * 2
    passed = np.cumsum(counts)[:-1]
    assert np.abs(passed - ordered.searchsorted(edges[1:-1])).max(initial=0) <= slack


SHAPES = {
    "normal": lambda n: torch.randn(n),
    "long-tailed": lambda n: torch.randn(n).mul(9).exp(),
    "narrow": lambda n: torch.randn(n).mul(0.002).exp(),
    "narrow and far": lambda n: torch.randn(n, dtype=torch.float64) / 1000 + 1e6,
    "two peaks": lambda n: torch.randn(n) / 100 + 50 * (torch.rand(n) < 0.5) + 3,
    "sparse": lambda n: torch.randn(n).relu(),
    "subnormal": lambda n: torch.rand(n) * 1e-41,
    "past float32": lambda n: torch.randn(n, dtype=torch.float64) * 1e100,
    "lengths": lambda n: torch.randint(2000, (n,)),
    "close and few": lambda n: torch.randn(n).mul(30).round() / 1e4 + 7.3,
    "bfloat16": lambda n: torch.randn(n).bfloat16(),
    "bool": lambda n: torch.rand(n) < 0.5,
    "constant": lambda n: torch.full((n,), -0.1),
}


@pytest.fixture(params=["host", "device"])
def anywhere(request, monkeypatch):
    """With sizes at which small tensors take every path."""
    monkeypatch.setattr(samples, "CHUNK", 12_000)
    monkeypatch.setattr(sketch, "MOST_RAW", 4096)
    if request.param == "device":
        request.getfixturevalue("fake_device").allows_waits = True
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", SHAPES)
def test_figures_match_the_sorted_samples(shape, anywhere):
    few, many, masked = (SHAPES[shape](size) for size in (100, 19_000, 8000))
    mask = torch.rand(8000) < 0.5
    found = finished((few, None), (many, None), (masked, mask), (masked, mask & False))
    check(found, torch.cat([few, many, masked[mask]]).double())
    in_order = many.double().sort().values.to(many.dtype)
    check(
        finished(*[(part, None) for part in in_order.split([9000, 10, 5000, 4990])]), many.double()
    )


def test_a_mask_that_leaves_few_samples_loses_none_of_them(anywhere):
    values, mask = SHAPES["narrow"](12_000), torch.rand(12_000) < 0.02
    check(finished((values, mask)), values[mask])


@pytest.mark.parametrize("is_sorted", [False, True])
def test_errors_and_memory_do_not_grow_with_the_number_of_merges(is_sorted):
    values = np.random.default_rng(0).normal(1.003, 0.0005, 600_000)
    merged = []
    for part in np.split(np.sort(values) if is_sorted else values, 2000):
        accumulator = Accumulator(merged)
        accumulator.add_distribution("x", part, None, tuple(QUANTILES))
        merged = accumulator.tables()
        assert tables.size(merged) < 400_000
    check(tables.finish(merged), values)


def test_float64_that_fills_more_buckets_than_a_device_has_slots(anywhere, monkeypatch):
    monkeypatch.setattr(sketch, "_MOST_PIECES", 3000)
    values = torch.randn(10_000, dtype=torch.float64).mul(60).exp()
    found = finished((values, None)).values
    assert found["x/count"] == 10_000
    assert (values < found["x/p50"]).double().mean() == pytest.approx(0.5, abs=0.005)


def bins_of(values):
    counts, edges, _ = finished((values, None)).histograms["x"]
    return np.array(counts), np.array(edges)


def test_the_histogram_shows_the_spread_of_the_data():
    torch.manual_seed(0)
    counts, _ = bins_of(SHAPES["narrow"](100_000))
    middle = counts[counts > counts.max() / 10]
    peak = middle.argmax()
    assert len(middle) > 12
    assert (np.diff(middle[:peak]) >= 0).all() and (np.diff(middle[peak:]) <= 0).all()
    for outliers in ([-1000], [1e9, -1e30], [500.0] * 100):
        counts, edges = bins_of(torch.cat([torch.rand(2559), torch.tensor(outliers)]))
        in_bulk = counts[(edges[:-1] >= 0) & (edges[1:] <= 1)]
        assert (len(in_bulk), in_bulk.sum()) == (32, 2559) and in_bulk.min() > 50
    counts, edges = bins_of(torch.cat([torch.zeros(9000), torch.rand(500), torch.tensor([1e6])]))
    assert (edges <= 1).sum() > 30
    counts, _ = bins_of(torch.arange(45).repeat(10))
    assert set(counts[:-1]) == {20}  # no comb
    counts, edges = bins_of(torch.linspace(1, 1.35, 20_000).bfloat16())
    heights = (counts / np.diff(edges))[1:-1]
    assert heights.max() < 1.02 * heights.min()
    assert (bins_of([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, -1000])[1] > 0).sum() > 30
    assert finished((torch.zeros(9), None)).histograms["x"] == ((9,), (0, 0), 0)


def test_a_state_that_counted_samples_in_buckets_still_loads():
    # Of -3, 0, 1, 1 and 100, with a NaN.
    line = [
        "distribution",
        5,
        6,
        19.8,
        8050.8,
        -3.0,
        100.0,
        [-65568, 0, 65472, 65892],
        [1, 1, 2, 1],
    ]
    means = distlog.StreamingMeans()
    means.load_state_dict({"format": 1, "stats": {"x": [*line, [0.4, 0.5]]}})
    found = (means + means).compute()
    assert (found["x/count"], found["x/min"], found["x/p40"]) == (10, -3, 0)
    assert found["x/std"] == pytest.approx(np.std([-3, 0, 1, 1, 100]))
    assert found["x/p50"] == pytest.approx(1, rel=0.01)


@hypothesis.given(
    st.lists(st.lists(st.floats(-1e30, 1e30).map(np.float32), max_size=9), min_size=1).filter(any)
)
def test_any_split_of_any_samples(parts):
    found = finished(*((np.array(part, np.float32), None) for part in parts))
    check(found, [float(value) for part in parts for value in part])


@pytest.mark.parametrize("size", [1, 5000])
def test_non_finite_samples_are_counted_apart_and_masked_ones_not_at_all(size, anywhere):
    values = torch.tensor([[1, math.nan, 3, -math.inf, math.nan]]).expand(size, -1)
    found = finished((values, torch.tensor([[1, 1, 1, 1, 0]])))
    check(found, [1, 3] * size)
    assert found.histograms["x"].non_finite == 2 * size
    assert finished((values[:, 1], None)).values == {"x/count": 0}


def test_through_a_logger_and_a_phases_means(tmp_path):
    with quiet(tmp_path, every=2) as log:
        for step in range(2):
            log.distribution("reward", torch.arange(50.0) + 1 + 50 * step, quantiles=[0.5, 0.999])
            log.distribution("empty", torch.ones(3), mask=torch.zeros(3))
            log.scalar("reward/max", -1.0)
            log.step()
        with log.phase("val") as val:
            log.distribution("length", torch.tensor([2, math.inf]))
    run = distlog.read(tmp_path)
    row = {key: value for key, value in run.rows[0].values.items() if key.startswith("reward")}
    assert row == {
        "reward/count": 100,
        "reward/mean": 50.5,
        "reward/std": pytest.approx(np.std(np.arange(100))),
        "reward/min": 1,
        "reward/max": -1,  # the caller's own key wins
        "reward/p50": 50,
        "reward/p99.9": 100,
    }
    assert sorted((e.key, sum(e.counts), e.non_finite) for e in run.events) == [
        ("reward", 100, 0),
        ("val/length", 1, 1),
    ]
    assert "'val/length' has 1 non-finite sample(s)" in alerts(tmp_path, "non_finite")[0].message
    restored = distlog.StreamingMeans()
    restored.load_state_dict(json.loads(json.dumps(val.state_dict())))
    assert (restored + val).compute()["val/length/count"] == 2
    assert val.reduce()["val/length/p99"] == 2


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"quantiles": (50,)}, "from 0 to 1"),
        ({"quantiles": "p50"}, "from 0 to 1"),
        ({"quantiles": (math.nan,)}, "from 0 to 1"),
        ({"quantiles": np.linspace(0, 1, 101)}, "the limit is 100"),
        ({"mask": torch.ones(3)}, r"its mask has shape \(3,\)"),
        ({"values": "text"}, "is a str"),
        ({"values": torch.ones(2, device="meta")}, "meta device"),
        ({"key": "loss"}, "already has op='mean'"),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(tmp_path, options, says):
    with quiet(tmp_path, watch=()) as log:
        log.scalar("loss", 1.0)
        with pytest.raises((TypeError, ValueError), match=says):
            log.distribution(**{"key": "x", "values": torch.ones(2), **options})
        with pytest.raises(ValueError, match="unknown op"):
            log.scalar("y", 1.0, op="distribution")
    assert distlog.read(tmp_path).keys == ["loss"]


def test_a_logger_leaves_out_distributions_past_the_limit_with_one_alert(tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "distributions", 2)
    with quiet(tmp_path) as log:
        for step in range(2):
            for number in range(3):
                log.distribution(f"{step}{number}", [1, 2])
            log.step()
    run = distlog.read(tmp_path)
    assert [event.key for event in run.events] == ["00", "01", "10", "11"]
    [alert] = run.alerts
    assert alert.kind == "limit" and "'02' and later new keys are left out" in alert.message
