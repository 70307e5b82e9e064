"""A rank, its wrapper and its children: family.py ROLE DIRECTORY [NAME].

Each notes in a file what it takes itself for. A child that is started as a new program asks
`launchers` alone, which saves it torch's import.
"""

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROLE, FOLDER = sys.argv[1], Path(sys.argv[2])


def command(role, *more):
    return [sys.executable, __file__, role, str(FOLDER), *more]


def note(name, value):
    (FOLDER / f"{name}.json").write_text(json.dumps(value))


def light_child(name):
    from distlog.job import launchers

    note(name, [launchers.launcher_identity(), launchers.parent_identity().rank])


def child(name, makes_group=False):
    import torch.distributed as dist

    import distlog
    from distlog.job.store import StoreFinder

    assert StoreFinder().connect("any", int(os.environ.get("WORLD_SIZE", 2)), 5) is None
    assert distlog.gather([name]) == [name]
    parent = name.split("-")[0]
    assert distlog.is_rank_zero() == (parent == "0")
    if makes_group:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with distlog.Logger(FOLDER / name, every=1, sinks=[]) as log:
        log.scalar("loss", 100)
        log.step()
    note(name, [distlog.rank(), distlog.world_size(), distlog.local_rank()])


def use_copy_in_a_group_of_one(log):
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    log.scalar("loss", 100)
    log.step()
    log.close()


def start_programs(name):
    subprocess.run(command("light", f"{name}-subprocess"), check=True)
    line = shlex.join(command("light", f"{name}-shell"))
    subprocess.run(f"{line}; true", shell=True, check=True)


def start_process(method, target, *args):
    process = multiprocessing.get_context(method).Process(target=target, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0


def train(rank):
    import distlog

    with distlog.Logger(FOLDER / "run", every=1, sinks=[], timeout=100) as log:
        for step in range(3):
            log.scalar("loss", 1 + 2 * rank)
            log.step()
            if step == 1:
                start_programs(f"{rank}-logging")
                start_process("fork", child, f"{rank}-logging-fork")


def launched_rank():
    import distlog  # before torch, as sorted imports have it

    rank = int(os.environ["RANK"])
    start_programs(f"{rank}-early")
    start_process("spawn", light_child, f"{rank}-early-spawn")
    start_process("forkserver", light_child, f"{rank}-early-forkserver")
    orphan = shlex.join(command("light", f"{rank}-early-orphan"))
    subprocess.run(f"{orphan} &", shell=True, check=True, stdout=subprocess.PIPE)
    cleaned = {k: v for k, v in os.environ.items() if k != "RANK" and "ELASTIC" not in k}
    subprocess.run(command("light", f"{rank}-early-cleaned"), env=cleaned, check=True)

    import torch.distributed as dist

    start_process("fork", child, f"{rank}-own-group-fork", True)
    unused = distlog.Logger(FOLDER / "unused", name="unused", sinks=[])
    start_process("fork", use_copy_in_a_group_of_one, unused)
    assert not (FOLDER / "unused").exists()
    dist.init_process_group("gloo")
    start_process("fork", child, f"{rank}-grouped-fork")
    if rank == 1:
        subprocess.run(command("evaluator", "1-evaluator"), check=True)
    train(rank)
    dist.barrier()


def spawned_rank(rank, port):
    """It sets torch's variables itself, and imports distlog last."""
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    start_programs(f"{rank}-early")
    dist.init_process_group("gloo")
    start_programs(f"{rank}-grouped")
    start_process("fork", child, f"{rank}-grouped-fork")
    train(rank)
    dist.barrier()


def fabric_rank():
    from lightning_fabric import Fabric

    import distlog

    before = distlog.rank()
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    assert before == fabric.global_rank
    start_programs(f"{before}-grouped")
    train(before)
    fabric.barrier()


def wrapped_rank():
    import torch.distributed as dist

    import distlog

    rank = int(os.environ["RANK"])
    assert distlog.world_size() == (2 if rank == 0 else 1)
    dist.init_process_group("gloo")
    train(rank)


def wrapper():
    """Rank 1's imports distlog, so that its program is no rank until it has joined the group."""
    if os.environ["RANK"] == "1":
        import distlog  # noqa: F401
    sys.exit(subprocess.call(f"{shlex.join(command('wrapped'))}; exit $?", shell=True))


def spawner():
    import torch.multiprocessing

    import distlog  # noqa: F401 - takes srun's seat

    torch.multiprocessing.spawn(spawned_rank, (sys.argv[3],), nprocs=2)


if __name__ == "__main__":
    {
        "light": lambda: light_child(sys.argv[3]),
        "evaluator": lambda: child(sys.argv[3]),
        "launched": launched_rank,
        "spawner": spawner,
        "fabric": fabric_rank,
        "wrapper": wrapper,
        "wrapped": wrapped_rank,
    }[ROLE]()
