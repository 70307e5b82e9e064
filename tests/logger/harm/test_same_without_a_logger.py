"""Each program ends, prints and treats its children the same with a Logger as without."""

import json
import os
import re
import subprocess
import sys

import pytest

import distlog
from tests.logger.harm.programs import PROGRAMS
from tests.support.ranks import ROOT

pytestmark = pytest.mark.ranks
# The console's lines, distlog's notices, and what the services' libraries log.
OWN_LINES = re.compile(r"^(\d{4}.\d\d.\d\d |distlog: |wandb: ).*\n", re.M)


@pytest.fixture(scope="module")
def runner():
    command, env = [sys.executable, "-m", "tests.logger.harm.runner"], {"PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | env, **pipes) as process:
        yield process


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(runner, tmp_path, name):
    print(json.dumps([name, str(tmp_path)]), file=runner.stdin, flush=True)
    codes, expected = json.loads(runner.stdout.readline()), PROGRAMS[name]
    output, without = ((tmp_path / way / "output").read_text() for way in ("with", "without"))
    assert (OWN_LINES.sub("", output) if expected.is_chatty else output) == without
    assert codes == [expected.code] * 2, output
    run = distlog.read(tmp_path / "with/run")
    assert (run.series("loss"), run.status) == (expected.rows, expected.status)
    if name.startswith("forks_while"):
        assert [alert.message for alert in run.alerts if alert.kind in ("sink", "media")] == []
        assert "children: {7}" in output
