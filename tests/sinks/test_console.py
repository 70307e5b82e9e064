import io
import re

from distlog import sinks
from distlog.sinks.terminal import table
from tests.support.logs import quiet, train
from tests.support.ranks import until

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
