"""Packing, collating and merging, with no process group and a scripted clock."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distlog.logger.send import messages
from distlog.logger.send.partial import Heading, Position, Rule, WindowId, merge
from distlog.logger.send.partials import partial_of
from distlog.logger.write import collator, rows
from distlog.logger.write.collator import Collator
from distlog.logger.write.roster import Roster
from distlog.primitives.stats.accumulator import Accumulator


class Rows(Collator):
    def __init__(self, size):
        self.roster = Roster(range(size), 30)
        super().__init__(self.roster, 30)

    def send(self, rank, step, now=0, phase="", value=None, **options):
        values = Accumulator()
        values.add("n", 1 if value is None else value, None, "sum")
        heading = Heading(WindowId(step, phase), has_steps=not phase, **options)
        return self.add(heading, partial_of(rank, values.tables(), {}), now)

    def at(self, rank, count, now, *coming, flushed=False):
        self.roster.report(rank, Position(count, count + flushed, coming), now)

    def sums(self, now, **options):
        return {
            ready.heading.id.step: finished(ready.partial)["n"]
            for ready in self.ready(now, **options)
        }


def finished(partial):
    return rows.finish(Heading(WindowId(1)), partial, is_complete=True, is_first=True).values


def through_the_store(rank, shared, measures):
    message = messages.pack_window(Heading(WindowId(1)), partial_of(rank, shared, measures))
    head, body = messages.split_window(message)
    return messages.unpack_windows(head, [rank], [body])[1]


def merged(*measures_by_rank):
    parts = [through_the_store(rank, [], own) for rank, own in enumerate(measures_by_rank)]
    return finished(merge(parts[::-1]))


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
    windows = [
        merge([through_the_store(rank, part.tables(), {}) for rank, part in enumerate(ranks)])
        for ranks in parts
    ]
    rows = [row for row in map(finished, windows) if row]
    weight = sum(weight for _, weight, _, _ in samples)
    assert sum(row["weight"] for row in rows) == weight
    assert min(row["min"] for row in rows) == min(sample[0] for sample in samples)
    assert max(row["max"] for row in rows) == max(sample[0] for sample in samples)
    expected = math.fsum(value * weight for value, weight, _, _ in samples) / weight
    mean = sum(row["mean"] * row["weight"] for row in rows) / weight
    assert mean == pytest.approx(expected, abs=1e-8)
    again = finished(merge([merge(windows[:2]), windows[2]]))  # merging is closed
    assert (again["mean"], again["weight"]) == (pytest.approx(expected, abs=1e-8), weight)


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
        own = {(Rule.TIME, "time/step"): (seconds, 2), (Rule.RATE, "rate/tokens"): (12, seconds)}
        return own | ({(Rule.PAUSED, ""): (paused, 0)} if paused else {})

    values = merged(*map(rank, paused, seconds))
    assert values.keys() == {"time/step", "time/step_max", "time/step_max_rank", "rate/tokens"}
    assert values["time/step"] == sum(expected) / len(expected) / 2
    assert values["rate/tokens"] == sum(12 / own for own in expected)


def test_automatic_keys():
    def rank(seconds, samples, peak):
        return {
            (Rule.TIME, "time/step"): (seconds, 2),
            (Rule.RATE, "rate/samples"): (samples, seconds),
            (Rule.PEAK, "memory/peak_mib"): (peak, 0),
        }

    assert merged(rank(2, 10, 7), rank(4, 40, 3)) == {
        "time/step": 1.5,
        "time/step_max": 2,
        "time/step_max_rank": 1,
        "rate/samples": 15,
        "memory/peak_mib": 7,
        "memory/peak_rank": 0,
    }


def test_last_is_the_lowest_ranks_latest_in_any_grouping():
    def window(rank, value):
        values = Accumulator()
        values.add("lr", value, None, "last")
        return through_the_store(rank, values.tables(), {})

    first = merge([window(3, 30.0), window(1, 10.0)])
    assert finished(merge([first, merge([window(2, 20.0), window(1, 11.0)])])) == {"lr": 11}


def test_a_row_waits_until_each_rank_has_sent_passed_or_closed():
    rows = Rows(4)
    rows.send(0, 5)
    for news in (
        lambda: rows.send(1, 5, 1),
        lambda: rows.at(2, 5, 1),
        lambda: rows.roster.leave(3),
    ):
        news()
        assert rows.ready(1) == []
    rows.at(2, 6, 2)
    [ready] = rows.ready(2)
    assert (ready.partial.senders, ready.is_complete) == ({0, 1}, True)


def test_late_ranks_are_not_waited_for_until_they_catch_up():
    rows = Rows(2)
    rows.send(0, 1)
    assert rows.ready(29) == []
    assert [(r.is_complete, r.newly_late) for r in rows.ready(30)] == [(False, [1])]
    rows.send(0, 2, 31)
    assert [(r.is_complete, r.newly_late) for r in rows.ready(31)] == [(False, [])]
    rows.send(1, 1, 32)
    assert rows.roster.late == {1}
    rows.send(1, 2, 32)
    found = [(r.heading.id.step, r.for_sinks, r.is_complete) for r in rows.ready(32)]
    assert found == [(1, False, True), (2, False, True)]
    rows.send(0, 3, 33)
    assert rows.ready(33) == []


def test_a_rank_alive_inside_the_phase_is_waited_for_and_one_outside_is_not_late():
    rows = Rows(3)
    rows.send(0, 4, phase="val")
    for now in (10, 500):
        rows.at(1, 4, now, WindowId(4, "val"))
        rows.at(2, 4, now)
        assert rows.ready(now) == []
    rows.at(2, 4, 530)
    assert [ready.newly_late for ready in rows.ready(530)] == [[1]]
    rows.send(2, 4, 540, "val")  # it entered after all, so the row is written again
    assert [(r.for_disk, r.for_sinks, r.newly_late) for r in rows.ready(540)] == [(True, False, [])]
    assert [(r.for_disk, r.for_sinks, len(r.partial.senders)) for r in rows.ready(543)] == [
        (False, True, 2)
    ]


def test_sinks_get_a_phase_that_is_entered_again_and_again_once():
    rows, for_sinks = Rows(1), []
    for entry in range(9):
        rows.at(0, 4, entry)
        rows.send(0, 4, entry, "val")
        for_sinks += [ready for ready in rows.ready(entry + 0.5) if ready.for_sinks]
    rows.at(0, 5, 9)
    assert (for_sinks, rows.sums(9)) == ([], {4: 9})


def test_a_live_rank_whose_window_is_still_on_its_device_is_waited_for():
    rows = Rows(2)
    rows.send(0, 4)
    rows.at(1, 4, 500, WindowId(4))
    assert rows.ready(500) == []
    rows.send(1, 4, 501)
    assert [(ready.is_complete, ready.newly_late) for ready in rows.ready(501)] == [(True, [])]


def test_a_window_that_one_rank_cut_short_waits_for_the_row_that_the_others_complete():
    rows = Rows(2)
    rows.send(0, 15, value=5, is_short=True)
    for now in (1, 100):  # rank 1 stands at a barrier while rank 0 saves
        rows.at(0, 15, now, flushed=True), rows.at(1, 15, now)
        assert rows.ready(now) == []
    rows.send(1, 20, 101, value=10), rows.at(1, 20, 101)
    assert rows.ready(101) == []
    rows.send(0, 20, 102, value=5)
    assert rows.sums(102) == {20: 20}


def test_ranks_that_flush_at_uneven_counts_and_stand_still_make_one_row():
    rows = Rows(2)
    for rank, count in enumerate((10, 9)):
        rows.send(rank, count, value=count, is_short=True), rows.at(rank, count, 0, flushed=True)
    assert (rows.sums(0), rows.sums(1)) == ({}, {10: 19})


def test_rows_kept_for_correction_are_bounded(monkeypatch):
    monkeypatch.setattr(collator, "MOST_KEPT", 10_000)
    rows = Rows(2)
    rows.roster.give_up_on([1])
    for step in range(100):
        rows.send(0, step, step), rows.send(0, step, step, "val")
        rows.ready(step, final=True)
    for phase in ("", "val"):
        assert not rows.send(1, 50, phase=phase)  # on its own it would replace the fuller row
        assert rows.send(1, 99, phase=phase)
