"""A real Logger as the writer of thousands of simulated ranks, over a real TCPStore."""

import collections
import multiprocessing
import os
import queue
import random
import statistics
import time

import msgspec
import torch
import torch.distributed as dist

import distlog
from distlog.job.mesh import Place
from distlog.logger.send import mailbox, messages
from distlog.logger.send.partial import Heading, Partial, Report, Watched
from distlog.primitives.stats import tables
from scripts.bench.turns import default_sinks, say

MEANS = ("loss", *(f"group/metric{i}" for i in range(42)))
SUMS = tuple(f"count{i}" for i in range(4))
WINDOWS, TENSOR_PARALLEL = 7, 8


def window_of(rank, step):
    """50 keys with its times, and what a rank adds: its watched loss, its tokens and its memory."""
    means = tables.table_of("mean", MEANS, [random.random() for _ in MEANS], [32] * len(MEANS))
    report = Report(rank, 10, {"tokens": 1000 * step}, 10, 1 + random.random() / 100)
    report.amounts = {"tokens": 1000.0}
    report.timers = {name: 0.1 + random.random() / 1000 for name in ("data", "forward")}
    report.memory = {"memory/peak_mib": float(rank)}
    report.watched = {"loss": Watched(16.0, 32.0, 10, random.random(), step, None, 1.0)}
    window = Partial(frozenset([rank]), [means, *tables.sums(dict.fromkeys(SUMS, 3))], [report])
    return messages.pack_partial(Heading(step), window)


def messages_of(rank, step, what, serial):
    if what in ("hello", "hello with a mesh"):
        place = Place(("dp", "tp"), divmod(rank, TENSOR_PARALLEL), ("tp",))
        hello = messages.Hello(f"node{rank // 8}", 1, "", "1", place if "mesh" in what else None)
        return [messages.pack(hello)]
    answer = messages.pack(messages.Answer(serial, step, {"tokens": 1000 * step}, False))
    return [window_of(rank, step), answer][: {"window": 1, "checkpoint": 2}.get(what, 0)]


def has_request(store):
    notice = store.get(mailbox.NOTICE_KEY)
    return bool(notice and msgspec.msgpack.decode(notice, type=mailbox.Notice).requests)


def other_ranks(pipe):
    """Hosts the store, and on request fills every other rank's box as its outbox would."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(server.port)
    sent, checkpoints = collections.Counter(), collections.Counter()
    for serial, (prefix, size, step, what) in enumerate(iter(pipe.recv, None), 1):
        store, boxes = dist.PrefixStore(prefix, server), []
        store.wait([mailbox.WELCOME_KEY])
        checkpoints[prefix] += what == "checkpoint"
        state = mailbox.CLOSED if what == "close" else mailbox.CURRENT
        for rank in range(1, size):
            own = messages_of(rank, step, what, checkpoints[prefix])
            frames = tuple(frame for message in own for frame in mailbox.framed(message))
            position = mailbox.Position(step, step, calls=serial)
            box = mailbox.Box(rank.to_bytes(8), state, position, sent[prefix], frames)
            boxes.append(mailbox.pack_box(serial, box))
        sent[prefix] += len(frames)
        if what == "checkpoint":
            pipe.send(None)
            while not has_request(store):
                time.sleep(0.001)
        for rank, box in enumerate(boxes, 1):  # the store is very slow with one huge multi_set
            store.set(mailbox.box_key(rank), box)
        store.append(mailbox.LEFT_KEY, b"." * size * (what == "close"))
        if what != "checkpoint":
            pipe.send(None)


class Rows(distlog.sinks.Memory):
    def __init__(self):
        self.arrived = queue.Queue()

    def write(self, record):
        if isinstance(record, distlog.sinks.Row):
            self.arrived.put(record)


def longest_pause(until):
    """The longest that a loop of tiny torch ops, as in training, was held up."""
    one, longest, last = torch.ones(()), 0, time.perf_counter()
    while not until():
        one.add(1)
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    return longest


def cost_of_fetching(prefix, size):
    """The floor: CPU to fetch every other rank's box, and do nothing with it."""
    client = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store, keys = dist.PrefixStore(prefix, client), list(map(mailbox.box_key, range(1, size)))
    began = time.thread_time()
    for start in range(0, len(keys), 128):
        store.multi_get(keys[start : start + 128])
    return time.thread_time() - began


def measure(directory, size, pipe, mesh=None):
    os.environ["WORLD_SIZE"], rows = str(size), Rows()
    with distlog.Logger(directory, every=1, sinks=[*default_sinks(), rows], mesh=mesh) as log:
        log.text("note", "This starts the Logger.")
        prefix = f"distlog/{log._runtime.options.store_prefix}"

        def others(what):
            pipe.send((prefix, size, log.global_step, what))
            pipe.recv()

        def send_window(what="window"):
            log.scalars(dict.fromkeys(MEANS, 0.5))
            log.step(tokens=1000)
            others(what)

        others("hello with a mesh" if mesh else "hello")
        time.sleep(2 * mailbox.poll_interval(size))
        costs, ratios, pauses, saves = [], [], [], []
        for _ in range(WINDOWS + 1):
            began = time.process_time()
            send_window()
            assert rows.arrived.get().ranks == size
            costs.append(time.process_time() - began)
            ratios.append(costs[-1] / cost_of_fetching(prefix, size))
        for _ in range(WINDOWS):
            send_window()
            pauses.append(longest_pause(rows.arrived.qsize))
            rows.arrived.get()
        for _ in range(WINDOWS):
            send_window("checkpoint")
            began = time.perf_counter()
            log.state_dict()
            saves.append(time.perf_counter() - began)
            assert rows.arrived.get().ranks == size
            time.sleep(0.1)  # for the request to be withdrawn
        others("position")
        began, began_cpu = time.monotonic(), time.process_time()
        for beat in range(1, 4):
            others("position")
            time.sleep(max(began + beat * mailbox.heartbeat_interval(size) - time.monotonic(), 0))
        share = (time.process_time() - began_cpu) / (time.monotonic() - began)
        others("close")
    say(
        f"  {size:5,} ranks{' with a mesh' if mesh else ''}: "
        f"{1000 * statistics.median(costs[1:]):.1f} ms of CPU per window, "
        f"{statistics.median(ratios[1:]):.1f}x that of fetching the boxes; "
        f"positions {share:.1%} of a core; the training thread's longest pause per window "
        f"{1000 * statistics.median(pauses):.1f} ms (worst {1000 * max(pauses):.1f}); "
        f"state_dict() {1000 * statistics.median(saves):.0f} ms"
    )


def main(scratch):
    pipe, far_end = multiprocessing.Pipe()
    others = multiprocessing.get_context("spawn").Process(
        target=other_ranks, args=(far_end,), daemon=True
    )
    others.start()
    os.environ.update(RANK="0", TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(pipe.recv()))
    end = time.monotonic() + 1
    floor = longest_pause(lambda: time.monotonic() > end)
    say(f"  with no Logger, the longest pause in 1 s: {1000 * floor:.1f} ms")
    for size in (64, 512, 4096):
        measure(scratch / str(size), size, pipe)
    measure(scratch / "mesh", 4096, pipe, {"dp": 0, "tp": 0})
    pipe.send(None)
    others.join()
