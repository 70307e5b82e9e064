"""The roll call at 1,024 ranks, beside a bare barrier through the same store.

Each rank is a thread that makes its calls to a real TCPStore on loopback. The threads share one
GIL, so a time is the work of all ranks added up, which real ranks would do side by side.
"""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from distlog.primitives.collectives.gather import checked_options, decide
from distlog.primitives.collectives.gathering.leaves import Share
from distlog.primitives.collectives.rollcall import RollCall
from distlog.sinks.formatting import seconds
from scripts.bench.turns import compare, repeated, say, take_turns

RANKS = list(range(1024))
TIMEOUT = 300


class SharedConnection:
    """A connection for many ranks, since torch looks up a host name for each one that it opens.

    A wait would block it for all of them, so a rank asks the store only once the key is there.
    """

    def __init__(self, port, written):
        self._store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=TIMEOUT))
        self._written = written

    def __getattr__(self, name):
        return getattr(self._store, name)

    def compare_set(self, key, expected, value):
        found = self._store.compare_set(key, expected, value)
        if not expected:
            self._written.setdefault(key, threading.Event()).set()
        return found

    def wait(self, keys, timeout):
        self._written.setdefault(keys[0], threading.Event()).wait(timeout.total_seconds())
        self._store.wait(keys, timeout)


def gather_card(rows):
    unset = dict.fromkeys(("length", "index", "dst", "lists", "pad"))
    options = checked_options(RANKS, dim=0, order="rank", **unset)
    data = {"logits": torch.empty(rows, 10), "labels": torch.empty(rows, dtype=torch.long)}
    return json.dumps(["gather", None, [Share(0, None).read(data, None, options), None]])


def main(scratch):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    written = {}
    leaders, *others = (SharedConnection(server.port, written) for _ in range(5))
    stores = [others[rank % len(others)] if rank else leaders for rank in RANKS]
    roll_calls = [RollCall(stores[rank], RANKS, rank, TIMEOUT, None) for rank in RANKS]
    cards, turns = [gather_card(rows) for rows in range(30, 37)], itertools.count()

    def attend(rank, turn):
        # Batches differ between ranks and between calls, so no verdict is met twice in a row.
        card = cards[(rank + turn) % len(cards)]
        return roll_calls[rank].attend("gather", card, decide, None)[0] == "agreed"

    def barrier(rank, turn):
        if stores[rank].add(f"barrier/{turn}", 1) == len(RANKS):
            stores[rank].compare_set(f"barrier/{turn}/open", "", "1")
        stores[rank].wait([f"barrier/{turn}/open"], timedelta(seconds=TIMEOUT))
        return True

    with ThreadPoolExecutor(len(RANKS)) as threads:

        def on_all(function):
            assert all(threads.map(function, RANKS, itertools.repeat(next(turns))))

        on_all(barrier)  # starts the threads
        began = time.perf_counter()
        on_all(attend)
        say(f"  the first roll call, with its handshake: {seconds(time.perf_counter() - began)}")
        contestants = {
            "distlog": repeated(lambda: on_all(attend), 1),
            "a barrier through the store": repeated(lambda: on_all(barrier), 1),
        }
        results = take_turns(contestants)
    work = f"the roll call of an uneven gather, {len(RANKS):,} simulated ranks"
    compare(work, results, within=["a barrier through the store"])
    judged = [{rank: json.loads(cards[(rank + n) % 7])[2] for rank in RANKS} for n in range(7)]
    began = time.thread_time()
    sizes = [len(decide(one)[0]) for one in judged]
    cost = seconds((time.thread_time() - began) / len(judged))
    say(f"    the last rank makes the plan in {cost}; it has {max(sizes):,} bytes before packing")
