import os
import subprocess

import pytest
import torch
from torch.utils.data import DataLoader

import distlog

SRUN_DAEMON = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", (5, 8, 1)),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1", (3, 4, 1)),
        ("RANK=5 WORLD_SIZE=8 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", (5, 8, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", (0, 1, 0)),  # sbatch with no srun
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_NAME=train", (0, 4, 0)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_NAME=bash", (0, 1, 0)),  # --pty bash
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=4711", (0, 1, 0)),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_NAME=bash", (2, 4, 0)),
        ("RANK=1 WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=4711", (1, 2, 0)),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2, 1)),  # fabric.launch()
        ("LOCAL_RANK=1 NODE_RANK=1 LOCAL_WORLD_SIZE=4 WORLD_SIZE=8", (5, 8, 1)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=2", (2, 3, 2)),
        (f"{SRUN_DAEMON} OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=16", (9, 16, 0)),
        (f"{SRUN_DAEMON} PMI_RANK=9 PMI_SIZE=16 MPI_LOCALRANKID=1", (9, 16, 1)),  # MPICH, Intel
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_RANK=8", (8, 9, 0)),
        ("RANK=5 WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (5, 8, 0)),
        ("LOCAL_RANK=-1 RANK=", (0, 1, 0)),
    ],
)
def test_identity_from_variables(monkeypatch, variables, expected):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert (distlog.rank(), distlog.world_size(), distlog.local_rank()) == expected
    assert distlog.is_rank_zero() == (expected[0] == 0)


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
def test_an_srun_typed_into_sruns_shell_starts_real_ranks(monkeypatch):
    for name, value in {"PROCID": "0", "STEP_NUM_TASKS": "4", "PTY_PORT": "4711"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))
    assert distlog.world_size() == 4
    for ends, expected in ((os.openpty(), 1), (os.pipe()[::-1], 4)):  # a shell; a script
        with subprocess.Popen(["cat"], stdin=ends[1], stderr=subprocess.DEVNULL) as task:
            monkeypatch.setenv("SLURM_TASK_PID", str(task.pid))
            found = distlog.world_size()
            task.kill()
        for end in ends:
            os.close(end)
        assert found == expected


def test_rank_zero_helpers_look_at_each_call(monkeypatch, capsys):
    double = distlog.rank_zero_only(lambda x: 2 * x)
    assert double(2) == 4
    distlog.rank_zero_print("first")
    monkeypatch.setenv("RANK", "1")
    assert double(2) is None
    distlog.rank_zero_print("second")
    assert capsys.readouterr().out == "first\n"


class AsksForItsRank:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return distlog.is_rank_zero(), distlog.rank(), distlog.world_size()


@pytest.mark.ranks
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loader_worker_shards_as_its_rank_but_is_not_rank_zero(monkeypatch, method):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    loader = DataLoader(
        AsksForItsRank(), None, num_workers=1, multiprocessing_context=method, timeout=120
    )
    assert list(loader) == [[False, 0, 4]] * 2


def test_collectives_need_a_group_when_there_are_other_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for call in (distlog.gather, distlog.reduce, distlog.spread):
        with pytest.raises(RuntimeError, match="2 ranks but no process group"):
            call(1.0)


def test_a_compiled_function_may_ask_for_the_rank(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")

    def scale(x):
        return x * distlog.world_size() + distlog.rank() + distlog.is_rank_zero()

    assert torch.compile(scale, fullgraph=True, backend="eager")(torch.ones(())) == 4
