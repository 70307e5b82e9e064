import pickle
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from distlog import RankMismatchError, RankTimeoutError, StreamingMeans, gather, reduce, spread
from distlog.job.store import group_store
from distlog.primitives.collectives import rollcall
from tests.support.ranks import Job, free_port, on_ranks, raised

pytestmark = pytest.mark.ranks
X = torch.ones(2)

MISMATCHES = {
    "leaf 'y' has shape (*, 2) on ranks 0-1 but (*, 3) on rank 2; only dim 0 may differ": (
        lambda odd: gather({"y": torch.ones(2, 3) if odd else torch.ones(3, 2)})
    ),
    "leaf 'z' is absent on ranks 0-1 but present on rank 2": lambda odd: gather(
        {"y": X} | ({"z": X} if odd else {})
    ),
    "the data is a list of 1 item on ranks 0-1 but an empty list on rank 2; if each item is": (
        lambda odd: gather([] if odd else [X], lists="structure")
    ),
    "leaf 'a.b' is a list of 1 item on ranks 0-1 but a list of 2 items on rank 2": lambda odd: (
        gather({"a.b": [{"x": X}] * (1 + odd)}, lists="structure")
    ),
    "leaf 'y' is a dict on ranks 0-1 but None on rank 2": lambda odd: gather(
        {"y": None if odd else {"x": X}}
    ),
    "the data is a tensor on ranks 0-1 but a dict on rank 2": lambda odd: gather(
        {"x": X} if odd else X
    ),
    "lists is 'structure' on ranks 0-1 but 'batch' on rank 2": lambda odd: gather(
        [1], lists="batch" if odd else None
    ),
    "pad is 0 on ranks 0-1 but 1 on rank 2": lambda odd: gather(X, pad=int(odd)),
    "(*) on ranks 0-1 but (*, 2) on rank 2; give it the same number of axes": lambda odd: gather(
        X[None] if odd else X, pad=0
    ),
    "dtype float32 on ranks 0-1 but int64 on rank 2": lambda odd: gather(X.long() if odd else X),
    "has type tensor on ranks 0-1 but None on rank 2": lambda odd: gather(
        {"y": None if odd else X}
    ),
    "dst is None on ranks 0-1 but 0 on rank 2": lambda odd: gather(X, dst=0 if odd else None),
    "dim is 0 on ranks 0-1 but -1 on rank 2": lambda odd: gather(X, dim=-odd),
    "gather on ranks 0-1 but reduce on rank 2": lambda odd: (reduce if odd else gather)(X),
    "reduce on ranks 0-1 but spread on rank 2": lambda odd: (spread if odd else reduce)(1),
    "op is mean on ranks 0-1 but max on rank 2": lambda odd: reduce(1, op="max" if odd else "mean"),
    "a lone value on ranks 0-1 but a dict on rank 2": lambda odd: reduce({"a": 1} if odd else 1),
    "valid input on ranks 0-1 but [TypeError: gather: the data is a set": lambda odd: gather(
        {1} if odd else X
    ),
}


def disagree(rank):
    errors = []
    for call in MISMATCHES.values():
        errors.append(raised(call, rank == 2))
        assert gather(rank) == [0, 1, 2]  # later calls work
    assert type(raised(reduce, "text")) is TypeError  # a mistake that all made is no mismatch
    with pytest.raises(TypeError, match="group is a list, not a process group"):
        gather(X, group=[0, 1])
    return errors


def test_every_rank_is_told_of_a_mismatch():
    for errors in on_ranks(3, disagree):
        for error, says in zip(errors, MISMATCHES, strict=True):
            assert type(error) is RankMismatchError
            assert says in str(error)


def miss_a_call(rank, absent, earlier_calls):
    rollcall.WARN_AFTER = 0.5
    for _ in range(earlier_calls):
        gather(X)
    error = None if rank == absent else raised(gather, X, timeout=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model(X * rank).backward()
    assert model.module.weight.grad.tolist() == [[1, 1]]  # the process group is unharmed
    error = error or raised(gather, X)  # late, and with the group's long timeout
    assert isinstance(raised(reduce, 1), RankTimeoutError)
    dist.barrier()
    return error


@pytest.mark.parametrize(("absent", "earlier_calls"), [(1, 0), (0, 0), (2, 3)])
def test_an_absent_rank_is_named_and_gets_the_same_verdict(absent, earlier_calls):
    with Job(3, miss_a_call, absent, earlier_calls) as job:
        errors = job.results()
    for rank, error in enumerate(errors):
        assert (type(error), error.missing) == (RankTimeoutError, [absent])
        assert f"rank {absent} did not come within 2 s" in str(error)
        assert (f"has waited 0.5 s for rank {absent}" in job.outputs[rank]) == (rank != absent)
    assert pickle.loads(pickle.dumps(errors[0])).missing == [absent]


def call_again_over_stale_keys(rank):
    """A new RollCall on the same keys is what a restarted job, or a second init, has."""
    for attempt in range(4):
        rollcall._roll_calls.clear()
        if attempt % 2:
            assert reduce(rank + attempt, op="sum") == 1 + 2 * attempt
        else:
            if rank == attempt // 2:
                assert isinstance(raised(reduce, 0, timeout=0.2), RankTimeoutError)
            dist.barrier()
            rollcall.Handshake._stale_until = time.time()  # as a new process has
        dist.barrier()


def test_stale_keys_mislead_no_later_attempt():
    on_ranks(2, call_again_over_stale_keys)


def use_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    column, means = [rank % 2, rank % 2 + 2], StreamingMeans()
    means.update({"rank": rank})
    assert gather(torch.full((900,), rank), group=mesh["dp"]).unique().tolist() == column
    assert reduce(rank, op="sum", group=mesh["dp"]) == sum(column)
    assert reduce(X * rank, op="sum", elementwise=True, group=mesh["dp"])[0] == sum(column)
    assert spread(rank, group=mesh["dp"]).max_rank == column[1]
    assert means.reduce(group=mesh["dp"]) == {"rank": sum(column) / 2}
    with pytest.raises(TypeError, match=r"shape \(2, 2\) with the dimensions \('dp', 'tp'\)"):
        reduce(1, group=mesh)
    pair = DeviceMesh("cpu", [0, 1])
    if rank > 1:
        with pytest.raises(ValueError, match=f"rank {rank} is not a member"):
            gather(X, group=pair)


def test_a_mesh_of_one_dimension_is_a_group():
    on_ranks(4, use_a_mesh)


def share_one_prefix(rank):
    """As the groups that split_group makes do, up to torch 2.9."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    with mock.patch.object(rollcall, "group_store", lambda group: group_store()):
        return [gather(rank + turn, group=groups[rank // 2], timeout=60) for turn in range(3)]


def test_sibling_groups_may_share_a_store_prefix():
    low, high = [[0, 1], [1, 2], [2, 3]], [[2, 3], [3, 4], [4, 5]]
    assert on_ranks(4, share_one_prefix) == [low, low, high, high]


def count_keys(rank):
    counts = []
    for calls in (10, 2000):
        for _ in range(calls):
            reduce(1)
        dist.barrier()
        counts.append(group_store().num_keys())
        dist.barrier()
    return counts


def test_keys_do_not_pile_up():
    for early, late in on_ranks(2, count_keys):
        assert late == early


def get_interrupted(rank):
    reduce(0)
    if rank == 0:
        interrupt = mock.patch.object(
            rollcall.RollCall, "_await_verdict", side_effect=KeyboardInterrupt
        )
        with interrupt, pytest.raises(KeyboardInterrupt):
            reduce(1)
        with pytest.raises(RuntimeError, match="was interrupted"):
            reduce(100)  # and does not get the answer to the call before


def test_an_interrupted_call_never_answers_the_next():
    on_ranks(2, get_interrupted)


def end_with_a_reduce(rank, port):
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
    reduce(0)
    if rank:
        peek = rollcall.peek
        rollcall.peek = lambda *args: time.sleep(0.3) or peek(*args)
    total = reduce(1, op="sum")
    dist.destroy_process_group()
    return total


def test_the_stores_host_may_leave_right_after_a_call():
    assert on_ranks(3, end_with_a_reduce, free_port()) == [3, 3, 3]
