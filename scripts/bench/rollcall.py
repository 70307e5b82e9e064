"""The roll call at 1,024 ranks, beside a bare barrier through the same store.

Each rank is a thread with its own connection to a real TCPStore on loopback. The threads share one
GIL, so a time is the work of all ranks added up, which real ranks would do side by side.
"""

import itertools
import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from distlog.collectives.gathering import posted
from distlog.collectives.gathering.share import Share, checked_options
from distlog.collectives.rollcall import RollCall
from distlog.sinks.formatting import seconds
from scripts.bench.turns import compare, repeated, say, take_turns

RANKS = list(range(1024))
TIMEOUT = 300


def gather_card(rows):
    unset = dict.fromkeys(("length", "index", "dst", "lists", "pad"))
    options = checked_options(RANKS, dim=0, order="rank", **unset)
    data = {"logits": torch.empty(rows, 10), "labels": torch.empty(rows, dtype=torch.long)}
    return json.dumps(["gather", None, [Share(0, None).read(data, None, options), None]])


def main(scratch):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 4 * len(RANKS)), most_files))
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    wait = timedelta(seconds=TIMEOUT)
    stores = [dist.TCPStore("127.0.0.1", server.port, timeout=wait) for _ in RANKS]
    roll_calls = [RollCall(stores[rank], RANKS, rank, TIMEOUT, None) for rank in RANKS]
    cards, turns = [gather_card(rows) for rows in range(30, 37)], itertools.count()

    def attend(rank, turn):
        # Batches differ between ranks and between calls, so no verdict is met twice in a row.
        card = cards[(rank + turn) % len(cards)]
        return roll_calls[rank].attend("gather", card, posted.decide, None)[0] == "agreed"

    def barrier(rank, turn):
        if stores[rank].add(f"barrier/{turn}", 1) == len(RANKS):
            stores[rank].set(f"barrier/{turn}/open", "1")
        return stores[rank].get(f"barrier/{turn}/open") == b"1"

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
