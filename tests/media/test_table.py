import math

import numpy as np
import pytest
import torch

import distlog
from tests.support.logs import alerts, quiet
from tests.support.pictures import sound
from tests.support.ranks import on_ranks


def test_cells_are_snapshotted_as_text_and_numbers(tmp_path):
    prompts, scores = ["<b>猫</b> | x\ny", "\ud800"], torch.tensor([0.5, math.inf]).bfloat16()
    with quiet(tmp_path) as log, log.phase("val"):
        columns = {
            "prompt": prompts,
            "score": scores,
            "id": np.array([2**60 + 1, -1]),
            "mixed": (None, torch.tensor([3])),
            "words": np.array(["a", "b"]),
            "odd": [True, 10**30],
        }
        log.table("samples", columns, step=7)
        prompts.clear()
        scores.zero_()
        log.table("empty", {"a": []})
    [table] = distlog.read(tmp_path).events
    assert (type(table), table.step, table.key) == (distlog.sinks.Table, 7, "val/samples")
    assert list(table.columns.items()) == [
        ("prompt", ("<b>猫</b> | x\ny", "?")),
        ("score", (0.5, math.inf)),
        ("id", (2**60 + 1, -1)),
        ("mixed", (None, 3)),
        ("words", ("a", "b")),
        ("odd", (1, str(10**30))),
    ]


@pytest.mark.parametrize(
    ("columns", "says"),
    [
        ([["a", 1]], "pass a dict of columns"),
        ({"a": [1], "b": [1, 2]}, "lengths {'a': 1, 'b': 2}"),
        ({"a": "text"}, "column 'a' is a str"),
        ({"a": 1.0}, "column 'a' is a float"),
        ({1: [1]}, "name 1 is not a string"),
        ({"a": torch.ones(2, 3)}, r"shape \(2, 3\)"),
        ({"a": [[1, 2]]}, "holds a list"),
        ({"a": range(10**9)}, "limits are 100 and 100,000"),
        ({str(name): [1] for name in range(101)}, "101 columns"),
        ({"a": ["x" * 2**19] * 2}, "over 1,048,576 characters"),
    ],
)
def test_mistakes_raise_at_the_call(tmp_path, columns, says):
    with quiet(tmp_path) as log, pytest.raises((TypeError, ValueError), match=says):
        log.table("t", columns)


def log_from_ranks(rank, directory):
    with quiet(directory, timeout=120) as log:
        log.table("writer", {"rank": [rank]})
        log.table("all", {"rank": [rank], "text": ["猫"]}, from_ranks="all")
        clips = torch.tensor([1, 2], dtype=torch.int16).view(2, 1, 1).expand(2, 1, 9)
        log.audio("clips", clips + rank, sample_rate=8000, captions=["a", "b"], from_ranks=[1])


@pytest.mark.ranks
def test_tables_and_batches_of_clips_come_from_other_ranks(tmp_path):
    on_ranks(2, log_from_ranks, tmp_path)
    events = distlog.read(tmp_path).events
    tables = {e.key: e.columns["rank"] for e in events if isinstance(e, distlog.sinks.Table)}
    assert (tables, alerts(tmp_path)) == (
        {"writer": (0,), "all/rank0": (0,), "all/rank1": (1,)},
        [],
    )
    clips = [(*e.captions, sound(e.path)[0].max()) for e in events if e.key == "clips/rank1"]
    assert clips == [("a", 2), ("b", 3)]
