"""gather, beside Fabric's, a raw all-gather and all_gather_object."""

import torch
import torch.distributed as dist

import distlog
from scripts.bench.turns import compare, has, make_fabric, repeated, resident_mib, say, take_turns


def main(scratch):
    if has("lightning_fabric"):
        fabric, leaves = make_fabric(), {f"key{i}": torch.rand(32, 64) for i in range(16)}
        results = take_turns(
            {
                "distlog": repeated(lambda: distlog.gather(leaves), 40),
                "fabric.all_gather": repeated(lambda: fabric.all_gather(leaves), 10),
            },
            rounds=31,
        )
        compare("gather, 16 leaves of (32, 64)", results, faster=["fabric.all_gather"])

    # The values change at every call, as in a real loop, so that no verdict is met twice.
    for rows in (32, 320):
        small = torch.rand(rows, 10)
        beside_raw(f"gather, one ({rows}, 10) tensor", lambda small=small: small.add_(1), 40)

    names = [f"sample-{dist.get_rank()}-{number}" for number in range(10_000)]
    peer = repeated(lambda: dist.all_gather_object([None, None], names), 5)
    results = take_turns(
        {"distlog": repeated(lambda: distlog.gather(names), 5), "all_gather_object": peer},
        rounds=31,
    )
    compare("gather, 10,000 short strings", results, within=["all_gather_object"])

    large = torch.rand(4096, 1024)
    beside_raw("gather, 16 MB", lambda: large, 4)

    distlog.peak_memory("cpu", reset=True)
    before = resident_mib()
    result_mib = distlog.gather(large).nbytes / 2**20
    extra = distlog.peak_memory("cpu") / 2**20 - before
    say(f"    peak extra memory {extra / result_mib:.2f}x the result, the result included")


def beside_raw(work, next_batch, times):
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    rows, columns = next_batch().shape
    contestants = {
        "distlog": lambda: distlog.gather(next_batch()),
        "a raw all-gather": lambda: all_gather(torch.empty(2 * rows, columns), next_batch()),
    }
    results = take_turns({name: repeated(f, times) for name, f in contestants.items()}, rounds=31)
    compare(work, results, within=["a raw all-gather"])
