"""A real Logger as the writer of thousands of simulated ranks, over a real TCPStore."""

import multiprocessing
import os
import queue
import random
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist

import distlog
from distlog.logger.send import mailbox, messages
from distlog.logger.send.partial import Heading, Position, Rule, WindowId
from distlog.logger.send.partials import partial_of
from distlog.primitives.stats.tables import Table
from scripts.bench.turns import default_sinks, say

KEYS = ("loss", *(f"group/metric{i}" for i in range(46)))
TIMES = ["time/data", "time/forward", "time/step"]
WINDOWS = 7


def window_of(rank, step):
    """50 keys, and what a rank adds to them: its watched loss, its steps and its memory."""
    states = np.stack([np.random.random(len(KEYS)), np.full(len(KEYS), 32.0)], 1)[None]
    measures = {(Rule.TIME, key): (1 + random.random() / 100, 10) for key in TIMES}
    measures[Rule.OWN, "loss"], measures[Rule.HIGHEST, "loss"] = (16, 32), (random.random(), step)
    measures[Rule.STEPS, ""], measures[Rule.PEAK, "memory/peak_mib"] = (10, 0), (rank, 0)
    window = partial_of(rank, [Table("mean", KEYS, states)], measures)
    return messages.pack_window(Heading(WindowId(step)), window)


def other_ranks(pipe):
    """Hosts the store, and on request fills every other rank's box as its outbox would."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(server.port)
    for serial, (prefix, size, step, with_window) in enumerate(iter(pipe.recv, None), 1):
        store, boxes = dist.PrefixStore(prefix, server), []
        store.wait([mailbox.WELCOME_KEY])
        for rank in range(1, size):
            frames = mailbox.framed(window_of(rank, step)) if with_window else []
            state = mailbox.CLOSED if with_window is None else mailbox.CURRENT
            position, first = Position(step, step, calls=serial), step - len(frames)
            box = mailbox.Box(rank.to_bytes(8), state, position, first, frames)
            boxes.append(mailbox.pack_box(serial, box))
        for rank, box in enumerate(boxes, 1):  # the store is very slow with one huge multi_set
            store.set(mailbox.box_key(rank), box)
        store.append(mailbox.LEFT_KEY, b"." * size * (with_window is None))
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


def measure(directory, size, pipe):
    os.environ["WORLD_SIZE"], rows = str(size), Rows()
    with distlog.Logger(directory, every=1, sinks=[*default_sinks(), rows]) as log:

        def others(with_window):
            pipe.send((f"distlog/{log._runtime.prefix}", size, log.global_step, with_window))
            pipe.recv()

        def send_window():
            log.scalars(dict.fromkeys(KEYS, 0.5))
            log.step()
            others(True)

        costs, pauses = [], []
        for _ in range(WINDOWS + 1):
            began = time.process_time()
            send_window()
            assert rows.arrived.get().ranks == size
            costs.append(time.process_time() - began)
        for _ in range(WINDOWS):
            send_window()
            pauses.append(longest_pause(rows.arrived.qsize))
            rows.arrived.get()
        others(False)
        began, began_cpu = time.monotonic(), time.process_time()
        for beat in range(1, 5):
            others(False)
            time.sleep(max(began + beat * mailbox.heartbeat_interval(size) - time.monotonic(), 0))
        share = (time.process_time() - began_cpu) / (time.monotonic() - began)
        others(None)
    say(
        f"  {size:5,} ranks: {1000 * statistics.median(costs[1:]):.1f} ms of CPU per window; "
        f"positions {share:.1%} of a core; the training thread's longest pause per window "
        f"{1000 * statistics.median(pauses):.1f} ms (worst {1000 * max(pauses):.1f})"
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
    pipe.send(None)
    others.join()
