"""Four ranks train the example's language model, and every number is that of one process."""

import importlib
import inspect
import math
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distlog
from tests.support.logs import quiet
from tests.support.ranks import ROOT, Job, needs_fsdp2_on_cpu

pytestmark = pytest.mark.ranks
STEPS, EVERY, PEAK_FLOPS = 6, 2, 1e11


def load_example():
    sys.path.insert(0, str(ROOT / "examples"))
    try:
        return importlib.import_module("parallel_language_model")
    finally:
        sys.path.pop(0)


@pytest.fixture(scope="module")
def reference():
    """Each row's values, by plain torch."""
    example = load_example()
    torch.manual_seed(0)
    model = example.Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    train_lines, val_lines = example.load_lines()
    rows, window, tokens = {}, [], 0
    for step in range(1, STEPS + 1):
        batch = example.batch_at(step, train_lines)
        losses, real = example.token_losses(model, batch)
        losses[real].mean().backward()
        window.append((losses.detach(), real, batch[:, :1] == 0))
        tokens += real.sum().item()
        norms = {name: p.grad.norm().item() for name, p in model.named_parameters()}
        optimizer.step()
        optimizer.zero_grad()
        if step % EVERY:
            continue
        losses, real, is_argparse = map(torch.cat, zip(*window, strict=True))
        window = []
        with torch.no_grad():
            val_losses, val_real = example.token_losses(model, val_lines)
            correct = model(val_lines[:, 1:-1]).argmax(2) == val_lines[:, 2:]
        rows[step] = {
            "loss": losses[real].mean().item(),
            "loss/argparse": losses[real & is_argparse].mean().item(),
            "padding": (~real).sum().item(),
            "length/count": len(real),
            "length/mean": real.sum().item() / len(real),
            "length/max": real.sum(1).max().item(),
            "total/tokens": tokens,
            "grad_norm/total": math.hypot(*norms.values()),
            "grad_norm/mean": sum(norms.values()) / len(norms),
            "grad_norm/layer/blocks.1": math.hypot(
                *(norm for name, norm in norms.items() if name.startswith("blocks.1."))
            ),
            "val/loss": val_losses[val_real].mean().item(),
            "val/tokens": val_real.sum().item(),
            "eval/accuracy": correct[val_real].double().mean().item(),
        }
    size = sum(parameter.numel() for parameter in model.parameters())
    return rows, 6 * size * example.BATCH * example.LENGTH


def compare(run, reference, *, validated):
    rows, flops_per_step = reference
    for key in rows[STEPS].keys() - {"eval/accuracy"}:
        steps = validated if key.startswith("val/") else rows
        expected = {step: rows[step][key] for step in steps}
        is_count = isinstance(expected[STEPS], int)
        assert run.series(key) == pytest.approx(expected, rel=0 if is_count else 1e-4), key
    seconds = run.series("time/step")[4]
    tokens = (rows[4]["total/tokens"] - rows[2]["total/tokens"]) / EVERY
    # The ranks' clocks differ a little, while a doubled count would be far outside this.
    assert run.series("rate/tokens")[4] == pytest.approx(tokens / seconds, rel=0.3)
    mfu_per_token = flops_per_step / tokens / (4 * PEAK_FLOPS)
    mfu = run.series("rate/tokens")[4] * mfu_per_token
    assert run.series("rate/mfu")[4] == pytest.approx(mfu, rel=0.1)
    assert run.alerts == []


def train_the_example_and_resume(rank, directory):
    example = load_example()
    for steps in (4, STEPS):
        arguments = f"--out {directory} --steps {steps} --every {EVERY}"
        example.train(example.parse(arguments.split()), torch.device("cpu"))
        dist.barrier()


@needs_fsdp2_on_cpu
def test_fsdp2_with_tensor_parallelism_a_resume_and_an_evaluator(jobs, reference):
    folder, _, output = jobs
    run = distlog.read(folder / "example")
    compare(run, reference, validated=(4, 6))
    accuracy = {step: reference[0][step]["eval/accuracy"] for step in (4, 6)}
    assert run.series("eval/accuracy") == pytest.approx(accuracy, abs=1e-3)
    assert run.series("perplexity")[6] == math.exp(run.series("loss")[6])
    assert ([one["start_step"] for one in run.attempts], run.status) == ([0, 4], "finished")
    reduced = {key: run.series(key)[6] for key in ("val/loss", "val/tokens")}
    assert f"which scores {reduced}" in output


class Stage(nn.Module):
    """Half of the model, under the names that the whole has."""

    def __init__(self, model, is_last):
        super().__init__()
        self.blocks = model.blocks[1:] if is_last else model.blocks[:1]
        for name in ("head",) if is_last else ("bytes", "places"):
            self.add_module(name, getattr(model, name))

    def forward(self, x):
        if hasattr(self, "head"):
            return self.head(self.blocks(x))
        return self.blocks(self.bytes(x) + self.places(torch.arange(x.shape[1])))


def train_a_pipeline(rank, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    example = load_example()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    index, replica = mesh.get_coordinate()
    torch.manual_seed(0)
    model = example.Transformer()
    flops_per_token = 6 * sum(parameter.numel() for parameter in model.parameters())
    part = Stage(model, is_last=index == 1)
    optimizer = torch.optim.AdamW(part.parameters(), 3e-3)
    stage = PipelineStage(part, index, 2, torch.device("cpu"), group=mesh["pp"].get_group())

    def losses_of(logits, targets):
        return nn.functional.cross_entropy(logits.mT, targets, reduction="none")

    def summed_loss(logits, targets):
        return (losses_of(logits, targets) * (targets != example.PADDING)).sum()

    is_scaled = "scale_grads" in inspect.signature(ScheduleGPipe).parameters
    schedule = ScheduleGPipe(stage, 2, summed_loss, **{"scale_grads": False} if is_scaled else {})
    train_lines, val_lines = example.load_lines()
    with quiet(directory, mesh=mesh, every=EVERY, peak_flops=PEAK_FLOPS) as log:
        for step in range(1, STEPS + 1):
            batch = example.batch_at(step, train_lines)
            rows = batch.tensor_split(2)[replica]
            targets = rows[:, 2:]
            real = targets != example.PADDING
            if stage.is_last:
                losses = losses_of(schedule.step(target=targets).detach(), targets)
                log.scalar("loss", losses, weight=real)
                log.scalar("loss", losses, weight=real, by=rows[:, :1], names=list(example.SOURCES))
            else:
                schedule.step(rows[:, 1:-1].contiguous())
            for parameter in part.parameters():
                dist.all_reduce(parameter.grad, group=mesh["dp"].get_group())
                parameter.grad /= (batch[:, 2:] != example.PADDING).sum()
            log.scalar("padding", ~real, op="sum")
            log.distribution("length", real.sum(1))
            if log.due:
                log.scalars(distlog.grad_stats([stage], across=mesh["pp"], depth=2))
            optimizer.step()
            optimizer.zero_grad()
            log.check_replicas(part)
            log.step(tokens=real.sum(), flops=flops_per_token * real.numel())

        with log.phase("val") as val, distlog.evaluating(part):
            rows = val_lines.tensor_split(2)[replica]
            real = rows[:, 2:] != example.PADDING
            log.scalar("tokens", real, op="sum")
            if stage.is_last:
                dist.recv(hidden := torch.empty(*real.shape, example.WIDTH), src=rank - 2)
                log.scalar("loss", losses_of(part(hidden), rows[:, 2:]), weight=real)
            else:
                dist.send(part(rows[:, 1:-1]), dst=rank + 2)
        return val.reduce()


def train_both(rank, folder):
    reduced = train_a_pipeline(rank, folder / "pipeline")
    if not needs_fsdp2_on_cpu.args[0]:
        train_the_example_and_resume(rank, folder / "example")
    dist.barrier()
    dist.destroy_process_group()
    return reduced


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    with Job(4, train_both, folder, env={"PYTHONPATH": str(ROOT)}) as job:
        job.wait(timeout=300)
        return folder, job.results(), job.output(0)


def test_a_pipeline_with_data_parallelism(jobs, reference):
    folder, reduced, _ = jobs
    run = distlog.read(folder / "pipeline")
    compare(run, reference, validated=(STEPS,))
    row = {key: run.series(key)[STEPS] for key in ("val/loss", "val/tokens")}
    assert reduced == [pytest.approx(row, rel=1e-12)] * 4
