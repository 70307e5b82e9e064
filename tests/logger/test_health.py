import pytest

from distlog.logger.automatic import Automatic
from distlog.logger.health.stalls import StallWatch
from distlog.logger.health.stragglers import StragglerWatch
from distlog.logger.wire import Stack


def blamed(*windows, waited=0):
    watch = StragglerWatch()
    found = []
    for place, timers in enumerate(windows):
        timings = {f"time/{k}": dict(enumerate(v)) for k, v in {"step": [1.0], **timers}.items()}
        found += [(place, ranks) for ranks, _ in watch.see(Automatic({}, timings, waited))]
    return found


SLOW, EQUAL = {"data": [0.1, 0.1, 0.5, 0.1]}, {"data": [0.1, 0.11, 0.09, 0.1]}


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([SLOW] * 9, [(2, [2])]),
        ([EQUAL] * 9, []),
        ([SLOW, SLOW, EQUAL] * 3, []),
        ([SLOW] * 3 + [EQUAL] + [SLOW] * 3, [(2, [2])]),
        ([SLOW] * 3 + [EQUAL] * 3 + [SLOW] * 3, [(2, [2]), (8, [2])]),
        ([{"data": [0.001, 0.05]}] * 9, []),  # fifty times slower, but a twentieth of the step
        ([{"step": [1, 1, 9]}] * 9, []),
        ([{"data": [0, 0.5], "backward": [0.7, 0.2]}] * 9, [(2, [1])]),
        ([{"data": [0, 0, 0], "forward": [0.6, 0.1, 0.1]}] * 9, [(2, [0])]),
    ],
)
def test_stragglers(windows, expected):
    assert blamed(*windows) == expected


def test_waiting_for_another_ranks_phase_is_not_straggling():
    assert blamed(*[{"backward": [0.5, 5.5]}] * 9, waited=5) == []
    assert blamed(*[{"backward": [0.5, 6.5]}] * 9, waited=5) == [(2, [1])]


def test_a_stall_report_puts_the_odd_ranks_first_and_comes_once():
    watch, hosts = StallWatch(100, 1, 0), dict(enumerate("aabbc"))
    watch.note_stack(4, Stack(1, "long ago"), 0)
    watch.note_calls(0, 1, 50)
    assert watch.report(range(5), hosts, 150) is None
    for rank in range(4):
        watch.note_stack(rank, Stack(6, "loading") if rank == 2 else Stack(7, "all_reduce"), 140)
    assert watch.report(range(5), hosts, 151) == (
        [2, 4],
        "no rank has recorded anything for 101 s\nrank 4 on c: no answer\n"
        "rank 2 on b, at step 6:\nloading\nranks 0-1, 3 on a, b, at step 7:\nall_reduce",
    )
    assert watch.report(range(5), hosts, 999) is None
    watch.note_calls(1, 1, 1000)
    assert watch.report(range(5), hosts, 1101)[0] == [0, 1, 2, 3, 4]
