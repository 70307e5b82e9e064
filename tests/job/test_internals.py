"""A private name of torch that moves costs only its feature."""

import ast
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.job import internals
from distlog.job.store import StoreFinder
from distlog.logger.health.probes.flight_recorder import recent_collectives
from tests.support.ranks import on_ranks, raised, run

# distlog's own modules see a torch without the name. torch itself keeps it, since it needs it.
PRIVATE_NAMES = [
    "torch._C._dynamo",
    "torch._C._dynamo.eval_frame._FrameAction",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._distributed_c10d",
    "torch._C._distributed_c10d._dump_fr_trace_json",
    "torch._foreach_norm",
    "dist.distributed_c10d._get_process_group_store",
    "dist.distributed_c10d._world",
]


class Without:
    """Passes for `real`, less the attribute at the end of `path`."""

    def __init__(self, real, path):
        self.real, self.path = real, path

    def __getattr__(self, name):
        if [name] == self.path:
            raise AttributeError(name)
        found = getattr(self.real, name)
        return Without(found, self.path[1:]) if name == self.path[0] else found


def remove(patch, name):
    root, *path = name.split(".")
    patch.setattr(internals, root, Without(getattr(internals, root), path))


@pytest.mark.parametrize("name", [name for name in PRIVATE_NAMES if "_dynamo" in name])
def test_a_call_still_stays_out_of_a_compiled_function(monkeypatch, name):
    remove(monkeypatch, name)
    seen = []

    @internals.skip_tracing
    def record(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    torch.compiler.reset()
    assert torch.compile(lambda x: record(x * 2), backend="eager")(torch.ones(())) == 3
    assert seen == [False]


def test_the_logger_imports_and_records_on_a_torch_that_has_lost_a_name(tmp_path):
    script = """
import sys, torch
vars(torch._C._dynamo.eval_frame).pop("_FrameAction", None)
from distlog import Logger
with Logger(sys.argv[1], sinks=[]) as log:
    log.scalar("loss", 2)
    log.step()
"""
    run([sys.executable, "-c", script, tmp_path])
    assert distlog.read(tmp_path).series("loss") == {1: 2}


def work_without_each_name(rank, folder):
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.grad = torch.tensor([[3.0, 4.0]])
    for name in PRIVATE_NAMES:
        if name.endswith("_store") and not hasattr(dist.ProcessGroup, "get_group_store"):
            continue
        with pytest.MonkeyPatch.context() as patch:
            remove(patch, name)
            assert distlog.gather([rank], group=dist.new_group()) == [0, 1]
            assert all(one.name.startswith("gloo:") for one in recent_collectives(60))
            with distlog.Logger(folder / name, name=name, sinks=[]) as log:
                log.scalar(
                    "norm", distlog.grad_stats(model, depth=1)["grad_norm/total"] * (1 + 2 * rank)
                )
                log.step()
            if rank == 0:
                assert distlog.read(folder / name).series("norm") == {1: 10}, name

    with pytest.MonkeyPatch.context() as patch:
        remove(patch, "dist.distributed_c10d._get_process_group_store")
        patch.delattr(dist.ProcessGroup, "get_group_store", raising=False)
        assert StoreFinder().connect("any", 2, 1) is None
        assert "upgrade distlog" in str(raised(distlog.gather, [rank], group=dist.new_group()))


@pytest.mark.ranks
def test_a_job_gives_the_same_numbers_without_each_name(tmp_path):
    on_ranks(2, work_without_each_name, tmp_path)


def test_cuda_is_asked_in_public_ways(monkeypatch):
    for name in ("_cuda_hasPrimaryContext", "_cuda_getCurrentRawStream"):
        monkeypatch.delattr(torch._C, name, raising=False)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", [0, 512].__getitem__)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda card: SimpleNamespace(cuda_stream=7))
    assert [internals.has_cuda_context(card) for card in (0, 1)] == [False, True]
    assert internals.cuda_stream_handle(1) == 7


def test_objects_that_lack_their_private_attributes():
    assert internals.use_count(object()) == 0
    assert internals.loader_progress(object()) is None
    assert internals.group_timeout(object()) == dist.default_pg_timeout.total_seconds()
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    assert internals.own_members(Without(model, ["_modules"])) == ({}, {"0": model[0]})


def test_no_other_module_reaches_into_torch():
    private = re.compile(r"(torch|dist)(\.\w+)*\._[a-zA-Z]")
    for path in set(Path(distlog.__file__).parent.rglob("*.py")) - {Path(internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                assert not private.match(ast.unparse(node)), (path, node.lineno)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not any(private.match(start + one.name) for one in node.names), path
