"""What check_replicas costs a rank, and what comparing many ranks costs the writer."""

import hashlib
import itertools
import time

import msgspec
import torch

from distlog.job.mesh import Place
from distlog.logger.health.drift import DriftDetector
from distlog.logger.health.fingerprints import Fingerprinter, Fingerprints
from distlog.sinks.formatting import seconds
from scripts.bench.turns import compare, say, take_turns

RANKS = 4096


def cpu_time(function):
    def contestant():
        began = time.thread_time()
        function()
        return time.thread_time() - began

    return contestant


def main(scratch):
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(512, 8) for _ in range(12)))
    fingerprinter = Fingerprinter(None, world_size=2)

    def sha1():
        return [hashlib.sha1(p.detach().numpy()).digest() for p in model.parameters()]

    own = cpu_time(lambda: fingerprinter.take(model, step=0).finish())
    results = take_turns({"distlog": own, "SHA-1": cpu_time(sha1)})
    size = sum(p.nbytes for p in model.parameters()) / 2**20
    compare(f"fingerprints of a transformer of {size:.0f} MiB", results, within=["SHA-1"])

    def message(part, salt):
        place = Place(("tp",), (part,), ("tp",))
        values = {f"layers.{n}.weight": part + salt for n in range(300)}
        return msgspec.msgpack.encode(Fingerprinter(place, RANKS).take(values, step=0).finish())

    healthy = [message(part, 0) for part in range(8)]
    for work, messages in (
        ("that agree", list(itertools.islice(itertools.cycle(healthy), RANKS))),
        ("that all differ", [message(rank % 8, rank) for rank in range(RANKS)]),
    ):
        detector = DriftDetector(RANKS)
        began = time.thread_time()
        for rank, one in enumerate(messages):
            detector.add(rank, msgspec.msgpack.decode(one, type=Fingerprints), 0.0)
        spent = seconds(time.thread_time() - began)
        say(f"  comparing 300 values on {RANKS:,} ranks {work}: {spent}, {len(one):,} bytes a rank")
