"""`distlog show` on a long run, against calling `json.loads` on each line."""

import json
import os
import subprocess
import sys

import numpy as np

from scripts.bench.turns import compare, take_turns

ROWS, KEYS = 20_000, 100
FLOOR = "import json, sys\nfor line in open(sys.argv[1] + '/metrics.jsonl'): json.loads(line)"
# The peak of a child that was forked from this process would start at this process's size.
SHOW = """import sys
from distlog.view.main import main
main(["show", sys.argv[1]])
print(*[line for line in open("/proc/self/status") if "VmHWM" in line], end="")"""


def write_run(directory, rows):
    directory.mkdir()
    attempt = {"attempt": 0, "status": "finished", "started": 1.8e9, "ended": 1.8e9 + rows}
    attempt |= {"start_step": 0, "total_steps": rows, "world_size": 8}
    described = {"format": 1, "id": "bench", "name": "main", "config": {}, "attempts": [attempt]}
    (directory / "run.json").write_text(json.dumps(described))
    keys, random = [f"group{n % 10}/key{n}" for n in range(KEYS)], np.random.default_rng(0)
    with (directory / "metrics.jsonl").open("w") as file:
        for step in range(1, rows + 1):
            row = {"_step": step, "_time": 1.8e9 + step, "_phase": None, "_attempt": 0, "_ranks": 8}
            row.update(zip(keys, random.random(KEYS).tolist(), strict=True))
            print(json.dumps(row, separators=(",", ":")), file=file)
    return directory


def cpu_seconds(script, directory, last_lines):
    # An installed package has bytecode. The round of warming up writes it.
    cache = {"PYTHONPYCACHEPREFIX": str(directory.parent / "cache"), "PYTHONDONTWRITEBYTECODE": ""}

    def once():
        before = os.times()
        output = subprocess.check_output(
            [sys.executable, "-c", script, directory], env=os.environ | cache
        )
        after = os.times()
        last_lines[:] = output.splitlines()[-1:]
        return sum(after[2:4]) - sum(before[2:4])

    return once


def main(scratch):
    for rows, rounds in ((ROWS, 5), (10 * ROWS, 2)):
        directory, peak = write_run(scratch / str(rows), rows), []
        contenders = {
            "distlog": cpu_seconds(SHOW, directory, peak),
            "json.loads": cpu_seconds(FLOOR, directory, []),
        }
        compare(
            f"CPU of show, {rows:,} rows", take_turns(contenders, rounds), within=["json.loads"]
        )
        print(f"    peak memory {int(peak[0].split()[1]) / 1024:.0f} MiB")
