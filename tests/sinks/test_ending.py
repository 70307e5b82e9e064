from distlog.sinks import Alert, Row
from distlog.sinks.ending import Ending


def cause(attempt, records):
    ending = Ending(attempt)
    for record in records:
        ending.note(record)
    return ending.cause


def test_only_the_last_attempts_ending_counts():
    crash = Alert("crash", 30, (0,), "oops", time=100)
    resumed = [Row(step, {"loss": 1}, time=200 + step, attempt=1) for step in (21, 40)]
    assert cause(0, [crash, *resumed]) is None
    assert cause(0, [resumed[0], crash, resumed[1]]) is None
    assert cause(1, [crash, *resumed]) == "crash"  # a resumed job's own, ahead of its first row
