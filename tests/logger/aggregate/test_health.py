import pytest

from distlog.logger.health.deaths import DeathWatch
from distlog.logger.health.row_watches import StragglerWatch
from distlog.logger.health.stalls import StallWatch, Whereabouts
from distlog.logger.send.mailbox import Position
from distlog.logger.send.partial import Heading, Partial, Report
from distlog.logger.write import rows
from distlog.logger.write.copies import Copies
from distlog.logger.write.roster import Roster
from distlog.sinks import Alert


def row_of(timers, **system):
    reports = []
    for rank in range(max(map(len, timers.values()))):
        own = {name: seconds[rank] for name, seconds in timers.items()}
        report = Report(rank, 1, timed_steps=1, seconds=own.pop("step", 1.0), timers=own)
        report.system = {f"system/{key}": values[rank] for key, values in system.items()}
        reports.append(report)
    return rows.finish(Heading(1), Partial(frozenset(), [], reports), Copies(9, None))


def test_a_straggler_alert_quotes_its_card():
    watch = StragglerWatch(Roster(range(4), 30))
    card = {"gpu_mhz": [1980, 1965, 705, 1980], "gpu_throttled": [0, 0, 0.8, 0]}
    row = row_of({"data": [0.1, 0.1, 0.5, 0.1]}, **card)
    [finding] = [finding for _ in range(3) for finding in watch(row)]
    assert finding.message.endswith(
        "Rank 2's card ran at 705 MHz (the others' median is 1,980) "
        "and was throttled 80% of the time"
    )


def test_a_stall_report_puts_the_odd_ranks_first_and_needs_only_stacks():
    roster = Roster(range(5), 30)
    roster.hosts, watch = dict(enumerate("aabbc")), StallWatch(roster, 100, 1, 0)
    watch.note_answer(4, Whereabouts(1, "long ago"))
    roster.report(0, Position(calls=1), 50)
    assert (watch.report(50), watch.report(150), watch.question) == (None, None, 0)
    assert (watch.report(151), watch.question) == (None, 1)
    for rank in range(4):
        watch.note_answer(rank, Whereabouts(*((6, "loading") if rank == 2 else (7, "all_reduce"))))
    with_stacks = watch.report(154)
    assert (watch.has_only_stacks, watch.report(155)) == (True, None)
    watch.ask_for_collectives(155)
    assert (watch.question, watch.report(156)) == (2, None)  # no rank gets to answer that
    assert (watch.report(158).ranks, watch.has_only_stacks) == ([2, 4], False)
    assert with_stacks[1:3] == (
        "no rank has recorded anything for 104 s\nrank 4 on c: no answer\n"
        "rank 2 on b, at step 6:\nloading\nranks 0-1, 3 on a, b, at step 7:\nall_reduce",
        [2, 4],
    )
    assert watch.report(999) is None
    roster.report(1, Position(calls=1), 1000)
    assert [watch.report(now) for now in (1000, 1101)] == [None, None]
    assert watch.report(1104).ranks == [0, 1, 2, 3, 4]


def deaths_on_other_hosts(size, heartbeat=1):
    roster = Roster(range(size), 30)
    for rank in range(size):
        roster.report(rank, Position(7), 100)
    return roster, DeathWatch(roster, heartbeat, lambda rank: None)


def test_a_rank_on_another_host_is_lost_if_it_alone_does_not_answer_an_ending():
    (roster, watch), term = deaths_on_other_hosts(4), Alert("signal", 7, (0,), "got SIGTERM", 1)
    crash = Alert("crash", 7, (3,), "raised RuntimeError", 2)
    watch.hold(term, 100.2), watch.hold(crash, 100.3), roster.leave(3)
    roster.report(2, Position(8), 101)  # alive, and not signalled
    assert watch.check(0, 101.1, 101.1) == ([], [])
    [lost], echoes = watch.check(0, 102, 102)
    assert (lost.ranks, lost.since, lost.step, echoes) == ([1], 7, 8, [crash, term])


def test_silence_is_a_death_only_after_the_timeout_and_only_if_the_store_was_read():
    roster, watch = deaths_on_other_hosts(2)
    assert [watch.check(0, polled, 999)[0] for polled in (101, 129)] == [[], []]
    assert watch.check(0, 131, 999)[0][0].ranks == [1]
    assert watch.check(0, 140, 999)[0] == []
    roster.report(1, Position(9), 141)
    [back], _ = watch.check(0, 142, 999)
    assert (back.kind, back.ranks, watch.lost) == ("returned", [1], {})


def test_ranks_that_fell_silent_together_share_one_alert():
    roster, watch = deaths_on_other_hosts(4)
    roster.report(2, Position(7), 101.2), roster.report(3, Position(9), 129)
    [lost], _ = watch.check(0, 130.1, 130.1)
    assert lost.ranks == [1, 2]


@pytest.mark.parametrize(("closed", "lost"), [(range(2, 4096), [[1]]), ((), [])])
def test_in_a_large_job_rare_reports_are_no_sign_of_death(closed, lost):
    roster, watch = deaths_on_other_hosts(4096, heartbeat=4)
    watch.hold(Alert("signal", 7, (0,), "got SIGTERM"), 101)
    roster.present.difference_update(closed)
    findings, _ = watch.check(0, 103, 103, final=True)
    assert [finding.ranks for finding in findings] == lost
