"""The recorder on real gloo ranks, and NCCL's at its boundary."""

import json
import os
import pickle
import threading

import msgspec
import pytest
import torch
import torch.distributed as dist

from distlog.logger.health.hangs import explain_hang
from distlog.logger.health.probes import flight_recorder
from distlog.logger.health.probes.flight_recorder import Collective, recent_collectives
from tests.support.ranks import TIMEOUT, processes, until

c10d = torch._C._distributed_c10d
needs_gloo_recorder = pytest.mark.skipif(
    not hasattr(c10d, "_dump_fr_trace_json"), reason="this torch records only NCCL"
)


def rank_main(rank, folder, buffer_size, function):
    os.environ["TORCH_FR_BUFFER_SIZE"] = str(buffer_size)  # it is read once, by the first group
    store = dist.FileStore(str(folder / "store"), 4)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(function(rank, store)))
    os._exit(0)  # a collective is still pending


def on_four_ranks(folder, buffer_size, function):
    ranks = [
        processes.Process(target=rank_main, args=(rank, folder, buffer_size, function))
        for rank in range(4)
    ]
    for process in ranks:
        process.start()
    try:
        until(lambda: all(process.exitcode is not None for process in ranks), TIMEOUT)
    finally:
        for process in ranks:
            process.kill()
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(4)]


def snapshot(rank, store, name):
    """Once every rank has made its calls. It goes through the wire format."""
    for stage in ("called", "read"):
        store.set(f"{name}/{stage}/{rank}", "")
        store.wait([f"{name}/{stage}/{other}" for other in range(4)])
        if stage == "called":
            encoded = json.dumps(recent_collectives(60))
    return msgspec.convert(json.loads(encoded), list[Collective])


def plant_faults(rank, store):
    seen, x = {}, torch.ones(4)
    odd = dist.new_group([1, 3], group_desc="odd")
    for _ in range(20):
        dist.all_reduce(x)

    def settle():
        until(lambda: not any(one.pending for one in recent_collectives(60)))

    settle()
    seen["healthy"] = snapshot(rank, store, "healthy")

    works = [dist.all_reduce(x, async_op=True) for _ in range(10 if rank != 2 else 0)]
    seen["absent"] = snapshot(rank, store, "absent")
    works += [dist.all_reduce(x, async_op=True) for _ in range(10 - len(works))]
    for work in works:
        work.wait()
    settle()

    work = dist.all_reduce(x, group=odd, async_op=True) if rank == 1 else None
    seen["subgroup"] = snapshot(rank, store, "subgroup")
    if rank == 3:
        work = dist.all_reduce(x, group=odd, async_op=True)
    if work:
        work.wait()
    settle()

    # Last, as the group does not recover.
    work = dist.barrier(async_op=True) if rank == 3 else dist.all_reduce(x, async_op=True)
    seen["mismatch"] = snapshot(rank, store, "mismatch")
    return seen


def wait_for_nobody(rank, store):
    dist.all_reduce(torch.ones(4))
    if rank:
        dist.all_reduce(torch.ones(4), async_op=True)
    return snapshot(rank, store, "off")


@pytest.mark.ranks
@needs_gloo_recorder
def test_faults_on_real_ranks_are_named(tmp_path):
    results = on_four_ranks(tmp_path, 100, plant_faults)

    def explain(fault):
        return explain_hang({rank: seen[fault] for rank, seen in enumerate(results)}, [])

    assert explain("healthy") == ([], [])
    assert [one.sequence for one in results[0]["healthy"]] == [20]
    assert [one.sequence for one in results[0]["absent"]] == [21, 22, 23, 30]
    assert explain("absent") == (
        [2],
        [
            "gloo:all_reduce of [4], collective 21 of group 0 (default_pg), "
            "is pending on ranks 0-1, 3",
            "  not reached by rank 2",
        ],
    )
    assert explain("subgroup") == (
        [3],
        [
            "gloo:all_reduce of [4], collective 1 of group 1 (odd), is pending on rank 1",
            "  not reached by rank 3",
        ],
    )
    blamed, lines = explain("mismatch")
    assert (blamed, lines[1:]) == ([3], ["  a different collective on rank 3: gloo:barrier"])


@pytest.mark.ranks
def test_a_recorder_that_is_off_gives_nothing(tmp_path):
    assert on_four_ranks(tmp_path, 0, wait_for_nobody) == [[]] * 4


@pytest.fixture
def nccl(monkeypatch):
    """A process with a context on card 2 of 4. Returns the cards that threads chose."""
    chosen = []
    monkeypatch.delattr(c10d, "_dump_fr_trace_json", raising=False)
    monkeypatch.setattr(c10d, "_dump_nccl_trace_json", lambda *_: DUMP, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda card: card == 2, raising=False)
    return chosen


def entry(sequence, state, name="nccl:all_reduce", transfers=7, **more):
    return {
        "collective_seq_id": sequence,
        "p2p_seq_id": transfers,
        "process_group": ["0", "default_pg"],
        "profiling_name": name,
        "input_sizes": [[4]],
        "is_p2p": "recv" in name or "send" in name,
        "retired": False,
        "state": state,
    } | more


def dump(*entries):
    return json.dumps({"entries": entries}).encode()


DUMP = dump(entry(1, "completed"), entry(2, "scheduled"), entry(2, "started", "nccl:recv 0<-1"))


def explain_dumps(monkeypatch, *dumps):
    recent = {}
    for rank, one in enumerate(dumps):
        monkeypatch.setattr(c10d, "_dump_nccl_trace_json", lambda *_, one=one: one)
        recent[rank] = recent_collectives(60)
    return explain_hang(recent, [])


@pytest.mark.parametrize(
    "finished",
    [
        [  # an uneven all_gather
            *[entry(1, "scheduled", "nccl:_broadcast_oop")] * 4,
            entry(1, "completed", "nccl:coalesced"),
        ],
        *(
            [  # a pipeline's transfers, whose closing entry is marked either way
                entry(1, "completed", transfers=6),
                entry(1, "scheduled", "nccl:send 0->1"),
                entry(1, "scheduled", "nccl:recv 0<-1"),
                entry(1, "completed", "nccl:coalesced", is_p2p=is_p2p),
            ]
            for is_p2p in (True, False)
        ),
        [entry(0, "scheduled", "nccl:broadcast"), entry(1, "completed")],  # the first one raised
    ],
)
def test_what_has_finished_is_never_blamed(nccl, monkeypatch, finished):
    waiting = dump(*finished, entry(2, "started"))
    assert explain_dumps(monkeypatch, waiting, dump(*finished)) == (
        [1],
        [
            "nccl:all_reduce of [4], collective 2 of group 0 (default_pg), is pending on rank 0",
            "  not reached by rank 1",
        ],
    )


def test_a_batch_that_hangs_is_named_by_its_operations(nccl, monkeypatch):
    earlier = [
        entry(1, "scheduled", "nccl:send 0->2", 6),
        entry(1, "completed", "nccl:coalesced", 6),
    ]
    hung = [entry(1, "scheduled", "nccl:recv 0<-1"), entry(1, "started", "nccl:coalesced")]
    assert explain_dumps(monkeypatch, dump(*earlier, *hung)) == (
        [],
        ["sends or receives are pending", "  on rank 0: nccl:recv 0<-1 of group 0 (default_pg)"],
    )


def test_the_inputs_of_an_uneven_gather_are_no_mismatch(nccl, monkeypatch):
    sizes = [[3], [5]]
    calls = (
        entry(1, "scheduled", "nccl2:all_gather", input_sizes=[own], output_sizes=sizes)
        for own in sizes
    )
    blamed, [line] = explain_dumps(monkeypatch, *map(dump, calls))
    assert blamed == [] and line.endswith("is pending on ranks 0-1")


@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy"])
def test_the_buffers_of_the_new_nccl_are_read(monkeypatch, name):
    def dump_buffer(with_entries, only_active, backend="gloo"):
        return dump(entry(3, "scheduled", f"{name}:all_reduce")) if backend == name else b"{}"

    monkeypatch.setattr(c10d, "_dump_fr_trace_json", dump_buffer, raising=False)
    assert recent_collectives(60) == [
        Collective("0", "default_pg", (), 3, f"{name}:all_reduce", ((4,),), True)
    ]


def record_on_another_backend(path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    hook = c10d.FlightRecorderHook.attach(dist.group.WORLD)
    dist.all_reduce(torch.ones(2))
    path.write_bytes(pickle.dumps(recent_collectives(60)))
    hook.remove()


@pytest.mark.ranks
@pytest.mark.skipif(torch.__version__ < "2.15", reason="backends have no buffers of their own")
def test_a_backends_own_buffer_is_read_from_torch_itself(tmp_path):
    process = processes.Process(target=record_on_another_backend, args=(tmp_path / "found",))
    process.start()
    process.join(TIMEOUT)
    assert pickle.loads((tmp_path / "found").read_bytes()) == [
        Collective("0", "default_pg", ((0, 4, 1),), 1, "fake:all_reduce", ((2,),), False)
    ]


def test_nccl_is_read_on_a_card_that_has_a_context(nccl):
    assert recent_collectives(60) == [
        Collective("0", "default_pg", (), 2, "nccl:all_reduce", ((4,),), True),
        Collective("0", "default_pg", (), 7, "nccl:recv 0<-1", ((4,),), True, is_p2p=True),
    ]
    assert nccl == [2]


def test_cuda_is_left_alone_until_the_script_uses_it(nccl, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert (recent_collectives(60), nccl) == ([], [])


def test_a_read_that_hangs_is_given_up_and_not_repeated(nccl, monkeypatch):
    reads, recovered = [], threading.Event()

    def hang(*_):
        reads.append(1)
        recovered.wait(TIMEOUT)
        return DUMP

    monkeypatch.setattr(c10d, "_dump_nccl_trace_json", hang)
    try:
        assert recent_collectives(0.01) == []
        until(lambda: reads)
        assert (recent_collectives(TIMEOUT), reads) == ([], [1])
    finally:
        recovered.set()
    assert len(until(lambda: recent_collectives(60))) == 2


@pytest.mark.parametrize(
    ("ranks", "count"), [([], 0), ([5], 1), (range(3, 4096, 8), 1), ([0, 1, 2, 8, 9, 10, 20], 3)]
)
def test_a_groups_ranks_are_kept_short(ranks, count):
    ranges = flight_recorder._as_ranges(list(ranks))
    assert ([rank for run in ranges for rank in range(*run)], len(ranges)) == (list(ranks), count)
