"""A rank's child is never that rank, and ranks meet however they were started."""

import json
import sys
from pathlib import Path

import pytest
import torch

import distlog
from distlog.view.demo import torchrun
from tests.support.ranks import free_port, run

pytestmark = pytest.mark.ranks
SCRIPT = Path(__file__).with_name("family.py")
SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
# These ranks set their own variables, and start children before they next call distlog.
needs_named_threads = pytest.mark.skipif(torch.__version__ < "2.11", reason="gloo names no threads")


def check(folder, children):
    job = distlog.read(folder / "run")
    assert (job.series("loss"), job.alerts, job.status) == ({1: 2, 2: 2, 3: 2}, [], "finished")
    notes = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    assert len(notes) == children
    for name, seen in notes.items():
        if name.endswith(("-fork", "evaluator")):
            assert seen == [0, 1, 0], name
            assert distlog.read(folder / name).series("loss") == {1: 100}, name
        else:
            assert seen == [None, int(name[0])], name


def test_children_of_torchruns_ranks(tmp_path):
    run(torchrun(2, SCRIPT, "launched", tmp_path), env=SRUN)
    check(tmp_path, 23)


@needs_named_threads
def test_children_of_mp_spawns_ranks_under_srun(tmp_path):
    run([sys.executable, SCRIPT, "spawner", tmp_path, free_port()], env=SRUN)
    check(tmp_path, 16)


@needs_named_threads
def test_children_of_fabrics_ranks(tmp_path):
    run([sys.executable, SCRIPT, "fabric", tmp_path])
    check(tmp_path, 10)


def test_ranks_behind_a_wrapper_in_python_and_a_shell_meet(tmp_path):
    run(torchrun(2, SCRIPT, "wrapper", tmp_path))
    check(tmp_path, 6)


LAUNCH_AGAIN = """
import os, subprocess, sys
from distlog.job.launchers import launcher_identity

print(*launcher_identity() or ["child"], flush=True)
if len(sys.argv) == 1:
    for changes in ({"MASTER_PORT": "2"}, {"TORCHELASTIC_RUN_ID": "inner"}):
        subprocess.run([*sys.orig_argv, "again"], env=os.environ | changes)
    os.execv(sys.executable, [*sys.orig_argv, "again"])
"""


def test_a_rank_may_launch_a_job_of_its_own_and_replace_itself():
    variables = {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "outer"}
    output = run([sys.executable, "-c", LAUNCH_AGAIN], env=variables)
    assert output.splitlines() == ["1 2 0", "child", "1 2 0", "1 2 0"]
