"""gather, beside Fabric's and a raw all-gather."""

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

    large = torch.rand(4096, 1024)
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

    def raw():
        all_gather(torch.empty(2 * 4096, 1024), large)

    results = take_turns(
        {
            "distlog": repeated(lambda: distlog.gather(large), 4),
            "a raw all-gather": repeated(raw, 4),
        },
        rounds=31,
    )
    compare("gather, 16 MB", results, within=["a raw all-gather"])

    distlog.peak_memory("cpu", reset=True)
    before = resident_mib()
    result_mib = distlog.gather(large).nbytes / 2**20
    extra = distlog.peak_memory("cpu") / 2**20 - before
    say(f"    peak extra memory {extra / result_mib:.2f}x the result, the result included")
