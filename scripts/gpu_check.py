"""What scripts/gpu-check runs."""

import importlib.util
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

NEEDED = "torch numpy einops imageio PIL msgspec rich tensorboard xxhash pytest".split()
TESTS_LIMIT, BENCHMARK_LIMIT = 360, 200  # seconds, so that the whole stays under ten minutes


def run(limit, *arguments):
    """Whether it succeeded, and what it printed."""
    command = [sys.executable, "-u", "-m", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired as expired:
        return False, f"{(expired.stdout or b'').decode()}\nstopped after {limit} s"
    return not done.returncode, (done.stdout + done.stderr * bool(done.returncode)).decode()


def outcomes(report):
    """For each test, with its cases taken together: "FAILED", "ok" or why it was skipped."""
    found = {}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        name = case.get("name").partition("[")[0].removeprefix("test_").replace("_", " ")
        outcome = "ok"
        if (skipped := case.find("skipped")) is not None:
            outcome = f"skipped: {skipped.get('message')}"
        elif case.find("failure") is not None or case.find("error") is not None:
            outcome = "FAILED"
        found.setdefault(name, {})[outcome] = None
    return {name: "FAILED" if "FAILED" in all_ else ", ".join(all_) for name, all_ in found.items()}


def main():
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"gpu-check: {sys.executable} lacks {', '.join(missing)}, so no card was checked; "
            "run `pip install . pytest` in this clone, or set PYTHON to another interpreter"
        )
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} finds no CUDA card, so nothing was checked")
    began = time.monotonic()
    print("Running the GPU tests, and then the benchmark ...", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        options = "-q", "-m", "gpu", "--tb=short", f"--junitxml={report}", *sys.argv[1:]
        passed, output = run(TESTS_LIMIT, "pytest", "tests/gpu", *options)
        table = outcomes(report)
    if not passed:
        print(output)
    measured, figures = run(BENCHMARK_LIMIT, "scripts.bench", "--worker", "gpu")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"\n{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}, ", end="")
    print(f"Python {platform.python_version()}\n\n| Check | Result |\n|---|---|")
    for name, outcome in table.items():
        print(f"| {name} | {outcome} |")
    print(f"\n```\n{figures.rstrip()}\n```")
    verdict = "passed" if passed and measured else "FAILED"
    print(f"\ngpu-check {verdict} in {time.monotonic() - began:.0f} s")
    sys.exit(verdict != "passed")


if __name__ == "__main__":
    main()
