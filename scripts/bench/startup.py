"""Import time, after torch."""

import subprocess
import sys

from scripts.bench.turns import compare, has, take_turns


def importing(package):
    script = f"import time, torch; t = time.perf_counter(); import {package}"
    command = [sys.executable, "-c", f"{script}; print(time.perf_counter() - t)"]
    return lambda: float(subprocess.check_output(command))


def main(scratch):
    if has("lightning_fabric"):
        results = take_turns({name: importing(name) for name in ("distlog", "lightning_fabric")}, 5)
        compare("import distlog", results, faster=["lightning_fabric"])
