"""Import time, after torch."""

import os
import subprocess
import sys

from scripts.bench.turns import compare, has, take_turns


def importing(package, cache):
    script = f"import time, torch; t = time.perf_counter(); import {package}"
    command = [sys.executable, "-c", f"{script}; print(time.perf_counter() - t)"]
    # An installed package has bytecode. The round of warming up writes it for both alike.
    env = {**os.environ, "PYTHONPYCACHEPREFIX": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    return lambda: float(subprocess.check_output(command, env=env))


def main(scratch):
    if has("lightning_fabric"):
        packages = ("distlog", "lightning_fabric")
        results = take_turns({name: importing(name, scratch) for name in packages}, 5)
        compare("import distlog", results, faster=["lightning_fabric"])
