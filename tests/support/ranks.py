"""Real processes over gloo on loopback. They fork from a server that has already imported torch."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
TIMEOUT = 120

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["distlog.sinks.event_file", "pytest", "torch._dynamo", "einops"])

needs_fsdp2_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch runs FSDP2 only on a GPU"
)


def until(condition, timeout=60):
    """Wait for something that is certain to happen, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def _serve_store(port_file):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    _write(port_file, store.port)
    time.sleep(3 * TIMEOUT)


def _write(path, value):
    path.with_suffix(".new").write_bytes(pickle.dumps(value))
    path.with_suffix(".new").rename(path)


def _rank_main(function, args, rank, size, port, folder, backend, env):
    os.environ.update(env)
    output = os.open(folder / f"{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    os.chdir(folder)
    wait = timedelta(seconds=TIMEOUT)
    store = dist.TCPStore("127.0.0.1", port, timeout=wait)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=wait)
    store.set(f"ready/{rank}", "")
    store.wait([f"ready/{other}" for other in range(size)])
    _write(folder / f"{rank}.result", function(rank, *args))


class Job:
    """Runs `function(rank, *args)` on each rank. The store is a process too, as under torchrun."""

    def __init__(self, size, function, *args, backend="gloo", port=None, env=()):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self.store, self.port = None, port
        if port is None:
            self.store = processes.Process(target=_serve_store, args=(self.folder / "port",))
            self.store.start()
            until((self.folder / "port").exists)
            self.port = pickle.loads((self.folder / "port").read_bytes())
        self.ranks = [
            processes.Process(
                target=_rank_main,
                args=(function, args, rank, size, self.port, self.folder, backend, env),
            )
            for rank in range(size)
        ]
        for process in self.ranks:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        for process in filter(None, [*self.ranks, self.store]):
            process.kill()
            process.join()
        self.outputs = [self.output(rank) for rank in range(len(self.ranks))]
        for rank, text in enumerate(self.outputs):
            print(f"--- rank {rank} ---\n{text[-6000:]}")  # pytest shows it on failure
        self._scratch.cleanup()

    def output(self, rank):
        path = self.folder / f"{rank}.txt"
        return path.read_text() if path.exists() else ""

    def wait(self, ranks=None, timeout=TIMEOUT):
        """The exit codes."""
        chosen = self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]
        until(lambda: all(process.exitcode is not None for process in chosen), timeout)
        return [process.exitcode for process in chosen]

    def results(self, ranks=None):
        ranks = range(len(self.ranks)) if ranks is None else ranks
        assert self.wait(ranks) == [0] * len(ranks)
        return [pickle.loads((self.folder / f"{rank}.result").read_bytes()) for rank in ranks]


def on_ranks(size, function, *args, backend="gloo"):
    with Job(size, _then_leave_together, function, *args, backend=backend) as job:
        return job.results()


def _then_leave_together(rank, function, *args):
    result = function(rank, *args)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    return result


def raised(function, *args, **kwargs):
    """The error, so that a rank can hand it to the test."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        return error
    return None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(command, **options):
    """In a process group of its own, so that a test that fails leaves no rank behind."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    return subprocess.Popen(
        list(map(str, command)),
        env=env,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        **options,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=2 * TIMEOUT)[0]
    except BaseException:
        os.killpg(process.pid, 15)  # torchrun passes it on to its workers
        raise
    assert process.returncode == status, output
    return output


def run(command, status=0, **options):
    return finish(launch(command, **options), status)
