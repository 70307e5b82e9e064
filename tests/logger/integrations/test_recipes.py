"""The recipes for other frameworks, as a user would run them, with their numbers checked."""

import json
import math
import re
import sys

import pytest
import torch

import distlog
from distlog.view.demo import torchrun
from tests.support.ranks import ROOT, needs_fsdp2_on_cpu, on_ranks, run
from tests.test_docs import what_a_script_would_have

pytestmark = pytest.mark.ranks
EXAMPLES = ROOT / "examples"


def test_accelerate_resumes(tmp_path):
    for epochs in (1, 2):
        script = [EXAMPLES / "accelerate_digits.py", "--out", tmp_path, "--epochs", epochs]
        run([*torchrun(2), *script])
    found = distlog.read(tmp_path)
    assert (list(found.series("loss")), found.alerts) == ([10, 20, 23, 30, 40, 46], [])
    assert found.series("total/samples")[46] == 2 * 1440
    correct = sum(found.series(f"val/correct/{digit}")[46] for digit in range(10))
    assert found.series("val/accuracy")[46] == correct / 359 > 0.5


def test_the_trainer_callback_logs_what_trainer_does_at_its_steps(tmp_path):
    for steps in (7, 20):
        script = [EXAMPLES / "trainer_callback.py", "--out", tmp_path, "--steps", steps]
        run([*torchrun(2), *script], env={"HF_HUB_OFFLINE": "1"})
    found = distlog.read(tmp_path)
    logs = json.loads((tmp_path / "checkpoint-20/trainer_state.json").read_text())["log_history"]
    for key, theirs in {"train/loss": "loss", "eval/loss": "eval_loss"}.items():
        assert found.series(key) == {line["step"]: line[theirs] for line in logs if theirs in line}
    assert found.series("eval/perplexity")[20] == math.exp(found.series("eval/loss")[20])
    assert list(found.series("time/step")) == [5, 7, 10, 14, 15, 20]
    assert ([attempt["start_step"] for attempt in found.attempts], found.alerts) == ([0, 7], [])


@needs_fsdp2_on_cpu
def test_fabric_resumes_from_a_sharded_checkpoint(tmp_path):
    for epochs in (1, 2):
        options = ["--out", tmp_path, "--epochs", epochs, "--sharded"]
        run([sys.executable, EXAMPLES / "fabric_digits.py", *options])
    found = distlog.read(tmp_path)
    assert len(list((tmp_path / "last.ckpt").glob("*.distcp"))) == 2
    assert (list(found.series("val/accuracy")), found.alerts) == ([23, 46], [])
    assert found.series("total/samples")[46] == 2 * 1438


def join(rank):
    page = (ROOT / "docs/recipes.md").read_text()
    [code] = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "Join(" in code]
    torch.manual_seed(rank)
    names = what_a_script_would_have()
    exec(code, names)
    torch.distributed.barrier()
    return distlog.read("runs/join")


def test_uneven_inputs_under_join():
    found = on_ranks(2, join)[0]
    assert found.series("total/samples") == {2: 16, 4: 28, 5: 32}
    assert [(row.step, row.ranks) for row in found.rows if row.phase] == [(5, 2)]
    assert found.alerts == []
