"""A real job hangs, and the stall report says in what, and because of whom."""

import ctypes
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.logs import alerts, quiet, train, written
from tests.support.ranks import Job, until

pytestmark = pytest.mark.ranks
needs_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"),
    reason="this torch has no Flight Recorder for gloo",
)


def read_a_batch():
    time.sleep(100)


def backward_hook(argument):
    time.sleep(100)


def wait_for_a_native_thread():
    """The CPU has no autograd thread, so this starts one as C++ would."""
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(backward_hook)
    libc.pthread_create(ctypes.byref(thread), None, function, None)
    libc.pthread_join(thread, None)


ODD_ONE = {
    "absent": read_a_batch,
    "in another collective": lambda: dist.broadcast(torch.ones(8), 0),
    "on a native thread": wait_for_a_native_thread,
}


def hang(rank, directory, fault):
    log = quiet(directory, stall_after=2)
    while not Path("hang").exists():  # busy until all have started, however long that takes
        log.scalar("busy", 1)
        time.sleep(0.05)
        if not log.global_step:
            train(log, 3)
    dist.all_reduce(torch.ones(8))
    ODD_ONE[fault]() if rank == 2 else dist.all_reduce(torch.ones(8))


def report(directory, fault, entries):
    with Job(4, hang, directory, fault, env={"TORCH_FR_BUFFER_SIZE": str(entries)}) as job:
        until(lambda: len(written(directory)) == 3)
        (job.folder / "hang").touch()
        # The report reaches the disk with the stacks alone first, and then in full.
        until(lambda: any("pending" in one.message or not entries for one in alerts(directory)))
        [alert] = alerts(directory)
    assert (alert.kind, alert.ranks) == ("stall", (2,))
    return alert.message


PENDING = r"gloo:all_reduce of \[8\], collective 2 of group 0.*, is pending on ranks 0-1, 3\n"


@needs_recorder
def test_an_absent_rank(tmp_path):
    message = report(tmp_path, "absent", 100)
    assert re.search(PENDING + "  not reached by rank 2\nrank 2 on ", message)
    assert message.index("in read_a_batch") < message.index("in all_reduce")


@needs_recorder
def test_mismatched_collectives(tmp_path):
    message = report(tmp_path, "in another collective", 100)
    assert re.search(PENDING + r"  a different collective on rank 2: gloo:broadcast", message)


def test_a_native_threads_stack_with_the_recorder_off(tmp_path):
    message = report(tmp_path, "on a native thread", 0)
    assert "pending" not in message
    order = "in wait_for_a_native_thread.*on a native thread.*in backward_hook.*ranks 0-1, 3 on"
    assert re.search(order, message, re.DOTALL)
