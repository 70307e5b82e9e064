"""Packing, collating and merging, with no process group and a scripted clock."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distlog.logger import collator, wire
from distlog.logger.collator import Collator
from distlog.logger.merge import merge
from distlog.logger.recorder import Position
from distlog.logger.routes import mailbox
from distlog.logger.window import PAUSED, PEAK, RATE, TIME, Name, Start
from distlog.stats.accumulator import Accumulator
from distlog.stats.stat import Stat


def window(step, entries=(), phase="", number=0):
    return wire.unpack(wire.pack_window(Name(step, phase, number), Start(), list(entries)))


def merged(*entries_by_rank):
    rows = Collator(range(len(entries_by_rank)), 30, 30)
    for rank, entries in reversed(list(enumerate(entries_by_rank))):
        rows.add(rank, window(1, entries), 0)
    [ready] = rows.ready(0)
    return merge(ready.windows, with_rates=True)


@given(
    st.lists(
        st.tuples(
            st.floats(-1e6, 1e6, width=32), st.integers(1, 9), st.integers(0, 3), st.integers(0, 2)
        ),
        min_size=1,
        max_size=40,
    )
)
def test_any_split_over_ranks_and_windows_merges_to_the_same_result(samples):
    parts = [[Accumulator() for _ in range(4)] for _ in range(3)]
    for value, weight, rank, number in samples:
        part = parts[number][rank]
        for op in ("mean", "min", "max"):
            part.add(op, torch.tensor(value), weight, op)
        part.add("weight", weight, None, "sum")
    rows = [merged(*(list(part.stats().items()) for part in ranks)).values for ranks in parts]
    rows = [row for row in rows if row]
    weight = sum(weight for _, weight, _, _ in samples)
    assert sum(row["weight"] for row in rows) == weight
    assert min(row["min"] for row in rows) == min(sample[0] for sample in samples)
    assert max(row["max"] for row in rows) == max(sample[0] for sample in samples)
    expected = math.fsum(value * weight for value, weight, _, _ in samples) / weight
    mean = sum(row["mean"] * row["weight"] for row in rows) / weight
    assert mean == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("paused", "seconds", "expected"),
    [
        ([10, 0, 0], [2, 12, 12], [2, 2, 2]),  # ranks 1 and 2 waited for rank 0's phase
        ([4, 10, 0], [8, 2, 12], [2, 2, 2]),
        ([10, 0], [2, 14], [2, 4]),  # rank 1 was slower as well
        ([10, 0], [2, 3], [2, 3]),  # rank 1 went on by itself
        ([10, 10], [2, 3], [2, 3]),
    ],
)
def test_waiting_for_another_ranks_phase_is_not_step_time(paused, seconds, expected):
    def rank(paused, seconds):
        entries = [("time/step", Stat(TIME, seconds, 2)), ("rate/tokens", Stat(RATE, 12, seconds))]
        return entries + [(PAUSED, Stat(PAUSED, paused, 1))] * bool(paused)

    values = merged(*map(rank, paused, seconds)).values
    assert values.keys() == {"time/step", "time/step_max", "time/step_max_rank", "rate/tokens"}
    assert values["time/step"] == sum(expected) / len(expected) / 2
    assert values["rate/tokens"] == sum(12 / own for own in expected)


def test_automatic_keys():
    def rank(seconds, samples, peak):
        rate = Stat(RATE, samples, seconds)
        return [
            ("time/step", Stat(TIME, seconds, 2)),
            ("rate/samples", rate),
            ("memory/peak_mib", Stat(PEAK, peak, 1)),
        ]

    assert merged(rank(2, 10, 7), rank(4, 40, 3)).values == {
        "time/step": 1.5,
        "time/step_max": 2,
        "time/step_max_rank": 1,
        "rate/samples": 15,
        "memory/peak_mib": 7,
        "memory/peak_rank": 0,
    }


def test_a_row_waits_until_each_rank_has_sent_passed_or_closed():
    rows = Collator(range(4), 30, 30)
    rows.add(0, window(5), 0)
    for news in (
        lambda: rows.add(1, window(5), 1),
        lambda: rows.report(2, Position(5, ""), 1),
        lambda: rows.leave(3),
    ):
        news()
        assert rows.ready(1) == []
    rows.report(2, Position(6, ""), 2)
    [ready] = rows.ready(2)
    assert (ready.windows.senders, ready.complete) == ({0, 1}, True)


def test_late_ranks_are_not_waited_for_until_they_catch_up():
    rows = Collator(range(2), 30, 30)
    rows.add(0, window(1), 0)
    assert rows.ready(29) == []
    assert [(r.complete, r.newly_late) for r in rows.ready(30)] == [(False, [1])]
    rows.add(0, window(2), 31)
    assert [(r.complete, r.newly_late) for r in rows.ready(31)] == [(False, [])]
    rows.add(1, window(1), 32)
    assert rows.late == {1}
    rows.add(1, window(2), 32)
    assert [(r.name.step, r.correction, r.complete) for r in rows.ready(32)] == [
        (1, True, True),
        (2, True, True),
    ]
    rows.add(0, window(3), 33)
    assert rows.ready(33) == []


def test_a_rank_alive_inside_the_phase_is_waited_for_and_one_outside_is_not_late():
    rows = Collator(range(3), 30, 30)
    rows.add(0, window(4, phase="val"), 0)
    for now in (10, 500):
        rows.report(1, Position(4, "val"), now)
        rows.report(2, Position(4, ""), now)
        assert rows.ready(now) == []
    rows.report(2, Position(4, ""), 530)
    assert [ready.newly_late for ready in rows.ready(530)] == [[1]]
    rows.add(2, window(4, phase="val"), 540)  # it entered after all, so sinks lack its share
    assert [(ready.correction, ready.newly_late) for ready in rows.ready(540)] == [(True, [2])]


def test_a_live_rank_whose_window_is_still_on_its_device_is_waited_for():
    rows = Collator(range(2), 30, 30)
    rows.add(0, window(4), 0)
    rows.report(1, Position(4, "", held=4), 500)
    assert rows.ready(500) == []
    rows.add(1, window(4), 501)
    assert [(ready.complete, ready.newly_late) for ready in rows.ready(501)] == [(True, [])]


def test_rows_kept_for_correction_are_bounded(monkeypatch):
    monkeypatch.setattr(collator, "MOST_KEPT", 10_000)
    rows = Collator(range(2), 30, 30)
    rows.give_up_on([1])
    for step in range(100):
        rows.add(0, window(step), 0)
        rows.ready(0)
    assert not rows.add(1, window(50), 0)  # on its own it would replace the fuller row
    assert rows.add(1, window(99), 0)


VALID = [
    wire.pack_window(Name(1, "val", 0), Start(), [("a", Stat("sum", 1, 1))]),
    wire.pack(wire.Files(1, "k", wire.Encoded("image", {"png": b"1234"}))),
    wire.pack(wire.Stack(1, "text")),
]


@given(st.sampled_from(VALID), st.integers(0, 90), st.integers(0, 4), st.binary(max_size=4))
def test_damage_raises_only_what_the_writer_catches(message, at, cut, patch):
    damaged = message[:at] + patch + message[at + cut :]
    for parse in (wire.unpack, mailbox.unpack_box):
        try:
            assert isinstance(parse(damaged), tuple)
        except wire.MALFORMED:
            assert damaged != message or parse is mailbox.unpack_box
