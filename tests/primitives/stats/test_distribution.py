"""Distributions, against sorting the samples."""

import itertools
import json
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distlog
from distlog.primitives.stats import samples, tables
from distlog.primitives.stats.accumulator import Accumulator
from tests.support.logs import alerts, quiet

QUANTILES = {0: "p0", 0.07: "p7", 0.5: "p50", 0.9: "p90", 0.999: "p99.9", 1: "p100"}


def finished(*parts):
    merged = []
    for values, mask in parts:
        accumulator = Accumulator()
        accumulator.add_distribution("x", values, mask, tuple(QUANTILES))
        merged += accumulator.tables()
    return tables.finish(tables.merge(merged))


def check(found, samples):
    ordered, (counts, edges, _) = sorted(samples), found.histograms["x"]
    values = {key.removeprefix("x/"): value for key, value in found.values.items()}
    assert (values["count"], values["min"], values["max"]) == (
        len(ordered),
        ordered[0],
        ordered[-1],
    )
    size = max(map(abs, ordered))
    assert values["mean"] == pytest.approx(math.fsum(ordered) / len(ordered), abs=1e-12 * size)
    assert values["std"] == pytest.approx(np.std(ordered), rel=1e-7, abs=1e-13 * size)
    for quantile, name in QUANTILES.items():
        place = max(math.ceil(Fraction(str(quantile)) * len(ordered)), 1)
        assert values[name] == pytest.approx(ordered[place - 1], rel=0.008, abs=0), name
    assert sum(counts) == len(ordered) and sorted(set(edges)) == list(edges)
    for count, (low, high) in zip(counts, itertools.pairwise(edges), strict=True):
        inside = np.searchsorted(ordered, high, "left") - np.searchsorted(ordered, low, "right")
        with_edges = np.searchsorted(ordered, high, "right") - np.searchsorted(ordered, low, "left")
        assert inside <= count <= with_edges


SHAPES = {
    "normal": lambda n: torch.randn(n),
    "heavy": lambda n: torch.randn(n).mul(9).exp(),
    "narrow": lambda n: torch.randn(n, dtype=torch.float64) / 1000 + 1e6,
    "sparse": lambda n: torch.randn(n).relu(),
    "subnormal": lambda n: torch.rand(n) * 1e-41,
    "past float32": lambda n: torch.randn(n, dtype=torch.float64) * 1e100,
    "lengths": lambda n: torch.randint(2000, (n,)),
    "bfloat16": lambda n: torch.randn(n).bfloat16(),
    "bool": lambda n: torch.rand(n) < 0.3,
    "constant": lambda n: torch.full((n,), -0.1),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("where", ["host", "device"])
def test_figures_match_the_sorted_samples(shape, where, request, monkeypatch):
    monkeypatch.setattr(samples, "CHUNK", 6000)
    if where == "device":
        request.getfixturevalue("fake_device").allows_waits = True
    torch.manual_seed(0)
    few, many, masked = (SHAPES[shape](size) for size in (100, 9000, 8000))
    mask = torch.rand(8000) < 0.5
    found = finished((few, None), (many, None), (masked, mask), (masked, mask & False))
    check(found, torch.cat([few, many, masked[mask]]).double().tolist())


@given(
    st.lists(st.lists(st.floats(-1e30, 1e30).map(np.float32), max_size=9), min_size=1).filter(any)
)
def test_any_split_of_any_samples(parts):
    found = finished(*((np.array(part, np.float32), None) for part in parts))
    check(found, [float(value) for part in parts for value in part])


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize("where", ["host", "device"])
def test_non_finite_samples_are_counted_apart_and_masked_ones_not_at_all(size, where, request):
    if where == "device":
        request.getfixturevalue("fake_device").allows_waits = True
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
        "reward/p50": pytest.approx(50, rel=0.01),
        "reward/p99.9": 100,
    }
    assert [(e.key, sum(e.counts), e.non_finite) for e in run.events] == [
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


def test_the_limit_on_distributions():
    accumulator = Accumulator()
    for number in range(1000):
        accumulator.add_distribution(str(number), 1.0, None, ())
    with pytest.raises(ValueError, match="limit of 1,000 distributions"):
        accumulator.add_distribution("one more", 1.0, None, ())
