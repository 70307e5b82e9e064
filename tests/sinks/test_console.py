import io
import itertools
import re
from pathlib import Path

import pytest

from distlog import sinks
from distlog.sinks.terminal import table
from tests.support.logs import quiet, train
from tests.support.ranks import until
from tests.support.readers import replay

HOSTILE = "[bold]x[/nope] \x1b[2J\r"
SHOWN = r"[bold]x[/nope] \x1b[2J\r"


class Screen(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def test_piped_output_is_plain_timestamped_lines(tmp_path):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    with quiet(tmp_path, sinks=sinks.Console(stream), total_steps=2) as log:
        train(log, 2, "猫")
        log.text("note", HOSTILE)
    lines = stream.buffer.getvalue().decode().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d step [12]", line) for line in lines)
    assert len(lines) == 3 and any(line.endswith(SHOWN) for line in lines)
    assert any(r"step 2/2 eta 0:00:00 | \u732b=2.000" in line for line in lines)


def test_a_terminal_gets_a_bar_with_an_eta_and_a_finish_time(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    screen = Screen()

    def text():
        return re.sub(r"\x1b\[[\d;]*[mJA]", "", screen.getvalue())

    with quiet(tmp_path, sinks=sinks.Console(screen), total_steps=10) as log:
        train(log, 5)
        log.info(HOSTILE)
        until(lambda: re.search(r"━+─+  50% 5/10  0:\d\d:\d\d left  ends .*\d\d:\d\d \S+", text()))
    assert SHOWN in text() and re.search(r"step 5\n +loss +5.000", text())
    assert max(map(len, re.split("[\r\n]", text()))) <= 80


def test_metrics_are_grouped_and_aligned_within_80_columns():
    values = {"loss": 1.5e-12, "tokens": 10**15, "lr": -0.5, "perplexity": 123456.7}
    values |= {"time/step": 0.25, "time/step_max": 0.26, "time/step_max_rank": 1}
    values |= {"time/data": 0.001, "time/data_max": 0.1, "time/data_max_rank": 3}
    assert [line.plain for line in table(sinks.Row(1200, values), 80)] == [
        "step 1,200",
        "             loss        1.500e-12  tokens      1.000e+15  lr            -0.5000",
        "             perplexity    123,457",
        " time        step           250 ms  data             1 ms  data rank 3    100 ms",
    ]


WATCHED = {"loss": 2.0, "loss_max": 9.0, "loss_max_rank": 1, "loss_max_step": 7}


def printed(values, stream, **options):
    replay(sinks.Console(stream, **options), Path(), [sinks.Row(10, values)])
    return re.sub(r"\x1b\[[\d;]*[mJA]", "", stream.getvalue())


def printed_keys(values, **options):
    return re.findall(r" (\S+)=[\d-]", printed(values, io.StringIO(), **options))


def test_keys_sort_naturally_and_a_watched_keys_details_are_left_out():
    values = {"t/10": 1, "t/2": 1, "foo": 1, "foo_max": 1, "bar_max": 1, **WATCHED}
    assert printed_keys(values) == ["bar_max", "foo", "foo_max", "loss", "t/2", "t/10"]


def test_keys_chooses_by_glob_and_has_no_limit():
    many = {f"t/{n}": n for n in range(200)}
    values = {"lr": 1, "f[1]": 1, **many, **WATCHED}
    assert printed_keys(values, keys="l*") == ["loss", "lr"]
    assert printed_keys(values, keys=iter(["t/*", "f[1]", "*_max"])) == ["f[1]", "loss_max", *many]
    assert printed(values, io.StringIO(), keys=[]) == ""
    for wrong in (3, [None]):
        with pytest.raises(TypeError, match="pass globs"):
            sinks.Console(keys=wrong)


@pytest.mark.parametrize("stream", [io.StringIO, Screen])
@pytest.mark.parametrize(
    ("pattern", "note"),
    [
        ("accuracy/{n}", "1,000 more: accuracy/*"),
        ("loss/{word}", "1,000 more: loss/*"),
        ("class_{n}", "1,000 more: class_*"),
        ("blocks.{n}/loss", "1,000 more: blocks.*/loss"),
        ("{word}", "951 more: "),
    ],
)
def test_a_thousand_keys_do_not_bury_the_loss(monkeypatch, stream, pattern, note):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    words = map("".join, itertools.product("abcdefghij", repeat=3))
    values = {pattern.format(n=n, word=word): 1 for n, word in enumerate(words)}
    text = printed(values | WATCHED, stream())
    assert re.search(r" loss[= ]+2.000", text) and note in text and "loss_max" not in text
    assert len(text) < 2000


def test_a_system_key_names_the_worst_rank_only_where_it_stands_out():
    values = {"system/gpu_mhz": 1900, "system/gpu_mhz_min": 600, "system/gpu_mhz_min_rank": 5}
    values |= {"system/gpu_watts": 500, "system/gpu_watts_max": 510, "system/gpu_watts_max_rank": 2}
    _, line = table(sinks.Row(1, values), 200)
    assert " ".join(line.plain.split()) == "system gpu_mhz 1,900 gpu_mhz rank 5 600 gpu_watts 500"
