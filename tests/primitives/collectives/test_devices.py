"""What the collectives do for an accelerator's backend, with gloo and the CPU standing in."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from distlog import gather
from distlog.primitives.collectives import exchange
from tests.gpu import test_collectives as checks
from tests.support.ranks import needs_fsdp2_on_cpu, on_ranks

pytestmark = pytest.mark.ranks
CPU = torch.device("cpu")


class Remote(torch.Tensor):
    """Claims to be on an accelerator."""

    is_cpu = False


def as_on_nccl():
    return mock.patch.object(exchange, "_accelerator", lambda *args: CPU)


def check_like_the_gpu_test(rank):
    checks.check_host_leaves(rank, CPU, mib=1)
    routes = checks.check_routes(rank, CPU)
    for check in (checks.check_options, checks.check_subgroups, checks.check_reductions):
        check(rank, CPU)
    checks.check_default_device(rank, CPU, "meta")
    return {(dst is not None, name) for dst, made in routes for name in made}


def check_both_backends(rank):
    assert check_like_the_gpu_test(rank) == {
        (False, "all_to_all_single"),
        (False, "all_gather"),
        (True, "all_to_all_single"),
    }
    with as_on_nccl():
        assert check_like_the_gpu_test(rank) == {(False, "all_gather"), (True, "batch_isend_irecv")}


def test_the_gpu_checks_on_gloo():
    on_ranks(2, check_both_backends)


@needs_fsdp2_on_cpu
def test_the_gpu_check_of_grad_stats_on_gloo():
    on_ranks(2, checks.check_grad_stats, CPU, "meta")


def check_pairs(rank):
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        return None
    own = torch.full(([0, 5, 0, 3][rank],), rank).as_subclass(Remote)
    with mock.patch.object(dist, "P2POp", wraps=dist.P2POp) as call, checks.calls_made() as made:
        got = gather(own, dst=3, group=group)
    assert made == {"batch_isend_irecv"}
    assert got.tolist() == [1] * 5 + [3] * 3 if rank == 3 else got is None
    return [one.args[2] for one in call.call_args_list]


def check_pieces(rank):
    whole, wire_sizes = torch.arange(50_000), []
    exchange_whole = exchange._exchange_whole

    def spy(*args):
        received = exchange_whole(*args)
        wire_sizes.append(len(received.buffer))
        return received

    with mock.patch.multiple(exchange, _PIECE=2**14, _SMALL=0, _exchange_whole=spy):
        for sizes in ([12_500] * 4, [49_000, 0, 1, 999], [1001, 1002, 1003, 46_994]):
            own = whole.split(sizes)[rank]
            for dst in (None, 2):
                got = gather({"wide": own, "narrow": own.byte()}, dst=dst)
                if dst in (None, rank):
                    assert got["wide"].equal(whole) and got["narrow"].equal(whole.byte())
    assert 2**14 <= max(wire_sizes) <= 2 * 2**14


def check_device_and_host_leaves(rank):
    def remote(*values):
        return torch.tensor(values).as_subclass(Remote)

    items = [{"box": remote(*range(rank)), "flag": remote(True), "id": torch.tensor(rank)}]
    data = {"x": remote([rank] * (rank + 1)), "host": torch.tensor([rank]), "items": items}
    before = dist.group.WORLD._get_sequence_number_for_group()
    got = gather(data, lists="batch", pad=9, index=[3 - rank])
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 1  # none for host leaves
    assert (got["x"][:, 1].tolist(), got["host"].tolist()) == ([3, 2, 1, 9], [3, 2, 1, 0])
    assert [[value.tolist() for value in item.values()] for item in got["items"]] == [
        [list(range(r)), [True], r] for r in (3, 2, 1, 0)
    ]
    got = gather({"mixed": remote(rank) if rank % 2 else torch.tensor([rank]), "n": rank})
    assert (got["mixed"].tolist(), got["n"]) == ([0, 1, 2, 3], [0, 1, 2, 3])


def check_four_ranks(rank):
    check_device_and_host_leaves(rank)
    with as_on_nccl():
        check_device_and_host_leaves(rank)
        check_pieces(rank)
        return check_pairs(rank)


def test_host_leaves_cross_in_pieces_and_dst_connects_only_its_own_pairs():
    assert on_ranks(4, check_four_ranks) == [None, [3], [3], [1, 2]]
