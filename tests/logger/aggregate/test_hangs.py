"""Simulated ranks. Real ones are in tests/logger/probes/test_flight_recorder.py."""

import pytest

from distlog.logger.health.hangs import explain_hang
from distlog.logger.health.probes.flight_recorder import Collective


def call(sequence, name="all_reduce", *, size=4, ranks=(0, 4, 1), group="0", pending=True):
    is_p2p = name.startswith(("send", "recv"))
    return Collective(group, "", (ranks,), sequence, f"nccl:{name}", ((size,),), pending, is_p2p)


def done(sequence, **options):
    return call(sequence, pending=False, **options)


def explain(*by_rank):
    """None stands for a silent rank."""
    recent = {rank: calls for rank, calls in enumerate(by_rank) if calls is not None}
    return explain_hang(recent, set(range(len(by_rank))) - set(recent))


def test_nothing_pending_names_nothing():
    assert explain([done(3)], [done(4)], [], None) == ([], [])


def test_the_first_pending_collective_counts_when_hosts_run_ahead():
    assert explain([call(5), call(6), call(9)], [call(5)], [done(4)], None) == (
        [2, 3],
        [
            "nccl:all_reduce of [4], collective 5 of group 0, is pending on ranks 0-1",
            "  not reached by rank 2",
            "  no answer from rank 3",
        ],
    )


@pytest.mark.parametrize(
    ("odd", "text"), [(call(5, "broadcast"), "broadcast of [4]"), (call(5, size=8), "of [8]")]
)
def test_the_minority_is_blamed_for_a_mismatch(odd, text):
    blamed, lines = explain([odd], [call(5)], [call(5)], [call(5)])
    assert blamed == [0]
    assert lines[1].startswith("  a different collective on rank 0") and lines[1].endswith(text)


def test_an_even_split_blames_both_sides():
    assert explain(*[[call(5)]] * 2, *[[call(5, "barrier")]] * 2)[0] == [0, 1, 2, 3]


def test_an_uneven_all_to_all_is_no_mismatch():
    blamed, lines = explain(*([call(5, "all_to_all", size=rank)] for rank in range(4)))
    assert (blamed, lines[1:]) == ([], ["  every rank of the group has called it"])


def test_a_rank_that_has_finished_is_not_blamed():
    assert explain([done(6)], [call(5)], [call(5)], [done(4)])[0] == [3]


def test_ranks_outside_a_subgroup_are_not_blamed():
    assert explain([call(1, group="1", ranks=(0, 2, 1))], [], [done(4)], None)[0] == [1]


def test_unknown_members_are_those_with_a_record_of_the_group():
    waiting, behind = (one._replace(ranks=()) for one in (call(5), done(4)))
    assert explain([waiting], [behind], [], None)[0] == [1]


def test_sibling_groups_with_one_name_are_kept_apart():
    low, high = {"group": "1", "ranks": (0, 2, 1)}, {"group": "1", "ranks": (2, 4, 1)}
    ranks = [call(9, **low)], [done(8, **low)], [done(3, **high)], [done(3, **high)]
    assert explain(*ranks)[0] == [1]


def test_a_chain_of_waits_is_followed_to_its_cause():
    pair = call(1, group="1", ranks=(2, 4, 1))
    blamed, lines = explain([call(5)], [call(5)], [done(4), pair], [done(4)])
    assert blamed == [3]
    assert "  not reached by rank 2, waiting in nccl:all_reduce of group 1" in lines


def test_ranks_that_wait_for_each_other_are_both_blamed():
    pair = call(1, group="1", ranks=(2, 4, 1))
    assert explain([call(5)], [call(5)], [done(4), pair], [call(5)])[0] == [2, 3]


def test_a_rank_without_a_record_is_blamed_only_as_a_last_resort():
    assert explain([call(5)], [call(5)], [], [done(4)])[0] == [3]
    assert explain([call(5)], [call(5)], [], [call(5)])[0] == [2]


def test_a_pending_receive_blames_no_bystander():
    assert explain([done(4), call(1, "recv 0<-1")], *[[done(4)]] * 3) == (
        [],
        ["sends or receives are pending", "  on rank 0: nccl:recv 0<-1 of group 0"],
    )


def test_the_text_stays_short_at_4096_ranks():
    def calls(rank):
        node = {"group": str(1 + rank // 8), "ranks": (rank // 8 * 8, rank // 8 * 8 + 8, 1)}
        if rank % 8 == 3:
            return [done(6, **node), call(5, size=rank, ranks=(0, 4096, 1))]
        return None if rank % 64 == 1 else [done(4, ranks=(0, 4096, 1)), call(7, **node)]

    blamed, lines = explain(*map(calls, range(4096)))
    assert set(range(1, 4096, 64)) <= set(blamed)
    assert len(lines) < 30 and len("\n".join(lines)) < 2500
    assert lines[-1] == "other groups with a pending collective: 509"
