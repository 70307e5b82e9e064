import io
import itertools
import re
import time
from pathlib import Path
from unittest import mock

import pytest

from distlog import sinks
from distlog.sinks import console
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
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \w", line) for line in lines)
    assert lines[0].endswith(f"logging to {tmp_path} in a job of 1 rank")
    assert re.search(r"finished at step 2 after 0:00:\d\d$", lines[-1])
    assert any(line.endswith(SHOWN) for line in lines)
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
    assert SHOWN in text() and re.search(r"step +5 +loss +5.000", text())
    assert max(map(len, re.split("[\r\n]", text())[1:])) <= 80


def by_rank(key, mean, worst, rank=3, end="max"):
    return {key: mean, f"{key}_{end}": worst, f"{key}_{end}_rank": rank}


WATCHED = {"loss": 2.0, "loss_max": 9.0, "loss_max_rank": 1, "loss_max_step": 7}
HEALTHY = {
    **WATCHED,
    **by_rank("time/step", 0.25, 0.26),
    **by_rank("time/data", 0.001, 0.004),
    **by_rank("time/forward", 0.1, 0.11),
    **by_rank("system/gpu_mhz", 1900.0, 1850.0, end="min"),
    "rate/tokens": 1_234_567.0,
    "rate/mfu": 0.412,
    "total/tokens": 10**9,
    "memory/peak_mib": 40_000.0,
    "memory/peak_rank": 2,
    "memory/alloc_retries": 0,
}


def output(records, stream, **options):
    replay(sinks.Console(stream, **options), Path(), records)
    return re.sub(r"\x1b\[[\d;]*[mJA]", "", stream.getvalue())


def printed(values, stream, **options):
    return output([sinks.Row(10, values)], stream, **options)


def logged(*records):
    """The lines of a log file after the first, without their times."""
    return [line[20:] for line in output(records, io.StringIO()).splitlines()[1:]]


def test_a_line_has_the_callers_keys_and_a_few_words_on_speed():
    line, _ = logged(sinks.Row(10, HEALTHY | {"time/eta": 3, "total/loss": 1}))
    own = "loss=2.000 time/eta=3 total/loss=1"
    assert line == f"step 10 | {own} | 250 ms/step, 1.23M tokens/s, MFU 41.2%, peak 39.1 GiB"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (by_rank("time/data", 0.1, 0.1), "waiting for data 40%"),
        (by_rank("time/forward", 0.1, 0.2), "time/forward 200 ms on rank 3"),
        (by_rank("system/gpu_mhz", 1900, 600, 5, "min"), "system/gpu_mhz 600 on rank 5"),
        (by_rank("system/ram_percent", 93, 95), "system/ram_percent 95 on rank 3"),
        ({"memory/alloc_retries": 4}, "4 allocator retries"),
    ],
)
def test_other_automatic_keys_appear_when_they_stand_out(values, words):
    assert logged(sinks.Row(10, HEALTHY | values))[0].endswith(f"GiB | {words}")


def test_a_row_that_lacks_ranks_is_marked_and_the_last_line_gives_the_cause():
    lost = sinks.Alert("lost", 12, (2, 3), "long\nadvice", summary="ranks 2-3 vanished")
    echo = sinks.Alert("crash", 13, (0,), "connection reset")
    lines = logged(sinks.Row(10, {"loss": 1}, missing=(2, 3)), lost, echo)
    assert lines[0] == "step 10 | loss=1 | without ranks 2-3"
    assert re.fullmatch("lost a rank at step 12 after .*: ranks 2-3 vanished", lines[-1])
    assert logged(lost, sinks.Alert("returned", 14, (2, 3), "back"))[-1].startswith("finished")


def test_a_log_file_gets_a_line_a_second_for_the_same_keys(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(console, "time", mock.Mock(wraps=time, monotonic=lambda: now[0]))
    monkeypatch.setattr(console._LogFile, "seconds_between_refreshes", 1000)

    def rows():
        for step in range(250):
            now[0] = step / 100
            yield sinks.Row(step, {"loss": 1})
            if step == 50:
                yield sinks.Row(step, {"val/loss": 1}, "val")

    assert re.findall(r"step (\d+) \|", output(rows(), io.StringIO())) == "0 50 100 200 249".split()


def test_a_row_that_had_to_wait_is_printed_though_no_other_follows():
    stream = io.StringIO()

    def rows():
        yield from (sinks.Row(step, {"loss": 1}) for step in (1, 2))
        until(lambda: "step 2 |" in stream.getvalue())

    output(rows(), stream)


def test_a_terminal_shows_every_key_in_full_within_its_width(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    text = printed(HEALTHY | {"perplexity": 123456.7, "lr": 1.5e-12, "k" * 70: 7}, Screen())
    assert max(map(len, re.split("[\r\n]", text))) <= 60
    for words in "lr 1.500e-12", "perplexity 123,457", "k" * 70 + " 7", "250 ms/step":
        assert words.replace(" ", "") in "".join(text.split())


def printed_keys(values, **options):
    return re.findall(r" (\S+)=[\d-]", printed(values, io.StringIO(), **options))


def test_keys_sort_naturally_and_a_watched_keys_details_are_left_out():
    values = {"t/10": 1, "t/2": 1, "foo": 1, "foo_max": 1, "bar_max": 1, **WATCHED}
    assert printed_keys(values) == ["bar_max", "foo", "foo_max", "loss", "t/2", "t/10"]


def test_details_are_left_out_where_the_watched_key_is_a_point_as_under_fabric():
    details = {key: value for key, value in WATCHED.items() if key != "loss"}
    assert printed_keys({"lr": 1, **details}) == ["lr"]


def test_a_logger_that_counted_no_steps_names_none_at_its_end(tmp_path):
    stream = io.StringIO()
    with quiet(tmp_path, sinks=sinks.Console(stream)) as log:
        log.scalar("score", 1, step=20)
    assert re.search(r"step 20 \| score=1.*\n.* finished after 0:00:\d\d$", stream.getvalue())


def test_keys_chooses_by_glob_and_has_no_limit():
    many = {f"t/{n}": n for n in range(200)}
    values = {"lr": 1, "f[1]": 1, **many, **WATCHED}
    assert printed_keys(values, keys="l*") == ["loss", "lr"]
    assert printed_keys(values, keys=iter(["t/*", "f[1]", "*_max"])) == ["f[1]", "loss_max", *many]
    assert "|" not in printed(values, io.StringIO(), keys=[])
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
