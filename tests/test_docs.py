"""The manual's code runs, and its links lead somewhere."""

import argparse
import inspect
import itertools
import math
import os
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import distlog
from distlog.view.demo import torchrun
from distlog.view.main import parser
from tests.support.ranks import ROOT, Job, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [
        (p.name, code) for p in PAGES for code in re.findall(pattern, p.read_text(), re.M | re.S)
    ]


def what_a_script_would_have():
    dataset = TensorDataset(torch.rand(15, 3, 8, 8), torch.arange(15) % 10)
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)))
    x, y = next(iter(loader))
    modules = {module.__name__: module for module in (distlog, itertools, math, os, torch)}
    data = {"loader": loader, "val_loader": loader, "x": x, "y": y, "best": math.inf}
    training = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    return modules | data | training | {"F": nn.functional, "args": argparse.Namespace(lr=0.1)}


def run_every_block(rank):
    # A mesh can outlive its block, and later blocks would be seen to have its dimensions.
    meshes_last = sorted(blocks("python"), key=lambda block: "init_device_mesh" in block[1])
    for number, (page, code) in enumerate(meshes_last):
        with distlog.Logger(f"around/{number}", every=2, name="around", timeout=100) as log:
            exec(compile(code, page, "exec"), what_a_script_would_have() | {"log": log})
        dist.barrier()
    runs = [distlog.read(path.parent) for path in Path().glob("*/*/run.json")]
    return [alert for found in runs for alert in found.alerts], len(runs)


@pytest.mark.ranks
def test_python_blocks_run_on_two_ranks():
    with Job(2, run_every_block) as job:
        alerts, runs = job.results()[0]
    assert (alerts, runs > len(blocks("python")) > 10) == ([], True)


def test_commands_parse():
    lines = [line for _, code in blocks("sh") for line in code.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("distlog ")]
    assert {parser().parse_args(words).command for words in commands} == {
        "demo",
        "show",
        "export",
        "report",
    }


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.ranks
def test_the_tutorials_script_runs_and_resumes(tmp_path):
    setup, loop, validate, save, load = (c for page, c in blocks("py") if page == "tutorial.md")
    opening, epochs = loop.split("\n", 1)
    script = f"{setup}{opening}\n{load}{epochs}{validate}{save}"
    for text in (script, script.replace("epochs = 3", "epochs = 5")):
        (tmp_path / "train.py").write_text(text)
        run(torchrun(2, "train.py"), cwd=tmp_path)
    found = distlog.read(tmp_path / "runs/first")
    assert [attempt["start_step"] for attempt in found.attempts] == [0, 300]
    assert found.series("total/samples") == {step: 40 * step for step in range(25, 501, 25)}
    assert found.series("val/confidence/count") == dict.fromkeys(range(100, 501, 100), 1001)
    assert (found.series("val/accuracy/red")[500] > 0.8, found.alerts) == (True, [])


def words_in_code():
    """Whole identifiers between backticks, so that "step" in a sentence documents nothing."""
    text = " ".join(re.sub(r"```.*?```", "", page.read_text(), flags=re.S) for page in PAGES)
    spans = re.findall(r"`([^`]+)`", text) + [code for _, code in blocks("text")]
    return set(re.findall(r"\w+", " ".join(spans)))


def test_every_public_name_and_option_is_in_the_manual():
    classes = distlog.Logger, distlog.Run, distlog.StreamingMeans, distlog.Timer
    things = {
        name: getattr(owner, name) for owner in (distlog, distlog.sinks) for name in owner.__all__
    }
    things |= {name: member for owner in classes for name, member in vars(owner).items()}
    names = {name for name in things if name[0] != "_"}
    for name in [*names]:
        if inspect.isfunction(things[name]) or name in (
            "Logger",
            "SampleLogger",
            "Console",
            "Mlflow",
        ):
            parameters = inspect.signature(things[name]).parameters.values()
            names |= {one.name for one in parameters if one.kind is one.KEYWORD_ONLY}
    assert len(names) > 120
    assert sorted(names - words_in_code()) == []


def test_every_kind_of_alert_is_in_the_manual():
    source = " ".join(path.read_text() for path in ROOT.glob("distlog/**/*.py"))
    kinds = set(re.findall(r'(?:Finding|Complaint|[._]alert)\(\s*"(\w+)"', source))
    assert len(kinds) > 12
    assert sorted(kinds - set(re.findall(r"`(\w+)`", (ROOT / "docs/alerts.md").read_text()))) == []
