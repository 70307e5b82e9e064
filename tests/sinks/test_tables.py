"""A Table record, read back from each sink."""

import html
import io
import json
import math
import re

import pytest

from distlog import sinks
from tests.support.readers import replay, tensorboard_events, wandb_runs

TEXTS = ["__b__ | *i* `c` [a](b)", "</td><script>x</script> &amp;", "one\n\n# two", "猫"]
COLUMNS = {"<prompt>": tuple(TEXTS), "score": (0.1, 2**60 + 1, None, "n/a")}
KEYS = ["val/samples", "../odd: 样本", "../odd: 猫猫", "k" * 300]


def test_tensorboard_shows_a_table_whose_text_is_as_typed(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    replay(sinks.TensorBoard(), tmp_path, [sinks.Table(3, "t", COLUMNS)])
    [event] = tensorboard_events(tmp_path / "tensorboard").Tensors("t")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0]).replace("<br>", "\n")
    rows = [
        [html.unescape(text) for text in re.findall("<t[hd]>([^<]*)</t[hd]>", row)]
        for row in re.findall("<tr>(.*?)</tr>", page, re.S)
    ]
    scores = ["0.1", str(2**60 + 1), "", "n/a"]
    assert rows == [list(COLUMNS), *map(list, zip(TEXTS, scores, strict=True))]
    assert event.step == 3


def test_wandb_gets_a_table_under_any_key(tmp_path):
    tables = [sinks.Table(3, key, COLUMNS) for key in KEYS]
    odd = [sinks.Table(4, "empty", {"a": ()}), sinks.Table(4, "inf", {"a": (math.inf, math.nan)})]
    replay(sinks.Wandb(), tmp_path, tables + odd)
    [run] = wandb_runs(tmp_path)
    for key in KEYS:
        assert run.series(key)[3]["_type"] == "table-file"
        table = json.loads(run.media(key)[3].read_text())
        assert dict(zip(table["columns"], zip(*table["data"], strict=True), strict=True)) == COLUMNS
    assert [run.series(key)[4]["nrows"] for key in ("empty", "inf")] == [0, 2]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"text": ("\x1b[2J\n", "long " * 9, None, "hidden"), "score": (0.5, 7, 1e-9, 0)},
            [
                "step 3 t: a table of 4 row(s) and 2 column(s)",
                "  text                      score",
                r"  \x1b[2J\n                 0.5000",
                "  long long long long l...  7",
                "                            1.000e-09",
            ],
        ),
        ({}, ["step 3 t: a table of 0 row(s) and 0 column(s)"]),
    ],
)
def test_the_console_shows_a_corner(tmp_path, columns, expected):
    stream = io.StringIO()
    replay(sinks.Console(stream), tmp_path, [sinks.Table(3, "t", columns)])
    heading, *rest = stream.getvalue().splitlines()[1:-1]
    assert [heading[20:], *rest] == expected
