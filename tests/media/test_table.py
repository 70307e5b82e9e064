import math
from pathlib import Path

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
        ({"a": [object()]}, "holds a object"),
    ],
)
def test_mistakes_raise_at_the_call(tmp_path, columns, says):
    with quiet(tmp_path) as log, pytest.raises((TypeError, ValueError), match=says):
        log.table("t", columns)


def test_lists_and_dicts_are_shown_as_json(tmp_path):
    chat = [{"role": "user", "content": "猫\n", "image": Path("a.png"), 7: np.float32(0.5)}]
    with quiet(tmp_path) as log:
        log.table("t", {"a": [chat, {"ids": torch.arange(2)}, (True, None), np.eye(2, dtype=int)]})
        chat.clear()
    assert distlog.read(tmp_path).events[0].columns["a"] == (
        '[{"role": "user", "content": "猫\\n", "image": "a.png", "7": 0.5}]',
        '{"ids": [0, 1]}',
        "[true, null]",
        "[[1, 0], [0, 1]]",
    )


@pytest.mark.parametrize("on_device", [False, True])
def test_too_much_is_shortened_with_one_alert_for_each_key(tmp_path, request, on_device):
    finish = request.getfixturevalue("fake_device").stream.run if on_device else lambda: None
    completions = {"text": ["short"] + ["x" * 9000] * 127, "reward": torch.arange(128)}
    with quiet(tmp_path, timeout=120) as log:
        for step in (1, 2):
            log.table("long", completions, step=step)
            log.text("story", "y" * 2**21, step=step)
        log.table("tall", {"a": range(10**9)})
        log.table("wide", {str(name): [{"n": torch.tensor(name)}] for name in range(101)})
        log.table("both", {"a": ["z" * 300] * 5000})
        log.table("fits", {"a": ["z" * 2**19] * 2})
        log.images("captioned", torch.ones(2, 1, 8, 8), captions=["a", "b" * 2**20])
        finish()
    found = {event.key: event for event in distlog.read(tmp_path).events if hasattr(event, "key")}
    long = found["long"].columns
    assert long["text"] == ("short", *["x" * 8255 + "…"] * 127)
    assert long["reward"] == tuple(range(128))
    assert found["story"].text == "y" * (2**20 - 1) + "…"
    assert found["captioned"].captions == ("a", "b" * (2**19 - 1) + "…")
    assert found["tall"].columns == {"a": tuple(range(100_000))}
    assert found["wide"].columns == {str(name): (f'{{"n": {name}}}',) for name in range(100)}
    assert sorted(alert.message for alert in alerts(tmp_path, "media")) == [
        "images 'captioned': captions were shortened to 524,288 characters",
        "table 'both' was shortened to the first 4,096 of 5,000 rows and 256 characters in a cell",
        "table 'long' was shortened to 8,256 characters in a cell",
        "table 'tall' was shortened to the first 100,000 of 1,000,000,000 rows",
        "table 'wide' was shortened to the first 100 of 101 columns",
        "text 'story' was shortened from 2,097,152 to 1,048,576 characters",
    ]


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
