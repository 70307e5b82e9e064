import gc

import msgspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from distlog.job.mesh import Place, check_mesh, place_of, visible_copies
from tests.support.ranks import on_ranks, raised


@pytest.fixture
def sixteen_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "16")


@pytest.mark.parametrize(
    ("mesh", "same_data", "replica", "stage", "model_part"),
    [
        ({"pp": 1, "dp": 2, "tp": 0}, None, (2,), (1,), (1, 0)),
        ({"data_parallel": 2, "tensor_parallel": np.int64(1)}, None, (2,), (), (1,)),
        ({"DP": 2, "TP": 1}, None, (2,), (), (1,)),
        ({"dp_replicate": 1, "dp_shard": 3}, None, (1, 3), (), ()),
        ({"dp": 2, "cp": 1, "tp": 0}, ["tp", "cp"], (2,), (), (0,)),
        ({"dp": 2, "cp": 1, "tp": 0}, "tp", (2, 1), (), (0,)),
        ({"dp": 2, "ep": 1}, (), (2, 1), (), (1,)),
        ({"dp": 2, "model": 1}, {"model"}, (2,), (), (1,)),
    ],
)
def test_what_a_place_shares(sixteen_ranks, mesh, same_data, replica, stage, model_part):
    check_mesh(mesh, same_data)
    place = place_of(lambda: mesh, same_data)
    assert (place.replica, place.stage, place.model_part) == (replica, stage, model_part)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(place), type=Place) == place


@pytest.mark.parametrize(
    ("mesh", "same_data", "words"),
    [
        ({"dp": 0, "cp": 1, "tp": 0}, None, r"'cp'.*same_data=\['tp', 'cp'\].*same_data=\['tp'\]"),
        ({"dp": 0, "tp": 1}, ["pt"], r"has 'pt', but the mesh has only \('dp', 'tp'\)"),
        ({"dp": 0, "tp": 1}, iter(["tp"]), "pass a list of names"),
        ({"dp": 0, "tp": 1}, [1], "the name 1"),
        ({"dp": -1}, None, r"mesh\['dp'\] must be at least 0, not -1"),
        ({"dp": 0.5}, None, "must be an integer, not float"),
        ({}, None, "empty"),
        ((2, 2), None, "mesh is a tuple"),
        (None, ["tp"], "pass mesh= too"),
    ],
)
def test_a_wrong_mesh_raises_before_the_job_exists(mesh, same_data, words):
    with pytest.raises((TypeError, ValueError), match=words):
        check_mesh(mesh, same_data)


@pytest.mark.parametrize(
    ("mesh", "words"),
    [({"dp": 4, "tp": 4}, "not the sizes"), (lambda: None, "mesh is a NoneType")],
)
def test_other_mistakes_raise_when_it_does(sixteen_ranks, mesh, words):
    check_mesh(mesh, None)
    with pytest.raises((TypeError, ValueError), match=words):
        place_of(mesh, None)


def _real_meshes(rank):
    from torch.distributed.pipelining import PipelineStage

    def mesh_of(**sizes):
        return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    seen = {}
    mesh_of(dp_replicate=2, dp_shard=2, tp=1)
    seen["data alone"] = visible_copies()
    stage = PipelineStage(torch.nn.Linear(1, 1), rank, 4, torch.device("cpu"))
    seen["pipeline"] = visible_copies()
    del stage
    gc.collect()
    whole = mesh_of(tp=4)
    seen["whole job"] = visible_copies()
    mesh = mesh_of(dp=2, cp=1, tp=2)
    seen["slice"] = visible_copies()
    half = DeviceMesh("cpu", [0, 1], mesh_dim_names=("tp",))
    wrong = [mesh["tp"], half, init_device_mesh("cpu", (2, 2)), mesh_of(dp=2, cp=2)]
    dist.barrier()
    errors = [str(raised(check_mesh, one, None)) for one in wrong]
    return place_of(mesh, None), place_of(whole, None), seen, errors


@pytest.mark.ranks
def test_real_meshes():
    for rank, (place, whole, seen, errors) in enumerate(on_ranks(4, _real_meshes)):
        assert place.text == f"dp={rank // 2}, cp=0, tp={rank % 2}"
        assert (place.replica, whole.replica) == ((rank // 2, 0), ())
        assert seen == {
            "data alone": None,
            "pipeline": ("pp", (0, 1, 2, 3)),
            "whole job": ("tp", (0, 1, 2, 3)),
            "slice": ("tp", (2, 3) if rank > 1 else (0, 1)),
        }
        assert all("has 2 of the job's 4 ranks" in error for error in errors[:2])
        assert "mesh_dim_names=" in errors[2]
        assert "same_data=['cp']" in errors[3]
