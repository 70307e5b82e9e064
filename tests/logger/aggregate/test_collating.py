"""Packing, collating and merging, with no process group and a scripted clock."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distlog.logger.send import messages
from distlog.logger.send.mailbox import Position
from distlog.logger.send.partial import Heading, Kind, Partial, Report, merge
from distlog.logger.write import points, rows, windows
from distlog.logger.write.copies import Copies
from distlog.logger.write.roster import Roster
from distlog.primitives.stats.accumulator import Accumulator


def through_the_store(rank, tables, report=None, lone=None):
    own = Partial(frozenset([rank]), tables, [report] if report else [], lone or {})
    parcel = messages.unpack(messages.pack_partial(Heading(1), own))
    return messages.unpack_parcels({rank: parcel})


def finished(partial, missing=frozenset()):
    return rows.finish(Heading(1), partial, Copies(9, None), missing).values


def merged(*reports):
    return finished(merge([through_the_store(one.rank, [], one) for one in reversed(reports)]))


def values_of(rank, values, op="sum", lone=None):
    accumulator = Accumulator()
    accumulator.add_many(values, None, op)
    return through_the_store(rank, accumulator.tables(), lone=lone)


class Collating:
    def __init__(self, size):
        self.roster = Roster(range(size), 30)
        self.points = points.Points(self.roster, 30)
        self.windows = windows.Windows(self.roster, 30, self.points.keys_at)

    def window(self, rank, step, now=0, value=1, lone=None, **options):
        partial = values_of(rank, {"n": value} | dict.fromkeys(lone or (), value), lone=lone)
        return self.windows.add(Heading(step, **options), partial, now)

    def point(self, rank, step, now=0, count=None, key="n"):
        heading = Heading(step, Kind.POINT, step if count is None else count, "val")
        return self.points.add(heading, values_of(rank, {key: 1}), now)

    def at(self, rank, count, now, *coming, flushed=False):
        self.roster.report(rank, Position(count, count, (count,) * flushed, coming, 1), now)

    def ready(self, now, through=-1):
        """Each row's step, its sums as far as they go, and the ranks that it lacks."""
        self.latest = [*self.points.ready(now, through), *self.windows.ready(now, through)]
        self.latest += [*self.points.corrections(), *self.windows.corrections()]
        return [(r.row.heading.step, finished(r.row.written), r.row.missing) for r in self.latest]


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
    each = [
        merge([through_the_store(rank, part.tables()) for rank, part in enumerate(ranks)])
        for ranks in parts
    ]
    found = [row for row in map(finished, each) if row]
    weight = sum(weight for _, weight, _, _ in samples)
    assert sum(row["weight"] for row in found) == weight
    assert min(row["min"] for row in found) == min(sample[0] for sample in samples)
    assert max(row["max"] for row in found) == max(sample[0] for sample in samples)
    expected = math.fsum(value * weight for value, weight, _, _ in samples) / weight
    mean = sum(row["mean"] * row["weight"] for row in found) / weight
    assert mean == pytest.approx(expected, abs=1e-8)
    again = finished(merge([merge(each[:2]), each[2]]))  # merging is closed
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
    def report(rank, paused, seconds):
        return Report(
            rank, 2, timed_steps=2, seconds=seconds, paused=paused, amounts={"tokens": 12}
        )

    values = merged(*map(report, range(3), paused, seconds))
    assert values.keys() == {"time/step", "time/step_max", "time/step_max_rank", "rate/tokens"}
    assert values["time/step"] == sum(expected) / len(expected) / 2
    assert values["rate/tokens"] == sum(12 / own for own in expected)


def test_automatic_keys():
    def report(rank, seconds, samples, peak):
        given = {"amounts": {"samples": samples}, "memory": {"memory/peak_mib": peak}}
        return Report(rank, 2, timed_steps=2, seconds=seconds, **given)

    assert merged(report(0, 2, 10, 7), report(1, 4, 40, 3)) == {
        "time/step": 1.5,
        "time/step_max": 2,
        "time/step_max_rank": 1,
        "rate/samples": 15,
        "memory/peak_mib": 7,
        "memory/peak_rank": 0,
    }
    assert "rate/samples" not in merged(report(0, 2, 10, 7), Report(1, 2))  # its times are to come


def test_windows_that_join_out_of_order_merge_in_order():
    job = Collating(3)

    def send(rank, step, lr=None, is_short=True):
        partial = values_of(rank, {"lr": lr}, "last") if lr else values_of(rank, {"n": 1})
        job.windows.add(Heading(step, is_short=is_short), partial, 0)

    send(0, 1, lr=1.0)
    send(0, 2, lr=2.0)
    send(2, 1)
    send(2, 3, is_short=False)
    assert job.ready(0) == []  # the window at 2 has joined, while that at 1 waits for rank 1
    send(1, 3, is_short=False)
    send(0, 3, is_short=False)
    assert job.ready(0) == [(3, {"lr": 2.0, "n": 4}, frozenset())]


def test_late_ranks_add_a_score_to_the_row_that_a_checkpoint_gave_it():
    job = Collating(3)
    job.window(0, 3, lone={"score": (2, True)}, is_short=True)
    assert job.ready(0, through=3) == [(3, {"n": 1, "score": 1}, {1, 2})]
    found = {}
    for rank in range(3):
        job.window(rank, 5, lone={"score": (2, False)} if rank else None)
        found |= {step: values for step, values, _ in job.ready(0, through=5)}
    assert found == {3: {"n": 1, "score": 3}, 5: {"n": 3}}


def test_last_is_the_lowest_ranks_latest_in_any_grouping():
    def window(rank, value):
        return values_of(rank, {"lr": value}, "last")

    first = merge([window(3, 30.0), window(1, 10.0)])
    assert finished(merge([first, merge([window(2, 20.0), window(1, 11.0)])])) == {"lr": 11}


def test_a_row_waits_until_each_rank_has_sent_or_closed():
    job = Collating(3)
    for news in (lambda: job.window(0, 5), lambda: job.window(1, 5), lambda: job.at(2, 4, 1)):
        news()
        assert job.ready(1) == []
    job.roster.leave(2)
    assert job.ready(2) == [(5, {"n": 2}, set())]


def test_late_ranks_are_not_waited_for_until_they_catch_up():
    job = Collating(2)
    job.window(0, 1)
    assert job.ready(29) == []
    assert (job.ready(30), job.windows.newly_late) == ([(1, {"n": 1}, {1})], [(1, [1])])
    job.window(0, 2, 31)
    assert job.ready(31) == [(2, {"n": 1}, {1})]
    job.window(1, 1, 32)
    assert job.roster.late == {1}
    job.window(1, 2, 32)
    assert job.ready(32) == [(1, {"n": 2}, set()), (2, {"n": 2}, set())]
    job.window(0, 3, 33)
    assert job.ready(33) == []


def test_rows_lack_a_rank_that_crashed_or_could_not_send_but_not_one_that_finished():
    job = Collating(4)
    for rank in range(4):
        job.window(rank, 10)
    job.roster.leave(1), job.roster.leave(2), job.roster.cut_short.add(2)
    job.window(0, 20, count=10), job.window(0, 30, count=20), job.window(3, 30, count=20)
    assert [(step, missing) for step, _, missing in job.ready(0)] == [
        (10, set()),
        (20, {2, 3}),
        (30, {2}),
    ]


def test_a_rank_alive_inside_the_phase_is_waited_for_and_one_outside_is_not_late():
    job = Collating(3)
    job.point(0, 4)
    for now in (10, 500):
        job.at(0, 4, now), job.at(1, 4, now, (4, "val")), job.at(2, 4, now)
        assert job.ready(now) == []
    job.at(2, 4, 530)
    assert (job.ready(530), job.points.newly_late) == ([(4, {"n": 1}, {1})], [(4, [1])])
    job.point(2, 4, 540)  # it entered after all, so the row is written again
    assert (job.ready(540), job.latest[0].for_sinks) == ([(4, {"n": 2}, {1})], False)
    assert (len(job.ready(543)), job.latest[0].for_disk, job.latest[0].for_sinks) == (
        1,
        False,
        True,
    )
    job.at(1, 5, 544)
    assert job.ready(544) == [(4, {"n": 2}, set())]


def test_sinks_get_a_phase_that_is_entered_again_and_again_once():
    job = Collating(1)
    for entry in range(9):
        job.at(0, 4, entry), job.point(0, 4, entry), job.ready(entry + 0.5)
        assert [ready.for_sinks for ready in job.latest] == [False]
    job.at(0, 5, 9)
    assert (job.ready(9), job.latest[0].for_sinks) == ([(4, {"n": 9}, set())], True)


def test_a_live_rank_whose_window_is_still_on_its_device_is_waited_for():
    job = Collating(2)
    job.window(0, 4), job.at(1, 4, 500)
    assert job.ready(500) == []
    job.window(1, 4, 501)
    assert (job.ready(501), job.windows.newly_late) == ([(4, {"n": 2}, set())], [])


def test_a_window_that_one_rank_cut_short_waits_for_the_row_that_the_others_complete():
    job = Collating(2)
    job.window(0, 15, value=5, is_short=True)
    for now in (1, 100):  # rank 1 stands at a barrier
        job.at(0, 15, now, flushed=True), job.at(1, 15, now)
        assert job.ready(now) == []
    job.window(1, 20, 101, value=10), job.at(1, 20, 101)
    assert job.ready(101) == []
    job.window(0, 20, 102, value=5)
    assert job.ready(102) == [(20, {"n": 20}, set())]


def test_ranks_that_flush_at_uneven_counts_and_stand_still_make_one_row():
    job = Collating(2)
    for rank, count in enumerate((10, 9)):
        job.window(rank, count, value=count, is_short=True), job.at(rank, count, 0, flushed=True)
    assert (job.ready(0), job.ready(1)) == ([], [(10, {"n": 19}, set())])


def test_a_key_stands_at_its_count_only_if_all_ranks_have_it_from_there():
    job = Collating(2)
    for rank in range(2):
        job.window(rank, 50, lone={"same": (7, False), "apart": (8 + rank, False)})
    assert job.ready(0) == [(7, {"same": 2}, set()), (50, {"n": 2, "apart": 2}, set())]


def test_rows_kept_for_correction_are_bounded(monkeypatch):
    for module in (windows, points):
        monkeypatch.setattr(module, "MOST_LACKING", 30_000)
    job = Collating(2)
    job.at(1, 0, 0), job.roster.give_up_on([1])
    for step in range(1, 101):
        job.window(0, step, step), job.point(0, step, step), job.ready(step, math.inf)
    for add in (job.window, job.point):
        assert not add(1, 50)  # on its own it would replace the fuller row
        assert add(1, 99)
    assert job.point(1, 50, key="another")
