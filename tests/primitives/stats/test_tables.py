"""Tables between ranks: packed, unpacked, merged, and counted once."""

import contextlib
import math
import random

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distlog.primitives.stats import tables
from distlog.primitives.stats.accumulator import Accumulator


def everything(rank):
    accumulator = Accumulator()
    accumulator.add_many({"loss": 1.0 + rank, "whole": 2**60 + 1}, 1 + rank, "mean")
    accumulator.add_many({"seen": 3, "seconds": 0.5}, None, "sum")
    accumulator.add_many({"huge": 2**70 + rank, "nan": math.nan if rank else 1.0}, None, "max")
    accumulator.add("lr", 5 + rank, None, "last")
    accumulator.add("class", 1, None, "min", rank, ["a", "b", "none"])
    accumulator.add_distribution("reward", torch.tensor([rank, 7, math.inf]), None, (0.5,))
    return accumulator.tables()


def received(by_rank):
    """Unpacked as the writer does, with equal layouts together."""
    layouts = {}
    for rank, own in by_rank:
        layout, body = tables.pack(own)
        layouts.setdefault(layout, []).append((rank, body))
    unpacked = [tables.unpack(name, *zip(*own, strict=True)) for name, own in layouts.items()]
    return [table for own in unpacked for table in own]


def test_every_op_crosses_between_ranks_exactly():
    merged = tables.merge(received([(1, everything(1)), (0, everything(0))]))
    values, histograms = tables.finish(merged)
    assert math.isnan(values.pop("nan"))
    assert values.pop("reward/std") == pytest.approx(np.std([0, 1, 7, 7]))
    rewards = {"count": 4, "mean": 3.75, "min": 0, "max": 7, "p50": 1}
    assert values == {
        "loss": 5 / 3,
        "whole": 2.0**60,
        "seen": 6,
        "seconds": 1,
        "huge": 2**70 + 1,
        "lr": 5,
        "class/a": 1,
        "class/b": 1,
        **{f"reward/{name}": value for name, value in rewards.items()},
    }
    assert (type(values["seen"]), type(values["seconds"])) == (int, float)
    assert histograms["reward"].non_finite == 2
    assert tables.non_finite(merged) == {"nan": "is nan", "reward": "has 2 non-finite sample(s)"}
    assert tables.additive_keys(merged) == {"seen", "seconds", "reward/count"}
    assert tables.weights(merged) == {"loss": 3, "whole": 3}


def test_damaged_bytes_raise_the_stated_errors():
    whole, chance = tables.pack(everything(0)), random.Random(0)
    for _ in range(2000):
        parts = [bytearray(part) for part in whole]
        part = chance.choice(parts)
        part[chance.randrange(len(part))] = chance.randrange(256)
        with contextlib.suppress(ValueError, msgspec.MsgspecError):
            tables.unpack(bytes(parts[0]), [0], [bytes(parts[1])])
    for body in (b"", whole[1][:-1], whole[1][:40], whole[1] + b"\0"):
        with pytest.raises((ValueError, msgspec.MsgspecError)):
            tables.unpack(whole[0], [0], [body])


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from("abc"), st.sampled_from([0, 2, 7]))))
def test_copies_count_once_for_each_key_from_whichever_gave_any(calls):
    replica_of, given, by_rank = np.array([4, 9, 4, 9, 4, 0]), {}, []
    for rank, key, amount in calls:
        given.setdefault(key, {}).setdefault(rank, []).append(amount)
        accumulator = Accumulator()
        accumulator.add(key, amount, None, "sum")
        accumulator.add("mean", amount, None, "mean")
        accumulator.add_distribution(key + key, amount, None, ())
        by_rank.append((rank, accumulator.tables()))
    merged, differing = tables.count_once(received(by_rank), replica_of)
    values = tables.finish(merged).values
    for key, ranks in given.items():
        replicas = [[ranks[r] for r in sorted(ranks) if replica_of[r] == n] for n in (0, 4, 9)]
        totals = [[sum(own) for own in copies if sum(own)] for copies in replicas]
        assert values[key] == sum(own[0] for own in totals if own)
        assert values[f"{key}{key}/count"] == sum(len(own[0]) for own in replicas if own)
        assert (key in differing) == any(len(set(own)) > 1 for own in totals)
    if calls:
        givers = replica_of[list({rank for rank, _, _ in calls})].tolist()
        shares = [1 / givers.count(replica_of[rank]) for rank, _, _ in calls]
        mean = np.average([amount for _, _, amount in calls], weights=shares)
        assert values["mean"] == pytest.approx(mean)
    for key, (one, other) in differing.items():
        assert replica_of[one] == replica_of[other]
        assert sum(given[key][one]) != sum(given[key][other])
