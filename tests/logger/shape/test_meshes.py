"""Four ranks, of which two and two are copies, against one process that logs each sample once."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distlog
from tests.support.fake_device import FakeDevice
from tests.support.logs import alerts, quiet, written
from tests.support.no_reads import no_reads
from tests.support.ranks import needs_fsdp2_on_cpu, on_ranks

pytestmark = pytest.mark.ranks
CASES = []


def case(function):
    """Runs on each rank of one launch, as `function(rank, directory)`, in the file's order.

    A `tp` or `pp` dimension stays visible to later Loggers, so cases without one come first.
    """
    CASES.append(function)
    return function


def run_cases(rank, folder):
    results = {}
    for function in CASES:
        results[function.__name__] = function(rank, folder / function.__name__)
        dist.barrier()
    return results


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Gives a case's directory, and what it returned on each rank."""
    folder = tmp_path_factory.mktemp("meshes")
    results = on_ranks(4, run_cases, folder)
    return lambda case: (folder / case.__name__, [own[case.__name__] for own in results])


def device_mesh(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def samples(replica, step):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return torch.randint(1, 50, (3 + 4 * replica + step,), generator=generator).double()


def record(log, values, **where):
    log.scalar("mean", values, **where)
    log.scalar("sum", values, op="sum", **where)
    log.scalar("max", values, op="max", **where)
    log.scalar("odd", values, op="sum", by=values.long() % 2, names=["no", "yes"], **where)
    log.distribution("spread", values, **where)


def program(log, replicas, gives=lambda step: True):
    """A copy that gives nothing stands for a pipeline's first stage."""
    for step in range(1, 5):
        values = torch.cat([samples(replica, step) for replica in replicas])
        if gives(step):
            record(log, values)
            log.step(samples=len(values), tokens=values.sum().long())
        else:
            log.step()
    with log.phase("val") as val:
        if gives(4):
            record(log, values + 1)
    if gives(4):
        record(log, values + 2, step=100)
    return val


def numbers(directory):
    run = distlog.read(directory)
    found = {(key, row.step): value for row in run.rows for key, value in row.values.items()}
    timed = ("time/", "val/time/", "rate/", "memory/")
    histograms = {(event.key, event.step): sum(event.counts) for event in run.events}
    return {at: value for at, value in found.items() if not at[0].startswith(timed)}, histograms


def perturb(model, name):
    weight = model.get_parameter(name).detach()
    (weight.to_local() if hasattr(weight, "to_local") else weight).view(-1)[0] += 1e-4


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))


def train_and_check(log, model, replica, fault=lambda step: None):
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    torch.manual_seed(replica)
    for step in range(1, 5):
        model(torch.randn(5, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        log.step()
        fault(step)
        log.check_replicas(model)
        log.check_replicas({"lr": optimizer.param_groups[0]["lr"], "step": step})


def healthy_then_faulty(rank, directory, make_model, replica, name, **options):
    with quiet(directory / "healthy", **options) as log:
        train_and_check(log, make_model(), replica)
    model = make_model()
    with quiet(directory / "faulty", **options) as log:
        train_and_check(log, model, replica, lambda n: (n, rank) == (2, 3) and perturb(model, name))


def drifts(directory):
    assert alerts(directory / "healthy") == []
    [alert] = alerts(directory / "faulty")
    assert (alert.kind, alert.step) == ("drift", 2)
    return list(alert.ranks), alert.message


@case
def ddp(rank, directory):
    def make():
        return nn.parallel.DistributedDataParallel(small_model(), broadcast_buffers=False)

    healthy_then_faulty(rank, directory, make, rank, "module.2.weight")
    with quiet(directory / "rates") as log:
        log.check_replicas({"lr": 0.2 if rank == 0 else 0.1})
    with quiet(directory / "some ranks") as log:
        log.step()
        if rank in (1, 2):
            log.check_replicas({"seed": rank})


def test_drift_under_ddp(ran):
    directory, _ = ran(ddp)
    ranks, message = drifts(directory)
    assert (ranks, message.endswith("differs from its replicas in '2.weight'")) == ([3], True)
    for name, expected in (("rates", (0,)), ("some ranks", (1, 2))):
        assert [(one.kind, one.ranks) for one in alerts(directory / name)] == [("drift", expected)]


@case
def on_a_device(rank, directory):
    """Its fingerprints arrive only while the Logger is closing."""
    with pytest.MonkeyPatch.context() as patch:
        device = FakeDevice(patch)
        with quiet(directory) as log:
            with no_reads():
                log.check_replicas({"weight": torch.full((1000,), float(rank == 2))})
            late = threading.Timer(0.3, device.stream.run)
            late.start()
        late.join()


def test_fingerprints_travel_from_a_device_without_a_wait(ran):
    directory, _ = ran(on_a_device)
    assert [(one.kind, one.ranks) for one in alerts(directory)] == [("drift", (2,))]


@case
def hsdp(rank, directory):
    from torch.distributed.fsdp import fully_shard

    if needs_fsdp2_on_cpu.args[0]:
        return
    mesh = device_mesh(dp_replicate=2, dp_shard=2)
    for name, options in (("plain", {}), ("mesh", {"mesh": mesh})):
        healthy_then_faulty(
            rank,
            directory / name,
            lambda: fully_shard(small_model(), mesh=mesh),
            rank,
            "0.bias",
            **options,
        )
    with quiet(directory / "fsdp") as log:
        train_and_check(log, fully_shard(small_model(), mesh=device_mesh(dp=4)), rank)


@needs_fsdp2_on_cpu
def test_drift_under_hsdp(ran):
    directory, _ = ran(hsdp)
    assert [drifts(directory / name)[0] for name in ("plain", "mesh")] == [[1, 3]] * 2
    assert alerts(directory / "fsdp") == []


@case
def replicated_dtensors(rank, directory):
    from torch.distributed.tensor import DTensor, Replicate

    square = device_mesh(dp_replicate=2, dp_shard=2)

    def five(mesh):
        return DTensor.from_local(torch.tensor(5.0), mesh, [Replicate()] * mesh.ndim)

    for name, mesh in (("plain", None), ("mesh", {"dp": rank // 2, "tp": rank % 2})):
        with quiet(directory / name, mesh=mesh) as log:
            log.scalar("whole", five(square), op="sum")
            log.scalars({"pairs": five(square["dp_shard"]), "plain": 1}, op="sum")
            log.scalar("mean", five(square))
            log.distribution("spread", five(square))
            log.step(tokens=five(square).long())
            with log.phase("val") as val:
                log.scalar("whole", five(square), op="sum")
        assert val.reduce() == {"val/whole": 5}


def test_a_replicated_dtensor_counts_once(ran):
    directory, _ = ran(replicated_dtensors)
    for name, plain in (("plain", 4), ("mesh", 2)):
        keys = "whole", "pairs", "plain", "mean", "spread/count", "total/tokens", "val/whole"
        found = [written(directory / name, key)[1] for key in keys]
        assert (found, alerts(directory / name)) == ([5, 10, plain, 5, 1, 5, 5], []), name


@case
def equal_counts_of_plain_replicas(rank, directory):
    with quiet(directory) as log:
        for _ in range(3):
            log.step(tokens=100)


def test_plain_data_parallelism_gives_no_alert(ran):
    directory, _ = ran(equal_counts_of_plain_replicas)
    assert (written(directory, "total/tokens")[3], alerts(directory)) == (1200, [])


GIVERS = {
    "all": lambda rank, step: True,
    "last stage": lambda rank, step: rank % 2 == 1,
    "uneven": lambda rank, step: rank != 2,
}


@case
def counted_once(rank, directory):
    coordinates = {"dp": rank // 2, "cp": rank % 2}
    options = {
        "all": {"mesh": device_mesh(dp=2, tp=2)},
        "last stage": {"mesh": lambda: device_mesh(data_parallel=2, pipeline_parallel=2)},
        "uneven": {"mesh": coordinates, "same_data": ["cp"]},
    }
    results = {}
    for name, gives in GIVERS.items():
        with quiet(directory / name, every=2, **options[name]) as log:
            val = program(log, [rank // 2], lambda step, gives=gives: gives(rank, step))
            results[name] = val.reduce(), log.state_dict()
    return results


@pytest.mark.parametrize("name", GIVERS)
def test_copies_count_once(ran, tmp_path, name):
    directory, results = ran(counted_once)
    with quiet(tmp_path / "alone", every=2) as log:
        reduced = program(log, [0, 1]).reduce()
    expected, histograms = numbers(tmp_path / "alone")
    assert numbers(directory / name) == (pytest.approx(expected, rel=1e-12), histograms)
    assert alerts(directory / name) == []
    for rank, own in enumerate(results):
        assert own[name][0] == pytest.approx(reduced, rel=1e-12)
        with quiet(tmp_path / str(rank)) as log:
            log.load_state_dict(own[name][1])
            log.step(tokens=0)
        assert written(tmp_path / str(rank), "total/tokens") == {5: expected["total/tokens", 4]}


@case
def doubtful_counts(rank, directory):
    mesh = device_mesh(dp=2, tp=2)
    lies = {
        "differing": {"mesh": mesh},
        "no mesh": {},
        "a slice": {"mesh": {"tp": rank % 2}},
        "other names": {"mesh": {"dp": rank // 2, "tp" if rank else "shard": rank % 2}},
    }
    for name, options in lies.items():
        with quiet(directory / name, **options) as log:
            for _ in range(3):
                log.scalar("dropped", 7 + (rank == 3 and name == "differing"), op="sum")
                log.step(tokens=100)
    with quiet(directory / "sums alone") as log, log.phase("val"):
        log.scalar("correct", 3 + rank // 2, op="sum")
    with quiet(directory / "guarded") as log:
        for _ in range(3):
            log.scalar("loss", 1.0)
            log.scalars({"own": rank + 1, "none": 0, "guarded": 5 * (rank % 2)}, op="sum")
            log.step(tokens=100 if rank % 2 == 0 else 0, flops=6e9)


def test_doubtful_counts_give_one_alert(ran):
    directory, _ = ran(doubtful_counts)
    for name, words in {
        "differing": ("'dropped'", "dp=1"),
        "no mesh": ("'tp'", "mesh="),
        "sums alone": ("'val/correct'", "mesh="),
        "a slice": ("(tp=", "same place"),
        "other names": ("'shard'", "'tp'"),
    }.items():
        [alert] = alerts(directory / name)
        assert alert.kind == "mesh"
        assert all(word in alert.message for word in words), alert.message
    assert alerts(directory / "guarded") == []


@case
def tensor_parallel(rank, directory):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = device_mesh(dp=2, tp=2)

    def make():
        plan = {"0": ColwiseParallel(output_layouts=Replicate())}
        model = parallelize_module(small_model(), mesh["tp"], plan)
        model.by_hand = nn.Parameter(torch.full((2,), float(rank % 2)))  # as Megatron shards
        return model

    for name in ("0.weight", "2.weight"):
        healthy_then_faulty(rank, directory / name, make, 0, name, mesh=mesh)


def test_drift_under_tensor_parallelism(ran):
    directory, _ = ran(tensor_parallel)
    for name in ("0.weight", "2.weight"):
        ranks, message = drifts(directory / name)
        assert (ranks, "tp=1" in message, repr(name) in message) == ([1, 3], True, True)


@case
def pipeline(rank, directory):
    mesh = device_mesh(dp=2, pp=2)
    stage = nn.Linear(2, 2)
    nn.init.constant_(stage.weight, rank % 2), nn.init.zeros_(stage.bias)
    with quiet(directory / "no mesh") as log:
        log.check_replicas(stage)
    with quiet(directory / "heavy", mesh=mesh, every=2) as log:
        for _ in range(12):
            with log.timer("forward"):
                time.sleep(0.1 * (rank % 2))
            dist.barrier()
            log.check_replicas(stage)
            log.step()


def test_a_healthy_pipeline_whose_last_stage_is_heavier(ran):
    directory, _ = ran(pipeline)
    assert alerts(directory / "no mesh") == alerts(directory / "heavy") == []


def test_a_wrong_mesh_raises_from_the_constructor(tmp_path):
    with pytest.raises(ValueError, match="'cp'"):
        quiet(tmp_path, mesh={"dp": 0, "cp": 0})
    with (
        pytest.raises(TypeError, match="mesh is a NoneType"),
        quiet(tmp_path, mesh=lambda: None) as log,
    ):
        log.step()
