"""The rules that several sinks share."""

import pytest

from distlog.sinks import Alert, Row
from distlog.sinks.ending import EndingAlerts
from distlog.sinks.revisions import MISSING_KEY, SettledRows


def alert(kind, *ranks, **fields):
    return Alert(kind, 30, ranks, "any wording: SIGINT", **fields)


RESUMED = Row(21, {"loss": 1}, attempt=1)
SIGINT = alert("signal", 0, signal="SIGINT")


@pytest.mark.parametrize(
    ("records", "kind"),
    [
        ([alert("crash", 0), RESUMED], None),
        ([RESUMED, alert("crash", 0)], None),
        ([RESUMED, alert("crash", 0, attempt=1)], "crash"),
        ([alert("lost", 1, 2), alert("returned", 1)], "lost"),
        ([alert("lost", 1, 2), alert("returned", 1), alert("returned", 2)], None),
        ([alert("lost", 1), alert("returned", 1), alert("lost", 1)], "lost"),
        ([alert("signal", 0, signal="SIGTERM"), Row(31, {})], "signal"),
        ([SIGINT, Row(31, {})], None),
        ([SIGINT, Row(99, {}, logged_at=30), Row(31, {}, missing=(0,))], "signal"),
    ],
)
def test_the_cause_of_an_ending(records, kind):
    ending = EndingAlerts()
    for record in records:
        ending.note(record)
    assert (ending.cause and ending.cause.kind) == kind


def test_a_row_that_lacks_ranks_waits_five_minutes_for_its_correction():
    now = [0]
    settled = SettledRows(lambda: now[0])

    def add(step, values, missing=()):
        return [(row.step, row.values) for row in settled.add(Row(step, values, missing=missing))]

    assert add(1, {"loss": 9, "lr": 9}, (1, 2)) == add(1, {"loss": 8}, (1,)) == []
    assert add(1, {"lr": 1}) == [(1, {"lr": 1})]
    now[0] = 301
    assert add(2, {"loss": 2}) == [(1, {"loss": 8, MISSING_KEY: 1}), (2, {"loss": 2})]
    assert add(1, {"other": 1}) == [(1, {"other": 1, MISSING_KEY: 1})]
    assert add(1, {"loss": 1}) == [(1, {"loss": 1, MISSING_KEY: 0})]
    assert settled.rest() == []
